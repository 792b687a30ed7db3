"""Stress checks: the locustfile, its runner and the latency report."""
