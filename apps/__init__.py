"""Entry points: the command line and the embedded cluster."""
