"""Matrix kernels for CPUs, compiled in the running process for its own processor."""
