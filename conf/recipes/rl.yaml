# GRPO, or RLTT for a looped model. Without data.train it uses the sample questions about numbers.
recipe: rl
train: {lr: 5.0e-4, weight_decay: 0.0, eval_every: 5, checkpoint_every: 10}
rl: {max_tokens: 16}
