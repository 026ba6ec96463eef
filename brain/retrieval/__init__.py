"""Retrieval: an index of your documents, searched by their words and their meaning."""

from typing import TYPE_CHECKING

from brain import _lazy
from brain.retrieval._index import Index
from brain.retrieval._results import FileReport, Hit
from brain.retrieval._retrieve import retrieve

if TYPE_CHECKING:
    from brain.retrieval._search import STOP_WORDS
else:  # a retriever of your own needs none of our search
    __getattr__, __dir__ = _lazy(__name__, {"._search": "STOP_WORDS"})

__all__ = ["STOP_WORDS", "FileReport", "Hit", "Index", "retrieve"]
