"""Side effects, and choices: work whose outcome a resume takes from the record.

The rule for an effect: its start is stored before it happens, and its result afterwards. If a crash
comes between the two, a person is asked, and it is never just done again. A choice, such as a
route or a loop's condition, is kept so that a resume takes the same course.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from brain._runtime.budget import Pause
from brain._runtime.frame import Frame, current_frame
from brain._runtime.people import ask
from brain._runtime.threads import resolved
from brain._runtime.work import Work
from brain._values.functions import name_of
from brain._values.plain import digest, snapshot
from brain._values.span import DONE, OPEN, RUNNING, Span
from brain.errors import WrongTypeError

P = ParamSpec("P")
T = TypeVar("T")

TO_DO: Any = object()  # what `start_effect` gives if the effect is still to happen


def once(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn`, and on a resume give the same value back without calling it.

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
    span = parent.next(
        "once", name, "", digest(_comparable(args), _comparable(kwargs, keywords=True))
    )
    if span._state == DONE:
        return replay(span)  # type: ignore[no-any-return]
    with Work(parent, span) as frame:
        value: Any = TO_DO if _only_reads(fn) else start_effect(frame, f"once({name})")
        if value is TO_DO:
            value = resolved(fn(*args, **kwargs))
        value = frame.run.record.storable(value, f"the value of once({name})", strict=True)
        span._returned, span.ok = snapshot(value), True
    return value  # type: ignore[no-any-return]


def _only_reads(fn: object) -> bool:
    """Whether it is a clock or a random source of the standard library, and so safe to repeat."""
    owner = getattr(fn, "__self__", None)
    module = getattr(fn, "__module__", None) or getattr(owner, "__module__", None)
    return module in ("time", "datetime", "random", "secrets", "uuid")


def _comparable(value: Any, *, keywords: bool = False) -> Any:
    """What a resume compares of the arguments. One that `fn` may have changed counts by type."""
    if keywords:
        return {name: _comparable(item) for name, item in value.items()}
    if type(value) is tuple:
        return [_comparable(item) for item in value]
    return value if isinstance(value, Hashable) else type(value).__name__


def start_effect(frame: Frame, label: str, draft: Any = None) -> Any:
    """Record that an effect is about to start, and give TO_DO; or its result, if it has happened.

    If a crash came after an earlier start, only a person can say whether it has happened.
    """
    span = frame.span
    if span._state == RUNNING:
        shown = {
            "question": f"{label} was started, but its outcome was not recorded. "
            "Find out whether it took effect: should it be tried again, or is it done?",
            "draft": draft,
            "choices": {"retry": None, "done": "text"},
        }
        decision = ask(frame, f"outcome {span._tries}", shown, by_place=True)
        if decision["decision"] == "done":
            frame.skip_recorded_steps()
            return decision["text"]
    # A pause comes only where its author put one. A stop can come anywhere, and leaves a doubt.
    span._state, frame.safe_halts = RUNNING, Pause
    span._tries += 1
    frame.write(commit=True)
    return TO_DO


def replay(span: Span) -> Any:
    """What a finished span gave, or raised, the first time."""
    return snapshot(raise_recorded(span)._returned)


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
        return replay(span)  # type: ignore[no-any-return]
    span._state, span._any_order = OPEN, True  # a callback may be added or removed
    with Work(parent, span) as frame:
        value = decide()
        try:
            span._returned = snapshot(frame.run.record.storable(value, name, strict=True))
        except WrongTypeError:
            span._note(unstorable=True)
        span.ok = True
    return value
