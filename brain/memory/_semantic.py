"""Facts that are found again by their words or meaning."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol, Self, runtime_checkable

from brain._runtime.attempt import using_store
from brain._values import checks
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval import Hit, Index
from brain.tools import Tool


@runtime_checkable
class _Searchable(Protocol):
    def add(self, text: str, *, id: str, metadata: dict[str, Any]) -> object: ...

    def search(self, query: str, top_k: int, *, where: dict[str, Any]) -> list[Hit]: ...


class SemanticMemory(Remembered):
    """Short texts in separate namespaces, such as one for each user, kept in an `Index`.

    Args:
        path: The file to keep them in. By default, memory. Or an `Index`, or any object with
            its `add` and `search`, which stays yours to close.
        embedder: As for `Index`. Without one they are found by their words.

    >>> memory = SemanticMemory()
    >>> _ = memory.remember("Prefers tea to coffee.", namespace="ada")
    >>> [hit.text for hit in memory.retrieve("tea", "ada")], memory.retrieve("tea", "bob")
    (['Prefers tea to coffee.'], [])
    """

    _is_borrowed = False

    def __init__(
        self,
        path: str | os.PathLike[str] | _Searchable | None = None,
        *,
        embedder: str | Callable[[list[str]], Any] | None = None,
    ) -> None:
        self._index: Any = path
        if path is None or isinstance(path, str | os.PathLike):
            self._index = Index(path, embedder=embedder)
        elif not isinstance(path, _Searchable):
            raise WrongTypeError(
                "SemanticMemory takes a path, an Index, or an object with its add and search,"
                f" got {checks.describe(path)}."
            )
        elif embedder is not None:
            raise ConfigError("An index brings its own embedder. Give embedder= to the index.")
        else:
            self._is_borrowed = True

    def remember(self, text: str, namespace: str = "default") -> str:
        """Keep a text and give its id. The same text twice in a namespace is kept once."""
        if not checks.text("A memory", text).strip():
            raise ConfigError("There is nothing to remember: the text is empty.")
        id = digest(namespace, text)
        with using_store():
            self._index.add(text, id=id, metadata=_within(namespace))
        return id

    def retrieve(self, query: str, namespace: str = "default", top_k: int = 5) -> list[Hit]:
        """The namespace's best matches, best first. Of a long text, the passages that match."""
        with using_store():
            return list(self._index.search(query, top_k, where=_within(namespace)))

    def forget(self, id: str) -> bool:
        """Delete one memory, and say whether it was there."""
        return bool(self._delete(checks.text("id", id)))

    def clear(self, namespace: str = "default") -> None:
        """Delete all the memories of one namespace."""
        self._delete(where=_within(namespace))

    def as_tools(self, namespace: str = "default") -> list[Tool[..., str]]:
        """The tools `remember` and `recall`, with which a model reaches this namespace alone."""
        _within(namespace)
        tools = _Tools(self, namespace)
        return [Tool(tools.remember, idempotent=True), Tool(tools.recall, idempotent=True)]

    def close(self) -> None:
        """Let go of the file. All that was remembered is already saved."""
        if not self._is_borrowed:
            self._index.close()

    def _delete(self, *id: str, **where: Any) -> Any:
        if not hasattr(self._index, "delete"):
            raise ConfigError(
                f"To forget, {type(self._index).__name__} needs a method"
                " delete(id=None, *, where=None), as Index has."
            )
        return self._index.delete(*id, **where)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _within(namespace: str) -> dict[str, str]:
    return {"namespace": checks.text("namespace", namespace)}  # a list would mean any of several


class _Tools:
    def __init__(self, memory: SemanticMemory, namespace: str) -> None:
        self._memory, self._namespace = memory, namespace

    def remember(self, text: str) -> str:
        """Save a fact for later conversations.

        Args:
            text: One fact, worded so that it makes sense by itself.
        """
        if not text.strip():
            return "Nothing was saved: the text is empty."
        self._memory.remember(text, self._namespace)
        return "Saved."

    def recall(self, query: str) -> str:
        """Look up facts that were saved earlier.

        Args:
            query: What you want to know, or words that the fact would have.
        """
        hits = self._memory.retrieve(query, self._namespace)
        return "\n".join(f"- {hit.text}" for hit in hits) or "Nothing saved matches that."
