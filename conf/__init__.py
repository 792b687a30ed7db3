"""Settings, shipped recipes and sample data."""
