# LoRA from chosen and rejected replies. Without data.train it uses the sample pairs.
recipe: dpo
train: {lr: 2.0e-4}
