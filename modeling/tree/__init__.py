"""The prefix tree: how token paths are packed, cached and run through a decoder."""
