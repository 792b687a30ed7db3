# A matched profile: each reply computes its own prompt.
recipe: rl
train: {schedule: plain, rematerialize: false}
