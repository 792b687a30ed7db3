# LoRA on the assistant's turns of conversations. Without data.train it uses the sample replies to tickets.
recipe: sft
train: {lr: 1.0e-3}
