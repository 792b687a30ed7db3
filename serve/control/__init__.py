"""Takes submissions through the pipeline, and makes Ray Serve match the registry."""
