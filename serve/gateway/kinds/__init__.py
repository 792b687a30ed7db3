"""The HTTP requests and replies of each kind of model."""
