# Learns the FP4 codes of a decision model against its own answers. Without data.train it uses the folder's requests.
recipe: distil-decision
model: {full: true}
train: {steps: 48, batch_size: 16, lr: 0.012, warmup: 0.05, weight_decay: 0, patience: 1000}
