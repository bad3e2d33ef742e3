# FedAvg as it is deployed: a local epoch of AdamW at batch 16, with LoRA. Without `model` it takes BERT-base,
# and about eight times as long.
model: sentence-transformers/all-MiniLM-L6-v2
server: {strategy: fedavg}
training: {optimizer: adamw, lr: 5.0e-4, epochs: 1}
defenses:
  - {name: lora, rank: 8, alpha: 16}
batch_size: 16
rounds: 2
