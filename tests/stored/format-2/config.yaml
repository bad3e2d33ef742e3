# fedsim format 2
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
  timeout: null
training:
  optimizer: sgd
  lr: 0.01
  steps: 1
  epochs: null
seed: 0
private_seed: 0
privacy_ledger: null
gradient_canaries: true
device: auto
runtime: simulation
ray:
  address: null
  attack_workers: null
defenses:
- name: clip
  max_norm: 1.0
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
