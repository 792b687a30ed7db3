# A matched profile: a prompt is computed once.
recipe: rl
train: {schedule: prefix, rematerialize: false}
