"""The entry points: the command line and the embedded cluster."""
