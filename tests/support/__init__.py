"""Tiny models, real servers and the command line, for the tests to use."""
