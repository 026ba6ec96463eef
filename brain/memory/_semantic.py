"""Facts that are found again by their words or meaning.

Every search is limited to one namespace, so one user's facts never reach another.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from brain._files import Closable
from brain._runtime.dispatch import using_store
from brain._runtime.frame import current_frame
from brain._values import checks
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain.errors import ConfigError
from brain.memory._moderation import MEMORIES
from brain.memory._storage import Owner, owner_name
from brain.retrieval import Hit, Index
from brain.tools import Tool


@runtime_checkable
class _Searchable(Protocol):
    def add(self, text: str, *, id: str, metadata: dict[str, Any]) -> object: ...

    def search(self, query: str, top_k: int, *, where: dict[str, Any]) -> list[Hit]: ...


class SemanticMemory(Remembered, Closable):
    """Short texts in separate namespaces, such as one for each user, kept in an `Index`.

    A `namespace` is a text, or a function of the run's context that gives one. A run that has a
    context, or is served, must name one.

    The file is an index, so every later release opens it. In an `Index` of yours, a search finds
    these texts only if its `where` names their `namespace`. Any other object will do that has
    `add(text, *, id, metadata)` and `search(query, top_k, *, where)`, applies `where`, and gives
    hits with a `text`. `forget` and `clear` also need its `delete(id=None, *, where=None)`.

    Args:
        path: The file to keep them in. By default, memory. Or an `Index`, or any object with
            its `add` and `search`, which stays yours to close.
        embedder: As for `Index`. Without one they are found by their words.

    >>> memory = SemanticMemory()
    >>> _ = memory.remember("Prefers tea to coffee.", namespace="ada")
    >>> [hit.text for hit in memory.retrieve("tea", "ada")], memory.retrieve("tea", "bob")
    (['Prefers tea to coffee.'], [])
    """

    _is_borrowed = False  # whether the index is the caller's, and so not ours to close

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
            rule = "SemanticMemory takes a path, an Index, or an object with its add and search"
            raise checks.wrong_type(rule, path)
        elif embedder is not None:
            raise ConfigError("An index brings its own embedder. Give embedder= to the index.")
        else:
            self._is_borrowed = True
        if isinstance(self._index, Index):
            self._index._collection.is_memory = True
        self._register()

    def remember(self, text: str, namespace: Owner = None, *, from_answer: bool = False) -> str:
        """Keep a text and give its id. The same text twice in a namespace is kept once.

        A text that is `from_answer` may quote the answer of the pattern that keeps it. It is
        forgotten again if a `Guard` withholds that answer, or a person rejects it.
        """
        if not checks.text("A memory", text).strip():
            raise ConfigError("There is nothing to remember: the text is empty.")
        within = _within(namespace)
        id, drafts = digest(within["namespace"], text), self._drafts()
        with using_store():
            if isinstance(index := drafts.index if drafts else self._index, Index):
                index._collection.note_facts()
            index.add(text, id=id, metadata=within)
        if from_answer and (frame := current_frame()) and hasattr(self._index, "delete"):
            with frame.run.lock:
                frame.span._note(learnt={**frame.span._notes.learnt, id: self._register()})
                frame.run.has_turns = True
        return id

    def retrieve(self, query: str, namespace: Owner = None, top_k: int = 5) -> list[Hit]:
        """The namespace's best matches, best first. Of a long text, the passages that match."""
        within, drafts = _within(namespace), self._drafts()
        with using_store():
            found = list(self._index.search(query, top_k, where=within))
        return found if drafts is None else drafts.beside(found, query, top_k, within)

    def forget(self, id: str) -> bool:
        """Delete one memory, and say whether it was there."""
        return bool(self._delete(checks.text("id", id)))

    def clear(self, namespace: Owner = None) -> None:
        """Delete all the memories of one namespace."""
        self._delete(where=_within(namespace))

    def as_tools(self, namespace: Owner = None) -> list[Tool[..., str]]:
        """The tools `remember` and `recall`, with which a model reaches this namespace alone."""
        tools = _Tools(self, checks.owner("namespace", namespace))
        return [Tool(tools.remember, idempotent=True), Tool(tools.recall, idempotent=True)]

    def close(self) -> None:
        """Let go of the file. All that was remembered is already saved."""
        if not self._is_borrowed:
            self._index.close()

    def _register(self) -> str:
        """List this memory where a check can find it to forget a fact, and give its name there.

        For a file, the name is the same in every process.
        """
        path = self._index._collection.database.path if isinstance(self._index, Index) else None
        MEMORIES[name := digest(str(path or id(self)))] = self
        return name

    def _drafts(self) -> _Drafts | None:
        """In a case of an evaluation, where it writes so that the memory stays unchanged."""
        row = (frame := current_frame()) and frame.scope.batch_row
        if not (row and row.is_measured):
            return None
        is_ours, place = isinstance(self._index, Index), id(self._index)
        embedder = self._index._collection.embedder.given if is_ours else None
        return row.drafts.get(place) or row.drafts.setdefault(place, _Drafts(embedder))  # type: ignore[no-any-return]

    def _delete(self, *id: str, **where: Any) -> Any:
        if (drafts := self._drafts()) is not None:
            drafts.deleted += [*id, *where.values()]
            drafts.index.delete(*id, **where)
            return True
        if not hasattr(self._index, "delete"):
            raise ConfigError(
                f"To forget, {type(self._index).__name__} needs a method"
                " delete(id=None, *, where=None), as Index has."
            )
        return self._index.delete(*id, **where)


def _within(namespace: Owner) -> dict[str, str]:
    """The metadata that marks the facts of a namespace, and so also the filter that finds them."""
    name = owner_name("this SemanticMemory", "namespace", namespace, may_be_shared=True)
    return {"namespace": name}


class _Drafts:
    """The facts that one case of an evaluation has added, and the ids or namespaces it deleted."""

    def __init__(self, embedder: Any) -> None:
        self.index, self.deleted = Index(embedder=embedder), list[object]()

    def beside(self, found: list[Hit], query: str, top_k: int, within: dict[str, str]) -> list[Hit]:
        """The hits `found` in the real memory, as they would be after this case's changes."""
        own = self.index.search(query, top_k, where=within)
        gone = [*self.deleted, *(hit.id for hit in own)]
        kept = [hit for hit in found if getattr(hit, "id", None) not in gone and within not in gone]
        return [*own, *kept][:top_k]


# The names and docstrings here are shown to models, and are part of the id of a stored batch.
class _Tools:
    def __init__(self, memory: SemanticMemory, namespace: Owner) -> None:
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
