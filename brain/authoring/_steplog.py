"""`StepLog`: running a combinator's children and callbacks, and making its result.

It holds all that combinators have in common, so that each `run` is only its algorithm.

The rule: a person's rejection is final. It ends the pattern, and no retry or check can undo it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import attrs

from brain._runtime import result as outcome
from brain._runtime.branches import parallel_map
from brain._runtime.deliveries import attachments_at, delivery_at
from brain._runtime.dispatch import Ended
from brain._runtime.effects import choose
from brain._runtime.frame import INHERIT, Frame, Scope, current_frame, is_built_in
from brain._runtime.ledger import Try
from brain._runtime.record import BatchRow
from brain._runtime.result import PatternResult, is_rejection, last_rejection
from brain._runtime.threads import resolved
from brain._values.attachment import Attachment
from brain._values.checks import name_of
from brain._values.plain import digest
from brain._values.secrets import masked
from brain._values.span import DONE, Span, Step, branches_of, is_race
from brain._values.task import HASH_KEY, Handover, Task, as_task, attachments_for
from brain.authoring._child import Child, ChildLike, argument_for, no_step
from brain.errors import ConfigError, ModelError
from brain.tools._tool import Tool

Entry = tuple[Span, int | None]  # a child's finished span, and its round
Job = tuple[Child | ChildLike, str] | tuple[Child | ChildLike, str, Handover]
Check = Callable[[Any], object]

_POLLING = "If it is safe to call again, as in polling, mark it @tool(idempotent=True)."
_LISTED = 20  # failures in one message
_CITATIONS = ("cited", "unknown_citations")  # keys of the metadata that go with `sources`


class StepLog:
    """Runs children for one call of a combinator's `run`, and builds its result.

    The result lists each child's run in `metadata[key]`, and has all their steps and iterations.
    So does that of a run that was paused or stopped midway.

    `need`, `call` and their like end the pattern when something fails, so `run` holds only the
    algorithm. They do so by a `PatternError` whose `.result` becomes the pattern's. A person's
    rejection ends it in every method but `run` and `run_all`.

    Args:
        key: The name of the list in the metadata, such as `"loop_steps"`.
        **kwargs: These go on to each child pattern whose `run` takes them.

    Attributes:
        metadata: More for the result's metadata. Add to it at any time.
        results: The result of each child so far.
        withheld: While this is True, the pattern's result has no children or steps, and its rows
            have no texts, also if it is paused or stopped. Give `finish` or `failed` a text of
            your own, and the children's work is then only in the trace. Their turns of a
            conversation are not shown to later ones until it is False again.

    >>> from brain.patterns import BasePattern
    >>> class Twice(BasePattern):
    ...     def run(self, task, **kwargs):
    ...         steps = StepLog("twice_steps", **kwargs)
    ...         for round in (1, 2):
    ...             task = steps.need(lambda text: text + "!", task, round=round).answer
    ...         return steps.finish(task)
    >>> [row["answer"] for row in Twice().run("Hi").metadata["twice_steps"]]
    ['Hi!', 'Hi!!']
    """

    _tries: Tries | None = None
    _remarks: Mapping[int, str] = {}  # by the index of their row

    def __init__(self, key: str | None, /, **kwargs: Any) -> None:
        frame = current_frame()
        if frame is None:
            raise ConfigError("A StepLog belongs to one run. Make it inside the pattern's run().")
        frame.progress = self._result
        self._key, self._kwargs = key, kwargs
        self._span, self._attempt, self._from_trace = frame.span, frame.run, False
        # A built-in pattern changes no value, so it is spared the cost of copying each.
        self._copy: Callable[[PatternResult], PatternResult] = outcome.copy
        if not is_built_in(frame.pattern):
            self._copy = functools.partial(outcome.for_users_code, frame.run.record.lend, {})
        self._log: list[Entry] = []
        self._next: tuple[str | None, Handover | None] = None, None  # what `hand_on` last gave
        self._files: list[Attachment] | None = None  # what goes with that, if not the pattern's own
        self.metadata: dict[str, Any] = {}

    @property
    def results(self) -> list[PatternResult]:
        return [self._copy(span._result) for span, _ in self._entries()]

    @property
    def withheld(self) -> bool:
        return self._span._notes.withheld

    @withheld.setter
    def withheld(self, withheld: bool) -> None:
        # On the span, since that is what a store keeps and what `children` is filled from.
        was_withheld = self._span._notes.withheld
        self._span._note(withheld=bool(withheld))
        if was_withheld and not withheld and _has_turns(_frame()):
            from brain.memory._moderation import release

            release(self._own_frame())

    def include_tools(self) -> None:
        """List every child of this run, those that it calls as tools too, in the trace's order."""
        self._from_trace = True

    def as_tries(self, *children: Child | ChildLike, repeat_tools: bool = False) -> None:
        """Say that each run of one of these children is another try at this pattern's task.

        A call of a tool or of `once` then gets the result of the same call in another try, and is
        not made again, unless `repeat_tools`. A `Saga` undoes the calls of a try that has failed.
        """
        self._tries = Tries(self._own_frame(), list(map(_as_child, children)), not repeat_tools)

    def choose(self, winner: PatternResult | None) -> None:
        """Say which try counts, if any does. A `Saga` undoes the calls of the others.

        Where each try builds on the one before, as in rounds of revision, do not choose.
        """
        if self._tries is not None:
            self._tries.choose(None if winner is None else winner.trace)

    def _entries(self) -> list[Entry]:
        if not self._from_trace:
            return [entry for entry in self._log if entry[0].kind == "pattern"]  # see `Changed`
        rounds = dict(self._log)
        done = (span for span in self._span.patterns() if span._state == DONE)
        return [(span, rounds.get(span)) for span in done]

    def run(
        self,
        child: Child | ChildLike,
        task: str,
        /,
        *,
        round: int | None = None,
        handover: Handover | None = INHERIT,
        **kwargs: Any,
    ) -> PatternResult:
        """Run one child, and give its result, ok or not. An exception is a failed result.

        `round` goes in its record, and `handover` to its `current_run()`.
        """
        child, tries = _as_child(child), self._tries
        scope = None if tries is None else tries.scope_for(child, task)
        span = self._run(child, task, handover, kwargs, scope)
        self._log.append((span, round))
        if tries is not None and tries.only_replayed(child, span):
            self._end(f"Another try of {child.name} can only give the same result. {_POLLING}")
        return self._copy(span._result)

    def run_all(
        self,
        jobs: Iterable[Job],
        *,
        round: int | None = None,
        max_workers: int | None = None,
        apart: bool = False,
    ) -> list[PatternResult]:
        """Run each `(child, task)`, or `(child, task, handover)`, side by side, keeping order.

        Jobs that are `apart` never see each other's turns of a conversation, as in a batch.
        """
        numbered = list(enumerate(self._planned(jobs)))
        finished, row = {}, _new_row(_frame()) if apart else None

        def run_job(job: tuple[int, Any]) -> PatternResult:
            index = job[0]
            if row is not None:
                branch = _frame()
                branch.scope = attrs.evolve(branch.scope, batch_row=row)
            finished[index] = self._run(*job[1])
            return self._copy(finished[index]._result)

        try:
            return parallel_map(run_job, numbered, max_workers)
        finally:
            self._log += [(span, round) for _, span in sorted(finished.copy().items())]

    def need(
        self,
        child: Child | ChildLike,
        task: str,
        /,
        *,
        answer: str | None = None,
        round: int | None = None,
        handover: Handover | None = INHERIT,
        **kwargs: Any,
    ) -> PatternResult:
        """As `run`, but a failure ends the pattern, with `answer` if there is work to keep."""
        if self._tries is not None:
            result = self.run(child, task, round=round, handover=handover, **kwargs)
        else:  # the same, without the cost of that call for each step of a chain
            self._log.append((span := self._run(child, task, handover, kwargs), round))
            result = self._copy(span._result)
        return result if result.ok else self._end(result, answer=answer)

    def attempt(self, child: Child | ChildLike, task: str, /, **options: Any) -> PatternResult:
        """As `run`, for a pattern that goes on after a failure. A rejection ends it."""
        result = self.run(child, task, **options)
        return self._end(result) if _is_rejected(result) else result

    def need_all(
        self,
        jobs: Iterable[Job],
        *,
        at_least: int | None = None,
        answer: str | None = None,
        **options: Any,
    ) -> list[PatternResult]:
        """As `run_all`, but the pattern ends unless all are ok, or `at_least` so many."""
        results = self.run_all(jobs, **options)
        needed = len(results) if at_least is None else at_least
        if sum(result.ok for result in results) < needed or any(map(_is_rejected, results)):
            self._end(results, answer=answer)
        return results

    def hand_on(self, result: PatternResult, text: str | None = None, *, keep: bool = False) -> str:
        """The task for the next child, made of the last one's result.

        If the result has sources, they become this pattern's, and the child that is given this task
        finds them in `current_run().handover`.

        Args:
            result: What the last child gave.
            text: A task to use in place of its answer. The sources are not handed over with that.
            keep: Whether this pattern's attachments go to every child, and its handover to each
                that gets its task unchanged. Otherwise the attachments go as far as the first child
                that calls a model, since later ones work on its answer.
        """
        task, handover = result.answer if text is None else text, INHERIT if keep else None
        sources = result.metadata and self.sources(result)
        # A loop that 0.2 began had handed no sources on, and must go on in the same way.
        if sources and not (keep and self._attempt.record.is_before_owners):
            for key in _CITATIONS:  # they were about the earlier sources
                self.metadata.pop(key, None)
            self.metadata.update(sources)
            handover = Handover(sources["question"], sources["sources"]) if text is None else None
        has_files = self._attempt.has_attachments or self._files  # a replayed step sets no flag
        if not keep and (has_files or type(result.answer) is not str):
            files = (
                attachments_at(_frame(), task)
                if self._files is None
                else attachments_for(self._next[0] or "", task)
            )
            new = attachments_for(result.answer, task)
            if files or self._files or type(result.answer) is not str:
                self._files = [*(() if _has_asked_a_model(result.trace) else files), *new]
        task = task if self._files is None else as_task(task, self._files)
        self._next = task, handover
        return task

    def race(
        self, jobs: Iterable[Job], accept: Callable[[Any], object] | None = None
    ) -> PatternResult | None:
        """As `run_all`, but give the first result that is ok and accepted, and cancel the others.

        None if there is none. A rejection ends the pattern.
        """
        from brain._runtime.branches import race

        listed = self._planned(jobs)

        def wins(index: int) -> bool:
            result = self._copy(self._run(*listed[index])._result)
            if _is_rejected(result) or not result.ok or accept is None:
                return result.ok or _is_rejected(result)
            return self.accepts(accept, result)

        winner, branches = race(_frame(), wins, len(listed))
        ran = [next((e for e in each._entries if e.kind == "pattern"), None) for each in branches]
        self._log += [(span, None) for span in ran if span and span._state == DONE]
        won = None if winner is None else ran[winner] or no_step(listed[winner][1])
        result = None if won is None else self._copy(won._result)
        self.choose(result if result and result.ok else None)
        return result if result is None or result.ok else self._end(result)

    def undo(self, result: PatternResult, *, abandoned_only: bool = False) -> list[dict[str, Any]]:
        """Undo the tool calls that a child made, newest first, and give a row for each.

        A row has `tool`, `arguments`, `ok` and `error`. No call is undone twice, nor while another
        try rests on it. With `abandoned_only`, only those of tries that failed or were not chosen.
        """
        from brain.tools._undo import undo_calls

        frame, owner = _frame(), self._own_frame().pattern
        if abandoned_only:
            frame.check(in_flight=True)  # if it was cancelled meanwhile, all is to be undone
        tools = getattr(owner, "_tools_held", list)
        return undo_calls(frame, result.trace, tools, abandoned_only=abandoned_only)

    def undo_if_abandoned(self) -> None:
        """Have this pattern's tool calls undone if it is given up, as by a `Race` that it loses."""
        frame = self._own_frame()
        with frame.run.lock:
            frame.span._note(owes_undo=True)
            frame.line()[0].span._note(has_sagas=True)
            frame.run.has_sagas = True

    def call(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        role: str | None = None,
        read: Reader | None = None,
        answer: str = "",
    ) -> Any:
        """Call a function that steers the pattern. A resume keeps what it gave.

        If it raises, the pattern ends.

        Args:
            function: It is awaited if it is async.
            *arguments: What it is given. If the first is text, its hint may ask for the value.
            role: What an error calls it. By default its name.
            read: Turns what it gives into the plain data that is kept.
            answer: The work to keep if the pattern ends.
        """
        role = role or name_of(function)
        value, error = self.try_call(function, *arguments, role=role, read=read)
        if error is not None:
            self._end(error, f"{role} raised {type(error).__name__}: {error}", answer=answer)
        return value

    def try_call(
        self,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        role: str | None = None,
        read: Reader | None = None,
    ) -> tuple[Any, Exception | None]:
        """As `call`, but gives `(value, None)`, or `(None, exception)` if the function raises."""
        try:
            return _consult(role or name_of(function), function, arguments, read), None
        except ConfigError:
            raise
        except Exception as error:
            return self._end(error) if is_rejection(error) else (None, error)

    def holds(self, condition: Callable[..., object], /, *arguments: Any, **options: Any) -> bool:
        """`call` for a condition. `(False, "why")` and a failed result count as False."""
        return bool(self.call(condition, *arguments, read=_truth, **options))

    def accepts(self, accept: Callable[[Any], object], result: PatternResult) -> bool:
        """Whether `accept(result)` holds. If not, because a person said no, the pattern ends."""
        options: Any = {"role": "accept", "read": _acceptance, "answer": result.answer}
        return bool(self.call(accept, result, **options))

    def objection(
        self, check: Callable[[Any], object], subject: object
    ) -> tuple[str | None, Exception | None]:
        """`try_call` for a check: None if it passes, and else its reason, which may be empty."""
        return self.try_call(check, subject, role=f"check {name_of(check)}", read=_reason)

    def screen(self, before: Sequence[Check], after: Sequence[Check]) -> Callable[[bool], None]:
        """In a chat, show the children only the earlier turns that pass these checks.

        Each turn is checked once. Tell the function that this gives whether the task has passed.
        """

        def passes(text: str, is_answer: bool) -> bool | None:
            for check in after if is_answer else before:
                reason, error = self.objection(check, PatternResult(text) if is_answer else text)
                if error or reason is not None:  # an outage says nothing of the text
                    return None if isinstance(error, ModelError | OSError) else False
            return True

        frame, name = _frame(), " ".join([*map(name_of, before), "|", *map(name_of, after)])
        frame.screens += ((name, passes),)
        chat = getattr(delivery_at(frame), "chat", None)
        return chat.screen(frame, name, passes) if chat else lambda passed: None

    def made_by(self, step: str, text: str) -> str:
        """In a chat, say that a text is what `step` made of the message, and give it for a child.

        Whichever child gets it is then shown each earlier turn as that step left it. Otherwise it
        is shown only the turns that came to it.
        """
        here = delivery_at(self._own_frame())
        return text if here is None else here.named(text, step)

    def hold_turns(self) -> None:
        """Keep the children's turns of any conversation from other runs, until `decide_on`."""
        self._own_frame().holds_turns = True

    def decide_on(
        self,
        answer: str,
        outcome: Literal["passed", "refused", "waiting", "rejected", "edited"],
        edit: str | None = None,
    ) -> None:
        """Say what has become of an answer, so that a conversation remembers just that.

        It applies to the turns that `hold_turns` holds, or else to that of an earlier step which
        gave this answer. One that is refused is not remembered, and one that is waiting or rejected
        has a note in its place.
        """
        frame = self._own_frame()
        if edit is not None:
            frame.span._note(edited=[answer, edit])
        if _has_turns(frame):
            from brain.memory._moderation import decide

            decide(frame, answer, outcome, edit)

    def remark(self, warning: str) -> None:
        """Say what went wrong without failing, in the last child's row and in `explain()`."""
        self._remarks = {**self._remarks, len(self._log) - 1: masked(warning)}
        self.metadata["warnings"] = list(self._remarks.values())

    def _own_frame(self) -> Frame:
        return next(above for above in _frame().upwards() if above.span is self._span)

    def _end(self, cause: Any, error: str | None = None, *, answer: str | None = None) -> NoReturn:
        result = self.failed(cause, error)
        if isinstance(cause, PatternResult):  # a failed answer still has its sources
            result.metadata |= self.sources(cause)
        if result.stop_reason == "rejected":
            self.choose(None)
        elif answer is not None:
            result.answer = answer
        raise Ended(str(result), result)

    def _planned(self, jobs: Iterable[Any]) -> list[Any]:
        """The arguments of `_run` for each job. Tries are numbered before any thread starts."""
        if (tries := self._tries) is None:
            return list(jobs)
        whole = ((_as_child(job[0]), job[1], job[2] if job[2:] else INHERIT) for job in jobs)
        return [(*job, None, tries.scope_for(*job[:2])) for job in whole]

    def _run(
        self,
        child: Any,
        task: str,
        handover: Any = INHERIT,
        kwargs: Any = None,
        scope: Scope | None = None,
    ) -> Span:
        checked = child if type(child) is Child else Child(child)
        if task is self._next[0] and handover is INHERIT:
            handover = self._next[1]
        kwargs = self._kwargs | kwargs if kwargs else self._kwargs
        if isinstance(task, str) and type(task) is not Task and HASH_KEY in task:
            task = self._with_named_files(task)
        span = checked.span(current_frame() or _frame(), task, kwargs, handover, scope)
        if scope is not None and self._tries is not None:
            self._tries.ended(span)
        return span

    def _with_named_files(self, prompt: str) -> str:
        """A prompt that is made of this pattern's results, with those of their files it names."""
        answers = [span._result.answer for span, _ in self._log if span.ok and not self.withheld]
        files = (file for answer in answers for file in getattr(answer, "attachments", ()))
        named = tuple(dict.fromkeys(file for file in files if file._digest in prompt))
        return Task(prompt).carrying(attachments=named) if named else prompt

    @staticmethod
    def raised(result: PatternResult) -> bool:
        """Whether a child's result stands for an exception from its `run`."""
        return result.trace.exception is not None

    @staticmethod
    def worst(results: Iterable[PatternResult]) -> PatternResult | None:
        """The first rejection, since that is final; else the first failure; else None."""
        failures = (result for result in results if not result.ok)
        return min(failures, key=lambda result: result.stop_reason != "rejected", default=None)

    @staticmethod
    def sources(result: PatternResult) -> dict[str, Any]:
        """A result's `sources`, the `question` that they were found for, and which it `cited`."""
        if "sources" not in result.metadata:
            return {}
        question = result.metadata.get("question")
        question = question if isinstance(question, str) else result.trace.task
        citations = {key: result.metadata[key] for key in _CITATIONS if key in result.metadata}
        return {"sources": result.metadata["sources"], "question": question, **citations}

    def finish(
        self, answer: str | PatternResult, stop_reason: str = "done", **metadata: Any
    ) -> PatternResult:
        """An ok result. Given a child's result, it has that one's answer, value and sources."""
        result = self._result(metadata)
        result.stop_reason = stop_reason
        for span, _ in () if self.withheld else self._log:
            if span.error and span.ok:  # such as an answer that went unchecked
                result.error = f"{span.name}: {span.error}"
        if isinstance(answer, PatternResult):
            result.answer, result.value = answer.answer, answer.value
            result.metadata = {**self.sources(answer), **result.metadata}
        else:
            result.answer = answer
        return result

    def unfinished(
        self,
        answer: str | PatternResult,
        stop_reason: str,
        error: str,
        best_effort: bool = False,
        **metadata: Any,
    ) -> PatternResult:
        """As `finish`, where the pattern's own condition was not met, as at its cap.

        The result has the work so far. It is not ok, with this `error`, unless `best_effort`.
        """
        result = self.finish(answer, stop_reason, **metadata)
        # A run that 0.2 began goes on by its rules, under which a cap was ok.
        if not (best_effort or self._attempt.record.is_before_owners):
            result.ok, result.error = False, error
        return result

    def failed(
        self,
        cause: PatternResult | list[PatternResult] | str | Exception,
        error: str | None = None,
        *,
        answer: str | None = None,
        stop_reason: str | None = None,
        **metadata: Any,
    ) -> PatternResult:
        """A result that is not ok, because of children's results, a message or an exception.

        After a child it says `Step 0 (Name) failed: ...`, and has that child's answer and stop
        reason, so a rejection stays one. `error`, `answer` and `stop_reason` replace those.
        """
        if isinstance(cause, list):
            failures = [result for result in cause if not result.ok]
            more = f" (and {len(failures) - _LISTED} more)" if len(failures) > _LISTED else ""
            error = error or "; ".join(map(self.describe, failures[:_LISTED])) + more
            cause = self.worst(failures) or cause[0]
        elif isinstance(cause, Exception):
            reason = "rejected" if is_rejection(cause) else "error"
            cause = PatternResult.from_error(cause, stop_reason=reason)
        elif isinstance(cause, str):
            cause = PatternResult(ok=False, error=cause)
        result = self._result(metadata)
        result.ok, result.error = False, error or self.describe(cause)
        result.answer = cause.answer if answer is None else answer
        result.exception = cause.exception
        result.stop_reason = stop_reason or ("error" if cause.ok else cause.stop_reason)
        return result

    def describe(self, result: PatternResult) -> str:
        """Which step a failed result is of, and why it failed."""
        why = result.error or result.stop_reason
        entries = self._entries()
        for index in reversed(range(len(entries))):
            if (span := entries[index][0]) is result.trace:
                return (
                    f"Step {index} ({span.name}) {'raised' if span.exception else 'failed'}: {why}"
                )
        return why

    def pass_on(self, child: PatternResult, **metadata: Any) -> PatternResult:
        """A child's result as this pattern's own, ok or not, with that child's metadata too."""
        own = self._result(metadata)
        return attrs.evolve(
            child,
            steps=own.steps,
            iterations=own.iterations,
            metadata={**child.metadata, **own.metadata},
        )

    def _result(self, own: dict[str, Any] | None = None) -> PatternResult:
        steps, rows, before = [], [], 0
        withheld = self.withheld
        for index, (span, round) in enumerate(self._entries()):
            result, usage = span._result, span.usage
            for s in () if withheld else result.steps:
                steps.append(
                    Step(
                        s.index + before, s.thought, s.action, s.action_input, s.observation, s.text
                    )
                )
            before += result.iterations
            row = {  # as `ChainStepRecord.to_dict`, without the cost of making one
                "step_index": index,
                "pattern": span.name,
                "task": span.task,
                "answer": span.answer,
                "iterations": result.iterations,
                "ok": span.ok,
                "error": span.error,
                "seconds": span.seconds,
                "tokens": usage.input_tokens + usage.output_tokens,
                "usd": usage.usd,
            }
            if withheld:
                row.update(task="", answer="", error=None)
            if round is not None:
                row["round"] = round
            rows.append(row)
        for index, warning in self._remarks.items() if rows and not withheld else ():
            rows[index]["warning"] = warning
        listed = {} if self._key is None else {self._key: rows}
        return PatternResult("", steps, before, metadata={**self.metadata, **listed, **(own or {})})


