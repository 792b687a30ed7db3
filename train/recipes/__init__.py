"""The recipes. Each gives the loop its data, its trainable parameters and its loss."""
