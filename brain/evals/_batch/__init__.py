"""Running a pattern on many tasks, and finding the stored runs of an earlier batch."""
