"""One retrieval inside a run, from an index or any function."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from brain._runtime.awaiting import resolved
from brain._runtime.effects import name_of, replay
from brain._runtime.telling import announce
from brain._runtime.work import Work, any_frame
from brain._values.checks import describe
from brain._values.plain import digest, snapshot
from brain._values.span import DONE
from brain.errors import WrongTypeError

_TEXT_KEYS = ("text", "content", "page_content")


def retrieve(retriever: Any, query: str, top_k: int = 5) -> list[dict[str, Any]]:
    """Look passages up, traced and never repeated on a resume.

    A retriever is an `Index`, `f(query)` or `f(query, top_k)`, giving strings, dicts or hits.
    Each comes back as a dict of `id`, `text`, `source`, `score` and `metadata`.

    >>> retrieve(lambda query: ["Paris is in France."], "Where is Paris?")[0]["text"]
    'Paris is in France.'
    """
    search, parent = search_function(retriever), any_frame()
    span = parent.next("retrieval", name_of(retriever), str.__str__(query))
    if span.state == DONE:
        return replay(span)  # type: ignore[no-any-return]
    with Work(parent, span) as frame:
        announce(frame)
        found = resolved(search(query, top_k))
        if isinstance(found, str | Mapping):
            found = [found] if found else []
        elif found is not None and not isinstance(found, Iterable):
            raise WrongTypeError(
                f"A retriever must give a list of passages, got {describe(found)}."
            )
        sources = [_source(hit) for hit in itertools.islice(() if found is None else found, top_k)]
        span.value = frame.run.record.storable(sources, "the retrieved passages")
        span.answer, span.ok = ", ".join(str(source["id"]) for source in sources), True
    return snapshot(span.value)  # type: ignore[no-any-return]


def search_function(retriever: Any) -> Callable[[str, int], Any]:
    """Any retriever as `f(query, top_k)`."""
    search = getattr(retriever, "search", retriever)
    if not callable(search):
        fix = (
            " For a folder, use Index() and its add_files(path)." if isinstance(search, str) else ""
        )
        raise WrongTypeError(
            f"A retriever is an Index or a function of the query, got {describe(retriever)}.{fix}"
        )
    try:
        parameters = inspect.signature(search).parameters
    except ValueError:
        return lambda query, top_k: search(query)
    named = parameters.get("top_k") or parameters.get("k")
    if named is not None and named.kind is not named.POSITIONAL_ONLY:
        return lambda query, top_k: search(query, **{named.name: top_k})
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return search if len(needed) > 1 else lambda query, top_k: search(query)


def _source(hit: Any) -> dict[str, Any]:
    given = {"text": hit} if isinstance(hit, str) else hit

    def field(name: str) -> Any:
        return given.get(name) if isinstance(given, Mapping) else getattr(given, name, None)

    text = next((field(key) for key in _TEXT_KEYS if isinstance(field(key), str)), None)
    if text is None:
        raise WrongTypeError(
            f"A retrieved passage must be text, or a dict or object with `text`, "
            f"got {describe(hit)}."
        )
    metadata = dict(field("metadata") or {})
    if isinstance(given, Mapping):
        known = (*_TEXT_KEYS, "id", "source", "score", "metadata")
        metadata |= {key: value for key, value in given.items() if key not in known}
    return {
        "id": digest(text)[:8] if field("id") is None else field("id"),
        "text": text,
        "source": field("source") or metadata.get("source"),
        "score": None if field("score") is None else float(field("score")),
        "metadata": metadata,
    }
