"""The one HTTP entrance: inference, votes, administration, metrics and the page."""
