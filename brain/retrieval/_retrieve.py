"""`retrieve`: one lookup in an index or any other retriever, as a recorded step of a run.

A `where` filter may be what keeps tenants apart. So if it cannot be applied, nothing is searched.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from brain._runtime.deliveries import NO_TURNS
from brain._runtime.effects import replay
from brain._runtime.events import announce
from brain._runtime.threads import resolved
from brain._runtime.work import Work, any_frame
from brain._values.checks import function, instance, iterable, name_of, wrong_type
from brain._values.plain import digest, snapshot
from brain._values.span import DONE
from brain.errors import ConfigError
from brain.retrieval._results import is_fact

Where = Mapping[str, Any] | Callable[[Any], Any]
Rerank = Callable[[str, list[str]], Any]

_SPARE = 25  # how many passages beyond `top_k` a reranker chooses from
_TEXT_KEYS = ("text", "content", "page_content")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def retrieve(
    retriever: Any,
    query: str,
    top_k: int = 5,
    *,
    where: Where | None = None,
    rerank: Rerank | None = None,
) -> list[dict[str, Any]]:
    """Look passages up, traced and never repeated on a resume.

    A retriever is an `Index`, `f(query)` or `f(query, top_k)`, giving strings, dicts or hits.
    Each comes back as a dict of `id`, `text`, `source`, `score` and `metadata`.
    `where` is a dict, or a function of the run's context that gives one. It goes to the
    retriever's parameter of that name. `rerank` is as for `Index.search`. Its model calls count
    towards the run's budget, and a resume does not repeat them.

    >>> retrieve(lambda query: ["Paris is in France."], "Where is Paris?")[0]["text"]
    'Paris is in France.'
    """
    search, parent = search_function(retriever, where), any_frame()
    only = {} if where is None else {"where": _filter_for(where, parent.scope.context)}
    wanted = pool_size(top_k, rerank)
    # The record gets only a hash of the filter, since no store may see the context.
    hashed = digest(only) if only else None
    span = parent.next("retrieval", name_of(retriever), str.__str__(query))
    if span._state == DONE:
        if span._notes.where != hashed:
            raise ConfigError(
                "This run found its passages with another `where`. Resume it with the context "
                "that it had, or start a new run."
            )
        return replay(parent, span)  # type: ignore[no-any-return]
    with Work(parent, span) as frame:
        span._note(where=hashed)
        announce(frame)
        found = resolved(search(query, wanted, **only))
        if isinstance(found, str | Mapping):
            found = [found] if found else []
        elif found is not None and not isinstance(found, Iterable):
            raise wrong_type("A retriever must give a list of passages", found)
        sources = [_source(hit) for hit in itertools.islice(() if found is None else found, wanted)]
        if hasattr(retriever, "search") and "namespace" not in only.get("where", ()):
            sources = [
                each for each in sources if not is_fact(each["id"], each["text"], each["metadata"])
            ]
        if rerank is not None:
            frame.delivery = NO_TURNS  # an agent that rates passages is no part of a chat
            best = reranked(rerank, query, sources)[:top_k]
            sources = [sources[place] | {"score": score} for place, score in best]
        span._returned = frame.run.record.storable(sources, "the retrieved passages")
        span.answer, span.ok = ", ".join(str(source["id"]) for source in sources), True
    return snapshot(span._returned)  # type: ignore[no-any-return]


def pool_size(top_k: int, rerank: Rerank | None) -> int:
    """How many passages to look up. It refuses a `rerank` that cannot be called as one."""
    return top_k if function("rerank", rerank, "query", "passages") is None else top_k + _SPARE


def reranked(rerank: Rerank, query: str, hits: list[Any]) -> list[tuple[int, float]]:
    """Each hit's place and the score that `rerank` gives it, best first. Ties keep their order."""
    given = resolved(rerank(query, [with_subject(hit) for hit in hits])) if hits else []
    rule = "rerank must give a number for each passage, in their order"
    scores = list(iterable(rule, given, str | bytes | Mapping | set))
    if len(scores) != len(hits):
        raise ConfigError(f"{rule}, but gave {len(scores)} for {len(hits)}.")
    for score in scores:
        is_row = getattr(score, "ndim", 0) > 0
        if is_row or isinstance(score, str) or not hasattr(score, "__float__"):
            raise wrong_type(rule, score)
        if not math.isfinite(score):
            raise ConfigError(f"{rule}, got {score}. Give a low score to one that does not fit.")
    return sorted(enumerate(map(float, scores)), key=lambda pair: -pair[1])


def with_subject(hit: Any) -> str:
    """A passage's text after its title and headings, which often alone name its subject."""
    source = _source(hit)
    about = source["metadata"]
    heading = about.get("heading_path") or about.get("heading") or about.get("sheet")
    above = dict.fromkeys(str(name) for name in (about.get("title"), heading) if name)
    return "\n".join([*above, source["text"]])


def _filter_for(where: Where, context: Any) -> dict[str, Any]:
    """The filter for this run: `where` itself, or what it gives for the run's context."""
    if callable(where):
        if context is None:
            raise ConfigError(
                "where is a function of the run's context, but this run has none, so nothing was "
                "searched. Use Runner(pattern).run(task, context=...)."
            )
        where = resolved(where(context))
    instance("The where function must give a dict", where, Mapping, "Nothing was searched.")
    return snapshot(dict(where))  # type: ignore[no-any-return]


def search_function(retriever: Any, where: Where | None = None) -> Callable[..., Any]:
    """Any retriever as `f(query, top_k)`, which also takes `where=` if there is to be one."""
    search = getattr(retriever, "search", retriever)
    if not callable(search):
        fix = "For a folder, use Index() and its add_files(path)." * isinstance(search, str)
        raise wrong_type("A retriever is an Index or a function of the query", retriever, fix)
    try:
        parameters = dict(inspect.signature(search).parameters)
    except ValueError:
        parameters = {}
    if where is not None:
        _check_filter(where, search, parameters.pop("where", None))
    named = parameters.get("top_k") or parameters.get("k")
    if named is not None and named.kind is not named.POSITIONAL_ONLY:
        return lambda query, top_k, **only: search(query, **{named.name: top_k}, **only)
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return search if len(needed) > 1 else lambda query, top_k, **only: search(query, **only)


def _check_filter(where: Where, search: Any, parameter: inspect.Parameter | None) -> None:
    """Raise unless the retriever has a parameter called `where`.

    `**kwargs` is not enough, since such a function could ignore the filter in silence.
    """
    if callable(where):
        function("where", where, "context")
    elif not isinstance(where, Mapping):
        raise wrong_type("where must be a dict, or a function of the run's context", where)
    if parameter is None or parameter.kind not in _BY_NAME:
        raise ConfigError(
            f"The retriever {name_of(search)} cannot take a filter. Use an Index, or give the "
            "function a parameter for it, as in search(query, top_k, where)."
        )
    if isinstance(search, functools.partial) and search.keywords.get("where"):
        raise ConfigError("The retriever has its own where, which this would replace. Give one.")


def _source(hit: Any) -> dict[str, Any]:
    """One passage, in whatever form a retriever gave it, as the dict that `retrieve` gives."""
    given = {"text": hit} if isinstance(hit, str) else hit

    def field(name: str) -> Any:
        return given.get(name) if isinstance(given, Mapping) else getattr(given, name, None)

    text = next((field(key) for key in _TEXT_KEYS if isinstance(field(key), str)), None)
    if text is None:
        raise wrong_type("A retrieved passage must be text, or a dict or object with `text`", hit)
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
