"""Facts that hold for the whole run once any branch has come upon them.

They are `details["marks"]` of the span that found them, so they are there after a resume.
"""

from __future__ import annotations

from brain._runtime.frame import Frame

UNTRUSTED = "untrusted"  # text from this source has been read
ALWAYS = "always"  # a person has approved every call of this tool


def marks(frame: Frame, kind: str) -> list[str]:
    """Those of one kind, in the order that they were made."""
    with frame.run.lock:
        return list(_all(frame).get(kind, ()))


def mark(frame: Frame, kind: str, text: str) -> None:
    with frame.run.lock:
        _all(frame).setdefault(kind, {})[text] = None
        details = frame.span.details or {}
        if [kind, text] not in (own := details.get("marks", [])):
            frame.span.details = {**details, "marks": [*own, [kind, text]]}


def _all(frame: Frame) -> dict[str, dict[str, None]]:
    run = frame.run
    if run.marks is None:
        run.marks = {}
        for span in run.record.tree._everything():
            for kind, text in span.details.get("marks", ()) if span.details else ():
                run.marks.setdefault(kind, {})[text] = None
    return run.marks
