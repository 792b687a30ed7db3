"""The prefix tree: how token paths are packed, cached and attended to."""
