"""Starts the loop on Ray Train, follows it and checks what it left."""
