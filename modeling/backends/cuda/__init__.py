"""The GPU backend: Triton kernels and CUDA graphs. ROCm builds of torch take it too."""
