"""The walk over every causal language model of the installed transformers, on tiny configs."""
