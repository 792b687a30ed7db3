"""Settings, the tables of kinds and recipes, and sample data."""
