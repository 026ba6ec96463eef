"""The tree of a run. It is both the trace that people read and the record that a resume reads.

The public fields of a `Span` are the trace. The private ones, with its `Notes`, are the record.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import History, Message, Reply
from brain._values.plain import clip, to_plain, to_text
from brain._values.usage import NOTHING, Usage, as_dict, summed

# States. An effect is RUNNING from just before it starts, and HALTED if a pause or a stop
# unwound it. So one that is found RUNNING was caught by a crash.
OPEN, RUNNING, HALTED, DONE = "open", "running", "halted", "done"

# A call that passed through hooks has what they gave, and below it the calls that they made.
HOOKED = {"around_model": "model", "around_tool": "tool"}

# Kinds that are no work: the end of a sleep, what `changed` gave, a message that was read, and what
# another library's call cost.
ASIDES = frozenset({"timer", "change", "steering", "spend"})
# Kinds that a resume needs and a reader does not. `children` looks through them.
HIDDEN = frozenset(
    {"timer", "change", "spend", "fork", "branch", "once", "choice", "undo", "run", *HOOKED}
)

_as_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode


def arguments_text(arguments: object) -> str:
    """A tool span's `task`."""
    return _as_json(to_plain(arguments, to_text))


class Change(NamedTuple):
    """One item of the run's `state` was set or removed. `_runtime/state.py` explains these.

    Attributes:
        at: When, by the run's clock. Of two changes to one item, the later stands.
        id: The same when a body that runs again makes this change again.
        path: The keys that lead to the item.
        item: A list with a copy of the new item, or an empty list.
        is_basis: Another step made it, and this one built on it.
        is_whole: It stands for any changes inside the item too, as in 0.2 and earlier.
    """

    at: float
    id: str
    path: tuple[Any, ...]
    item: list[Any]
    is_basis: bool = False
    is_whole: bool = False


class Notes(NamedTuple):
    """The facts about a span that only some spans have. Set them with `span._note(name=value)`.

    A store keeps each one that is set under its name here, so a name never changes, and a value is
    JSON data. To record one more fact about a step, add a field with a default.

    They are replaced and never changed in place: a store compares them with what it last wrote.
    """

    # Of any span.
    attachments: Sequence[Attachment] = ()  # those that came with its task
    marks: Sequence[list[str]] = ()  # `[kind, text]` for each fact that holds for the whole run
    changed: int = 0  # counts the times that its `_changes` were replaced
    state: list[Any] | None = None  # 0.2 and earlier: its changes. Reading moves them to `_changes`
    waited: float = 0.0  # seconds spent waiting for a reviewer
    idle: float = 0.0  # of a Runner with a deadline: seconds that it lay paused while others worked
    unstorable: bool = False  # what a steering function gave could not be kept
    where: str | None = None  # a hash of a retrieval's filter
    emitted: int = 0  # how many events of its own it has stored

    # Of waiting. `_runtime/waits.py` explains these.
    wait: dict[str, Any] | None = None  # when a wait ends, and the event that it took
    given_back: Sequence[str] = ()  # of a race: the places of the losers' waits that took events
    steering: dict[str, Any] | None = None  # who read which message: see `_runtime/waits.py`

    # Of a pattern.
    own_code: bool = False  # in a served run: it is the user's code, and so may make any effect
    withheld: bool = False  # its result must show nothing of its children's work
    edited: Sequence[str] = ()  # an answer, and what a person changed it to

    # The ledger of effects. `_runtime/ledger.py` explains these.
    effect: dict[str, Any] | None = None  # which effect a call stands for, and its part in it
    reused: bool = False  # the call took its result from another try's
    inherited: str = ""  # in a fork: the id of the run that made the call
    try_id: str = ""  # this pattern is one try of several
    chosen: Mapping[str, str] = {}  # for each set of its tries, the id of the one that counts
    owes_undo: bool = False  # if its work is abandoned, its calls must be undone
    has_sagas: bool = False  # on the outermost span: some pattern of the run has owed that
    plan: dict[str, list[str]] | None = None  # what an undoing gives up, and what it takes back
    undone: Sequence[str] = ()  # 0.2 and earlier: the ids of the tool calls that it had undone

    # Of a model call.
    provider: str = ""
    model: str = ""  # which of a list of models answered
    queued: float = 0.0  # seconds spent waiting for its turn
    estimated: bool = False  # it was cut short, so its usage is an estimate
    sample: str = ""  # the key of its reply in the cache
    cached: bool = False  # the reply came from there
    saved: list[Any] | None = None  # what that reply had cost, as a row of `Usage`
    prompt: Sequence[str] = ()  # what went to a provider's batch: see `models/_deferred.py`

    # Of a tool call.
    call_id: str = ""  # the id that the model gave it
    arguments: dict[str, Any] | None = None  # as a person changed them
    because: str = ""  # why it needs approval, in the words that the person was told
    refused: Literal["rejected", "denied"] | None = None  # by a person, or by a `permit`
    timed_out: bool = False  # so it may yet have taken effect
    undo: dict[str, Any] | None = None  # what undoing it needs
    data: Any = None  # its result as plain data, for code that a model wrote

    # In a conversation.
    chat: bool = False  # it is a chat with a turn of its own
    reader: str | None = None  # the key under which its pattern read the earlier turns
    began: Mapping[str, int] = {}  # for each of its turns, where the conversation ended then
    delivered: Mapping[str, dict[str, Any]] = {}  # what it was given, by the key of each `Delivery`
    verdicts: Mapping[str, list[Any]] = {}  # whether the message passed each set of checks
    turns: Mapping[str, list[Any]] = {}  # where each turn that it wrote is kept, and its number
    learnt: Mapping[str, Any] = {}  # the memory that holds each lesson it kept, by the lesson's id

    def that_are_set(self) -> dict[str, Any]:
        pairs = zip(self._fields, self, NO_NOTES, strict=True)
        return {k: v for k, v, default in pairs if v is not default and (default is None or v)}


