"""What goes with a task's text: the value that it stands for, and attachments.

Patterns pass text, so these are looked up in the tree when they are needed. A run that has none
pays nothing, and a plain subclass hands them on without knowing.
"""

from __future__ import annotations

from typing import Any

from brain._runtime.frame import Frame
from brain._values.attachment import Attachment
from brain._values.span import DONE


def attachments_at(frame: Frame, *, every: bool = False) -> tuple[Attachment, ...]:
    """Those of every task above, the outermost first. With `every`, also those left behind."""
    found: list[Attachment] = []
    for above in frame.line() if frame.run.has_attachments else ():
        if above.given is not None:
            found = [*(() if above.given.alone and not every else found), *above.given.attachments]
    return tuple(dict.fromkeys(found))


def value_behind(frame: Frame, text: str, *, inside: bool = True) -> Any:
    """The value of the nearest task or earlier result that has this text, or else None.

    Without `inside`, the results of the frame's own children do not count.
    """
    below = None
    for above in reversed(frame.line()):
        is_skipped = above.span.kind == "fork" or (above is frame and not inside)
        entries = [] if is_skipped else above.span.entries
        end = next((n for n in reversed(range(len(entries))) if entries[n] is below), len(entries))
        for place in reversed(range(end)):
            entry = entries[place]
            results = [entry] if entry.kind == "pattern" else entry.patterns()
            # Branches may have one text for several values, and the very object tells them apart.
            alike = [s for s in results if s.state == DONE and s.answer == text]
            for span in sorted(alike, key=lambda span: span.answer is not text):
                if span.value.value is not None:
                    return span.value.value
        if above.given is not None and above.given.value is not None and above.given == text:
            return above.given.value
        below = above.span
    return None
