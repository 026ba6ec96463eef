"""Side effects, and choices: work whose outcome a resume takes from the record.

The rule for an effect: its start is stored before it happens, and its result afterwards. If a crash
comes between the two, a person is asked, and it is never just done again. Nor does another try of
the same task do it again: the ledger has its result. A choice, such as a route or a loop's
condition, is kept so that a resume takes the same course.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, Self, TypeVar

from brain._runtime.budget import Pause
from brain._runtime.call_keys import CallKeys, Parts, taken_apart
from brain._runtime.frame import Frame, current_frame
from brain._runtime.ledger import BEGUN, FINISHED, PATIENCE, Effect, join, ledger_of, stage_of
from brain._runtime.people import ask
from brain._runtime.threads import POLL, Lingering, resolved
from brain._runtime.work import Work
from brain._values.checks import name_of
from brain._values.plain import detached, digest, snapshot
from brain._values.span import DONE, HALTED, OPEN, RUNNING, Span
from brain.errors import ToolError, WrongTypeError

P = ParamSpec("P")
T = TypeVar("T")

TO_DO: Any = object()  # in place of an effect's result, if it is still to happen

_CLOCKS, _DICE = ("time", "datetime"), ("random", "secrets", "uuid")  # these are safe to repeat


def once(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn`, and on a resume, or in another try, give the same value back without calling it.

    Use it for a side effect, and for a random or clock value. With a store the value must be
    storable: JSON data, or attrs, dataclass, msgspec or pydantic values made of it.

    >>> import random
    >>> 1 <= once(random.randint, 1, 6) <= 6
    True
    """
    parent = current_frame()
    if parent is None:
        return resolved(fn(*args, **kwargs))  # type: ignore[no-any-return]
    name = name_of(fn)
    keywords = {key: _comparable(item) for key, item in kwargs.items()}
    span = parent.next("once", name, "", digest(_comparable(args), keywords))
    if span._state == DONE:
        return _lend(parent, raise_recorded(span))  # type: ignore[no-any-return]
    module = _module_of(fn)
    with EffectCall(frame := Work(parent, span)) as call, frame:
        if frame.scope.tries and module not in _CLOCKS:  # each try is at another time
            source = taken_apart(fn, bool(args or kwargs))[0]
            call.join(name, source, functools.partial(_given_to, fn, args, kwargs))
        value: Any = call.reuse()
        if value is TO_DO and module not in _CLOCKS + _DICE:
            value = call.ask_outcome(f"once({name})")
            if value is TO_DO:
                call.begin()
        if value is TO_DO:
            value = resolved(fn(*args, **kwargs))
        storable = frame.run.record.storable
        span._returned = storable(value, f"the value of once({name})", strict=True)
        value, span.ok = _lend(frame, span), True
        call.keep(value)
    return value  # type: ignore[no-any-return]


