title: What LAMP gains by allowing for pruning
question: How far does a non-adaptive attack understate the leak? docs/defenses.md has the command.
config:
  task: classification
  batch_size: 1
  dropout: false
  split: [1, 0, 0]
  server.lr: 0
  rounds: 10
  capture.rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  model: google/bert_uncased_L-2_H-128_A-2
axes:
  setting:
    none:
      attacks:
        - &lamp {name: lamp, steps: 300, init_draws: 20, move_candidates: 0, knowledge: [labels, lengths], leaked_tokens_only: false}
        - {<<: *lamp, precision: bfloat16}
    prune:
      defenses: [{name: prune, ratio: 0.9}]
      attacks: [*lamp, {<<: *lamp, adaptive: false}]
metrics: [rouge1, rougeL]
keep_captures: false
