"""Retrieval: an index of your documents, searched by their words and their meaning."""

from brain.retrieval._hit import Hit
from brain.retrieval._index import Index

__all__ = ["Hit", "Index"]
