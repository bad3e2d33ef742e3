# DP-SGD on every client, with noise set for epsilon 8 over all rounds.
defenses:
  - {name: dp_sgd, target_epsilon: 8, delta: 1.0e-5, max_grad_norm: 1}
# Epsilon holds only while the noise is secret.
private_seed: random
batch_size: 4
rounds: 2
