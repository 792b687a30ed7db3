# LoRA and a scalar head that ranks replies. Without data.train it uses the sample pairs.
recipe: reward
train: {lr: 1.0e-3}