def _given_to(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts:
    held = taken_apart(fn, bool(args or kwargs))[1]
    return {**{f"argument {n}": v for n, v in (*enumerate(args), *kwargs.items())}, **held}


def _module_of(fn: object) -> str | None:
    owner = getattr(fn, "__self__", None)
    return getattr(fn, "__module__", None) or getattr(owner, "__module__", None)


def _comparable(value: Any) -> Any:
    """What a resume compares of the arguments. One that `fn` may have changed counts by type."""
    if type(value) is tuple:
        return [_comparable(item) for item in value]
    return value if isinstance(value, Hashable) else type(value).__name__


class EffectCall:
    """One call of a tool or of `once`, as the ledger sees it.

    Use it in a `with` around the call's frame, so that other tries wait until the span is stored.

    Attributes:
        effect: In a try, the effect that the call stands for.
    """

    effect: Effect | None = None
    _lock: threading.Lock | None = None
    _keys: CallKeys | None = None
    _has_started = False

    def __init__(self, frame: Frame) -> None:
        self._frame, self._span = frame, frame.span

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._keys is not None:
            self._keys.close()
        if self.effect is not None:
            self.effect.ended += self._span._state == DONE
        if self._lock is not None:
            if self._span._state == HALTED:
                ledger_of(self._frame).paused.add((self._span._notes.effect or {})["call"])
            self._lock.release()

    def join(
        self,
        name: str,
        source: str,
        parts: Callable[[], Parts],
        as_written: object = None,
        is_due_again: Callable[[Any], bool] | None = None,
    ) -> None:
        """Find the effect that this call of a try stands for, by its `CallKeys`."""
        keys = self._keys = CallKeys(self._frame, name, parts)
        written = [] if as_written is None else [keys.as_written(as_written)]
        self.effect = join(self._frame, keys.all() + written, source, is_due_again)

    def reuse(self) -> Any:
        """The result of another try's call, or TO_DO. If that is under way, it is waited for."""
        if (effect := self.effect) is None:
            return TO_DO
        self._wait_for_turn(effect)
        if stage_of(effect.last) != FINISHED:
            return TO_DO
        maker = effect.last._notes
        self._frame.skip_recorded_steps()
        self._span._note(reused=True, arguments=maker.arguments)
        return detached((maker.effect or {}).get("result"))

    def _wait_for_turn(self, effect: Effect) -> None:
        ledger, give_up = ledger_of(self._frame), time.monotonic() + PATIENCE
        while True:
            self._acquire(effect)
            last = effect.last
            entry = last._notes.effect or {}
            is_paused = last is not self._span and last._state == HALTED
            if not is_paused or any(ledger.is_abandoned(id) for id, _ in entry["tries"]):
                return
            if entry["call"] in ledger.paused:
                raise Pause("Waiting for a person.")  # whom the other try's call has asked
            if time.monotonic() > give_up:
                return
            self._lock = None
            effect.lock.release()
            time.sleep(0.01)

    def _acquire(self, effect: Effect) -> None:
        """Take the effect's lock, unless its holder waits for a call that this one is inside."""
        effects, within = ledger_of(self._frame).effects, (self._span._notes.effect or {})["within"]
        held = [effects[id] for id, _ in within if id in effects]
        lingering = None
        try:
            while not effect.lock.acquire(timeout=POLL):
                self._frame.check()
                (lingering := lingering or Lingering(self._frame)).rest()  # the holder may linger
                waited_for, seen = effect, set[Effect]()
                while waited_for.waits_for is not None and waited_for not in seen:
                    seen.add(waited_for)
                    waited_for = waited_for.waits_for
                if waited_for in held:
                    raise ToolError(
                        f"Two tries wait for each other in {self._span.name}. "
                        "Give their pattern repeat_tools=True."
                    )
                for each in held:
                    each.waits_for = effect
            self._lock = effect.lock
        finally:
            if lingering is not None:
                lingering.end()
            for each in held:
                each.waits_for = None

    @property
    def shared_question(self) -> str:
        """What lets tries that come to this call together put one question to a person."""
        entry = self._span._notes.effect
        return "" if entry is None else f"{entry['id']} {entry['turn']}"

    def ask_outcome(self, label: str, draft: Any = None) -> Any:
        """TO_DO, or else the result, if a person says that an earlier start has taken effect."""
        span, effect = self._span, self.effect
        last = span if effect is None else effect.last
        if not (span._state == RUNNING if last is span else stage_of(last) == BEGUN):
            return TO_DO
        shown = {
            "question": f"{label} was started, but its outcome was not recorded. "
            "Find out whether it took effect: should it be tried again, or is it done?",
            "draft": draft,
            "choices": {"retry": None, "done": "text"},
        }
        name = f"outcome {span._tries if effect is None else effect.starts}"
        decision = ask(self._frame, name, shown, by_place=True, shared=effect.id if effect else "")
        if decision["decision"] != "done":
            return TO_DO
        self._frame.skip_recorded_steps()
        return decision["text"]

    def begin(self) -> None:
        """Record that the effect is about to start."""
        span, frame = self._span, self._frame
        # A pause comes only where its author put one. A stop can come anywhere, and leaves a doubt.
        span._state, frame.safe_halts = RUNNING, Pause
        span._tries += 1
        if self.effect is not None:
            self._add_to_entry(start=self.effect.starts + 1)
            self._has_started = True
        frame.write(commit=True)

    def keep(self, result: Any) -> None:
        """Note the result, in a form that a store keeps, for the other tries."""
        if self.effect is not None and self._keys is not None and not self._span.reused:
            start = self.effect.starts + (not self._has_started)
            self._add_to_entry(result=detached(result), start=start, **self._keys.after_call())

    def _add_to_entry(self, **facts: Any) -> None:
        ledger = ledger_of(self._frame)
        with self._frame.run.lock:
            self._span._note(effect={**(self._span._notes.effect or {}), **facts})
            ledger.add(self._span)


def replay(frame: Frame, span: Span) -> Any:
    """What a finished span gave, or raised."""
    return snapshot(_lend(frame, raise_recorded(span)))


def _lend(frame: Frame, span: Span) -> Any:
    """What the span gave. It keeps a copy, since the caller may change that."""
    [span._returned], [value] = frame.run.record.lend(span, [span._returned])
    return value


def raise_recorded(span: Span) -> Span:
    """Raise the exception that a finished span ended with. If it has none, give the span."""
    if span.exception is not None:
        raise span.exception
    return span


def choose(name: str, subject: str, decide: Callable[[], T]) -> T:
    """What `decide` gives or raises about the text `subject`; on a resume, what it did before.

    It is no effect: it is committed with the work that follows from it, and asked again if a crash
    comes first. So is one whose value a store cannot keep.
    """
    parent = current_frame()
    if parent is None or parent.run.record.format < 2:
        return decide()
    span = parent.next("choice", name, str.__str__(subject))
    if span._state == DONE and not span._notes.unstorable:
        return _lend(parent, raise_recorded(span))  # type: ignore[no-any-return]
    span._state, span._any_order = OPEN, True  # a callback may be added or removed
    with Work(parent, span) as frame:
        value = decide()
        try:
            span._returned = frame.run.record.storable(value, name, strict=True)
            _lend(frame, span)
        except WrongTypeError:
            span._note(unstorable=True)
        span.ok = True
    return value
