"""Measures a saved model, with a file for each kind."""
