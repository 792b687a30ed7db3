"""Replicas that relay to vLLM, which they run as a child process."""
