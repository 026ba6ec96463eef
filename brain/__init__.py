"""Compose LLM agent patterns in plain Python. Start at `brain.patterns`."""

__version__ = "0.2.0"
