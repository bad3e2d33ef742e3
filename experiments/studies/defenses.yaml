title: What each defense costs and hides
question: >-
  With noise and pruning each set to keep 80% of the undefended F1, which defense trades F1 for ROUGE-L
  best? Zhang et al., FedAttack, Figure 6, finds that LoRA does.
config:
  task: ner
  dropout: false
  batch_size: 8
defenses:
  - noise
  - prune
  - {name: lora, rank: 8}
  - freeze_embeddings
keep_utility: 0.8
metrics: [rougeL, nerr, token_recovery]
plots: [{x: utility, y: rougeL}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and two rounds. Its scores mean nothing.
    sweep: 1
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 2
      capture: {rounds: [2]}
      batch_size: 2
      server.lr: 3.0e-3
      server.clients_per_round: 1
      attacks:
        - untangle
  cpu:
    reductions: >-
      A six-layer BERT (MiniLM), one client and one seed, since each strength needs a whole training: 60 rounds,
      with records cut to 48 tokens. Three batches a setting, and LAMP takes 20 of its 5,000 steps.
    keep_captures: false
    sweep: 4
    config:
      model: sentence-transformers/all-MiniLM-L6-v2
      max_length: 48
      clients: {legal: "builtin:legal"}
      rounds: 60
      capture: {rounds: [10, 30, 60]}
      server.lr: 5.0e-4
      attacks:
        - untangle
        - {name: lamp, decay: linear, steps: 20, init_draws: 4, move_candidates: 4, knowledge: [labels, lengths]}
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    sweep: 6
    seeds: [0, 1, 2]
    keep_captures: false
    config:
      rounds: 300
      capture: {rounds: [10, 100, 200, 300]}
      attacks:
        - untangle
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
