"""Ranking an agent's own texts, such as its examples or its tools, as an `Index` does."""

from __future__ import annotations

import functools
import threading

from brain.retrieval import Index

_building = threading.Lock()


def best_matches(texts: tuple[str, ...], query: str, most: int) -> list[int]:
    """The places of the texts that match the query best, best first."""
    with _building:
        index = _index_of(texts)
    found = (int(hit.id) for hit in index.search(query, 8 * most))  # long ones hit many times
    return list(dict.fromkeys(found))[:most]


@functools.lru_cache(128)  # not on the pattern, so that its copies share one and pickles have none
def _index_of(texts: tuple[str, ...]) -> Index:
    index = Index()
    for place, text in enumerate(texts):
        index.add(text, id=str(place))
    return index