def _has_asked_a_model(span: Span) -> bool:
    """Also through a cache or a hook. A race's losers do not count: how far they got is chance."""
    below = [span]
    while below:
        if (span := below.pop()).kind in ("model", "around_model"):
            return True
        has_winner = is_race(span) and span._returned is not None
        below += branches_of(span, won=True) if has_winner else span._entries
    return False


def _frame() -> Frame:
    if (frame := current_frame()) is None:
        raise ConfigError("This thread is not in the run. Start it with parallel_map().")
    return frame


def _as_child(given: Child | ChildLike) -> Child:
    return given if type(given) is Child else Child(given)


def _new_row(frame: Frame) -> BatchRow:
    name = digest(frame.run.record.name, frame.place, frame.count(BatchRow))
    return attrs.evolve(frame.scope.batch_row or BatchRow(""), batch=name)


def _has_turns(frame: Frame) -> bool:
    """Whether the run has written a turn or a lesson, in this attempt or an earlier one."""
    run = frame.run
    with run.lock:
        if run.has_turns is None:
            spans = run.record.tree._everything()
            run.has_turns = any(span._notes.turns or span._notes.learnt for span in spans)
        return run.has_turns


def _is_rejected(result: PatternResult) -> bool:
    return not result.ok and result.stop_reason == "rejected"


