# DP-SGD on every client, with noise set for epsilon 8 over all rounds.
defenses:
  - {name: dp_sgd, target_epsilon: 8, max_grad_norm: 1}
batch_size: 4
rounds: 2
