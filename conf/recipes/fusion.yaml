# A predictor for three steps of every four. Without model.base, the flow recipe first trains a teacher.
recipe: fusion
model: {base: "recipe:flow"}
train: {steps: 600, batch_size: 16, head_lr: 5.0e-3, lr: 5.0e-3, warmup: 0.05, delay: 0.05, checkpoint_every: 200}
