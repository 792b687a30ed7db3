"""Opens a model folder, and checks where it came from and what it holds."""
