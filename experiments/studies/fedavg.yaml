title: What FedAvg leaks
question: >-
  How much can the server read from weights that were trained with AdamW, in full or with LoRA, by the number
  of local steps, early and late in training?
config:
  task: ner
  batch_size: 2
  split: [1, 0, 0]
  server.strategy: fedavg
  training.optimizer: adamw
  control: true
axes:
  tuning:
    full: {training.lr: 5.0e-5}
    LoRA: {training.lr: 5.0e-4, defenses: [lora]}
  steps:
    1: {training.steps: 1}
    5: {training.steps: 5}
    50: {training.steps: 50}
split_by: [round]
metrics: [rougeL, nerr, token_recovery, token_precision, auc]
plots: [{x: steps, y: rougeL}]
scales:
  smoke:
    reductions: "A check that the study runs: a two-layer BERT and 12 tokens a record. Its scores mean nothing."
    axes:
      steps:
        2: {training.steps: 2}
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      server.clients_per_round: 1
      attacks: [token_set, untangle]
  cpu:
    reductions: >-
      A six-layer BERT (MiniLM) and one client, with records cut to 32 tokens. One update a row, from rounds 1 and 4.
      There is no control, which only a verdict of `no leak found` needs.
    keep_captures: false
    config:
      model: sentence-transformers/all-MiniLM-L6-v2
      clients: {legal: "builtin:legal"}
      max_length: 32
      rounds: 4
      capture.rounds: [1, 4]
      control: false
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    keep_captures: false
    seeds: [0, 1, 2]
    config: {rounds: 30, capture.rounds: [1, 30]}
