"""Trains a model with any recipe, on Ray Train."""
