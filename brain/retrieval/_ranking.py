"""Ranking passages: by their words, by their meaning, and fairly among documents."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from itertools import islice
from sqlite3 import Connection

from brain.retrieval._metadata import Filter
from brain.retrieval._terms import is_fragment, query_terms
from brain.retrieval._vectors import Similarities

_POOL = 50  # candidates beyond those asked for, from each ranking
_MANY = 10  # documents
_FEW_TERMS, _MOST_TERMS = 16, 300
_STRESS = 5  # the most times that a word counts, if the query repeats it
_WORDS = 1.5  # the weight of words beside meaning, where a passage has all those of the query
# What a document's best passage keeps of its score, then its second, and so on.
_REPEATS = (1.0, 0.9, 0.75, 0.55, 0.4)


def rank(
    db: Connection, query: str, near: Similarities | None, where: Filter, top_k: int
) -> list[tuple[int, float]]:
    """The best passages' keys and scores."""
    terms, k1 = query_terms(query), _k1(query)
    sought = _worth_seeking(db, list(terms))
    again = [term for term in sought for _ in range(1, min(terms[term], _STRESS))]
    match = " OR ".join(f'"{term}"' for term in sought + again[:_MOST_TERMS])
    size = min(top_k, 2**40) + _POOL
    words: dict[int, float] = {}
    meaning: dict[int, float] = {}
    documents: dict[int, int] = {}
    # A few long documents may fill the pool. Then look again, past them.
    for _ in range(min(top_k, len(_REPEATS))):
        seen = set(documents.values())
        by_words = _by_words(db, match, k1, where, seen, size) if match else {}
        by_meaning = _by_meaning(db, near, seen, size) if near else {}
        words |= by_words
        meaning |= by_meaning
        documents |= {key: _document(db, key) for key in by_words | by_meaning}
        if max(len(by_words), len(by_meaning)) < size or len(set(documents.values())) >= top_k:
            break
    if not near or not meaning:
        return _spread(words, documents)[:top_k]
    # Some models find all texts similar, so the worst match of many serves as the zero.
    chance = min(meaning.values()) if len({documents[key] for key in meaning}) >= _MANY else 0.0
    meaning = {key: max(near.of(key) - chance, 0.0) for key in documents}
    weight = _WORDS * _coverage(db, list(terms), words)
    return _spread(_fused(words, weight, meaning), documents)[:top_k]


def _k1(query: str) -> float:
    """BM25's k1, within its usual range. The higher, the more a word's repeats in a passage count.

    A short question needs each of its words. A long one has a subject, which a good match repeats.
    """
    return min(max(len(query.split()) / 10, 1.2), 2.0)


def _worth_seeking(db: Connection, terms: list[str]) -> list[str]:
    """Each term costs time on every match. So of many, keep the rarest that occur at all."""
    if len(terms) <= _FEW_TERMS:
        return terms
    enough = 1 if len(terms) <= _MOST_TERMS else 200
    query = "SELECT count(*) FROM (SELECT 1 FROM words(?) LIMIT ?)"
    counts = {term: db.execute(query, (f'"{term}"', enough)).fetchone()[0] for term in terms}
    return sorted(filter(counts.get, terms), key=counts.__getitem__)[:_MOST_TERMS]


def _passages_of(documents: Collection[int]) -> str:
    return f"SELECT key FROM passages WHERE document IN ({', '.join(map(str, documents))})"


def _by_words(
    db: Connection, match: str, k1: float, where: Filter, without: Collection[int], size: int
) -> dict[int, float]:
    # The "+" stops SQLite from running the whole match again for each allowed row.
    allowed = where.allows("+words.rowid")
    if without:
        allowed += f" AND +words.rowid NOT IN ({_passages_of(without)})"
    score = f"-bm25(words, {1.2 / k1})"  # FTS5's k1 is 1.2, and a column's weight divides it
    query = f"SELECT rowid, {score} AS s FROM words(?) WHERE {allowed} ORDER BY s DESC LIMIT ?"
    return dict(db.execute(query, (match, size)))


def _by_meaning(
    db: Connection, near: Similarities, without: Collection[int], size: int
) -> dict[int, float]:
    skipped = {key for (key,) in db.execute(_passages_of(without))}
    keys = (key for key in near.best(size + len(skipped)) if key not in skipped)
    return {key: near.of(key) for key in islice(keys, size) if near.of(key) > 0}


def _document(db: Connection, passage: int) -> int:
    return int(db.execute("SELECT document FROM passages WHERE key = ?", (passage,)).fetchone()[0])


def _coverage(db: Connection, terms: list[str], words: dict[int, float]) -> float:
    """The share of the query's terms in its best match. One chance word earns little trust."""
    if not words:
        return 0.0
    best, terms = max(words, key=words.__getitem__), terms[:_MOST_TERMS]
    query = "SELECT count(*) FROM words(?) WHERE rowid = ?"
    found = {term for term in terms if db.execute(query, (f'"{term}"', best)).fetchone()[0]}
    return len(found) / max(1, sum(term in found or not is_fragment(term) for term in terms))


def _fused(words: dict[int, float], weight: float, meaning: dict[int, float]) -> dict[int, float]:
    """A weighted mean of both scores, each scaled so that its best is 1.

    Unlike a fusion of ranks, this lets a clear winner of one ranking beat the other's guesses.
    """
    best, nearest = max(words.values(), default=1.0), max(meaning.values())
    return {
        key: (weight * words.get(key, 0.0) / best + (near / nearest if nearest else 1.0))
        / (weight + 1)
        for key, near in meaning.items()
    }


def _spread(scores: dict[int, float], documents: dict[int, int]) -> list[tuple[int, float]]:
    """Best first, with each further passage of a document counting for less."""
    taken: Counter[int] = Counter()
    spread = []
    for key in sorted(scores, key=lambda key: (-scores[key], key)):
        spread.append((key, scores[key] * _REPEATS[min(taken[documents[key]], len(_REPEATS) - 1)]))
        taken[documents[key]] += 1
    return sorted(spread, key=lambda pair: -pair[1])
