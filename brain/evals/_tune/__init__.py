"""Searching for the composition that is worth its cost."""
