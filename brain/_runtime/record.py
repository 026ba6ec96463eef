"""All that is needed to go on with a run: its task, its tree, the decisions, and who began it.

A `Record` lives in memory. A store's journal is a subclass that also writes each change.

The rule: a run goes on only as it began, with the same task, keywords and context, and in one
thread at a time. The context itself is never stored, only a digest of it.
"""

from __future__ import annotations

import functools
import os
import re
import time
import types
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import attrs

from brain._runtime.budget import Meter
from brain._runtime.result import PatternResult, open_questions, open_waits
from brain._values.plain import ATOMS, Lent, digest, fields_of, snapshot, state_of, to_plain
from brain._values.span import DONE, Span
from brain._values.task import attachments_beside
from brain.errors import ConfigError, RunBusyError

_MOST_VALUES, _MOST_PARTS = 1000, 200  # read of a whole context, and of one object in it
_OTHER = "not plain data"
# The names of numbers that say who is meant. Any other may be a counter, which a run changes.
_NAMES_AN_OWNER = (
    r"(?i)(id|pk|user|tenant|account|customer|client|owner|member|org|organi[sz]ation|company|team"
    r"|workspace|project)(_?(no|number))?$"
)


@attrs.frozen
class Origin:
    """Who began a run, and how. A store keeps it with the run, and a fork inherits it.

    Attributes:
        keywords: A digest of the keywords of `run`, if there were any.
        context: A digest of the context, if there was one.
        client: In a served run, a digest of what tells its sender from others.
        is_named: Whether that has the name of a user.
        is_personal: Whether the context is plain data too, so that the sender is surely one person.
        first_run: In a fork, the `Record.name` of the run that it comes from.
        steps: If a Runner with no name of its own has queued it, the names of that one's steps.
        is_queued: Whether no caller waits for it, as after `Runner.start`.
        reader: In a served run, a digest of the login that may read it back.
        user_messages: Over AG-UI, how many messages of the user's its request had.
        instructions: A digest of those that its client sent with it, or with an earlier turn.
    """

    keywords: str = ""
    context: str = ""
    client: str = ""
    is_named: bool = False
    is_personal: bool = False
    first_run: str = ""
    steps: Sequence[str] = ()
    is_queued: bool = False
    reader: str = ""
    user_messages: int = 0
    instructions: str = ""

    @property
    def is_background(self) -> bool:
        """Whether a server's client began it, and will come back for its answer."""
        return self.is_queued and bool(self.client)


@attrs.frozen
class BatchRow:
    """Marks work as one row of a batch, or one item of a `Map`. It sees no other row's turns.

    Attributes:
        batch: Names all the rows together.
        is_measured: Whether it is a case of a measurement, which changes no stored memory.
        drafts: What such a case has written instead, by the memory that it was meant for.
        starts: For all cases together, the number below which each conversation's turns are read.
        is_scoring: Whether it is a scorer's work, whose task is an answer and not a case's.
    """

    batch: str
    is_measured: bool = False
    drafts: dict[object, Any] = attrs.field(factory=dict, eq=False)
    starts: dict[object, int] = attrs.field(factory=dict, eq=False)
    is_scoring: bool = False


T = TypeVar("T")

CANCELLED = "The run was cancelled in its store."

FORMAT = 5  # `stores/_old_formats.py` says how the earlier ones differ
MAX_EVENTS = 1000  # that one run may be sent
STEERING = ""  # the name of the events that `Runner.steer` sends, which no `wait_for` can have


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

    @property
    def has_expired(self) -> bool:
        """Whether it was made once the question had expired, so that only the default counts."""
        return has_expired(self.question, self.at)


def has_expired(question: dict[str, Any], at: float) -> bool:
    return bool(at >= question.get("expires_at", float("inf")))


class Sent(NamedTuple):
    """An event that a run was sent. `value()` gives a copy of its value."""

    id: str
    at: float
    value: Callable[[], Any]


