# The loss and schedule of a full-size run: each group warms up over 100 steps, and the blocks first wait for 100.
recipe: fusion
model: {base: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
image: {size: 480, steps: 32, guidance: 5.0}
fusion: {blocks: 2}
train: {steps: 2000, batch_size: 8, micro_batch_size: 1, head_lr: 1.0e-4, lr: 1.0e-5, warmup: 0.05, delay: 0.05}
