recipe: parity
train: {steps: 40, batch_size: 16, lr: 1.0e-2}
