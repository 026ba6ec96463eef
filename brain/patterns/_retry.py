"""One pattern, tried until it succeeds."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import KW_ONLY
from typing import Any, Generic

from brain.authoring import (
    Bookmark,
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    StepLog,
    Value,
    checks,
    current_run,
    declared,
    once,
    setting,
)
from brain.patterns._fallback import Accept, first_accepted

_LONGEST_WAIT = 30.0


@declared
class Retry(DeclaredPattern, Generic[Value]):
    """Run a pattern again, with back-off, until its result is ok and accepted.

    A pause, a person's rejection or a stop of the enclosing budget passes through. A tool call that
    an earlier try has made is not made again.

    A deadline cuts a wait short, and a resume waits only for what is left of it.

    These finer rules hold for every pattern that runs a child again for the same task:

    - A try's first call with given arguments gets the result of another try's first, its second
      that of the second, and so on. An argument that is the try's own task counts as equal,
      whatever feedback was added to it.
    - A call that is under way, waits for approval or is being undone is waited for, so a person is
      asked only once.
    - A reused call needs no approval, counts against no budget and makes no new change to `state`.
      A `permit` can deny it.
    - An idempotent tool and a function step run again with the same `idempotency_key`, and a clock
      that is read through `once` is read again.
    - If the child is itself a tool that is not idempotent, a second try could only give the same
      result. It fails at once, and says so.
    - For `once`, the variables that a lambda uses count as arguments. So do the attributes that a
      method reads, if it is given none. A list that the call itself changes does not count.
    - Tools of one name are told apart by their function, and by the settings in its object or
      closure, but not by a token, a session's id or an open connection. Give tools that differ only
      in those different names.

    Args:
        pattern: What to try.
        attempts: The most tries, the first one included.
        accept: `f(result)` says whether an ok result is good enough.
        backoff: Seconds before the second try. It doubles with each one after, up to 30, or
            stays as it is if it is more than that.
        repeat_tools: Whether each try makes its own tool calls, though another has made the same.

    >>> replies = iter(["soon", "1974"])
    >>> Retry(lambda task: next(replies), accept=lambda r: r.answer.isdigit()).run("When?").answer
    '1974'
    """

    pattern: Converted[ChildLike[Value], Child] = setting(Child)
    _: KW_ONLY
    attempts: int = setting(checks.whole_number, default=3)
    accept: Accept | None = setting(checks.function, "result", default=None)
    backoff: float = setting(checks.amount, default=0.1)
    repeat_tools: bool = False

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        steps = StepLog("retry_steps", **kwargs)
        steps.as_tries(self.pattern, repeat_tools=self.repeat_tools)
        return first_accepted(steps, self._tries(steps, task), self.accept)

    def draw_flow(self, pen: Pen) -> Part:
        return pen.repeat(pen.child(self.pattern), "ok?", f"retry (max {self.attempts})")

    def _tries(self, steps: StepLog, task: str) -> Iterator[PatternResult]:
        wait = self.backoff
        for round in range(1, self.attempts + 1):
            if round > 1 and wait:
                # A run of an earlier release has a record of when the wait began.
                past = time.time() - once(time.time) if Bookmark().next_step == "time" else 0
                current_run().sleep(min(wait, wait - past))
                wait = max(self.backoff, min(2 * wait, _LONGEST_WAIT))
            yield steps.run(self.pattern, task, round=round)
