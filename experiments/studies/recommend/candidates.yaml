# What `fedsim recommend` tries. Keep them few: choosing among them on private data is outside the guarantee.
# The last defense gets the `target_epsilon` that the risk limit allows, and `config` replaces keys of the job's.
candidates:
  - defenses: [private_head]
    config: {upload: weights, server.strategy: fedavg}
  # The best recipe of docs/results/dp-sgd.md, with the tighter accountant.
  - defenses: [{name: lora, freeze_a: true}, {name: dp_sgd, accountant: prv}]
    config: {upload: gradients, server.strategy: fedsgd, server.lr: 0.05}
    epochs: 2
