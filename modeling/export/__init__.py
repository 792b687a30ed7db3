"""Writes BF16 and FP4 model folders, and checks that they still hold the same model."""
