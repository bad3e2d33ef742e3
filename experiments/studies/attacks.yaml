title: Attacks by language, task and batch size
question: How much does each attack recover, and how fast does that fall as the batch grows?
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
axes:
  language:
    zh: {language: zh}
    en: {language: en}
  task:
    TC: {task: classification}
    NER: {task: ner}
  batch:
    1: {batch_size: 1}
    8: {batch_size: 8}
    32: {batch_size: 32}
metrics: [rouge1, rouge2, rougeL, nerr]
plots: [{x: batch, y: rougeL}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and two attack steps. Its scores mean nothing.
      That model reads most Chinese as [UNK].
    axes:
      batch:
        1: {batch_size: 1}
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      server.clients_per_round: 1
      attacks:
        - untangle
        - {name: dlg, decay: linear, steps: 2, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, steps: 2, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
  cpu:
    reductions: >-
      BERT-base, with records cut to 24 tokens and three batches of 1, two of 8 and one of 32. DLG, TAG and LAMP take 15
      of their 5,000 steps at batch 1 and 2 at batch 8, where LAMP does not reorder. They are left out at batch 32.
    keep_captures: false
    axes:
      batch:
        1:
          batch_size: 1
          attacks:
            - untangle
            - {name: dlg, decay: linear, steps: 15, knowledge: [labels, lengths]}
            - {name: tag, decay: linear, l1_by_layer: true, steps: 15, knowledge: [labels, lengths]}
            - {name: lamp, decay: linear, steps: 15, init_draws: 4, move_candidates: 4, knowledge: [labels, lengths]}
        8:
          batch_size: 8
          server.clients_per_round: 2
          attacks:
            - untangle
            - {name: dlg, decay: linear, steps: 2, knowledge: [labels, lengths]}
            - {name: tag, decay: linear, l1_by_layer: true, steps: 2, knowledge: [labels, lengths]}
            - {name: lamp, decay: linear, steps: 2, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
        32:
          batch_size: 32
          server.clients_per_round: 1
          attacks:
            - {name: untangle, rounds: 10}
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
        - untangle
        - {name: dlg, decay: linear, knowledge: [labels, lengths]}
        - {name: tag, decay: linear, l1_by_layer: true, knowledge: [labels, lengths]}
        - {name: lamp, decay: linear, knowledge: [labels, lengths]}
published:
  source: Zhang et al., FedAttack, Tables 3 and 4
  rows:
    - {language: zh, task: TC, batch: 1, attack: dlg, rouge1: 54.51, rouge2: 2.27, rougeL: 20.73, nerr: 6.72}
    - {language: zh, task: TC, batch: 8, attack: dlg, rouge1: 27.10, rouge2: 0.38, rougeL: 11.51, nerr: 3.76}
    - {language: zh, task: TC, batch: 32, attack: dlg, rouge1: 17.30, rouge2: 0.09, rougeL: 8.37, nerr: 2.55}
    - {language: zh, task: TC, batch: 1, attack: tag, rouge1: 54.56, rouge2: 2.25, rougeL: 20.89, nerr: 6.17}
    - {language: zh, task: TC, batch: 8, attack: tag, rouge1: 27.04, rouge2: 0.38, rougeL: 11.59, nerr: 3.85}
    - {language: zh, task: TC, batch: 32, attack: tag, rouge1: 17.14, rouge2: 0.11, rougeL: 8.24, nerr: 2.41}
    - {language: zh, task: TC, batch: 1, attack: lamp, rouge1: 55.69, rouge2: 3.02, rougeL: 21.25, nerr: 6.67}
    - {language: zh, task: TC, batch: 8, attack: lamp, rouge1: 27.68, rouge2: 0.58, rougeL: 12.01, nerr: 3.64}
    - {language: zh, task: TC, batch: 32, attack: lamp, rouge1: 16.33, rouge2: 0.15, rougeL: 8.00, nerr: 1.90}
    - {language: zh, task: NER, batch: 1, attack: dlg, rouge1: 54.41, rouge2: 2.16, rougeL: 20.63, nerr: 6.48}
    - {language: zh, task: NER, batch: 8, attack: dlg, rouge1: 27.24, rouge2: 0.31, rougeL: 11.67, nerr: 3.64}
    - {language: zh, task: NER, batch: 32, attack: dlg, rouge1: 16.78, rouge2: 0.12, rougeL: 8.24, nerr: 2.41}
    - {language: zh, task: NER, batch: 1, attack: tag, rouge1: 54.43, rouge2: 2.35, rougeL: 20.72, nerr: 6.43}
    - {language: zh, task: NER, batch: 8, attack: tag, rouge1: 27.29, rouge2: 0.33, rougeL: 11.66, nerr: 3.42}
    - {language: zh, task: NER, batch: 32, attack: tag, rouge1: 16.79, rouge2: 0.13, rougeL: 8.27, nerr: 2.36}
    - {language: zh, task: NER, batch: 1, attack: lamp, rouge1: 55.04, rouge2: 2.98, rougeL: 21.20, nerr: 6.91}
    - {language: zh, task: NER, batch: 8, attack: lamp, rouge1: 27.88, rouge2: 0.64, rougeL: 12.19, nerr: 3.28}
    - {language: zh, task: NER, batch: 32, attack: lamp, rouge1: 17.03, rouge2: 0.19, rougeL: 8.62, nerr: 1.85}
    - {language: en, task: TC, batch: 1, attack: dlg, rouge1: 39.56, rouge2: 2.03, rougeL: 19.85, nerr: 14.05}
    - {language: en, task: TC, batch: 8, attack: dlg, rouge1: 20.79, rouge2: 0.39, rougeL: 11.27, nerr: 7.13}
    - {language: en, task: TC, batch: 32, attack: dlg, rouge1: 14.23, rouge2: 0.10, rougeL: 8.95, nerr: 4.46}
    - {language: en, task: TC, batch: 1, attack: tag, rouge1: 39.46, rouge2: 1.82, rougeL: 19.85, nerr: 13.76}
    - {language: en, task: TC, batch: 8, attack: tag, rouge1: 20.87, rouge2: 0.40, rougeL: 11.32, nerr: 7.10}
    - {language: en, task: TC, batch: 32, attack: tag, rouge1: 14.36, rouge2: 0.14, rougeL: 9.12, nerr: 4.31}
    - {language: en, task: TC, batch: 1, attack: lamp, rouge1: 39.14, rouge2: 2.18, rougeL: 19.85, nerr: 13.90}
    - {language: en, task: TC, batch: 8, attack: lamp, rouge1: 20.78, rouge2: 0.35, rougeL: 11.28, nerr: 7.18}
    - {language: en, task: TC, batch: 32, attack: lamp, rouge1: 14.41, rouge2: 0.12, rougeL: 8.85, nerr: 4.98}
    - {language: en, task: NER, batch: 1, attack: dlg, rouge1: 39.14, rouge2: 1.90, rougeL: 19.36, nerr: 13.60}
    - {language: en, task: NER, batch: 8, attack: dlg, rouge1: 20.94, rouge2: 0.23, rougeL: 11.19, nerr: 7.05}
    - {language: en, task: NER, batch: 32, attack: dlg, rouge1: 14.66, rouge2: 0.17, rougeL: 8.95, nerr: 4.21}
    - {language: en, task: NER, batch: 1, attack: tag, rouge1: 38.81, rouge2: 1.97, rougeL: 19.41, nerr: 14.13}
    - {language: en, task: NER, batch: 8, attack: tag, rouge1: 20.86, rouge2: 0.27, rougeL: 11.20, nerr: 6.93}
    - {language: en, task: NER, batch: 32, attack: tag, rouge1: 14.59, rouge2: 0.18, rougeL: 8.99, nerr: 4.23}
    - {language: en, task: NER, batch: 1, attack: lamp, rouge1: 38.76, rouge2: 2.16, rougeL: 19.52, nerr: 14.75}
    - {language: en, task: NER, batch: 8, attack: lamp, rouge1: 20.78, rouge2: 0.34, rougeL: 11.45, nerr: 6.93}
    - {language: en, task: NER, batch: 32, attack: lamp, rouge1: 14.14, rouge2: 0.09, rougeL: 8.40, nerr: 5.01}
