"""The one training loop, which runs on every worker."""
