"""A run's plan, its folder, its records and their audit."""
