"""Loads a transformers model onto a backend, and runs token paths through it."""
