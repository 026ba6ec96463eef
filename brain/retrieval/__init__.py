"""Retrieval: an index of your documents, searched by their words and their meaning."""

from brain.retrieval._index import Index
from brain.retrieval._results import FileReport, Hit
from brain.retrieval._retrieve import retrieve
from brain.retrieval._search import STOP_WORDS

__all__ = ["STOP_WORDS", "FileReport", "Hit", "Index", "retrieve"]
