"""Opt-in inference paths for GPUs."""
