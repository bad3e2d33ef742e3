title: Optimal defenses against plain ones
question: >-
  At equal accuracy, do optimal noise and optimal pruning hide which records were used any better than
  isotropic noise and pruning by magnitude?
config:
  task: classification
  dropout: false
defenses:
  - noise
  - optimal_noise
  - {name: optimal_noise, calibration: private_batch, probes: 8}
  - {name: prune, method: magnitude}
  - optimal_prune
  - {name: optimal_prune, calibration: private_batch, probes: 8}
ranges:
  noise: [0.015, 0.3]
  optimal_noise: [0.01, 0.2]
  prune: [0.99, 0.9999]
  optimal_prune: [0.03, 0.6]
metrics: [auc, tpr_at_1pct_fpr, token_recovery, token_precision]
plots: [{x: utility, y: auc}, {x: utility, y: token_recovery}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and one round. Its scores mean nothing.
    sweep: 1
    defenses: [optimal_noise, optimal_prune]
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      batch_size: 1
      server.clients_per_round: 1
      attacks: [token_set, untangle]
  cpu:
    reductions: >-
      A two-layer BERT, since each strength needs a whole training: 12 rounds on 16 records of 24 tokens a client.
      18 batches a setting.
    keep_captures: false
    sweep: 4
    at_utility: [85, 70]
    seeds: [0, 1, 2]
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 24
      batch_size: 16
      rounds: 12
      capture: {rounds: [2, 8]}
      server.lr: 5.0e-4
      attacks: [token_set, confirm]
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    keep_captures: false
    sweep: 8
    at_utility: [95, 85, 70]
    seeds: [0, 1, 2]
    config:
      batch_size: 2
      rounds: 300
      capture: {rounds: [10, 100, 200, 300]}
      attacks: [token_set, untangle, confirm, {name: lamp, knowledge: [labels, lengths]}]
