# FedAvg with full fine-tuning. Put your own checkpoint under `model`, and your files under `clients`.
model: google-bert/bert-base-uncased
server: {strategy: fedavg}
training: {optimizer: adamw, lr: 5.0e-5, steps: 1}
batch_size: 2
rounds: 2
capture: {rounds: [2]}
