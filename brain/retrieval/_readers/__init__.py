"""Readers: one module per file type, each turning a file into blocks."""
