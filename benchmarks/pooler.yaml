title: LAMP with and without the pooler's features
question: Do recovered [CLS] states give better text? docs/theory.md has the command.
config:
  task: classification
  dropout: false
  split: [1, 0, 0]
  server.lr: 0
  rounds: 10
  capture.rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  model: google/bert_uncased_L-2_H-128_A-2
axes:
  batch: {1: {batch_size: 1}, 2: {batch_size: 2}}
  server:
    honest:
      attacks:
        - &lamp {name: lamp, steps: 200, init_draws: 50, moves_every: 75, move_candidates: 50, lm_weight: 0,
                 knowledge: [labels, lengths], leaked_tokens_only: false}
        - {<<: *lamp, name: pooler, units: 0}
    tampering:
      attacks: [{<<: *lamp, name: pooler}]
metrics: [rouge1, rougeL]
keep_captures: false
