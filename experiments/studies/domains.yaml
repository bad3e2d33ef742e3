title: Leakage by domain
question: Do legal records give away more entities than resumes, and those more than medical ones?
config:
  dropout: false
  split: [1, 0, 0]
  server: {lr: 0}
  task: ner
  batch_size: 8
axes:
  language:
    zh: {language: zh}
    en: {language: en}
split_by: [client]
metrics: [rougeL, nerr, nerr_numeric, nerr_character]
plots: [{x: client, y: nerr}]
scales:
  smoke:
    reductions: >-
      A check that the study runs: a two-layer BERT, 12 tokens a record and two attack steps. Its scores mean nothing.
      That model reads most Chinese as [UNK].
    config:
      model: google/bert_uncased_L-2_H-128_A-2
      max_length: 12
      rounds: 1
      batch_size: 2
      attacks:
        - untangle
        - {name: lamp, decay: linear, steps: 2, init_draws: 1, move_candidates: 0, knowledge: [labels, lengths]}
  cpu:
    reductions: >-
      BERT-base, with records cut to 40 tokens and two batches a client. LAMP takes 2 of its 5,000 steps,
      and does not reorder.
    keep_captures: false
    config:
      max_length: 40
      rounds: 2
      capture: {rounds: [1, 2]}
      attacks:
        - untangle
        - {name: lamp, decay: linear, steps: 2, init_draws: 4, move_candidates: 0, knowledge: [labels, lengths]}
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
published:
  source: Zhang et al., FedAttack, Table 5
  rows:
    - {language: zh, client: medical, attack: lamp, nerr: 0.65}
    - {language: zh, client: legal, attack: lamp, nerr: 7.44}
    - {language: zh, client: resume, attack: lamp, nerr: 2.86}
    - {language: en, client: medical, attack: lamp, nerr: 2.32}
    - {language: en, client: legal, attack: lamp, nerr: 11.71}
    - {language: en, client: resume, attack: lamp, nerr: 5.67}
