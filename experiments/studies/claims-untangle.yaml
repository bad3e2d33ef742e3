title: FedAttack's claims under untangle
question: >-
  Do the claims of Zhang et al., FedAttack, survive a stronger attack? Each setting differs in one thing from
  English NER at batch 8.
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
  task: ner
  batch_size: 8
  attacks: [untangle]
metrics: [rougeL, nerr, token_recovery, token_recovery_sensitive, token_recovery_other, crosstalk]
plots: [{x: setting, y: rougeL}]
keep_captures: false
seeds: [0, 1, 2]
axes:
  setting:
    batch 1: {batch_size: 1}
    batch 8: {}
    batch 32: {batch_size: 32}
    classification: {task: classification}
    Chinese: {language: zh}
scales:
  smoke:
    reductions: "A check that the study runs: a two-layer BERT and 12 tokens a record. Its scores mean nothing."
    seeds: [0]
    axes:
      setting:
        batch 1: {batch_size: 1}
    config: {model: google/bert_uncased_L-2_H-128_A-2, max_length: 12, rounds: 1, server.clients_per_round: 1}
  cpu:
    reductions: BERT-base, with records cut to 24 tokens. Twelve batches a setting, and twelve a client at batch 8.
    axes:
      setting:
        batch 1: {batch_size: 1}
        batch 8: {server.clients_per_round: 3, rounds: 4, capture.rounds: [1, 2, 3, 4]}
        batch 32: {batch_size: 32}
        classification: {task: classification}
        Chinese: {language: zh}
    config: {max_length: 24, rounds: 2, capture.rounds: [1, 2], server.clients_per_round: 2}
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    config: {rounds: 10, capture.rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
published:
  source: Zhang et al., FedAttack, Tables 3, 4 and 6, for LAMP on BERT-base and whole records
  rows:
    - {setting: batch 1, rougeL: 19.52, nerr: 14.75, token_recovery: 94.4}
    - {setting: batch 8, rougeL: 11.45, nerr: 6.93, token_recovery: 93.9}
    - {setting: batch 32, rougeL: 8.40, nerr: 5.01, token_recovery: 94.1}
    - {setting: classification, rougeL: 11.28, nerr: 7.18}
    - {setting: Chinese, rougeL: 12.19, nerr: 3.28, token_recovery: 95.8}
