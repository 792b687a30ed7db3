"""NVFP4: the format, the quantiser, the kernels and the swap of Linear modules."""