Reader = Callable[[Any], Any]


def _consult(
    role: str, function: Callable[..., Any], arguments: tuple[Any, ...], read: Reader | None
) -> Any:
    """`read(function(*arguments))`, which a resume keeps. A rejection that it gives is raised."""

    def decide() -> Any:
        first = [argument_for(function, a) if isinstance(a, str) else a for a in arguments[:1]]
        value = resolved(function(*first, *arguments[1:]))
        if isinstance(value, PatternResult) and value.stop_reason == "rejected":
            value.raise_for_error()
        return value if read is None else read(value)

    subject = arguments[0] if arguments else ""
    subject = subject.answer if isinstance(subject, PatternResult) else subject
    return choose(role, subject if isinstance(subject, str) else "", decide)


def _truth(verdict: Any) -> bool:
    return bool(_verdict_and_reason(verdict)[0])


def _reason(given: Any) -> str | None:
    """None if a check passes. It fails by giving a reason as text, or False for no reason."""
    verdict, why = _verdict_and_reason(given)
    if isinstance(verdict, str):
        return _objecting(verdict) if verdict else None
    return None if verdict is None or verdict else _objecting(why)


def _acceptance(verdict: Any) -> bool:
    """As `_truth`, for a check."""
    return _truth(verdict) or bool(_objecting(""))


