"""A hash of a pattern and its code, by which stored batches and set-aside runs are found."""
