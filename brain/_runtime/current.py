"""What an author sees of the run in progress: `current_run()`, `Bookmark` and `changed`.

Both are thin views of the current frame. The rule: whatever they let an author change is kept on a
span, so that a resume finds it again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from brain._runtime.budget import Pause
from brain._runtime.call_keys import idempotency_key
from brain._runtime.deliveries import (
    NO_TURNS,
    Delivery,
    attachments_at,
    delivery_at,
    value_behind,
)
from brain._runtime.events import emit
from brain._runtime.frame import UNTRUSTED, Frame, current_frame, mark, marks
from brain._runtime.spending import spend
from brain._runtime.waits import read_steering, sleep
from brain._runtime.work import Work
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain._values.plain import to_plain
from brain._values.recipe import is_wrapped
from brain._values.span import DONE
from brain._values.task import Handover
from brain._values.usage import Usage
from brain.errors import ConfigError


class CurrentRun:
    """The run, as seen from one place in it. Get it from `current_run()`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    @property
    def id(self) -> str:
        """The run's id."""
        return self._frame.run.id

    @property
    def usage(self) -> Usage:
        """What the whole run has spent so far."""
        return self._frame.run.meter.spent

    def spend(self, usage: Usage) -> None:
        """Count what another library's call cost, in the results and against every budget.

        The cost is committed to the store at once, and is never refused. If it uses up a budget,
        this step keeps its result and no other starts; a run with nothing left to do ends ok. Steps
        that run side by side can each pass the limit, since nothing is set aside for them.

        Tokens or model calls with no `usd` have an unknown price, which under `Budget(usd=)` is a
        `ConfigError`. Say `usd=0.0` for a free call.

        Call it in the tool or the `once` that made the call. It then counts as often as the call is
        made, through any resume, try or fork. Elsewhere, code that runs again and reports an equal
        usage is counted like this:

        - Once, if a resume replays it. That holds for a body with steps on record, such as `once`
          or `ask_human`, and for a branch of `parallel_map`.
        - Again, if it is plain code that runs again after a crash, a stop or `retry_failed`.
        - Again, in another try of a `Retry` or the like, even if it took its reply from the earlier
          try's `once`.

        A thread that reports after its run has ended reaches only shared budgets and a batch's
        `total`.
        """
        spend(self._frame, usage)

    @property
    def time_left(self) -> float | None:
        """Seconds until the nearest deadline, or None if there is none."""
        return self._frame.scope.time_left()

    @property
    def context(self) -> Any:
        """The object given to the Runner as `context=`."""
        return self._frame.scope.context

    @property
    def state(self) -> dict[Any, Any]:
        """A dict for the whole run. A change is kept with the step that made it, for a resume.

        A resume puts back the changes of finished steps, and a body that runs again makes its own
        again, so each counts once. Values are kept as any stored data is. The cost is linear in
        the number of changes, by `python -m benchmarks.state_growth`.

        - Branches share it, so guard `state["n"] += 1` with a lock. A branch that runs again may
          see what the others have done since.
        - A dataclass cannot tell which branch changed it. So in a branch, read a shared one from
          `state` each time that you change it.
        - A tool's changes are stored as it makes them, so they are there if a person says after a
          crash that the call is `done`. After 256 in one call, they are stored in batches.
        - Its dicts, lists and sets are subclasses of the built-in ones. `copy.deepcopy` gives
          plain ones.
        """
        return self._frame.state().now(self._frame)

    @property
    def untrusted(self) -> list[str]:
        """The sources of the untrusted text that the run has read."""
        return marks(self._frame, UNTRUSTED)

    def distrust(self, source: str) -> None:
        """Say that the run has read a stranger's text, other than by an untrusted tool."""
        mark(self._frame, UNTRUSTED, checks.text("source", source))

    @property
    def handover(self) -> Handover | None:
        """The question and sources behind this task, if the step before had sources."""
        return self._frame.handed_over()

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """Those that came with this task, or with one above it."""
        return attachments_at(self._frame)

    def attachments_for(self, text: str) -> tuple[Attachment, ...]:
        """Those to send with this text. One that came inside a value goes only if it is named."""
        return attachments_at(self._frame, text)

    @property
    def value(self) -> Any:
        """The typed value that this task is the JSON of, or None."""
        frame = next((f for f in self._frame.upwards() if f.span.kind == "pattern"), None)
        return frame and value_behind(frame, frame.span.task, inside=False)

    @property
    def history(self) -> tuple[Message, ...]:
        """The earlier turns of the chat that this is part of, as far as this step may see them.

        Set it to give all below this step just those messages.
        """
        here = delivery_at(self._frame) or NO_TURNS
        return here.messages if here.chat is None else tuple(here.chat.read_by(here).messages)

    @history.setter
    def history(self, messages: Iterable[Message]) -> None:
        frame = self._frame
        frame.span._note(delivered={})  # nothing below will read what it was given in this turn
        frame.delivery, frame.run.has_history = Delivery(messages=tuple(messages)), True

    @property
    def in_chat(self) -> bool:
        """Whether this is part of a chat, though there may be no earlier turn."""
        return delivery_at(self._frame) is not None

    @property
    def case_task(self) -> str | None:
        """In `evaluate`, `compare` or `tune`, the task of the case being measured. Else None.

        A pattern that shows examples to a model can use it to leave out that case's own answer.
        """
        for frame in self._frame.line():
            if (row := frame.scope.batch_row) and row.is_measured and not row.is_scoring:
                return frame.span.task
        return None

    @property
    def store(self) -> Any:
        """The `Store` that the run is kept in, or None."""
        return self._frame.run.record.opened_by

    @property
    def is_waiting(self) -> bool:
        """In a `finally` block, whether the body is being left to wait, and will run again."""
        return isinstance(self._frame.halt, Pause)

    def answer_follows(self) -> None:
        """Say that the next child or model call gives this pattern's answer, and it is not changed.

        `stream_text` can then show its tokens. It has no effect inside `super().run()` or under a
        decorator, since the subclass or the decorator may change the answer.
        """
        cls: Any = type(self._frame.pattern)
        has_last_word = _has_last_word(cls, id(getattr(cls, "run", None)))
        self._frame.answer_follows = has_last_word and not self._frame.in_base_run

    @property
    def idempotency_key(self) -> str:
        """A key for this call of a tool, `once` or pattern. It is the same after a resume, and
        for the same call in another try.
        """
        return idempotency_key(self._frame)

    def steering(self, *, take: bool = True) -> list[str]:
        """New messages from `Runner.steer`, for an agent of your own to read before each turn.

        A pattern inside a tool or another agent gets none. With `take=False`, later agents read
        them too.
        """
        return read_steering(self._frame, take)

    def emit(self, kind: str, data: Any = None, /, **fields: Any) -> None:
        """Send an event of your own to the listeners. Its data is `data`, or else the fields."""
        frame, data = self._frame, fields if data is None and fields else data
        record = frame.run.record
        # A body that a resume enters again emits again what `follow` has already.
        if record.store and (count := frame.count("emit") + 1) > frame.span._notes.emitted:
            with frame.run.lock:
                frame.span._note(emitted=count)
            record.keep_event([above.span for above in frame.line()], str(kind), to_plain(data))
        emit(frame, kind, data)

    def sleep(self, seconds: float) -> None:
        """Wait. A deadline or a cancellation ends the wait, and a resume waits only for the rest.

        Under a worker a long sleep suspends the run, and so frees its thread. The plain code before
        it then runs again, also in a tool, so put side effects there in `once`.

        To sleep until a time, write `sleep(then - time.time())`. A test can move that clock with a
        library such as `time-machine`.
        """
        sleep(self._frame, seconds)


