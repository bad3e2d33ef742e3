title: DLG, TAG and LAMP on ten sentences
question: Do they score as LAMP's own code does? docs/results/gradient-matching.md has the command.
config:
  task: classification
  batch_size: 1
  dropout: false
  split: [1, 0, 0]
  server.lr: 0
  # One epoch, so that each sentence is attacked once.
  rounds: 10
  capture.rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  model: google/bert_uncased_L-2_H-128_A-2
  attacks:
    - &dlg {name: dlg, steps: 500, knowledge: [labels, lengths], leaked_tokens_only: false}
    - {<<: *dlg, name: tag}
    - {<<: *dlg, name: lamp, init_draws: 100, moves_every: 75, lm_weight: 0}
seeds: [0, 1, 2]
metrics: [rouge1, rouge2, rougeL]
keep_captures: false
