"""Undoing tool calls: for a `Saga`, and for the pattern above one that cannot go on.

It works from the ledger alone, so another process can undo the calls. A call whose outcome is not
known is undone only after a person has said that it took effect.

The rule: what is to be undone is stored first, and no budget or caller then stops it half way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from brain._runtime.budget import Halt, Pause, Stop
from brain._runtime.call_keys import source_of
from brain._runtime.events import warn
from brain._runtime.frame import Frame
from brain._runtime.ledger import Effect, Try, ledger_of, time_of
from brain._runtime.people import ask
from brain._runtime.threads import resolved
from brain._runtime.work import Work
from brain._values.plain import detached, snapshot
from brain._values.secrets import masked
from brain._values.span import DONE, RUNNING, Span
from brain.errors import ConfigError, ToolError
from brain.tools._call import identity, label_of
from brain.tools._planned import planner_of
from brain.tools._tool import UNDOABLE, Tool, needs_self

Row = dict[str, Any]
Toolset = list[Tool[..., Any]]
Held = Callable[[], Iterable[Toolset]]  # gives a pattern's tools, the likeliest first


def undo_calls(frame: Frame, work: Span, tools: Held, *, abandoned_only: bool) -> list[Row]:
    """Undo the calls below `work`, or only those of its abandoned tries, newest first."""
    return Undoing(frame, tools).run(f"calls {frame.count(Undoing)}", [work], abandoned_only)


def undo_abandoned(frame: Frame, error: BaseException | None, tools: Held) -> BaseException | None:
    """A pattern's body has ended, with `error` or without. Undo the Sagas that it leaves for good.

    Gives the error to go on with.
    """
    ending = (frame.halt or error) if isinstance(error, Exception | None) else error
    record, is_root = frame.run.record, frame.parent.span.kind == "run"
    can_wait = isinstance(ending, Halt) and ending.reason in ("suspended", "budget", "deadline")
    # With no store, only the result of a run can go on with it, and here the caller gets none.
    is_lost = is_root and not (record.store or frame.span._is_resumed or can_wait)
    is_cancelled = is_root and record.is_cancelled
    has_ended = isinstance(ending, Exception | None) and not isinstance(ending, ConfigError)
    is_own_stop = isinstance(ending, Stop) and ending.meter in frame.meters
    if not (has_ended or is_own_stop or is_cancelled or is_lost):
        return error
    undoing = Undoing(frame, tools, can_ask=has_ended or not is_lost)
    if not has_ended:
        if not isinstance(ending, Stop):  # Ctrl-C or a wrong set-up, with other branches at work
            frame.run.meter.stop("cancelled", "The run was interrupted.")
        stop = ending if isinstance(ending, Stop) else frame.run.meter.stopped
        undoing.stop, frame.halt = None if stop is None else [stop.reason, str(stop)], None
    sagas = list(ledger_of(frame).abandoned_sagas(frame.span))
    if is_lost and not has_ended and frame.span._notes.owes_undo:
        sagas = [frame.span]
    rows = undoing.run("cancelled" if is_cancelled else "abandoned", sagas)
    failures = [row["error"] for row in rows if not row["ok"]]
    if isinstance(ending, Stop):
        why = str(ending)
        if rows:  # so the advice to resume it no longer holds
            why = f"{why.partition(' Resume ')[0]} Its Sagas were undone."
        frame.halt = Stop(ending.meter, ending.reason, " ".join([why, *failures]), ending.cause)
        return frame.halt
    if error is None:
        result = frame.span._result
        if rows:
            result.metadata["undone"] = [*result.metadata.get("undone", ()), *rows]
        standing = ledger_of(frame).not_undone
        below = _failures(frame.span, standing) if standing else ()
        untold = [each for each in below if each not in (result.error or "")]
        result.error = "; ".join(filter(None, [result.error, *dict.fromkeys(untold)])) or None
    return error


def _failures(span: Span, standing: set[str]) -> Iterator[str]:
    """The errors of the undos below `span` that left an effect standing, passed on or not."""
    if standing.intersection((span._notes.plan or {}).get("failed", ())):
        yield from (row["error"] for row in span._returned or () if not row["ok"])
    for entry in span._entries:
        for failure in _failures(entry, standing):
            yield "A call could not be undone." if span._notes.withheld else failure


@attrs.define
class Undoing:
    """One undoing, as a hidden span below `frame`.

    Attributes:
        can_ask: Whether the run could go on after a question to a person.
        stop: The reason and the message of the stop that has ended the work, if one has.
    """

    frame: Frame
    tools: Held
    can_ask: bool = True
    stop: list[str] | None = None

    def run(self, name: str, works: list[Span], abandoned_only: bool = False) -> list[Row]:
        """Undo the calls in `works`, or go on with the undoing of this name."""
        frame, run, scope = self.frame, self.frame.run, self.frame.scope
        is_old = run.record.is_before_owners and _is_in_old_undoing(frame, name)
        if is_old:  # it goes through the undos that it has made once more, from the record
            ledger_of(frame).forget(frame.span._notes.undone)
        own_spans = (e for e in frame.span._entries if e.kind == "undo" and e.name == name)
        has_begun = any(e._notes.plan for e in own_spans)  # Ctrl-C may have come before its plan
        plan = None if has_begun else self._plan(works, abandoned_only)
        if not (has_begun or plan):
            return []
        # Only a store that fails, a cancellation in it or Ctrl-C stops the run's own meter.
        frame.scope = attrs.evolve(scope, meters=(run.meter,) if self.can_ask else ())
        try:
            if is_old:
                return self._carry_out(frame, plan or {})
            span = frame.next("undo", name, "", by_place=True)
            if span._state != DONE:
                with Work(frame, span) as own:
                    if own.past is not None:  # `retry_failed` may add an undo among the others
                        own.past.make_rest_optional()
                    span._state = RUNNING
                    span._returned = self._carry_out(own, plan or span._notes.plan or {})
                    span.ok = all(row["ok"] for row in span._returned)
            return snapshot(span._returned)  # type: ignore[no-any-return]
        finally:
            frame.scope = scope

    def _plan(self, works: list[Span], abandoned_only: bool) -> dict[str, Any] | None:
        """What to undo: of the effects in `works`, those that no other work still needs."""
        ledger = ledger_of(self.frame)

        def is_in_use(effect: Effect) -> bool:
            users = effect, *ledger.built_on(effect), *ledger.readers_of(effect)
            return any(map(ledger.is_needed, users))

        with self.frame.run.lock:  # no other try may reuse one of them meanwhile
            calls = ledger.to_undo(works)
            if abandoned_only:
                calls = [(entry, effect) for entry, effect in calls if not is_in_use(effect)]
            if not calls:
                return None
            given_up = {entry["call"] for entry, _ in calls}
            free = {e.id: e for _, e in calls if not ledger.is_needed(e, without=given_up)}
            effects = [e for e in free.values() if e.id not in ledger.taken_back]
            effects.sort(key=lambda effect: -time_of(effect.maker))
            # An outer call's result cannot be reused once a call inside it is undone.
            inside = {effect.id for work in works for _, effect in ledger.calls_in(work)}
            around = {id for entry, e in calls if e.id in free for id, _ in entry["within"]}
            plan = {"calls": sorted(given_up), "effects": [effect.id for effect in effects]}
            if any(above.span._notes.owes_undo for above in self.frame.parent.upwards()):
                # What a later call rests on is left to the Saga above, which may undo that first.
                left = {e.id for e in effects if any(x.id not in free for x in ledger.built_on(e))}
                plan["effects"] = [id for id in plan["effects"] if id not in left]
                plan["left"] = sorted(entry["call"] for entry, e in calls if e.id in left)
            plan["around"] = sorted(around & inside - {effect.id for _, effect in calls})
            ledger.add_plan(plan)
        return plan if self.stop is None else {**plan, "stop": self.stop}

    def _carry_out(self, frame: Frame, plan: dict[str, Any]) -> list[Row]:
        ledger, ids = ledger_of(frame), [*plan["effects"], *plan["around"]]
        ledger.undoing |= dict.fromkeys(ids, False)
        try:
            return self._undo_all(frame, plan)
        finally:
            for id in ids:
                ledger.undoing.pop(id, None)
            ledger.undoing |= dict.fromkeys(ids if isinstance(frame.halt, Pause) else (), True)

    def _undo_all(self, frame: Frame, plan: dict[str, Any]) -> list[Row]:
        ledger = ledger_of(frame)
        frame.span._note(plan={key: value for key, value in plan.items() if key != "failed"})
        frame.write(commit=True)
        effects, held = [ledger.effects[id] for id in plan["effects"]], list(self.tools())
        # All are found before any is undone, so that a wrong set-up can be mended and resumed.
        found = [(effect, _tool_of(frame, effect.maker, held)) for effect in effects]
        rows = {effect.id: self._undo(frame, effect, tool) for effect, tool in found}
        failed = [id for id, row in rows.items() if row and not row["ok"]]
        frame.span._note(plan=(plan := {**plan, "failed": failed}))
        with frame.run.lock:
            ledger.undone.difference_update(failed)
            ledger.add_plan(plan)
        return [row for row in rows.values() if row]

    def _undo(self, frame: Frame, effect: Effect, tool: Tool[..., Any]) -> Row | None:
        """Undo one effect, and give a row that says how that went. None if it had not happened."""
        span, scope, ledger = effect.maker, frame.scope, ledger_of(frame)
        call = span._notes.undo or {}
        row = {"tool": tool.name, "arguments": detached(call["arguments"]), "ok": True}
        # An undoing that takes over from another counts as its next try, so no undo runs twice.
        own_try = Try(f"undo-{effect.id} 0 {frame.place}", shares=True)
        try:
            frame.scope = attrs.evolve(scope, tries=(own_try,), context=_context_of(frame, call))
            result = detached(call.get("result"))
            if "result" not in call:
                if planner_of(tool):  # it had no plan yet, so it had changed nothing
                    return None
                if (decision := self._ask_outcome(frame, effect))["decision"] == "nothing":
                    return None
                result = decision["text"]
            with frame.run.lock:
                if any(ledger.built_on(effect)):
                    raise ToolError("A later call that stands rests on it.")
            hidden = dict.fromkeys(call["context"], frame.scope.context)
            _call_undo(tool, result, _defaults(tool) | detached(call["arguments"]) | hidden)
        except (Exception, Pause) as error:
            if isinstance(error, ConfigError) or (isinstance(error, Pause) and self.can_ask):
                raise
            frame.halt = None
            warn("A call could not be undone", tool=tool.name, error=error)
            why = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
            problem = f"{label_of(span)} could not be undone: {masked(why)}"
            return {**row, "ok": False, "error": problem}
        finally:
            frame.scope = scope
        return {**row, "error": None}

    def _ask_outcome(self, frame: Frame, effect: Effect) -> Any:
        shown = {
            "question": f"{label_of(effect.maker)} was started, but its outcome is not known. "
            "If it took effect it will be undone: is it done, or is there nothing to undo?",
            "draft": None,
            "choices": {"done": "text", "nothing": None},
        }
        # Two calls may look alike, so the name tells them apart. 0.2 went by their order.
        name = f"outcome of {effect.id}" if frame.span.kind == "undo" else "outcome"
        return ask(frame, name, shown, shared=effect.id)


def _is_in_old_undoing(frame: Frame, name: str) -> bool:
    """Whether 0.2 had begun this undoing, whose steps are then the pattern's own."""
    step = frame.past and frame.past.first_unreached()
    is_undo = bool(step and step.kind in ("tool", "around_tool", "human"))
    return is_undo and name.startswith("calls")


