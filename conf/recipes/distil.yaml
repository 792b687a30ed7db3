# Learns the FP4 codes of model.base against its own next tokens, on text that it writes itself.
recipe: distil
model: {full: true}
data: {holdout: 0.2}
train: {steps: 7, batch_size: 8, lr: 0.012, warmup: 0.05, weight_decay: 0, patience: 1000}
