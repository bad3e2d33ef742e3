title: What token_set gains by allowing for pruning and noise
question: How far does a non-adaptive attack understate the leak? docs/defenses.md has the command.
config:
  task: ner
  batch_size: 4
  split: [1, 0, 0]
  server.lr: 0
  rounds: 2
  capture.rounds: [1, 2]
  attacks: [token_set, {name: token_set, adaptive: false}]
defenses: [{name: prune, ratio: 0.9}, {name: noise, sigma: 1.0e-6}]
metrics: [token_recovery, token_precision]
keep_captures: false
