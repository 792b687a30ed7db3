"""Users' files, read, checked and staged for the workers."""
