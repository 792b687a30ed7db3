# A flow-matching teacher. Without data.train it learns scikit-learn's digits, from random weights.
recipe: flow
model: {base: "seatrial:tiny-wan", full: true}
train: {steps: 600, batch_size: 64, lr: 2.0e-3, warmup: 0.05, checkpoint_every: 200}
