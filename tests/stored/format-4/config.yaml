# fedsim format 4
model: /project/model
head: keep
offline: false
task: classification
language: en
clients:
  a:
    path: /project/a.jsonl
    person: patient
  b:
    path: /project/b.jsonl
    person: patient
labels: null
label_map: {}
split:
- 5.0
- 2.0
- 2.0
rounds: 4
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
  noise_multiplier: 3.0
  target_epsilon: null
  max_grad_norm: 1.0
  delta: null
  max_epsilon: null
  accountant: rdp
  physical_batch_size: null
capture:
  rounds: first
attacks:
- name: token_set
  when: needed
- name: untangle
  when: needed
- name: confirm
  when: needed
observers:
- server
- client
- released
control: true
risk_limit: 10.0
baseline: false
bounds: null