def _objecting(why: str) -> str:
    """Give the reason why a check failed, but re-raise a rejection made inside the check."""
    frame = current_frame()
    if frame and frame.span.kind == "choice" and (rejection := last_rejection(frame.span)):
        raise rejection
    return why


def _verdict_and_reason(verdict: Any) -> tuple[Any, str]:
    """A verdict and its reason. `(False, "why")` and a failed result are truthy, but mean no."""
    if isinstance(verdict, PatternResult):
        return verdict.ok, verdict.error or ""
    if isinstance(verdict, tuple) and len(verdict) == 2 and isinstance(verdict[0], bool):
        return verdict[0], str(verdict[1] or "")
    return verdict, ""


# The tries of one call of a combinator's `run`, as the ledger of effects knows them.


def _targets(child: Child) -> list[object]:
    """What it runs, and for a `Changed` all that it may stand for."""
    inside = filter(None, (child.target.new, child.target.old)) if child._is_changed else ()
    return [child.target, *(target for each in inside for target in _targets(each))]


class Tries:
    """Gives each try its id, and tells the ledger which are abandoned.

    Args:
        frame: The combinator's.
        children: Those whose runs are tries.
        shares: Whether a try takes the results of the others' calls.
    """

    def __init__(self, frame: Frame, children: list[Child], shares: bool) -> None:
        self._frame, self._shares = frame, shares
        self._children = children
        self._id = digest(frame.place, frame.count(Tries))[:12]
        self._numbers = itertools.count()
        self._answered: set[object] = set()  # the tools that have given an ok result
        if self._id in frame.span._notes.chosen:  # after `retry_failed`, it may choose otherwise
            self._note_choice(None)

    def scope_for(self, child: Child, task: str) -> Scope | None:
        """What makes this run of a child the next try. None if it is no try."""
        for place, own in enumerate(self._children):
            if child.target in _targets(own):  # not by `is`: a method is made anew for each lookup
                id = f"{self._id} {place} {next(self._numbers)}"
                return Scope(tries=(Try(id, self._shares, str(task), self._frame.span.task),))
        return None

    def ended(self, span: Span) -> None:
        run = self._frame.run
        with run.lock:
            if run.ledger is not None and span._notes.try_id and not span.ok:
                run.ledger.failed_tries.add(span._notes.try_id)

    def only_replayed(self, child: Child, span: Span) -> bool:
        """Whether this try of a tool had no way to differ from the one before it."""
        if not (isinstance(child.target, Tool) and span.ok and span._notes.try_id):
            return False
        is_again = child.target in self._answered
        self._answered.add(child.target)
        return is_again and all(call.reused for call in span._entries)

    def choose(self, winner: Span | None) -> None:
        self._note_choice("" if winner is None else winner._notes.try_id)

    def _note_choice(self, try_id: str | None) -> None:
        span, run = self._frame.span, self._frame.run
        own = {} if try_id is None else {self._id: try_id}
        with run.lock:
            span._note(chosen={k: v for k, v in span._notes.chosen.items() if k != self._id} | own)
            if run.ledger is not None:
                run.ledger.chosen.pop(self._id, None)
                run.ledger.chosen.update(own)
