"""Running one pattern over many tasks, and finding the stored runs of an earlier batch."""
