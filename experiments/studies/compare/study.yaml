# What `fedsim compare` sets a defense against. A job's config replaces `config`.
title: A defense beside the shipped ones
question: At equal utility, which defense gives away least over the whole training?
reductions: A two-layer BERT and one client, with synthetic records of 16 tokens and no dropout. All share one learning rate.
config:
  model: google/bert_uncased_L-2_H-128_A-2
  clients: {medical: "builtin:medical"}
  task: ner
  max_length: 16
  batch_size: 8
  rounds: 16
  dropout: false
  server.lr: 2.0e-3
  # LoRA's first round shows less than the others.
  capture.rounds: [2]
  attacks: [token_set, untangle, confirm]
defenses: [noise, prune, dp_sgd]
sweep: 3
# From a setting that costs little utility to one that costs nearly all.
ranges: {noise: [1.0e-4, 5.0e-3], prune: [0.2, 0.9], dp_sgd: [1.0e-3, 5.0e-2]}
seeds: [0, 1, 2]
metrics: [rougeL, token_recovery, auc, tpr_at_1pct_fpr]
plots: [{x: utility, y: auc}, {x: utility, y: rougeL}]
keep_captures: false
