"""The recipes that distil a model into its own FP4 form."""
