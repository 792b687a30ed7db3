"""The CPU backend: kernels compiled for this processor, over FP32 activations."""
