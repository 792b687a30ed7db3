# LoRA and the joint head on a table or on labelled requests. Without data.train it uses the sample tickets.
recipe: decision
model:
  head: joint
