"""`PatternResult`, and how a span that has ended becomes one.

The rule: the record's result is never handed out. Callers get a copy, which they may change.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, cast

import attrs

from brain._values.messages import Value
from brain._values.plain import clip, error_text, is_flat_data, snapshot, to_plain, to_text, visible
from brain._values.secrets import masked
from brain._values.span import DONE, HALTED, SHOWN, Span, Step, route_of, unknown_citations
from brain._values.usage import NOTHING, Usage, as_dict, summed
from brain.errors import ConfigError, PatternError, RejectedError

if TYPE_CHECKING:
    import os
    from pathlib import Path

FORMAT = 1  # of `PatternResult.to_dict()`
_CHANGEABLE = ("value", "metadata")

Lend = Callable[[Span, list[Any]], tuple[list[Any], list[Any]]]  # as `Record.lend`


@attrs.define(repr=False, getstate_setstate=False)
class PatternResult(Generic[Value]):
    """The outcome of a run. An author gives the answer; the run fills in the rest.

    `str(result)` is the answer, or why there is none.

    Attributes:
        answer: The text to pass on.
        steps: The moves that led to it.
        iterations: How many turns that took.
        ok: Whether the pattern has done what it was to do.
        error: Why it is not ok, or what went wrong though it is.
        metadata: What else the pattern has to tell, such as `sources` or `chain_steps`.
        stop_reason: Why it ended. By default `"done"`, or `"error"` if it is not ok.
        value: The typed answer, where `output=` was given. None if there is none.
        exception: The exception behind a failure.
        usage: The cost of everything in the run.
        trace: The run as a tree.
        children: The full result of each child pattern, in order.
        run_id: The id of the run.
        pending: Every open question, as a dict with `id`, `question` and `draft`.

    >>> print(PatternResult("42"), PatternResult(ok=False, error="no data"))
    42 error: no data
    """

    answer: str = ""
    steps: list[Step] = attrs.Factory(list)
    iterations: int = 0
    ok: bool = True
    error: str | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)
    stop_reason: str = attrs.field(
        default=attrs.Factory(lambda self: "done" if self.ok else "error", takes_self=True),
        kw_only=True,
    )
    value: Value = attrs.field(default=cast(Any, None), kw_only=True)
    exception: BaseException | None = attrs.field(default=None, kw_only=True, eq=False)
    usage: Usage = attrs.field(default=NOTHING, kw_only=True, eq=False)
    trace: Span = attrs.field(default=Span("pattern", ""), kw_only=True, eq=False)
    children: list[PatternResult] = attrs.field(factory=list, kw_only=True, eq=False)
    run_id: str = attrs.field(default="", kw_only=True, eq=False)
    pending: list[dict[str, Any]] = attrs.field(factory=list, kw_only=True, eq=False)
    _record: Any = attrs.field(default=None, init=False, eq=False)  # what `resume` goes on from

    _is_shared: ClassVar = True  # `detached` leaves it as it is

    @classmethod
    def from_error(cls, error: Exception, **fields: Any) -> PatternResult:
        """A failed result for an exception. A `ConfigError` is raised again instead."""
        if isinstance(error, ConfigError):
            raise error
        return cls(ok=False, error=error_text(error), exception=error, **fields)

    @property
    def suspended(self) -> bool:
        """Whether the run waits for a person, an event or a time."""
        return self.stop_reason == "suspended"

    @property
    def waiting_for(self) -> dict[str, Any] | None:
        """The first open question, or None."""
        return self.pending[0] if self.pending else None

    def explain(self) -> str:
        """Why it ended, then a line for each child or step."""
        lines, shown = [f"ended: {self.stop_reason}"], self
        routes = [route_of(shown, shown.children)]
        while shown._only_passes_on():
            shown = shown.children[0]
            routes.append(route_of(shown, shown.children))
        lines += [f"route: {route}" for route in routes if route is not None]
        if shown.children and not shown._has_own_steps():
            lines += [_explain_child(child) for child in shown.children]
        else:
            lines += [_explain_step(step) for step in shown.steps]
        if self.error and clip(self.error, 60)[:-1] not in lines[-1]:
            lines.append(f"why: {clip(self.error)}")
        if warning := unknown_citations(self):
            lines.append(f"warning: {warning}")
        lines += [f"warning: {clip(warning)}" for warning in dict.fromkeys(self._warnings())]
        lines += _edits(self.trace)
        drafts = (to_text(q["draft"]) for q in self.pending if q["draft"] is not None)
        lines += [f"draft: {clip(draft)}" for draft in drafts if draft not in ("", "{}", "[]")]
        return visible("\n".join(lines))

    def _warnings(self) -> list[str]:
        own = self.metadata.get("warnings")
        below = [warning for child in self.children for warning in child._warnings()]
        return [*map(str, own if isinstance(own, list) else ()), *below]

    def _only_passes_on(self) -> bool:
        """Whether it only repeats the result of a child with more to tell, as a Runner does."""
        if len(self.children) != 1:
            return False
        [child] = self.children
        same = (list(child.metadata), child.answer) == (list(self.metadata), self.answer)
        return same and bool(child.children or child._has_own_steps())

    def _has_own_steps(self) -> bool:
        kinds = {span.kind for span in self.trace.children}
        return bool(self.steps and kinds & {"tool", "steering"})

    def raise_for_error(self) -> Self:
        """Raise `PatternError` if this is not ok; else return it."""
        if not self.ok:
            raise PatternError(str(self), self) from self.exception
        return self

    def to_dict(self) -> dict[str, Any]:
        """JSON data. Typed values become dicts, and other objects their repr."""
        return {"version": FORMAT, **self._to_dict(), "trace": self.trace.to_dict()}

    def _to_dict(self) -> dict[str, Any]:
        data = {name: to_plain(getattr(self, name)) for name in _SAVED}
        data["usage"] = as_dict(self.usage)
        return {**data, "children": [child._to_dict() for child in self.children]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> PatternResult:
        """The result that `to_dict()` gave `data` for, without its exception."""
        if data.get("version", FORMAT) > FORMAT:
            raise ConfigError(
                f"This result has format {data['version']}, and this version of brain-patterns "
                f"reads up to {FORMAT}. Upgrade brain-patterns."
            )
        return cls._from_dict(data, Span.from_dict(data["trace"]) if "trace" in data else None)

    @classmethod
    def _from_dict(cls, data: dict[str, Any], trace: Span | None) -> PatternResult:
        result = cls(**{name: data[name] for name in _SAVED if name in data})
        result.steps = [Step(**step) for step in data.get("steps", ())]
        result.usage = Usage(**data.get("usage", {}))
        result.trace = trace or result.trace
        spans = iter(result.trace.patterns())
        result.children = [cls._from_dict(c, next(spans, None)) for c in data.get("children", ())]
        return result

    def to_records(self) -> list[dict[str, Any]]:
        """One flat row for each span of the trace, ready for `pandas.DataFrame`.

        A row has the span's own usage, without its children's, so that the rows add up.
        """
        return [
            {
                "path": "/".join(path),
                "depth": len(path) - 1,
                **{name: getattr(span, name) for name in SHOWN},
                **attrs.asdict(span._usage_without_children()),
            }
            for span, path in self.trace.paths()
        ]

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write what a notebook shows as one file that needs nothing else. Gives its path.

        It creates the folder, and replaces any file of that name. The file follows the reader's
        light or dark setting.

        The stop reason, the totals and the answer come first, then a row for each span. The path
        to each failure or open question is open, and so are the details of the first ten. A row
        opens to:

        - for a pattern, its children, and under `details` its task, answer, value and metadata.
          A router's row names its route;
        - for a model, the messages that were sent, the reply and its tool calls;
        - for a tool, the arguments, any edit that a person made to them, and the result;
        - for a retrieval, the query, and each source with its text and score;
        - for a person, the question and draft, then the choices and id, or the decision;
        - for a failure, the error, and the traceback without this library's frames.

        Under the answer are the images of the first prompt or question, and the sources, each
        with its file and slide, sheet or page. Those that it cites are open.

        Only the answer is formatted as Markdown. Backslashes, `$...$`, and marks in doubt, as in
        `*.py`, `__init__`, `> 5` or a lone `- 5`, stay as written. A list keeps its own numbers,
        and a table's row with too many cells keeps the rest in its last. Control characters, lone
        surrogates and bidirectional overrides are spelt out. A table that is too wide for the pane
        scrolls inside its own box.

        A large run is shortened to stay under 2 MB:

        - Beyond 1,200 spans, failures and open questions come first, one of each sort before any
          repeat. Then come the first ten, the last ten and the slowest of each name under a
          parent. A line with their totals stands for the rest.
        - A text of over 200,000 characters keeps its start and end. If the texts do not fit
          together, the longest are cut further, then lists such as a call's messages, then rows.
          The answer, errors and open questions keep eight times as much as other texts.
        - Spans over 16 levels deep are listed flat.

        A result from a store has no source lines in its tracebacks. One from `from_dict` has no
        tracebacks, routes, attachments or source texts in its rows, and only the last message of
        each prompt.
        """
        from brain._views.html import save_html

        return save_html(self, path)

    def _repr_html_(self) -> str:
        from brain._views.html import to_html

        return to_html(self)

    def __str__(self) -> str:
        if self.ok:
            return self.answer
        return f"{self.stop_reason}: {self.error}" if self.error else self.stop_reason

    def __repr__(self) -> str:
        shown = f"answer={clip(self.answer, 80)!r}"
        if not self.ok:
            shown = f"error={clip(self.error or '', 80)!r}"
        return f"PatternResult({shown}, ok={self.ok}, stop_reason={self.stop_reason!r})"

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the record could be resumed beside the original, and repeat its effects.
        return {**attrs.asdict(self, recurse=False), "_record": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


_SAVED = (
    *("answer", "ok", "stop_reason", "error", "value", "iterations"),
    *("steps", "metadata", "usage", "run_id", "pending"),
)


def _edits(span: Span) -> list[str]:
    """A line for each tool call below whose arguments a person changed."""
    changed = span.kind == "tool" and span._notes.arguments
    own = [f"edited by a person: {clip(span.name)}({clip(to_text(changed))})"] if changed else []
    shown = () if span._notes.withheld else span._entries
    return own + [line for entry in shown for line in _edits(entry)]


def _explain_child(child: PatternResult) -> str:
    route = "" if (label := route_of(child)) is None else f" (route: {label})"
    unknown = " (cites a passage that was not sent)" if unknown_citations(child) else ""
    return f"{clip(child.trace.name)}{route}: {clip(str(child))}{unknown}"


def _explain_step(step: Step) -> str:
    if step.action is None:
        return f"step {step.index}: {clip(step.text or step.thought)}"
    given = "" if step.action_input is None else clip(to_text(step.action_input))
    return f"{clip(step.action)}({given}): {clip(step.observation or step.text)}"


def is_rejection(error: BaseException | None) -> bool:
    """Whether a function raised because a person turned its work down."""
    result = error.result if isinstance(error, PatternError) else None
    return isinstance(error, RejectedError) or bool(result and result.stop_reason == "rejected")


def total(span: Span, *, deep: bool = False) -> None:
    """Sum its usage. With `deep`, also that of entries which other threads have not yet closed."""
    for entry in span._entries if deep else ():
        if entry._state != DONE:
            total(entry, deep=True)
    span.usage = summed([span._own_usage, *[entry.usage for entry in span._entries]])


def conclude(span: Span, result: PatternResult, run_id: str) -> None:
    """Fill in a result's usage, trace and children, and make it the span's own."""
    result.usage, result.trace, result.run_id = span.usage, span, run_id
    if span._entries or result.children or result.pending:
        shown = () if span._notes.withheld else span.patterns()
        result.children, result.pending = [c._result for c in shown if c._result], []
    if not result.ok and result.stop_reason in ("error", "done"):
        # A rejection is final also through a subclass that passes on only "it failed".
        rejected = span._state == DONE and (is_rejection(result.exception) or last_rejection(span))
        result.stop_reason = "rejected" if rejected else "error"
        if not rejected and isinstance(result.error, str):  # its author may have quoted an error
            result.error = masked(result.error)
    span._result = result
    span.answer, span.ok, span.error = result.answer, result.ok, result.error


def last_rejection(span: Span) -> Exception | None:
    """The rejection of its last child, tool call or set of parallel children, if there is one."""
    kinds = ("pattern", "tool", "around_tool") if span.kind == "choice" else ("pattern",)
    works = (e for e in reversed(span._entries) if e.kind in kinds or e.patterns())
    if (last := next(works, None)) is None:
        return None
    if isinstance(last.exception, RejectedError):
        return last.exception
    results = [each._result for each in ([last] if last.kind == "pattern" else last.patterns())]
    rejected = next((each for each in results if each and each.stop_reason == "rejected"), None)
    return rejected and PatternError(str(rejected), rejected)


def of_text(answer: str) -> PatternResult:
    """The result of a step that gave text, for `conclude` to fill in. The constructor is slower."""
    new = object.__new__(PatternResult)
    new.answer, new.steps, new.iterations = answer, [Step(0, "", None, None, None, answer)], 1
    new.ok, new.stop_reason, new.metadata, new.children, new.pending = True, "done", {}, [], []
    new.error = new.value = new.exception = new._record = None
    return new


def copy(result: PatternResult) -> PatternResult:
    """A result that its receiver may change without changing the record."""
    new = object.__new__(type(result))  # field by field, since every step of every run pays for it
    if type(result) is not PatternResult:
        new.__setstate__(getattr(result, "__dict__", {}) | attrs.asdict(result, recurse=False))
    new.answer, new.iterations, new.ok = result.answer, result.iterations, result.ok
    new.error, new.stop_reason, new.exception = result.error, result.stop_reason, result.exception
    new.usage, new.trace, new.run_id = result.usage, result.trace, result.run_id
    new.steps, new.pending, children = [*result.steps], [*result.pending], _get_children(result)
    _set_children(new, children if type(children) is functools.partial else [*children])
    new.metadata, new._record = {**result.metadata}, None
    new.value = None if result.value is None else snapshot(result.value)
    return new


def for_users_code(lend: Lend, given: dict[int, Any], result: PatternResult) -> PatternResult:
    """As `copy`, for code that may also change what is in its value, metadata and children.

    `given` holds what that code has had already, so that it gets the same records each time.
    """
    if result.value is None and not result.metadata and not result.children:
        return copy(result)
    if id(result) not in given:
        given[id(result)] = _lent(lend, [result])[0], result
    return copy(given[id(result)][0])


def _lent(lend: Lend, results: list[PatternResult]) -> list[PatternResult]:
    """Lent together, so that a record which several of them hold is copied once and stays one."""
    copies, fields = [*map(copy, results)], []
    for kept, own in zip(results, copies, strict=True):
        own.metadata = snapshot(kept.metadata) if kept.metadata else {}
        fields += [(kept, own, n) for n in _CHANGEABLE if not is_flat_data(getattr(kept, n))]
        if kept.children:
            own.children = cast(Any, functools.partial(_lent, lend, kept.children))
    lent = lend(results[0].trace, [getattr(kept, name) for kept, _, name in fields])
    for (kept, own, name), to_keep, to_give in zip(fields, *lent, strict=True):
        setattr(kept, name, to_keep)
        setattr(own, name, snapshot(to_give))
    return copies


def _children(result: PatternResult) -> Any:
    """Children are lent when they are first read, or each pattern would copy all that is below."""
    if type(children := _get_children(result)) is functools.partial:
        children = result.children = children()
    return children


_slot = vars(PatternResult)["children"]
_get_children, _set_children = _slot.__get__, _slot.__set__
cast(Any, PatternResult).children = property(_children, _set_children)


def is_blocked(result: PatternResult) -> bool:
    """Whether it failed because a check refused it, as that of a `Guard` does."""
    is_refused = not result.ok and result.stop_reason == "error" and result.exception is None
    return is_refused and bool(result.metadata.get("violations"))


def open_waits(span: Span) -> Iterator[Span]:
    """The questions, waits, sleeps and model calls at which the work of `span` has paused."""
    if span._state == DONE:
        return
    if span.kind == "human" or (span._state == HALTED and span._notes.wait):
        yield span
    else:
        for entry in span._entries:
            if entry._state != DONE:
                yield from open_waits(entry)


def open_questions(span: Span, decided: Container[str]) -> list[dict[str, Any]]:
    """The questions at or below `span` that still wait for a decision."""
    questions = filter(None, (wait._question for wait in open_waits(span)))
    asked = {question["id"]: question for question in questions}  # tries may share one
    return [snapshot(question) for id, question in asked.items() if id not in decided]


def waiting_text(pending: list[dict[str, Any]], waits: Iterable[Span] = ()) -> str:
    """What a paused run waits for: a person if it has open questions, and else one of `waits`."""
    if pending:
        more = f" (and {len(pending) - 1} more)" if len(pending) > 1 else ""
        return f"Waiting for a person{more}: {pending[0]['question']}"
    notes = {(span.kind, span.name): note for span in waits if (note := span._notes.wait)}
    if names := [repr(name) for kind, name in notes if kind == "wait"]:
        return f"Waiting for the event {clip(' or '.join(names))}."
    if any(kind == "model" for kind, _ in notes):
        return (
            "Waiting for a provider's batch. Run the batch again with provider_batch=True to go on."
        )
    if end := min((note["until"] for note in notes.values() if note["until"]), default=None):
        return (
            f"Sleeping until {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(min(end, 2e11)))} UTC."
        )
    return "Waiting."
