title: The tensor attack and the lower bound
question: >-
  On a two-layer network, how do the attack's error and the Cramér-Rao bound scale with the width, the
  dimension, the batch and each defense's strength?
experiment: experiments.studies.two_layer:TwoLayer
settings:
  activations: [relu, leaky_relu, gelu, elu, sigmoid, tanh, linear, quadratic]
  sweeps:
    width: [4000, 16000, 64000]
    dimension: [8, 16, 32, 64]
    batch: [1, 2, 4, 8]
    noise: [1, 10, 100, 1000]
    clip: [3, 10, 30, 100]
    dropout: [1, 2, 4, 8]
    pruning: [1, 4, 16, 64]
    steps: [1, 2, 4]
scales:
  smoke:
    reductions: A check that the study runs, with one trial on narrow networks.
    settings:
      trials: 1
      width: 2000
      activations: [tanh, linear]
      sweeps:
        width: [1000, 4000]
        clip: [3, 30]
        dropout: [1, 4]
        pruning: [1, 4]
        steps: [1, 2]
  cpu:
    reductions: 20 trials a setting.
  paper:
    reductions: None.
    settings: {trials: 200}
