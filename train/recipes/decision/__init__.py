"""The recipe for decision models, and the figures of their quality."""
