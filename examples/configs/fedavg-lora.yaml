# FedAvg with LoRA. Round 1 hides the most, since B starts at zero, so a later one is captured.
server: {strategy: fedavg}
training: {optimizer: adamw, lr: 5.0e-4, steps: 1}
defenses:
  - {name: lora, rank: 8, alpha: 16}
batch_size: 2
rounds: 3
capture: {rounds: [3]}
