# A matched profile: a prompt is computed once, and layers are recomputed going backward.
recipe: rl
train: {schedule: prefix, rematerialize: true}
