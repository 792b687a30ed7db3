"""Chat models: rendering, generation and the reward models that rank replies."""
