title: Sensitive tokens against the others
question: >-
  Are sensitive tokens harder to recover? Zhang et al., FedAttack, Figure 5, finds that other tokens come back
  about five times as often. lamp-2 decodes to the whole vocabulary, and lamp to the leaked tokens.
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
  task: ner
  batch_size: 8
split_by: [client]
metrics: [token_recovery_sensitive, token_recovery_other, token_precision, nerr]
plots: [{x: client, y: token_recovery_sensitive}, {x: client, y: token_recovery_other}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and two attack steps. Its scores mean nothing.
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      batch_size: 2
      server.clients_per_round: 1
      attacks:
        - untangle
        - {name: lamp, decay: linear, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, leaked_tokens_only: false, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
  cpu:
    reductions: >-
      BERT-base, with records cut to 40 tokens and two batches a client. LAMP takes 6 of its 5,000 steps,
      and does not reorder.
    keep_captures: false
    config:
      max_length: 40
      rounds: 2
      capture: {rounds: [1, 2]}
      attacks:
        - untangle
        - {name: lamp, decay: linear, steps: 6, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, leaked_tokens_only: false, steps: 6, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    seeds: [0, 1, 2]
    keep_captures: false
    config:
      rounds: 10
      capture: {rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
      attacks:
        - untangle
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, leaked_tokens_only: false, knowledge: [labels, lengths]}
