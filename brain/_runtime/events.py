"""What a run tells those who watch it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from brain._runtime.result import PatternResult
from brain._values.span import Span


@attrs.frozen
class Event:
    """Something that happened in a run.

    | kind | when | data |
    |---|---|---|
    | `start` | a pattern, model call or retrieval begins | `kind`, `task` |
    | `end` | it ends | `kind`, `answer`, `ok`, `error` |
    | `token` | a model gives a piece of text | that text |
    | `reasoning` | a model gives a piece of its reasoning | that text |
    | `tool_call` | a tool is asked for | `name`, `arguments` |
    | `tool_result` | it ends | `name`, `result`, `ok` |
    | `waiting` | a question is left for a person | the question |

    Attributes:
        kind: One of the above, or one of your own from `current_run().emit`.
        path: The names from the outermost pattern down to where it happened.
        data: See above.
        result: On a pattern's `end`, its result. So the last event has the run's.
        run_id: The id of the run.
        span: The piece of work that it belongs to. It tells apart branches of one name.
        parent: The span above that one.
        is_answer: For a token, whether it goes unchanged to the answer of the whole run.
    """

    kind: str
    path: tuple[str, ...]
    data: Any = None
    result: PatternResult | None = attrs.field(default=None, kw_only=True, repr=False)
    run_id: str = attrs.field(default="", kw_only=True, repr=False)
    span: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    parent: Span | None = attrs.field(default=None, kw_only=True, repr=False)
    is_answer: bool = attrs.field(default=False, kw_only=True, repr=False)


Listener = Callable[[Event], object]


def opening(span: Span) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool":
        import json

        return "tool_call", {"name": span.name, "arguments": json.loads(span.task)}
    return "start", {"kind": span.kind, "task": span.task}


def closing(span: Span) -> tuple[str, dict[str, Any]]:
    if span.kind == "tool":
        result = span.answer if span.ok else span.error
        return "tool_result", {"name": span.name, "result": result, "ok": span.ok}
    return "end", {"kind": span.kind, "answer": span.answer, "ok": span.ok, "error": span.error}