def _context_of(frame: Frame, call: dict[str, Any]) -> Any:
    """The context under which the call was made."""
    record = frame.run.record
    if "whose" not in call:
        return frame.scope.context if record.is_before_owners else record.context
    if (context := record.kept_context(call["whose"])) is None:
        raise ToolError(
            "It was made under the context of an inner Runner, which no store keeps. "
            "Resume the run with that context= and retry_failed=True."
        )
    return context


def _call_undo(tool: Tool[..., Any], result: Any, arguments: dict[str, Any]) -> None:
    undo = tool.undo
    assert undo is not None
    if isinstance(undo, Tool):
        resolved(undo(result, **arguments))
    else:
        # As a tool, the undo is recorded too, so that a resume does not repeat it.
        options: Any = {"name": f"undo_{tool.name}"[:64], "idempotent": bool(planner_of(tool))}
        Tool(lambda **given: undo(result, **given), schema={}, **options)(**arguments)


def _tool_of(frame: Frame, span: Span, held: list[Toolset]) -> Tool[..., Any]:
    """The tool object that made the call.

    In another process that is gone, so it is the only tool like it among those that the pattern
    holds, or else among all.
    """
    call = span._notes.undo or {}
    if (same := UNDOABLE.get(call["object"])) is not None:
        return same
    for among in *held, list(UNDOABLE.values()):
        usable = (each for each in among if each.undo and not needs_self(each.undo))
        alike = {each.undo: each for each in usable if identity(each) == call["tool"]}
        exact = [each for each in alike.values() if source_of(each.function) == call.get("source")]
        if len(found := exact or list(alike.values())) == 1:
            return found[0]
    raise ConfigError(
        f"{label_of(span)} must be undone, but it is not clear which tool here made that call. "
        f"Name it, as in Saga(..., tools=[{span.name}]), and resume the run {frame.run.id!r}."
    )


def _defaults(tool: Any) -> dict[str, Any]:
    """The tool's default arguments, for those parameters that its undo has too."""
    try:
        asked = list(inspect.signature(tool.undo).parameters)[1:]
    except ValueError:  # a built-in function with no signature
        return {}
    return {name: v for name, v in tool.parameters.with_defaults({}).items() if name in asked}
