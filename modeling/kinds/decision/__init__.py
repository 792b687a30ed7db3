"""Decision models: a state and typed questions in, a probability for each answer out."""
