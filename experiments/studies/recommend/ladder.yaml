# What `fedsim recommend` tries, beside the config's own plug-ins. `values` are those of the last defense's
# `option`, weakest first. The search for a learning rate starts at `lr_factor` times the config's.
rungs:
  - {defenses: [dp_sgd], option: target_epsilon, values: [100, 8, 1], lr_factor: 3}
  - {defenses: [lora, dp_sgd], option: target_epsilon, values: [100, 8, 1], lr_factor: 30}
  - {defenses: [noise], option: sigma, values: [1.0e-4, 1.0e-3, 1.0e-2, 1.0e-1, 1.0]}
  - {defenses: [lora], option: rank, values: [8, 1], lr_factor: 10}
  - {defenses: [prune], option: ratio, values: [0.99, 0.9999], lr_factor: 3}
