"""`seatrial predict`: a file in, and the same file with a model's answers out."""