class Record:
    """A run's task, tree and decisions, in memory. A store's journal extends it."""

    origin = Origin()  # frozen, so runs that have none of their own can share this one
    has_worker = False  # whether a worker is making this attempt
    # If it is set, a step that is not finished starts only if `may_start(parent frame, span)`.
    may_start: Callable[[Any, Span], bool] | None = None
    rivals: tuple[str, str] | None = None  # it is not stored if a run's id is between these
    listeners: tuple[Callable[[Any], object], ...] = ()  # these hear the attempt's events too
    is_dry = False  # the attempt only tries the code against the record, and must change nothing

    def __init__(self, run_id: str | None, task: str, kwargs: dict[str, Any]) -> None:
        self.id = os.urandom(12).hex() if run_id is None else run_id
        self.birth = time.time()  # tells apart two runs that were given one id
        self.format = FORMAT  # of the version that began the run
        self.task = task
        self.kwargs = kwargs
        self.tree = Span("run", "")  # its one entry is the outermost pattern
        self.decisions: dict[str, Decision] = {}
        self.events: dict[str, list[Sent]] = {}  # by their name, oldest first
        self.actions: list[dict[str, Any]] = []  # in a store: what was done with it from outside
        self.wakes: dict[Span, float] = {}  # when each wait of this attempt must be looked at again
        self.context: Any = None  # for a resume in this process; never stored
        self.had_context = self.bookmarked = False
        self.has_other_context = False  # a resume gave it another than it began with
        self.final: PatternResult | None = None  # set if it is cancelled, with nothing left to undo
        self.batch_row: BatchRow | None = None
        self.under_runner = False
        self.undoable: dict[str, object] = {}  # holds the tools whose calls may have to be undone
        self.inner_contexts: dict[str, Any] = {}
        self.opened_by: Any = None  # the `Store`
        self.named = run_id is not None
        self._owners: dict[str, object] = {}
        self._lent: dict[tuple[object, ...], Lent] = {}  # by the span, and the ids of its copies

    @property
    def root(self) -> Span | None:
        return self.tree._entries[0] if self.tree._entries else None

    @property
    def name(self) -> str:
        """Tells it from every other run, except that a fork has the name of the first run."""
        return self.origin.first_run or digest(self.birth, self.id)

    @property
    def is_before_owners(self) -> bool:
        """Whether 0.2 or earlier began it. Those asked for no owners, so it goes on without."""
        return self.format < 3

    @property
    def is_over(self) -> bool:
        return self.root is not None and self.root._state == DONE

    @property
    def is_cancelled(self) -> bool:
        """Whether it was ended for good from outside. It may yet have calls to undo."""
        return False

    @property
    def frees_threads(self) -> bool:
        """Whether a long sleep pauses the run, since something will wake it."""
        return self.has_worker or self.origin.is_queued

    @property
    def _live_work(self) -> Span:
        return (self.last_undoing if self.is_cancelled else self.root) or Span("run", "")

    def pending(self) -> list[dict[str, Any]]:
        return open_questions(self._live_work, self.decisions)

    def waits(self) -> list[Span]:
        """The spans at which it has paused: for a person, an event or a time."""
        return list(open_waits(self._live_work))

    @property
    def last_undoing(self) -> Span | None:
        """The undoing that follows a cancellation, once that has begun."""
        entries = self.root._entries if self.root else ()
        return next((e for e in entries if e.kind == "undo" and e.name == "cancelled"), None)

    def check_same(self, new: Record) -> None:
        """Refuse a call of `run` with this id, unless it is the call that began this run."""
        files = [attachments_beside(each) for each in (new.task, self.task)]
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

    def keep_context(self, whose: str, context: Any) -> None:
        """Hold on to the context of an inner Runner, for undoing a call that was made under it."""
        self.inner_contexts[whose] = context

    def kept_context(self, whose: str) -> Any:
        """The context that has this digest, if this process still has it, or else None."""
        is_own = self.context is not None and identity_of(self.context).digest == whose
        return self.inner_contexts.get(whose, self.context if is_own else None)

    def owned(self, work: Callable[[], T]) -> T:
        """Do `work` as the only thread that is at this run."""
        return exclusively(self._owners, self.id, work)

    def decide(self, decisions: list[Decision]) -> None:
        """Add decisions. A store may find that another process has made one of them first."""
        self.decisions.update({decision.question["id"]: decision for decision in decisions})

    def send(self, name: str, value: Any) -> None:
        """Add an event for `wait_for`, or a message for the run's agent."""
        if self.is_over:
            raise self._has_ended(name)
        if sum(map(len, self.events.values())) >= MAX_EVENTS:
            raise self._is_full(name)
        copy = functools.partial(snapshot, snapshot(value))
        self.events.setdefault(name, []).append(Sent(os.urandom(8).hex(), time.time(), copy))

    def _has_ended(self, name: str) -> ConfigError:
        return ConfigError(
            f"Run {self.id!r} is over, so it cannot take {describe_event(name)}, "
            "which was not kept."
        )

    def _is_full(self, name: str) -> ConfigError:
        return ConfigError(
            f"Run {self.id!r} has been sent {MAX_EVENTS:,} events, which is the most for one run, "
            f"so {describe_event(name)} was not kept. Start a new run for the rest."
        )

    # The rest is where a store joins in. In memory, the tree is all there is to keep.

    store: object = None

    def begin(self, meter: Meter) -> None:
        """An attempt starts. A failure of the store is to stop `meter`."""

    def read_inbox(self) -> None:
        """Take in the events and decisions that other processes have sent."""

    def keep_event(self, line: list[Span], kind: str, data: Any) -> None:
        """Keep an event that the last span of `line` has emitted."""

    def note_use(self, database: object, kind: str, name: str) -> None:
        """The run is about to use something that outlives it there, which `erase` must find."""

    def write(self, line: list[Span], *, commit: bool) -> None:
        """Keep the last span of `line`, which runs down from the outermost one."""

    def rewrite(self, spans: list[Span]) -> None:
        """Keep the new state of spans that were written before."""

    def storable(self, value: Any, where: str, *, strict: bool = False) -> Any:
        """`value` as a resume will see it."""
        return value

    def lend(self, span: Span, values: list[Any]) -> tuple[list[Any], list[Any]]:
        """What a span gave, twice: for the record to keep, and for code that may change it.

        With no store, a resume gives that code the same objects, if they have not changed since.
        """
        if ATOMS.issuperset(map(type, values)):
            return values, values
        if (lent := self._lent.get((span, *map(id, values)))) is not None:
            return values, lent.again()
        lent = Lent(values)
        if self.store is None:
            self._lent[span, *map(id, lent.kept)] = lent
        return lent.kept, values

    def end(self, result: PatternResult | None, error: BaseException | None) -> None:
        """The attempt is over, with `result` or with an exception."""


