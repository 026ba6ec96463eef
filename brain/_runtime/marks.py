"""Marks: facts that hold for a whole run once any branch has come upon them.

Each is kept on a span, so that a resume finds it again.
"""

from __future__ import annotations

from brain._runtime.frame import Frame

UNTRUSTED = "untrusted"  # text from this source has been read
ALWAYS = "always"  # a person has approved every call of this tool
REMINDED = "reminded"  # the reminder for the question with this id has been sent


def marks(frame: Frame, kind: str) -> list[str]:
    """The run's marks of one kind, in the order that they were made."""
    with frame.run.lock:
        return list(_every_mark(frame).get(kind, ()))


def mark(frame: Frame, kind: str, text: str) -> None:
    """Make a fact known to the whole run, and keep it on this frame's span."""
    with frame.run.lock:
        _every_mark(frame).setdefault(kind, {})[text] = None
        if [kind, text] not in (own := frame.span._notes.marks):
            frame.span._note(marks=[*own, [kind, text]])


def _every_mark(frame: Frame) -> dict[str, dict[str, None]]:
    run = frame.run
    if run.marks is None:
        run.marks = {}
        for span in run.record.tree._everything():
            for kind, text in span._notes.marks:
                run.marks.setdefault(kind, {})[text] = None
    return run.marks
