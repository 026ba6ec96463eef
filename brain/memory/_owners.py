"""Whose conversation or memory is meant. All that outlives a run has a named owner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from brain._runtime.current import mark, marks
from brain._runtime.frame import Frame, current_frame
from brain._runtime.record import OwnerError
from brain._runtime.threads import resolved
from brain._values import checks
from brain._values.plain import digest

Owner = str | Callable[[Any], str] | None
"""A name, a function of the run's context that gives one, or None if nobody is named."""

UNNAMED = "default"
_OWNER = "owner"  # a mark: the digest of a name that the run's first context gave


def owner_name(what: str, keyword: str, given: Owner, *, may_be_shared: bool) -> str:
    """The name that `given` stands for in this run.

    `may_be_shared` says whether all the clients of a server may use one that is written out.
    """
    frame = current_frame()
    context = frame and frame.scope.context
    if callable(given):
        name = name_from(given, context, keyword)
        _check_same_owner(frame, name, what)  # type: ignore[arg-type]
        return name
    if frame is not None and not frame.run.record.is_before_owners:
        fix = f"Write {keyword}=lambda context: ..., to give each user their own"
        if given == "":
            raise OwnerError(f"{keyword}= is empty, so all who have none would share {what}.")
        if frame.run.record.origin.client and (given is None or not may_be_shared):
            raise OwnerError(f"All the clients of this server would share {what}. {fix}.")
        if given is None and context is not None:
            raise OwnerError(
                f"This run has a context, but {what} names no owner, so all users would share it. "
                f'{fix}, or a fixed {keyword}="..." if they are meant to share.'
            )
    return UNNAMED if given is None else checks.text(keyword, given)


def name_from(function: Callable[[Any], Any], context: Any, keyword: str) -> str:
    if context is None:
        raise OwnerError(
            f"{keyword}= is a function of the run's context, but here is none. "
            "Use Runner(pattern).run(task, context=...), or a server's context=."
        )
    try:
        name = resolved(function(context))
    except Exception as error:
        raise OwnerError(f"The function {keyword}= raised {type(error).__name__}.") from error
    if not (isinstance(name, str) and name):
        got = "an empty one" if name == "" else type(name).__name__
        raise OwnerError(f"What the function {keyword}= gives must be text, got {got}.")
    return name


def _check_same_owner(frame: Frame, name: str, what: str) -> None:
    """A resume may be given another context, but the run stays that of its first owner."""
    record = frame.run.record
    if not (record.has_other_context and frame.scope.context is record.context):
        mark(frame, _OWNER, digest(name))
    elif digest(name) not in marks(frame, _OWNER):
        raise OwnerError(
            f"Run {record.id!r} began with another context, so {what} could be another user's. "
            "Resume it with the context that it began with."
        )