def describe_event(name: str) -> str:
    return "the message" if name == STEERING else f"the event {name!r}"


def exclusively(owners: dict[str, object], run_id: str, work: Callable[[], T]) -> T:
    """Do `work`, unless another thread is at this run.

    It is no context manager, since Ctrl-C can come between the start of a `with` and its body.
    """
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


class Identity(NamedTuple):
    """What tells one user's context from another's.

    Attributes:
        digest: Of its plain data, and of the texts and ids that its other objects hold.
        is_sure: Whether it is all plain data, so that equal digests mean equal contexts.
        is_blank: Whether it is only objects with nothing in them to tell them by.
    """

    digest: str
    is_sure: bool
    is_blank: bool


def identity_of(context: Any, *, by_all_numbers: bool = False) -> Identity:
    """A context may be large, circular or in use, so only its outermost values are read.

    With `by_all_numbers`, an object's other whole numbers count too, though they may be counters.
    """
    found, seen, is_sure, is_blank = list[object](), set[int](), True, True
    todo = deque([(context, False)])  # and whether it is inside an object that is no plain data
    while todo and len(found) < _MOST_VALUES:
        value, is_inside = todo.popleft()
        parts, is_plain = _parts(value)
        if parts is None:
            found.append(to_plain(value))
            is_blank &= value is None
        elif id(value) not in seen:
            seen.add(id(value))
            if is_inside := is_inside or not is_plain:
                parts = [(name, v) for name, v in parts if _may_identify(name, v, by_all_numbers)]
            is_sure &= is_plain and len(parts) < _MOST_PARTS
            found.append([name for name, _ in parts] if is_plain else type(value).__name__)
            todo += ((part, is_inside) for _, part in parts)
    return Identity(digest(found), is_sure and not todo, is_blank and not is_sure)


def _parts(value: Any) -> tuple[list[tuple[str, Any]] | None, bool]:
    """What a value holds, by name, or None if it is a single one. And whether it is plain data."""
    if isinstance(value, list | tuple | deque):
        return [(str(n), part) for n, part in enumerate(list(islice(value, _MOST_PARTS)))], True
    if isinstance(value, set | frozenset):
        return [("", part) for part in sorted(value, key=repr)[:_MOST_PARTS]], True
    fields = value if isinstance(value, Mapping) else fields_of(value)
    if fields is None and to_plain(value, lambda _: _OTHER) is not _OTHER:
        return None, True
    is_code = callable(value) or isinstance(value, types.ModuleType)
    named = fields if fields is not None else {} if is_code else state_of(value)
    pairs = list(islice(named.items(), _MOST_PARTS))  # at one go, since a thread may change it
    return sorted(((str(k), v) for k, v in pairs), key=lambda pair: pair[0]), fields is not None


def _may_identify(name: str, value: Any, by_all_numbers: bool) -> bool:
    """Whether an attribute of an object in a context may say whose context it is."""
    if isinstance(value, bool | float | list | set | deque | bytes | None):
        return False
    if isinstance(value, int):
        return by_all_numbers or bool(re.search(_NAMES_AN_OWNER, name))
    return isinstance(value, str) or not name.startswith("_")
