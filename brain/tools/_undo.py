"""Undoing the tool calls of a piece of work, for a `Saga`.

It works from the record alone, so another process can undo the calls. A call whose outcome is not
known is undone only after a person has said that it took effect.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from brain._runtime.frame import Frame
from brain._runtime.people import ask
from brain._runtime.threads import resolved
from brain._values.plain import detached
from brain._values.secrets import masked
from brain._values.span import DONE, HALTED, RUNNING, Span
from brain.errors import ConfigError, ToolError
from brain.tools._call import identity, label_of
from brain.tools._tool import UNDOABLE, Tool, needs_self


def undo_calls(frame: Frame, work: Span, tools: Iterable[Tool[..., Any]]) -> list[dict[str, Any]]:
    """Undo the calls below `work`, newest first. `tools` are those that the pattern holds."""
    spans = sorted(_to_undo(work), key=lambda span: -(span.start + span.seconds))
    held = list(tools)
    # All are found before any is undone, so that a wrong set-up can be mended and resumed.
    found = [(span, _tool_of(frame, span, held)) for span in spans]
    rows, undone = [], set(frame.span._notes.undone)
    try:
        for span, tool in found:
            rows.append(_undo(frame, span, tool))
            undone.add(_undo_of(span)["id"])
    finally:  # if it is stopped half way, a Saga above it undoes only the rest
        if undone:
            frame.span._note(undone=sorted(undone))
    return [row for row in rows if row]


def _undo_of(span: Span) -> dict[str, Any]:
    return span._notes.undo or {}


def _to_undo(span: Span) -> Iterator[Span]:
    """The calls below `span` that have an undo, may have taken effect, and are not undone yet."""
    is_unknown = span._notes.timed_out or span._state in (RUNNING, HALTED)
    if span._notes.undo and ("result" in span._notes.undo or is_unknown):
        yield span
    undone = set(span._notes.undone)
    for entry in span._entries:
        if not (undone and entry.kind in ("tool", "around_tool")):  # those are the undos
            yield from (call for call in _to_undo(entry) if _undo_of(call)["id"] not in undone)


def _tool_of(frame: Frame, span: Span, held: list[Tool[..., Any]]) -> Tool[..., Any]:
    """The tool object that made the call.

    In another process that is gone, so it is the only tool with the same `identity` among those
    that the pattern holds, or else among all.
    """
    call = _undo_of(span)
    if (same := UNDOABLE.get(call["object"])) is not None:
        return same
    for among in held, list(UNDOABLE.values()):
        usable = (each for each in among if each.undo and not needs_self(each.undo))
        alike = {each.undo: each for each in usable if identity(each) == call["tool"]}
        if len(alike) == 1:
            return alike.popitem()[1]
    raise ConfigError(
        f"{label_of(span)} must be undone, but it is not clear which tool here made that call. "
        f"Name it, as in Saga(..., tools=[{span.name}]), and resume the run {frame.run.id!r}."
    )


def _undo(frame: Frame, span: Span, tool: Tool[..., Any]) -> dict[str, Any] | None:
    """Undo one call, and give a row that says how that went. None if there was nothing to undo."""
    call, undo = _undo_of(span), tool.undo
    assert undo is not None
    result = detached(call.get("result"))
    if span._state != DONE or "result" not in call:
        shown = {
            "question": f"{label_of(span)} was started, but its outcome is not known. If it took "
            "effect it will be undone: is it done, or is there nothing to undo?",
            "draft": None,
            "choices": {"done": "text", "nothing": None},
        }
        if (decision := ask(frame, "outcome", shown))["decision"] == "nothing":
            return None
        result = decision["text"]
    given = detached(call["arguments"])
    arguments = _defaults(tool) | given | dict.fromkeys(call["context"], frame.scope.context)
    row = {"tool": tool.name, "arguments": given, "ok": True, "error": None}
    try:
        if isinstance(undo, Tool):
            resolved(undo(result, **arguments))
        else:
            # As a tool, the undo is recorded too, so that a resume does not repeat it.
            name = f"undo_{tool.name}"[:64]
            Tool(lambda **given: undo(result, **given), name=name, schema={})(**arguments)
    except Exception as error:
        if isinstance(error, ConfigError):
            raise
        why = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        row |= {"ok": False, "error": f"{label_of(span)} could not be undone: {masked(why)}"}
    return row


def _defaults(tool: Any) -> dict[str, Any]:
    """The tool's default arguments, for those parameters that its undo has too."""
    try:
        asked = list(inspect.signature(tool.undo).parameters)[1:]
        own = inspect.signature(tool.function).parameters
    except ValueError:  # a built-in function with no signature
        return {}
    return {n: own[n].default for n in asked if n in own and own[n].default is not own[n].empty}
