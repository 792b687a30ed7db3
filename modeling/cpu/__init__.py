"""What a decoder does between its products, as compiled kernels."""
