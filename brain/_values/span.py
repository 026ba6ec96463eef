"""The tree of a run. It is both the trace that people read and the record that a resume reads.

The parts of a result that are plain data.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import attrs

from brain._values.messages import History, Message, Reply
from brain._values.plain import clip, to_plain, to_text
from brain._values.usage import NOTHING, Usage, as_dict

# States. An effect is RUNNING from just before it starts, and HALTED if a pause or a stop
# unwound it. So one that is found RUNNING was caught by a crash.
OPEN, RUNNING, HALTED, DONE = "open", "running", "halted", "done"

# Kinds that a resume needs and a reader does not. `children` looks through them.
HIDDEN = frozenset({"fork", "branch", "once", "choice", "run", "around_model", "around_tool"})

# A call that passed through hooks has what they gave, and below it the calls that they made.
HOOKED = {"around_model": "model", "around_tool": "tool"}


def arguments_text(arguments: object) -> str:
    """A tool span's `task`."""
    return json.dumps(to_plain(arguments, to_text), ensure_ascii=False, sort_keys=True)


@attrs.define(eq=False, repr=False)
class Span:
    """One piece of work in a run, and all the work below it.

    Attributes:
        kind: `"pattern"`, `"model"`, `"tool"`, `"retrieval"` or `"human"`.
        name: The name of the pattern, model or tool.
        task: What went in: a task, a prompt's last message, arguments, a query or a question.
        answer: What came out, as text.
        ok: Whether it finished, and well.
        error: Why not.
        start: When it began, in seconds of the run's working time.
        seconds: How long it took. Time spent suspended is left out.
        usage: What it cost, with everything below it.
    """

    kind: str
    name: str
    task: str = ""
    start: float = 0.0
    occurrence: int = 0  # among its parent's entries of this name
    answer: str = ""
    ok: bool = False
    error: str | None = None
    seconds: float = 0.0
    usage: Usage = NOTHING

    entries: list[Span] = attrs.Factory(list)  # `children`, and the hidden kinds too
    state: str = OPEN
    own: Usage = NOTHING  # its cost without that of its entries
    value: Any = None  # what a resume hands back: a result, a reply, sources, a question
    exception: BaseException | None = None  # or raises
    basis: str | None = None  # stands in for `task` when a resume compares the two
    loose: bool = False  # a resume may reach it out of order, or not at all
    tries: int = 0  # how often an effect was started
    history: History | None = None
    details: dict[str, Any] | None = None
    number: int | None = None  # its id in a store
    resumed: bool = False  # it goes on from a span of an earlier attempt
    bookmark: Any = None  # where its body paused, for a resume in this process

    @property
    def children(self) -> list[Span]:
        """The spans directly below this one. Branches are in the order that they were given."""
        found = []
        for entry in self.entries:
            if entry.kind in HIDDEN:
                found.extend(entry.children)
            else:
                found.append(entry)
        return found

    @property
    def _withheld(self) -> bool:
        """Whether this pattern's result must show nothing of its children's work."""
        return bool(self.details and self.details.get("withheld"))

    @property
    def _is_tool_error(self) -> bool:
        failed = self.kind == "tool" and self.state == DONE and not self.ok
        return failed and (self.details or {}).get("refused") != "rejected"

    def _note(self, name: str, value: Any) -> None:
        """Set a detail. The dict is made anew, since a store compares it with the old one."""
        self.details = {**(self.details or {}), name: value}

    def _note_in(self, name: str, key: str, value: Any) -> None:
        """Set one item of a detail that is a dict."""
        self._note(name, {**(self.details or {}).get(name, {}), key: value})

    def _add_queued(self, seconds: float) -> None:
        """Note time that a model call spent waiting for its turn."""
        self._note("queued", (self.details or {}).get("queued", 0) + seconds)

    @property
    def cached(self) -> bool:
        """For a model call, whether the reply came from the Runner's cache."""
        return bool(self.details and self.details.get("cached"))

    @property
    def messages(self) -> list[Message]:
        """For a model call, the exact messages that were sent."""
        return self.history.messages() if self.history else []

    @property
    def reasoning(self) -> str:
        """For a model call, what the model thought before it answered."""
        return self.value.reasoning if isinstance(self.value, Reply) else ""

    def walk(self) -> Iterator[Span]:
        """This span and all below it, each before its children."""
        return (span for span, _ in self.paths())

    def _everything(self) -> Iterator[Span]:
        """As `walk`, with the hidden kinds too."""
        stack = [self]
        while stack:
            yield (span := stack.pop())
            stack += reversed(span.entries)

    def paths(self) -> Iterator[tuple[Span, tuple[str, ...]]]:
        stack: list[tuple[Span, tuple[str, ...]]] = [(self, (self.name,))]
        while stack:
            span, path = stack.pop()
            yield span, path
            stack.extend((child, (*path, child.name)) for child in reversed(span.children))

    def patterns(self) -> list[Span]:
        """The nearest patterns below this span, those called as tools included."""
        found = []
        for entry in self.entries:
            if entry.kind == "pattern":
                found.append(entry)
            elif entry.entries:
                found.extend(entry.patterns())
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in SHOWN},
            "usage": as_dict(self.usage),
            "children": [child.to_dict() for child in self.children],
            **({"reasoning": self.reasoning} if self.reasoning else {}),
            **(
                {"attachments": to_plain(files)}
                if (files := (self.details or {}).get("attachments"))
                else {}
            ),
            **{mark: True for mark in _MARKS if self.details and self.details.get(mark)},
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Span:
        thought = data.get("reasoning")
        return cls(
            **{name: data[name] for name in SHOWN},
            usage=Usage(**data["usage"]),
            entries=[cls.from_dict(child) for child in data["children"]],
            value=Reply(data["answer"], reasoning=thought) if thought else None,
            details={mark: True for mark in _MARKS if data.get(mark)} or None,
        )

    def __repr__(self) -> str:
        outcome = f"answer={clip(self.answer, 60)!r}" if self.ok else f"error={self.error!r}"
        return f"Span({self.kind} {self.name!r}, {outcome}, {len(self.children)} children)"


SHOWN = ("name", "kind", "task", "answer", "ok", "error", "start", "seconds")
_MARKS = ("withheld", "cached")


@attrs.define
class Step:
    """One move of an agent: what it thought, did and saw, or the text that it gave.

    >>> Step(0, action="add", action_input={"a": 1, "b": 2}, observation="3").action
    'add'
    """

    index: int
    thought: str = ""
    action: str | None = None
    action_input: Any = None
    observation: str | None = None
    text: str = ""


class Result(Protocol):
    """What a view reads of a `PatternResult`."""

    answer: str
    ok: bool
    error: str | None
    metadata: dict[str, Any]
    stop_reason: str
    value: Any
    exception: BaseException | None
    usage: Usage
    trace: Span
    pending: list[dict[str, Any]]


def route_of(result: Result, children: Iterable[Result] = ()) -> str | None:
    """The route that a router took. None if the result only passes on that of one of `children`."""
    rows = result.metadata.get("router_steps")
    if rows is None or any(child.metadata.get("router_steps") == rows for child in children):
        return None
    return clip(to_text(result.metadata["route"]), 60) if "route" in result.metadata else None


def unknown_citations(result: Result) -> str | None:
    """A warning, if the answer cites passages that the model was not sent."""
    if not isinstance(numbers := result.metadata.get("unknown_citations"), list) or not numbers:
        return None
    marks = clip(", ".join(f"[{number}]" for number in numbers), 100)
    return f"The answer cites {marks}, but no such passage was sent."