NO_NOTES = Notes()


@attrs.define(eq=False, repr=False)
class Span:
    """One piece of work in a run, and all the work below it.

    Attributes:
        kind: `"pattern"`, `"model"`, `"tool"`, `"retrieval"`, `"human"`, `"wait"` or
            `"steering"`.
        name: The name of the pattern, model or tool, or of the event that is waited for.
        task: What went in: a task, a prompt's last message, arguments, a query or a question.
        answer: What came out, as text.
        ok: Whether it finished, and well.
        error: Why not.
        start: When it began, in seconds of the run's working time.
        seconds: How long it took. Time spent suspended is left out.
        usage: What it cost, with everything below it.
        exception: What it raised.
        number: Its id in a stored run, which `Runner.fork` takes.
    """

    kind: str
    name: str
    task: str = ""
    start: float = 0.0
    answer: str = ""
    ok: bool = False
    error: str | None = None
    seconds: float = 0.0
    usage: Usage = NOTHING
    exception: BaseException | None = None
    number: int | None = None

    # The rest is the record, which a resume reads.
    _entries: list[Span] = attrs.Factory(list)  # `children`, and the hidden kinds too
    _state: str = OPEN
    _occurrence: int = 0  # how many of its parent's entries before it have the same name
    _match_key: str | None = None  # a resume compares this, if there is one, in place of `task`
    _any_order: bool = False  # a resume may reach it out of order, or not at all
    _tries: int = 0  # how often its side effect was started
    _own_usage: Usage = NOTHING  # its cost without that of its entries
    _notes: Notes = NO_NOTES
    _changes: Sequence[Change] = ()  # to the run's `state`

    # What a resume gives back in place of doing the work again. A kind uses one of these four.
    _result: Any = None  # a pattern's `PatternResult`, which a layer above this one defines
    _reply: Reply | None = None  # a model call's
    _question: dict[str, Any] | None = None  # what a person was asked
    _returned: Any = None  # by a tool, a retriever, `once`, a wait or a steering function
    _sent: History | None = None  # of a model call: the messages

    # No store keeps these.
    _is_resumed: bool = False  # it goes on from a span of an earlier attempt
    _bookmark: Any = None  # where its body paused, for a resume in this process

    @property
    def children(self) -> list[Span]:
        """The spans directly below this one. Branches are in the order that they were given."""
        found = []
        for entry in self._entries:
            if entry.kind in HIDDEN:
                found.extend(entry.children)
            else:
                found.append(entry)
        return found

    @property
    def _is_tool_error(self) -> bool:
        failed = self.kind == "tool" and self._state == DONE and not self.ok
        return failed and self._notes.refused != "rejected"

    def _usage_without_children(self) -> Usage:
        hidden = [e._usage_without_children() for e in self._entries if e.kind in HIDDEN]
        return summed([self._own_usage, *hidden])

    def _note(self, **facts: Any) -> None:
        self._notes = self._notes._replace(**facts)

    def _add_queued(self, seconds: float) -> None:
        self._note(queued=self._notes.queued + seconds)

    @property
    def cached(self) -> bool:
        """For a model call, whether the reply came from the Runner's cache."""
        return self._notes.cached

    @property
    def reused(self) -> bool:
        """For a tool call, whether it was not made, since another try had made it."""
        return self._notes.reused

    @property
    def call_id(self) -> str:
        """For a tool call that a model asked for, the id that the model gave it."""
        return self._notes.call_id

    @property
    def messages(self) -> list[Message]:
        """For a model call, the exact messages that were sent."""
        return self._sent.messages() if self._sent else []

    @property
    def reasoning(self) -> str:
        """For a model call, what the model thought before it answered."""
        return self._reply.reasoning if self._reply else ""

    def walk(self) -> Iterator[Span]:
        """This span and all below it, each before its children."""
        return (span for span, _ in self.paths())

    def _everything(self) -> Iterator[Span]:
        """As `walk`, with the hidden kinds too."""
        stack = [self]
        while stack:
            yield (span := stack.pop())
            stack += reversed(span._entries)

    def paths(self) -> Iterator[tuple[Span, tuple[str, ...]]]:
        stack: list[tuple[Span, tuple[str, ...]]] = [(self, (self.name,))]
        while stack:
            span, path = stack.pop()
            yield span, path
            stack.extend((child, (*path, child.name)) for child in reversed(span.children))

    def patterns(self) -> list[Span]:
        """The nearest patterns below this span, those called as tools included."""
        found = []
        for entry in self._entries:
            if entry.kind == "pattern":
                found.append(entry)
            elif entry._entries:
                found.extend(entry.patterns())
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in SHOWN},
            "usage": as_dict(self.usage),
            "children": [child.to_dict() for child in self.children],
            **({"reasoning": self.reasoning} if self.reasoning else {}),
            **({"attachments": to_plain(files)} if (files := self._notes.attachments) else {}),
            **{mark: True for mark in _MARKS if getattr(self._notes, mark)},
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Span:
        thought = data.get("reasoning")
        usage, children = Usage(**data["usage"]), [cls.from_dict(c) for c in data["children"]]
        own = usage - summed([child.usage for child in children])
        if children:  # a difference has rounding errors, and a child's unknown price is not its own
            usd = None if own.tokens or own.model_calls else 0.0
            own = attrs.evolve(own, usd=usd if own.usd is None else round(own.usd, 12) or 0.0)
        return cls(
            **{name: data[name] for name in SHOWN},
            usage=usage,
            own_usage=own,
            entries=children,
            reply=Reply(data["answer"], reasoning=thought) if thought else None,
            notes=NO_NOTES._replace(**{mark: data[mark] for mark in _MARKS if data.get(mark)}),
        )

    def __repr__(self) -> str:
        outcome = f"answer={clip(self.answer, 60)!r}" if self.ok else f"error={self.error!r}"
        return f"Span({self.kind} {self.name!r}, {outcome}, {len(self.children)} children)"


def is_race(span: Span) -> bool:
    return span.kind == "choice" and span.name == "race"


def branches_of(race: Span, *, won: bool) -> list[Span]:
    """The branch that has won a race, or else all the others."""
    return [each for each in race._entries[0]._entries if (each.name == str(race._returned)) == won]


SHOWN = ("name", "kind", "task", "answer", "ok", "error", "start", "seconds")
_MARKS = ("withheld", "cached", "reused")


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
