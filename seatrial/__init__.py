"""Seatrial's entry point. The other packages have plain names, which a user's files may have too."""
