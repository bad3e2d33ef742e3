# A language model with LoRA of rank 32, as in FlowerTune. Put your own file in place of the built-in notes.
model: HuggingFaceTB/SmolLM2-135M
task: causal_lm
clients: {clinic: "builtin:medical"}
rounds: 1
batch_size: 16
max_length: 48
long_text: truncate
upload: weights
training: {optimizer: adamw, lr: 5e-4, steps: 10}
defenses: [{name: lora, rank: 32, alpha: 64}]
