"""Finds the Ray cluster for a command, and runs the embedded one."""
