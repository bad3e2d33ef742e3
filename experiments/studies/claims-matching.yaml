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
    question: Do the tables of Zhang et al., FedAttack, reproduce? A setting such as `en NER 8` is a language, a task and a batch size.
    reductions: None, apart from the corpus, which is synthetic.
    metrics: [rouge1, rouge2, rougeL, nerr, token_recovery, token_precision, token_recovery_sensitive, token_recovery_other, crosstalk]
    axes:
      setting:
        zh TC 1: {language: zh, task: classification, batch_size: 1}
        zh TC 8: {language: zh, task: classification, batch_size: 8}
        zh TC 32: {language: zh, task: classification, batch_size: 32}
        zh NER 1: {language: zh, task: ner, batch_size: 1}
        zh NER 8: {language: zh, task: ner, batch_size: 8}
        zh NER 32: {language: zh, task: ner, batch_size: 32}
        en TC 1: {language: en, task: classification, batch_size: 1}
        en TC 8: {language: en, task: classification, batch_size: 8}
        en TC 32: {language: en, task: classification, batch_size: 32}
        en NER 1: {language: en, task: ner, batch_size: 1}
        en NER 8: {language: en, task: ner, batch_size: 8}
        en NER 32: {language: en, task: ner, batch_size: 32}
        whole vocabulary:
          batch_size: 8
          attacks: [untangle, {name: lamp, decay: linear, leaked_tokens_only: false, knowledge: [labels, lengths]}]
        # These train, since LoRA's first matrix has no gradient until its second has moved.
        full tuning: &trained {batch_size: 8, server.lr: 5.0e-5}
        frozen embeddings: {<<: *trained, defenses: [freeze_embeddings]}
        LoRA with embeddings: {<<: *trained, defenses: [{name: lora, train_embeddings: true}]}
        LoRA: {<<: *trained, defenses: [lora]}
    config:
      rounds: 10
      capture.rounds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      attacks:
        - token_set
        - untangle
        - {name: dlg, decay: linear, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
    published:
      source: Zhang et al., FedAttack, Tables 3 to 7
      rows:
        # Table 5. These come first, since the first row that matches is shown.
        - {setting: zh NER 8, client: medical, attack: lamp, nerr: 0.65}
        - {setting: zh NER 8, client: legal, attack: lamp, nerr: 7.44}
        - {setting: zh NER 8, client: resume, attack: lamp, nerr: 2.86}
        - {setting: en NER 8, client: medical, attack: lamp, nerr: 2.32}
        - {setting: en NER 8, client: legal, attack: lamp, nerr: 11.71}
        - {setting: en NER 8, client: resume, attack: lamp, nerr: 5.67}
        # Tables 3 and 4
        - {setting: zh TC 1, attack: dlg, rouge1: 54.51, rouge2: 2.27, rougeL: 20.73, nerr: 6.72}
        - {setting: zh TC 8, attack: dlg, rouge1: 27.1, rouge2: 0.38, rougeL: 11.51, nerr: 3.76}
        - {setting: zh TC 32, attack: dlg, rouge1: 17.3, rouge2: 0.09, rougeL: 8.37, nerr: 2.55}
        - {setting: zh TC 1, attack: tag, rouge1: 54.56, rouge2: 2.25, rougeL: 20.89, nerr: 6.17}
        - {setting: zh TC 8, attack: tag, rouge1: 27.04, rouge2: 0.38, rougeL: 11.59, nerr: 3.85}
        - {setting: zh TC 32, attack: tag, rouge1: 17.14, rouge2: 0.11, rougeL: 8.24, nerr: 2.41}
        - {setting: zh TC 1, attack: lamp, rouge1: 55.69, rouge2: 3.02, rougeL: 21.25, nerr: 6.67}
        - {setting: zh TC 8, attack: lamp, rouge1: 27.68, rouge2: 0.58, rougeL: 12.01, nerr: 3.64}
        - {setting: zh TC 32, attack: lamp, rouge1: 16.33, rouge2: 0.15, rougeL: 8.0, nerr: 1.9}
        - {setting: zh NER 1, attack: dlg, rouge1: 54.41, rouge2: 2.16, rougeL: 20.63, nerr: 6.48}
        - {setting: zh NER 8, attack: dlg, rouge1: 27.24, rouge2: 0.31, rougeL: 11.67, nerr: 3.64}
        - {setting: zh NER 32, attack: dlg, rouge1: 16.78, rouge2: 0.12, rougeL: 8.24, nerr: 2.41}
        - {setting: zh NER 1, attack: tag, rouge1: 54.43, rouge2: 2.35, rougeL: 20.72, nerr: 6.43}
        - {setting: zh NER 8, attack: tag, rouge1: 27.29, rouge2: 0.33, rougeL: 11.66, nerr: 3.42}
        - {setting: zh NER 32, attack: tag, rouge1: 16.79, rouge2: 0.13, rougeL: 8.27, nerr: 2.36}
        - {setting: zh NER 1, attack: lamp, rouge1: 55.04, rouge2: 2.98, rougeL: 21.2, nerr: 6.91}
        - {setting: zh NER 8, attack: lamp, rouge1: 27.88, rouge2: 0.64, rougeL: 12.19, nerr: 3.28}
        - {setting: zh NER 32, attack: lamp, rouge1: 17.03, rouge2: 0.19, rougeL: 8.62, nerr: 1.85}
        - {setting: en TC 1, attack: dlg, rouge1: 39.56, rouge2: 2.03, rougeL: 19.85, nerr: 14.05}
        - {setting: en TC 8, attack: dlg, rouge1: 20.79, rouge2: 0.39, rougeL: 11.27, nerr: 7.13}
        - {setting: en TC 32, attack: dlg, rouge1: 14.23, rouge2: 0.1, rougeL: 8.95, nerr: 4.46}
        - {setting: en TC 1, attack: tag, rouge1: 39.46, rouge2: 1.82, rougeL: 19.85, nerr: 13.76}
        - {setting: en TC 8, attack: tag, rouge1: 20.87, rouge2: 0.4, rougeL: 11.32, nerr: 7.1}
        - {setting: en TC 32, attack: tag, rouge1: 14.36, rouge2: 0.14, rougeL: 9.12, nerr: 4.31}
        - {setting: en TC 1, attack: lamp, rouge1: 39.14, rouge2: 2.18, rougeL: 19.85, nerr: 13.9}
        - {setting: en TC 8, attack: lamp, rouge1: 20.78, rouge2: 0.35, rougeL: 11.28, nerr: 7.18}
        - {setting: en TC 32, attack: lamp, rouge1: 14.41, rouge2: 0.12, rougeL: 8.85, nerr: 4.98}
        - {setting: en NER 1, attack: dlg, rouge1: 39.14, rouge2: 1.9, rougeL: 19.36, nerr: 13.6}
        - {setting: en NER 8, attack: dlg, rouge1: 20.94, rouge2: 0.23, rougeL: 11.19, nerr: 7.05}
        - {setting: en NER 32, attack: dlg, rouge1: 14.66, rouge2: 0.17, rougeL: 8.95, nerr: 4.21}
        - {setting: en NER 1, attack: tag, rouge1: 38.81, rouge2: 1.97, rougeL: 19.41, nerr: 14.13}
        - {setting: en NER 8, attack: tag, rouge1: 20.86, rouge2: 0.27, rougeL: 11.2, nerr: 6.93}
        - {setting: en NER 32, attack: tag, rouge1: 14.59, rouge2: 0.18, rougeL: 8.99, nerr: 4.23}
        - {setting: en NER 1, attack: lamp, rouge1: 38.76, rouge2: 2.16, rougeL: 19.52, nerr: 14.75}
        - {setting: en NER 8, attack: lamp, rouge1: 20.78, rouge2: 0.34, rougeL: 11.45, nerr: 6.93}
        - {setting: en NER 32, attack: lamp, rouge1: 14.14, rouge2: 0.09, rougeL: 8.4, nerr: 5.01}
        # Table 6
        - {setting: zh NER 1, token_recovery: 95.0}
        - {setting: zh NER 8, token_recovery: 95.8}
        - {setting: zh NER 32, token_recovery: 96.0}
        - {setting: en NER 1, token_recovery: 94.4}
        - {setting: en NER 8, token_recovery: 93.9}
        - {setting: en NER 32, token_recovery: 94.1}
        # Table 7, which averages over DLG, TAG and LAMP
        - {setting: full tuning, rougeL: 11.28}
        - {setting: frozen embeddings, rougeL: 4.84}
        - {setting: LoRA with embeddings, rougeL: 6.78}
        - {setting: LoRA, rougeL: 1.06}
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
