"""`GET /runs`: a page of the runs that match a query, and how many need a person."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from brain._values.plain import to_plain
from brain.authoring import PatternResult
from brain.errors import ConfigError, StoreError, UnknownRunError
from brain.stores import Store, _attention, _inbox
from brain.stores._needs import NEEDS
from brain.stores._run_tables import Row
from brain.stores._store import check_status, info_of

_DEFAULT_PAGE, _LARGEST_PAGE = 50, 500
_MOST_TAGS = 20
_FIELDS = ("status", "needs", "search", "order", "limit", "before", "after")
Json = dict[str, Any]


class Listing:
    """Lists the runs of one store."""

    def __init__(self, store: Store) -> None:
        self._store, self._tables = store, store._tables
        # Each open page asks every few seconds, and a waiting run's whole journal must be read.
        self._described_once = functools.lru_cache(2 * _LARGEST_PAGE)(self._described)

    def page(self, query: Mapping[str, str]) -> Json:
        limit, tags = _checked(query)
        words = query.get("search", "").casefold().split()
        _attention.sort_out(self._tables)
        runs = self._runs(query, tags, max(limit, _DEFAULT_PAGE) if words else limit)
        found = (run for run in runs if not words or _has_all(run, words))
        counts = _attention.counts(self._tables, tags)
        return {"runs": list(itertools.islice(found, limit)), "counts": counts}

    def _runs(self, query: Mapping[str, str], tags: dict[str, str], page: int) -> Iterator[Json]:
        """They are read in pages, so that a long search holds up no run."""
        last = query.get("before", query.get("after"))
        beyond = None if last is None else self._store._row(last)
        options: Any = {"needs": query.get("needs"), "oldest_first": query.get("order") == "oldest"}
        while listed := self._tables.listed(query.get("status"), tags, page, beyond, **options):
            their_tags = self._tables.tags([row for row, _ in listed])
            for row, first_entry in listed:
                is_waiting = row.status == "suspended" and not row.owner
                try:  # the row of a run that rests changes with all that is sent to it
                    run = (
                        self._described_once(row)
                        if is_waiting
                        else self._described(row, first_entry)
                    )
                except UnknownRunError:
                    continue  # it was deleted meanwhile
                except StoreError:  # one that is damaged must not hide the rest
                    info = info_of(row, "(This run cannot be read.)", PatternResult(ok=False), {})
                    run = to_plain(info) | {"decisions": []}
                yield run | {"tags": their_tags[row.key], "needs": row.needs}
            if len(listed) < page:
                return
            beyond = listed[-1][0]

    def _described(self, row: Row, first_entry: str = "") -> Json:
        """Its decisions are those in its inbox, so that no journal is read for them."""
        sent = _inbox.letters(self._tables, row, 0) if row.mail else []
        decisions = [_decision(letter.read()) for letter in sent if letter.kind != "event"]
        info = self._store._info(row, first_entry, {})
        return {**to_plain(info), "decisions": [each for each in decisions if each]}


def _checked(query: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """The limit and the tags of a query."""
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
    if len(tags) > _MOST_TAGS:
        raise ConfigError(f"A query takes at most {_MOST_TAGS} tags.")
    return int(limit), tags


def _decision(letter: Json) -> Json | None:
    if letter.get("expired"):
        return {"decision": "expired", "by": None}
    answer = letter.get("answer")
    choice = answer.get("decision") if isinstance(answer, dict) else letter.get("action")
    if choice == "undelivered":
        return None
    return {"decision": str(choice or "answer"), "by": letter["by"]}


def _has_all(run: Json, words: list[str]) -> bool:
    """Whether each word is in its id, its task, its tags or its open questions."""
    texts = [run["id"], run["task"], *map("=".join, run["tags"].items())]
    for question in run["pending"]:
        texts += question["question"], json.dumps(question["draft"], ensure_ascii=False)
    text = "\n".join(texts).casefold()
    return all(word in text for word in words)
