"""Side effects: work that a resume must not repeat, even when a crash hid its outcome.

Keeping what a callback chose, so that a resume takes the same course.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from brain._runtime.budget import Pause
from brain._runtime.frame import Frame, current_frame
from brain._runtime.people import ask
from brain._runtime.threads import resolved
from brain._runtime.work import Work
from brain._values.plain import digest, snapshot
from brain._values.span import DONE, OPEN, RUNNING, Span
from brain.errors import WrongTypeError

P = ParamSpec("P")
T = TypeVar("T")

TO_DO: Any = object()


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
    span = parent.next("once", name, "", digest(_fixed(args), _fixed(kwargs, keywords=True)))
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
    """A clock or a die from the standard library. If a crash hid its value, nothing saw that."""
    owner = getattr(fn, "__self__", None)
    module = getattr(fn, "__module__", None) or getattr(owner, "__module__", None)
    return module in ("time", "datetime", "random", "secrets", "uuid")


def _fixed(value: Any, *, keywords: bool = False) -> Any:
    """What a resume compares of the arguments. One that `fn` may have changed counts by type."""
    if keywords:
        return {name: _fixed(item) for name, item in value.items()}
    if type(value) is tuple:
        return [_fixed(item) for item in value]
    return value if isinstance(value, Hashable) else type(value).__name__


def start_effect(frame: Frame, label: str, draft: Any = None) -> Any:
    """Record that an effect is about to start, and give TO_DO; or its result, if it has happened.

    That is for a person to say: after a crash between the start and the record, nobody else knows.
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
            if frame.past is not None:
                frame.past.excuse()
            return decision["text"]
    # A pause inside it is its author's doing. A stop can come anywhere, so that leaves a doubt.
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


def name_of(fn: object) -> str:
    """The name of a function, a partial or a callable object."""
    fn = getattr(fn, "func", fn) if not hasattr(fn, "__name__") else fn
    return str(getattr(fn, "__name__", type(fn).__name__))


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
    span._state, span._any_order = OPEN, True  # loose, since a callback may be added or removed
    with Work(parent, span) as frame:
        value = decide()
        try:
            span._returned = snapshot(frame.run.record.storable(value, name, strict=True))
        except WrongTypeError:
            span._note(unstorable=True)
        span.ok = True
    return value