@functools.lru_cache(maxsize=256)
def _has_last_word(pattern_class: type, _run_id: int) -> bool:
    """Whether the `run` that is called first is surely the pattern's own, and not a wrapper.

    `_run_id` only renews the cached answer when the class is given another `run`.
    """
    runs = [vars(cls)["run"] for cls in pattern_class.__mro__ if "run" in vars(cls)]
    first = runs and (runs[0]._as_written if is_wrapped(runs[0]) else runs[0])
    # A decorator's function is defined inside another function.
    owner = getattr(getattr(first, "__code__", None), "co_qualname", "<locals>.").rpartition(".")[0]
    # A plain mixin's `run` is not wrapped, so nothing tells when `super().run()` is in it.
    return not owner.endswith("<locals>") and all(map(is_wrapped, runs[1:]))


def current_run() -> CurrentRun:
    """The run that the calling pattern, function step or tool is part of."""
    frame = current_frame()
    if frame is None:
        raise ConfigError(
            "There is no run here. Call current_run() inside a pattern, a function step or a "
            "tool, and start threads with parallel_map() so that they stay in the run."
        )
    return CurrentRun(frame)


class Bookmark:
    """Lets a long `run` go on from where it paused, without going through its earlier turns again.

    Make it first of all in `run`. It only saves time: in another process, or after a change to the
    pattern, the body starts from its top as usual. With a store, a process keeps only its last 16
    runs that paused at a bookmark.

    Attributes:
        state: What was given to `at` where the body paused, or else None.
    """

    def __init__(self) -> None:
        if (frame := current_frame()) is None:
            raise ConfigError("A Bookmark belongs to one run. Make it inside the pattern's run().")
        self._frame = frame
        # A body that has done anything already, as before `super().run()`, cannot be skipped.
        self._is_first = not frame.counts or bool(frame.past and frame.past.is_untouched())
        self.state: Any = frame.skip_to_bookmark() if self._is_first else None

    @property
    def next_step(self) -> str | None:
        """In a resume, the name of the next step on record that the body has not reached."""
        return getattr(self._next(), "name", None)

    @property
    def next_task(self) -> str | None:
        """The task that the step named by `next_step` was given."""
        return getattr(self._next(), "task", None)

    def _next(self) -> object:
        return self._frame.past and self._frame.past.first_unreached()

    def at(self, state: Any) -> contextlib.AbstractContextManager[None]:
        """`state` stands for all that came before this block, which must leave it unchanged."""
        return self._frame.bookmark(state) if self._is_first else contextlib.nullcontext()


# `changed`: letting new code follow the record of a run that earlier code began.


def changed(name: str) -> bool:
    """True for a run that has not passed this place, and False for one that did under earlier code.

    Put new steps under `if changed("a name"):`, so that waiting runs can still go on. Each call
    keeps its answer for a resume. Once no run that got False is left, take the call out.

    A sleep is known by its length and the steps around it, so put one that you add right before
    another under `changed` too.

    >>> changed("fraud check")
    True
    """
    checks.name("The name of a change", name)
    if (parent := current_frame()) is None:
        return True
    span = parent.next("change", f"changed {name}", "", by_place=True)
    if span._state != DONE:
        with Work(parent, span):
            span._returned, span.ok = parent.past is None or not parent.past.goes_on(), True
    return bool(span._returned)
