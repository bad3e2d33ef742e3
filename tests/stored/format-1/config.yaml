# fedsim format 1
model: /project/model
task: classification
language: en
clients:
  a:
    path: /project/a.jsonl
split:
- 4.0
- 1.0
- 1.0
rounds: 1
evaluate_every: null
batch_size: 1
max_length: 8
dropout: false
upload: gradients
server:
  strategy: fedsgd
  optimizer: adam
  lr: null
  proximal_mu: 0.01
  central_dp: null
training:
  optimizer: sgd
  lr: 0.01
  steps: 1
  epochs: null
seed: 0
private_seed: 0
privacy_ledger: null
device: auto
runtime: simulation
defenses:
- name: clip
  max_norm: 1.0
capture:
  rounds:
  - 1
attacks:
- name: token_set
- name: untangle
