"""Checks on what goes into a pattern and what comes out."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY
from itertools import islice
from typing import Any, Generic, Literal

from brain.authoring import (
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
    name_of,
    setting,
)
from brain.errors import (
    AuthError,
    ConfigError,
    ContextOverflowError,
    ModelError,
    PatternError,
    QuotaError,
    RateLimitError,
    RejectedError,
    ServerError,
)

Check = Callable[[Any], object]
Checks = Converted[Check | Iterable[Check] | None, list[Check]]

_REFUSALS = AuthError | QuotaError | RateLimitError | ContextOverflowError  # before any reply
_HIDDEN = "[withheld]"


@declared
class Guard(DeclaredPattern, Generic[Value]):
    """Check the task before a pattern runs, and its result after.

    A check fails by giving False, a reason as text, `(False, reason)` or a failed result, or by
    raising. It passes by giving True or None, so wrap a regular expression's match in `bool`.
    `metadata["violations"]` lists the reasons.

    A result that is withheld has no answer, value, steps or children, and none of the child's
    metadata. The trace, the store and the events still have them, but no conversation does. In a
    chat, the pattern is shown only earlier turns that have passed the checks.

    The patterns around it see none of a withheld result either, even if the run pauses or stops
    before the checks. Where a reason quotes the whole answer, that becomes `[withheld]`, but a
    quote of a part stays.

    A result that fails with no answer is withheld too, with `metadata["unchecked"]`. It keeps its
    stop reason, and the class of a provider's error. It keeps its error if that passes `after`, as
    the answer and value of a failed result. A person's reason, a broken connection and a provider's
    refusal of the key, the rate or the prompt's size need no check. Any other error of a model is
    only in the trace.

    A result that passes keeps its value, metadata, steps and children, which may hold drafts. Where
    its error quotes that of a step or a call, the same rule applies to the quote.

    Args:
        pattern: What is guarded.
        before: `f(task)`, or a list of them.
        after: `f(result)`, or a list of them. A failed result is checked too.
        on_violation: `"fail"` stops at the first violation and withholds the answer. `"warn"`
            makes every check, and only reports.

    >>> def short(result):
    ...     return len(result.answer) < 5 or "too long"
    >>> print(Guard(str.upper, after=short).run("a secret"))
    error: Guard withheld the answer: too long
    """

    pattern: Converted[ChildLike[Value], Child] = setting(Child)
    _: KW_ONLY
    before: Checks = setting(checks.functions, "task", default=None)
    after: Checks = setting(checks.functions, "result", default=None)
    on_violation: Literal["fail", "warn"] = "fail"

    def settings_changed(self, names: Collection[str]) -> None:
        if self.on_violation not in ("fail", "warn"):
            raise ConfigError(f'on_violation must be "fail" or "warn", got {self.on_violation!r}.')

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult[Value]:
        steps = StepLog("guard_steps", **kwargs)
        strict = self.on_violation == "fail"
        tell = steps.screen(self.before, self.after) if strict else None
        violations = self._violations(steps, self.before, task)
        if tell is not None:
            tell(not violations)
            steps.decide_on(task, "refused" if violations else "passed")
        if violations and strict:
            return steps.failed(f"Guard refused the task: {violations[0]}", violations=violations)
        # From the start, so that a pause or a stop before the checks shows nothing either.
        steps.withheld = strict and bool(self.after)
        if not steps.withheld:
            current_run().answer_follows()
        result = steps.run(self.pattern, task)
        if result.ok or result.answer:
            violations += self._violations(steps, self.after, result)
        elif steps.withheld:
            return self._unchecked(steps, result)
        if violations and strict:
            steps.decide_on(result.answer, "refused")
            return _withheld(steps, result, violations[0])
        steps.withheld = False
        passed = steps.pass_on(result, violations=_violations_in(result) + violations)
        if passed.error and strict and self.after:
            error = _without_quoted_errors(result)
            if error != passed.error and not self._error_passes(steps, result):
                passed.error, passed.exception = error, _stand_in(result.exception, error)
        return passed

    def draw_flow(self, pen: Pen) -> Part:
        def decisions(tests: list[Check]) -> list[Part]:
            return [pen.node(name_of(check), "decision") for check in tests]

        return pen.chain(*decisions(self.before), pen.child(self.pattern), *decisions(self.after))

    def _violations(self, steps: StepLog, tests: list[Check], subject: object) -> list[str]:
        reasons = filter(None, (_violation(steps, check, subject) for check in tests))
        return list(islice(reasons, 1 if self.on_violation == "fail" else None))

    def _unchecked(self, steps: StepLog, result: PatternResult) -> PatternResult:
        """For a failure with no answer. Its error may quote a reply, as a typed output's does."""
        steps.hold_turns()
        steps.decide_on("", "rejected" if result.stop_reason == "rejected" else "refused")
        cause, error = result.exception, _harmless_error(result)
        if error is None and self._error_passes(steps, result):
            error = result.error
        if error is None:
            how = (
                f"failed with {type(cause).__name__}" if cause else f"ended as {result.stop_reason}"
            )
            error = f"{result.trace.name} {how}. Guard withheld the error, which is in the trace"
        inner = [each if str(each) in error else _HIDDEN for each in _violations_in(result)]
        about: Any = {"stop_reason": result.stop_reason, "violations": inner, "unchecked": True}
        failed = steps.failed(error, **about)
        failed.exception = _stand_in(cause, error)
        return failed

    def _error_passes(self, steps: StepLog, result: PatternResult) -> bool:
        """Whether its error passes as an answer would. That of a model's bad reply never does."""
        if not (error := result.error) or isinstance(result.exception, ModelError):
            return False
        as_answer = PatternResult(error, ok=False, error=error, value=error)
        return not self._violations(steps, self.after, as_answer)


