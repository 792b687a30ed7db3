"""BF16 beside FP4 on the same inputs. It needs only the tensor libraries."""
