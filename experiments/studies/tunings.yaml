title: The four tunings
question: How much less leaks when the embeddings are frozen, or only LoRA trains?
config:
  dropout: false
  split: [1, 0, 0]
  task: ner
  batch_size: 8
axes:
  tuning:
    full: {}
    frozen embeddings: {defenses: [freeze_embeddings]}
    LoRA with embeddings: {defenses: [{name: lora, train_embeddings: true}]}
    LoRA: {defenses: [lora]}
metrics: [rouge1, rougeL, nerr, token_recovery]
plots: [{x: tuning, y: rougeL}]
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
  cpu:
    reductions: >-
      BERT-base, with records cut to 32 tokens and two batches, from rounds 2 and 3. DLG, TAG and LAMP take 4
      of their 5,000 steps, and LAMP does not reorder.
    keep_captures: false
    config:
      max_length: 32
      rounds: 3
      capture: {rounds: [2, 3]}
      server.clients_per_round: 1
      attacks:
        - untangle
        - {name: dlg, decay: linear, steps: 4, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, steps: 4, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, steps: 4, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    seeds: [0, 1, 2]
    keep_captures: false
    config:
      rounds: 10
      capture: {rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
      attacks:
        - untangle
        - {name: dlg, decay: linear, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
published:
  source: Zhang et al., FedAttack, Table 7, which averages over DLG, TAG and LAMP
  rows:
    - {tuning: full, rougeL: 11.28}
    - {tuning: frozen embeddings, rougeL: 4.84}
    - {tuning: LoRA with embeddings, rougeL: 6.78}
    - {tuning: LoRA, rougeL: 1.06}
