"""The revisions of the registry's tables, one in each file."""
