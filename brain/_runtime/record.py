"""All that is needed to go on with a run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from brain._runtime.budget import Meter
from brain._runtime.origin import BatchRow, Origin, identity_of
from brain._runtime.outcome import open_questions
from brain._runtime.result import PatternResult
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain.errors import ConfigError, RunBusyError

T = TypeVar("T")

FORMAT = 3  # format 1 kept no callback's choice, and format 2 no `Origin`


def exclusively(owners: dict[str, object], run_id: str, work: Callable[[], T]) -> T:
    """It is no `with` block, since Ctrl-C can come between the start of one and its body."""
    me = object()

    def leave() -> None:
        if owners.get(run_id) is me:
            del owners[run_id]

    try:
        try:
            if owners.setdefault(run_id, me) is not me:
                raise RunBusyError(f"Run {run_id!r} is being run by another thread. Wait for it.")
            return work()
        finally:
            leave()
    finally:
        leave()  # in case Ctrl-C cut the first one short


class NoContextError(ConfigError):
    """A run that had a context is resumed without one."""


class OwnerError(ConfigError):
    """A conversation or a memory is used, and it is not clear whose it is."""


@attrs.frozen
class Decision:
    """A person's answer to a question."""

    question: dict[str, Any]
    answer: Any
    by: str | None = None
    at: float = attrs.Factory(time.time)


class Record:
    """A run's task, tree and decisions, in memory. A store's journal extends it."""

    def __init__(self, run_id: str | None, task: str, kwargs: dict[str, Any]) -> None:
        self.id = os.urandom(12).hex() if run_id is None else run_id
        self.birth = time.time()  # tells apart two runs that were given one id
        self.format = FORMAT  # of the version that began the run
        self.task = task
        self.kwargs = kwargs
        self.tree = Span("run", "")  # its one entry is the outermost pattern
        self.decisions: dict[str, Decision] = {}
        self.context: Any = None  # for a resume in this process; never stored
        self.had_context = self.bookmarked = False
        self.has_other_context = False  # a resume gave it another than it began with
        self.final: PatternResult | None = None  # set if the run was ended from outside
        self.origin = Origin()
        self.batch_row: BatchRow | None = None
        self.under_runner = False
        self.undoable: dict[str, object] = {}  # holds the tools whose calls may have to be undone
        self.opened_by: Any = None  # the `Store`
        self.named = run_id is not None
        self._owners: dict[str, object] = {}

    @property
    def root(self) -> Span | None:
        return self.tree.entries[0] if self.tree.entries else None

    @property
    def name(self) -> str:
        """Tells it from every other run, except that a fork has the name of the first run."""
        return self.origin.first_run or digest(self.birth, self.id)

    @property
    def is_before_owners(self) -> bool:
        """Whether a release began it that asked for no owners. Such a run goes on as it began."""
        return self.format < 3

    @property
    def is_over(self) -> bool:
        return self.root is not None and self.root.state == DONE

    def pending(self) -> list[dict[str, Any]]:
        return open_questions(self.root, self.decisions) if self.root else []

    def check_same(self, new: Record) -> None:
        """Refuse a call of `run` with this id, unless it is the call that began this run."""
        files = [getattr(each, "attachments", ()) for each in (new.task, self.task)]
        differs = {"task": new.task != self.task or files[0] != files[1]}
        if self.is_before_owners:  # it has no digests, and only a text is surely stored as it was
            given = ((value, self.kwargs.get(name, value)) for name, value in new.kwargs.items())
            differs["keyword"] = any(type(now) is str and now != was for now, was in given)
        else:
            differs["keyword"] = new.origin.keywords != self.origin.keywords
            if self.origin.context and new.context is None and not differs["task"]:
                raise self._no_context()
            differs["context"] = new.origin.context != self.origin.context
        if what := next((name for name, does in differs.items() if does), None):
            raise ConfigError(
                f"Run {self.id!r} already exists with another {what}. Give a new run_id, or the "
                "same task, keywords and context to go on with that run."
            )

    def use_context(self, context: Any) -> None:
        """Take the context that the caller gave, or else go on with the earlier one."""
        if context is None:
            return
        if self.had_context and context is not self.context:
            first = self.origin.context or identity_of(self.context).digest
            self.has_other_context = identity_of(context).digest != first
        self.context, self.had_context = context, True

    def check_context(self) -> None:
        if self.had_context and self.context is None:
            raise self._no_context()

    def _no_context(self) -> NoContextError:
        return NoContextError(
            f"Run {self.id!r} was given a context, which no store keeps. Give it again, with "
            "context=. Nothing was changed."
        )

    def owned(self, work: Callable[[], T]) -> T:
        """Do `work` as the only thread that is at this run."""
        return exclusively(self._owners, self.id, work)

    def decide(self, decisions: list[Decision]) -> None:
        self.decisions.update({decision.question["id"]: decision for decision in decisions})

    # The rest is where a store joins in. In memory, the tree is all there is to keep.

    store: object = None

    def begin(self, meter: Meter) -> None:
        """An attempt starts. A failure of the store is to stop `meter`."""

    def write(self, line: list[Span], *, commit: bool) -> None:
        """Keep the last span of `line`, which runs down from the outermost one."""

    def rewrite(self, spans: list[Span]) -> None:
        """Keep the new state of spans that were written before."""

    def storable(self, value: Any, where: str, *, strict: bool = False) -> Any:
        """`value` as a resume will see it."""
        return value

    def end(self, result: PatternResult | None, error: BaseException | None) -> None:
        """The attempt is over, with `result` or with an exception."""
