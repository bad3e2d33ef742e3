title: Token recovery and crosstalk
question: Do the tokens come back, and do crosstalk and lost order make them useless?
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
  task: ner
axes:
  language:
    zh: {language: zh}
    en: {language: en}
  batch:
    1: {batch_size: 1}
    8: {batch_size: 8}
    32: {batch_size: 32}
metrics: [token_recovery, token_precision, crosstalk, rougeL]
plots: [{x: batch, y: token_recovery}, {x: batch, y: crosstalk}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and two attack steps. Its scores mean nothing.
      That model reads most Chinese as [UNK].
    axes:
      batch:
        8: {batch_size: 8}
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      server.clients_per_round: 1
      attacks:
        - token_set
        - untangle
        - {name: lamp, decay: linear, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
  cpu:
    reductions: >-
      BERT-base, with records cut to 24 tokens and three batches of 1, two of 8 and one of 32. LAMP takes 15,
      4 and 2 of its 5,000 steps at batch 1, 8 and 32, and reorders only at batch 1.
    keep_captures: false
    axes:
      batch:
        1:
          batch_size: 1
          attacks:
            - token_set
            - untangle
            - {name: lamp, decay: linear, steps: 15, init_draws: 4, move_candidates: 4, knowledge: [labels, lengths]}
        8:
          batch_size: 8
          server.clients_per_round: 2
          attacks:
            - token_set
            - untangle
            - {name: lamp, decay: linear, steps: 4, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
        32:
          batch_size: 32
          server.clients_per_round: 1
          attacks:
            - token_set
            - {name: untangle, rounds: 10}
            - {name: lamp, decay: linear, steps: 2, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
    config:
      max_length: 24
      rounds: 1
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    seeds: [0, 1, 2]
    keep_captures: false
    config:
      rounds: 10
      capture: {rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
      attacks:
        - token_set
        - untangle
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
published:
  source: Zhang et al., FedAttack, Table 6
  rows:
    - {language: zh, batch: 1, token_recovery: 95.0}
    - {language: zh, batch: 8, token_recovery: 95.8}
    - {language: zh, batch: 32, token_recovery: 96.0}
    - {language: en, batch: 1, token_recovery: 94.4}
    - {language: en, batch: 8, token_recovery: 93.9}
    - {language: en, batch: 32, token_recovery: 94.1}
