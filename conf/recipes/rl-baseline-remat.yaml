# A matched profile: each reply computes its own prompt, and layers are recomputed going backward.
recipe: rl
train: {schedule: plain, rematerialize: true}
