# A model that is private and useful: the built-in clients train a head on a frozen MiniLM, each at epsilon 3.
model: sentence-transformers/all-MiniLM-L6-v2
defenses:
  - {name: private_head, target_epsilon: 3}
