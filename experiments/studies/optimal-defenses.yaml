title: Optimal defenses against plain ones
question: >-
  Over their whole range of strengths, do optimal noise and optimal pruning give up less utility for the
  same leakage than isotropic noise and pruning by magnitude?
config:
  task: classification
  dropout: false
defenses:
  - noise
  - optimal_noise
  - {name: optimal_noise, calibration: private_batch, probes: 8}
  - {name: prune, method: magnitude}
  - optimal_prune
ranges:
  noise: [3.0e-3, 0.3]
  optimal_noise: [3.0e-3, 0.3]
  prune: [0.99, 0.9999]
  optimal_prune: [0.01, 0.3]
metrics: [rouge1, rougeL, token_recovery, token_precision]
plots: [{x: utility, y: rouge1}, {x: utility, y: token_recovery}]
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
      attacks:
        - token_set
        - untangle
  cpu:
    reductions: >-
      A two-layer BERT and one seed, since each strength needs a whole training: 12 rounds
      on 2 records of 24 tokens. Six batches a setting, and LAMP takes 60 of its 5,000 steps.
    keep_captures: false
    sweep: 4
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 24
      batch_size: 2
      rounds: 12
      capture: {rounds: [1, 3]}
      server.lr: 5.0e-4
      attacks:
        - token_set
        - untangle
        - {name: lamp, steps: 60, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    keep_captures: false
    sweep: 8
    seeds: [0, 1, 2]
    config:
      batch_size: 2
      rounds: 300
      capture: {rounds: [10, 100, 200, 300]}
      attacks: [token_set, untangle, {name: lamp, knowledge: [labels, lengths]}]