def _violation(steps: StepLog, check: Check, subject: object) -> str:
    """Why the check fails, or nothing."""
    reason, error = steps.objection(check, subject)
    if error is not None:
        return f"the check {name_of(check)} raised {type(error).__name__}: {error}"
    return "" if reason is None else reason or f"the check {name_of(check)} failed"


def _withheld(steps: StepLog, result: PatternResult, reason: str) -> PatternResult:
    reason = _without(result.answer, reason)
    error = f"Guard withheld the answer: {reason}"
    if result.ok:
        return steps.failed(error, violations=[reason])
    # The child's own error may quote any of its work, so only how it ended is told.
    error += f" (and {result.trace.name} had failed)"
    return steps.failed(error, stop_reason=result.stop_reason, violations=[reason])


def _without_quoted_errors(child: PatternResult) -> str:
    """Its answer has passed. But its error may quote those of steps and calls, which have not."""
    raised = [child.exception, *(span.exception for span in child.trace.walk())]
    shown = {str(each): _harmless_cause(each) for each in raised if each is not None}
    below = [*child.children]
    for each in below:  # the list grows by their children
        if each.ok or (each.answer and each.answer == child.answer):
            below += each.children
        else:
            shown[each.error or ""] = _harmless_error(each)
    return _replaced(child.error or "", {text: shown[text] or _HIDDEN for text in shown})


def _stand_in(cause: BaseException | None, error: str) -> BaseException | None:
    """The exception to go with `error`. The first may hold a reply, or be chained to one."""
    if isinstance(cause, ModelError):
        kind = next(
            each for each in type(cause).__mro__ if each.__module__ == ModelError.__module__
        )
        made: ModelError = kind(error)
        made.status = cause.status
        return made
    if cause is None or (str(cause) in error and not _holds_more(cause)):
        return cause
    return (RejectedError if isinstance(cause, RejectedError) else PatternError)(error)


def _holds_more(cause: BaseException) -> bool:
    return isinstance(cause, PatternError) or bool(cause.__cause__ or cause.__context__)


def _violations_in(result: PatternResult) -> list[str]:
    """Those that an inner Guard has found."""
    inner = result.metadata.get("violations")
    return inner if type(inner) is list else []


def _harmless_error(result: PatternResult) -> str | None:
    """Why it failed, if that is known in words that quote none of its work."""
    if result.stop_reason == "rejected":
        while rejected := [each for each in result.children if each.stop_reason == "rejected"]:
            result = rejected[-1]
        if result.metadata.get("decision") == "reject" or "unchecked" in result.metadata:
            return result.error  # the person's reason
    return None if result.exception is None else _harmless_cause(result.exception)


def _harmless_cause(cause: BaseException) -> str | None:
    """A server's own words may quote the reply that it choked on, also within those of a list."""
    is_outage = type(cause) is ServerError and not cause.status
    is_harmless = is_outage or isinstance(cause, _REFUSALS | RejectedError)
    return str(cause) if is_harmless and not str(cause).startswith("Every model failed") else None


def _without(answer: str, reason: str) -> str:
    """A reason may quote the answer, as `int(answer)` does in its error."""
    forms = (repr(answer)[1:-1], answer.strip()) if answer.strip() else ()
    return _replaced(reason, dict.fromkeys(forms, _HIDDEN))


def _replaced(text: str, changes: dict[str, str]) -> str:
    """The longest go first. A short one, such as "a", also occurs inside words that stay."""
    quotes = sorted((each for each in changes if each and each in text), key=len, reverse=True)
    forms = (re.escape(q) if len(q) > 7 else rf"(?<!\w){re.escape(q)}(?!\w)" for q in quotes)
    return re.sub("|".join(forms), lambda found: changes[found[0]], text) if quotes else text
