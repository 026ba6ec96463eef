"""`changed`: letting new code follow the record of a run that earlier code began."""

from __future__ import annotations

from brain._runtime.frame import current_frame
from brain._runtime.work import Work
from brain._values import checks
from brain._values.span import DONE


def changed(name: str) -> bool:
    """True for a run that has not passed this place, and False for one that did under earlier code.

    Put new steps under `if changed("a name"):`, so that waiting runs can still go on. Each call
    keeps its answer for a resume. Once no run that got False is left, take the call out.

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
