"""Holds a loaded model, and batches or streams its requests."""
