# fedsim format 3
model: /project/model
head: keep
offline: false
task: classification
language: en
clients:
  a:
    path: /project/a.jsonl
labels: null
label_map: {}
split:
- 4.0
- 1.0
- 1.0
rounds: 1
evaluate_every: null
batch_size: 2
max_length: 8
dropout: false
upload: gradients
server:
  strategy: fedsgd
  optimizer: adam
  lr: null
  proximal_mu: 0.01
  central_dp: null
  clients_per_round: null
  min_clients: null
  timeout: null
training:
  optimizer: sgd
  lr: 0.01
  steps: 1
  epochs: null
seed: 0
private_seed: 0
privacy_ledger: /project/run-ledger
gradient_canaries: 100
device: auto
runtime: simulation
ray:
  address: null
  attack_workers: null
defenses:
- name: dp_sgd
  noise_multiplier: 0.5
  target_epsilon: null
  max_grad_norm: 1.0
  delta: null
  max_epsilon: null
  accountant: rdp
capture:
  rounds:
  - 1
attacks:
- name: token_set
- name: untangle
- name: confirm
  when: needed
control: true
baseline: false
bounds: null
