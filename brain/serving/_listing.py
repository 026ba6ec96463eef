"""`GET /runs`: a page of the runs that match a query, and how many need a person."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from brain._values.plain import to_plain
from brain.authoring import PatternResult
from brain.errors import ConfigError, StoreError, UnknownRunError
from brain.stores import Store, _attention, _inbox
from brain.stores._run_tables import Row
from brain.stores._store import check_status, info_of
from brain.stores._stored_run import NEEDS

_DEFAULT_PAGE, _LARGEST_PAGE = 50, 500
_FIELDS = ("status", "needs", "search", "order", "limit", "before", "after")


def listing(store: Store, query: Mapping[str, str]) -> dict[str, Any]:
    if not all(name in _FIELDS or name.startswith("tag.") for name in query):
        raise ConfigError(f"A query takes {', '.join(_FIELDS)} and tag.NAME.")
    limit, order = query.get("limit", str(_DEFAULT_PAGE)), query.get("order", "newest")
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= _LARGEST_PAGE):
        raise ConfigError(f"limit must be from 1 to {_LARGEST_PAGE}.")
    if order not in ("newest", "oldest") or ("before" if order == "oldest" else "after") in query:
        raise ConfigError("order is newest, which goes with before, or oldest, with after.")
    if query.get("needs", "any") not in ("any", *NEEDS):
        raise ConfigError(f"needs must be one of {', '.join(NEEDS)} and any.")
    check_status(query.get("status"))
    tags = {name[4:]: value for name, value in query.items() if name.startswith("tag.")}
    if len(tags) > 20:
        raise ConfigError("A query takes at most 20 tags.")
    words = query.get("search", "").casefold().split()
    _attention.sort_out(store._tables)
    runs = _runs(store, query, tags, _LARGEST_PAGE if words else int(limit))
    found = (run for run in runs if not words or _has_all(run, words))
    counts = _attention.counts(store._tables, tags)
    return {"runs": list(itertools.islice(found, int(limit))), "counts": counts}


def _runs(
    store: Store, query: Mapping[str, str], tags: dict[str, str], page: int
) -> Iterator[dict[str, Any]]:
    """They are read in pages, so that a long search holds up no run."""
    tables, last = store._tables, query.get("before", query.get("after"))
    beyond = None if last is None else store._row(last)
    options: Any = {"needs": query.get("needs"), "oldest_first": query.get("order") == "oldest"}
    while listed := tables.listed(query.get("status"), tags, page, beyond, **options):
        their_tags = tables.tags([row for row, _ in listed])
        for row, first_entry in listed:
            try:
                info = store._info(row, first_entry, their_tags[row.key])
            except UnknownRunError:
                continue  # it was deleted meanwhile
            except StoreError:  # one that is damaged must not hide the rest
                damaged = PatternResult(ok=False, stop_reason="error")
                info = info_of(row, "(This run cannot be read.)", damaged, their_tags[row.key])
            yield to_plain(info) | {"needs": row.needs, "decisions": _decisions(store, row)}
        if len(listed) < page:
            return
        beyond = listed[-1][0]


def _decisions(store: Store, row: Row) -> list[dict[str, Any]]:
    """Who has decided what on it, as far as its inbox tells, so that no journal is read."""
    found = []
    for letter in _inbox.letters(store._tables, row, 0) if row.mail else ():
        if letter.kind != "event":
            answer = (fields := letter.read()).get("answer")
            choice = answer.get("decision") if isinstance(answer, dict) else fields.get("action")
            found.append(to_plain({"decision": choice or "answer", "by": fields["by"]}))
    return found


def _has_all(run: dict[str, Any], words: list[str]) -> bool:
    """Whether each word is in its id, its task, its tags or its open questions."""
    texts = [run["id"], run["task"], *run["tags"].values()]
    for question in run["pending"]:
        texts += question["question"], json.dumps(question["draft"], ensure_ascii=False)
    text = "\n".join(texts).casefold()
    return all(word in text for word in words)
