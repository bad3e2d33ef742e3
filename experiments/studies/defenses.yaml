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
metrics: [rougeL, nerr, token_recovery, auc, tpr_at_1pct_fpr]
plots: [{x: utility, y: rougeL}, {x: utility, y: auc}]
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
      A six-layer BERT (MiniLM) and one client, since each learning rate and strength needs a whole training:
      40 rounds, with records cut to 32 tokens. Twelve batches a setting. LAMP is left out.
    keep_captures: false
    tune_lr: true
    attack_search: false
    sweep: 4
    ranges: {noise: [3.0e-4, 3.0e-2], prune: [0.8, 0.998]}
    seeds: [0, 1, 2]
    config:
      model: sentence-transformers/all-MiniLM-L6-v2
      max_length: 32
      clients: {legal: "builtin:legal"}
      rounds: 40
      capture: {rounds: [10, 20, 30, 40]}
      server.lr: 3.0e-4
      attacks: [untangle, confirm]
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    tune_lr: true
    attack_search: false
    sweep: 6
    seeds: [0, 1, 2]
    keep_captures: false
    config:
      rounds: 300
      capture: {rounds: [10, 100, 200, 300]}
      attacks:
        - untangle
        - confirm
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
