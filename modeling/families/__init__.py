"""What Seatrial can do with each transformers architecture."""
