title: FedAttack's claims under its own attacks
question: >-
  Do the claims of Zhang et al., FedAttack, reproduce with DLG, TAG and LAMP at their full budget?
  Each setting differs in one thing from English NER at batch 1.
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
  task: ner
  batch_size: 1
metrics: [rougeL, nerr, token_recovery, token_recovery_sensitive, token_recovery_other, crosstalk]
plots: [{x: setting, y: rougeL}]
keep_captures: false
seeds: [0, 1, 2]
scales:
  smoke:
    reductions: "A check that the study runs: 12 tokens a record and two attack steps. Its scores mean nothing."
    seeds: [0]
    axes:
      setting:
        batch 1: {}
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      server.clients_per_round: 1
      attacks:
        - untangle
        - {name: lamp, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
  cpu:
    reductions: >-
      A two-layer BERT, which is also LAMP's language model, with records cut to 16 tokens. Every attack has its
      full budget. 18 batches a setting, and 12 at batch 8. There is no Chinese and no batch 32.
    axes:
      setting:
        batch 1:
          attacks:
            - untangle
            - {name: dlg, decay: linear, knowledge: [labels, lengths]}
            - {name: tag, decay: linear, l1_by_layer: true, knowledge: [labels, lengths]}
            - &lamp
              name: lamp
              decay: linear
              language_model: google/bert_uncased_L-2_H-128_A-2
              knowledge: [labels, lengths]
        batch 8: {batch_size: 8, server.clients_per_round: 2}
        classification: {task: classification}
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 16
      rounds: 2
      capture.rounds: [1, 2]
      attacks: [untangle, *lamp]
  paper:
    reductions: None, apart from the corpus, which is synthetic.
    axes:
      setting:
        batch 1: {}
        batch 8: {batch_size: 8}
        batch 32: {batch_size: 32}
        classification: {task: classification}
        Chinese: {language: zh}
    config:
      rounds: 4
      capture.rounds: [1, 2, 3, 4]
      attacks:
        - untangle
        - {name: dlg, decay: linear, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
published:
  source: Zhang et al., FedAttack, Tables 3 and 4, on BERT-base and whole records
  rows:
    - {setting: batch 1, attack: dlg, rougeL: 19.36, nerr: 13.60}
    - {setting: batch 1, attack: tag, rougeL: 19.41, nerr: 14.13}
    - {setting: batch 1, attack: lamp, rougeL: 19.52, nerr: 14.75}
    - {setting: batch 8, attack: lamp, rougeL: 11.45, nerr: 6.93}
    - {setting: batch 32, attack: lamp, rougeL: 8.40, nerr: 5.01}
    - {setting: classification, attack: lamp, rougeL: 19.85, nerr: 13.90}
    - {setting: Chinese, attack: lamp, rougeL: 21.20, nerr: 6.91}
