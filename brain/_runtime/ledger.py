"""The ledger of a run's effects (begun, finished or undone, and whose), and rewinding it.

An effect is one thing done to the world, by a tool or by `once`. Several calls stand for one effect
where a pattern tries the same task again: the first makes it, and the others take its result.

The ledger is kept in the notes of the spans, and `Ledger` is an index of those. Tries, resumes,
undoing, races and forks all ask it.

A call in a try has the note `effect`, with:

    id       the effect that it stands for, which is the place of its first call
    call     its own place
    tries    `[id, whether it shares its calls]` for each try around it, outermost first
    within   `[id, number of tries around that]` for each effect whose call it is inside
    keys     digests by which an equal call finds it. `call_keys.py` explains these, and `outputs`
    source   a digest of the function that was called
    turn     how many calls of the effect had ended before this one came
    start    counts up with each call that starts the effect, or learns that it was made
    result   what it gave
    read     `[target, time]`, if it has read something that other calls may change by a plan

An undoing has the note `plan`, with:

    calls    the calls that it gives up
    effects  the effects that it takes back, newest first
    around   the effects whose calls those were made inside
    left     those of the calls that it leaves to a Saga above
    failed   once it has ended, those that could not be
    stop     the reason and the message, if a stop is why the work was given up

The rule: equal calls stand for one effect only if each is in another try of the same pattern.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple, cast

import attrs

from brain._runtime import result as outcome
from brain._runtime.budget import Pause
from brain._runtime.frame import Frame
from brain._runtime.record import Record
from brain._values.checks import wrong_type
from brain._values.span import ASIDES, DONE, HALTED, OPEN, RUNNING, Notes, Span
from brain._values.usage import NOTHING
from brain.errors import ConfigError

# How far a call, or an effect, has come. One that has only begun may or may not have happened.
NOT_MADE, BEGUN, FINISHED = "not made", "begun", "finished"
_ORDER = (NOT_MADE, BEGUN, FINISHED)
PATIENCE = 5.0  # seconds for work that had paused to go on in a resume, before it counts as left


class Try(NamedTuple):
    """One of several runs of a child for the same task.

    Attributes:
        id: Three words: the set of tries, which child of the set runs, and the try's number.
        shares: Whether it takes the results of the other tries' calls.
        task: Its own task, which may have feedback added.
        goal: The task that all the tries are for.
    """

    id: str
    shares: bool
    task: str = ""
    goal: str = ""


def entry_of(span: Span) -> dict[str, Any] | None:
    """What the ledger has of a call. Outside any try, it has only those that can be undone."""
    if (undo := span._notes.undo) is None or span._notes.effect is not None:
        return span._notes.effect
    return {"id": undo["id"], "call": undo["id"], "tries": (), "within": ()}


def plan_of(call: Span) -> Any:
    """The plan that a call has stored, or None. `tools/_planned.py` explains plans."""
    undo = call._notes.undo or {}
    return undo["result"] if "target" in undo else None


def time_of(call: Span) -> float:
    """When a call took effect, by the run's clock."""
    return float((call._notes.undo or {}).get("at", call.start + call.seconds))


def stage_of(call: Span) -> str:
    if call._notes.timed_out or call._state not in (OPEN, DONE):
        return BEGUN
    return FINISHED if call._state == DONE and call.ok else NOT_MADE


class _Branch:
    """Some calls of an effect, arranged by the tries that they are in."""

    def __init__(self) -> None:
        self.calls: dict[str, None] = {}  # those that are in no further try
        self.below: dict[str, dict[str, _Branch]] = {}  # by the set of tries, and then by the try

    def all(self) -> Iterator[tuple[_Branch, str]]:
        yield from ((self, call) for call in list(self.calls))
        for tries in self.below.values():
            for branch in tries.values():
                yield from branch.all()

    def beside(self, tries: list[list[Any]]) -> Iterator[tuple[_Branch, str]]:
        """The calls that a call in these tries may not take a result from."""
        if not tries:
            yield from self.all()
            return
        (own, shares), *inner = tries
        yield from ((self, call) for call in list(self.calls))
        for name, others in self.below.items():
            for id in [own] * (own in others) if shares and name == set_of(own) else others:
                yield from others[id].beside(inner) if id == own else others[id].all()


class Effect:
    """One effect, and the calls that stand for it.

    Attributes:
        calls: Each call's span, by its place.
        keys: Those of all its calls.
        ended: How many of its calls have ended.
        lock: Held by the call that is making it, or asking about it.
        waits_for: The effect whose lock a call inside that one is waiting for.
    """

    waits_for: Effect | None = None

    def __init__(self, id: str) -> None:
        self.id, self.lock, self.ended = id, threading.Lock(), 0
        self.calls: dict[str, Span] = {}
        self.keys: set[str] = set()
        self._tries, self._last, self.starts = _Branch(), id, -1

    def add(self, entry: dict[str, Any], call: Span) -> None:
        self.calls[entry["call"]], branch = call, self._tries
        for id, _ in entry["tries"]:
            branch = branch.below.setdefault(set_of(id), {}).setdefault(id, _Branch())
        branch.calls[entry["call"]] = None
        if (start := entry.get("start", call._tries)) > self.starts:
            self._last, self.starts = entry["call"], start

    @property
    def last(self) -> Span:
        """The call that was the last to start it, or to learn from a person that it was made."""
        return self.calls[self._last]

    @property
    def maker(self) -> Span:
        """The call that an undo goes by. An idempotent tool's have all made it, or tried to."""
        if _was_made(self.last) and stage_of(self.last) != BEGUN:
            return self.last
        return max([self.last, *self.calls.values()], key=lambda c: _ORDER.index(stage_of(c)))

    def entries(self) -> Iterator[tuple[dict[str, Any], Span]]:
        return ((entry_of(call) or {}, call) for call in self.calls.values())

    def holders_beside(self, tries: list[list[Any]]) -> Iterator[tuple[str, Span]]:
        """Its calls that are in no rival try of these. One that has failed has no part in it."""
        for branch, place in self._tries.beside(tries):
            if _has_failed(call := self.calls[place]):
                del branch.calls[place]
            else:
                yield place, call


class Ledger:
    """The effects in a tree of spans. In a run, change it only under the run's lock.

    Attributes:
        effects: By id.
        undone: The ids of those that are undone, or are being undone.
        taken_back: Those of them whose undoing has ended.
        given_up: The calls that an undoing has given up.
        settled: Those of them whose undoing has ended.
        entered: The calls that this attempt at the run has come to.
        paused: Those of them that wait, half done, for a person.
        passed_over: The effects whose undoing is on record, and has not gone on in this attempt.
        undoing: For each effect that this attempt is undoing, whether that waits for a person.
        not_undone: The effects whose undo has failed.
        failed_tries: The ids of the tries that have ended and were not ok.
        chosen: For each set of tries, the id of the one that counts, or "" if none does.
        last_change: The time of the latest plan.
        outputs: This and `in_use` are for `call_keys.py`.
    """

    def __init__(self, tree: Span) -> None:
        self.effects: dict[str, Effect] = {}
        self.undone: set[str] = set()
        self.taken_back: set[str] = set()
        self.given_up: set[str] = set()
        self.settled: set[str] = set()
        self.entered: set[str] = set()
        self.paused: set[str] = set()
        self.undoing: dict[str, bool] = {}
        self.passed_over: set[str] = set()
        self.failed_tries: set[str] = set()
        self.chosen: dict[str, str] = {}
        self.outputs: dict[str, list[list[str]]] = {}
        self.in_use: dict[int, Any] = {}
        self.not_undone: set[str] = set()
        self.last_change = 0.0
        self._changes: dict[str, dict[str, Span]] = {}  # the calls that have plans, by their target
        self._reads: dict[str, dict[Effect, float]] = {}  # when each target was read, and by what
        self._alike: dict[str, list[Effect]] = {}  # by each of their calls' `keys`
        self._gone: dict[str, int] = {}  # how many of those, from the first, are undone
        self._taken: dict[object, int] = {}  # how many of those a try has no more use for
        for span in tree._everything():
            notes = span._notes
            if (effect := self.add(span)) is not None:
                effect.ended += span._state == DONE
            self.chosen.update(notes.chosen)
            if notes.try_id and span._state == DONE and not span.ok:
                self.failed_tries.add(notes.try_id)
            if notes.plan is not None:
                self.add_plan(notes.plan)
            if ids := list(notes.undone):
                self.add_plan({"calls": ids, "effects": ids, "failed": []})

    def add(self, span: Span) -> Effect | None:
        """Take in a call's notes, in place of any that it had."""
        if (entry := entry_of(span)) is None:
            return None
        effect = self.effects.get(entry["id"]) or Effect(entry["id"])
        self.effects[effect.id] = effect
        effect.add(entry, span)
        if target := (span._notes.undo or {}).get("target"):
            self._changes.setdefault(target, {})[entry["call"]] = span
            self.last_change = max(self.last_change, time_of(span))
        if "read" in entry:
            self._reads.setdefault(entry["read"][0], {})[effect] = entry["read"][1]
        for key in entry.get("keys", ()):
            if key not in effect.keys:
                effect.keys.add(key)
                self._alike.setdefault(key, []).append(effect)
        for name, outputs in entry.get("outputs", {}).items():
            if outputs not in self.outputs.setdefault(name, []):
                self.outputs[name].append(outputs)
        return effect

    def add_plan(self, plan: dict[str, Any]) -> None:
        self.given_up.update(plan["calls"])
        self._taken.clear()  # a try that has given a call up may want its effect again
        effects = set(plan["effects"]).difference(plan.get("failed", ()))
        self.undone.update(effects, plan.get("around", ()))
        if "failed" in plan:
            self.taken_back.update(effects, plan.get("around", ()))
            self.settled.update(set(plan["calls"]).difference(plan.get("left", ())))
            self.not_undone = self.not_undone.union(plan["failed"]) - self.taken_back

    def forget(self, ids: Iterable[str]) -> None:
        """Count these calls of 0.2, each of which is its own effect, as not yet undone."""
        for done in self.settled, self.taken_back:
            done.difference_update(ids)

    def find(self, key: str, source: str, tries: list[list[Any]]) -> Effect | None:
        """The earliest effect that another try has for this call, and that this one has not."""
        alike, mine = self._alike.get(key, []), (key, *(id for id, _ in tries))

        def first_of_use() -> int:
            return max(self._gone.get(key, 0), self._taken.get(mine, 0))

        for place in range(first_of_use(), len(alike)):
            effect = alike[place]
            if effect.id in self.taken_back or effect.id in self.passed_over:
                self._gone[key] = self._gone.get(key, 0) + (place == self._gone.get(key, 0))
                continue
            holders = effect.holders_beside(tries)
            own = next((call for at, call in holders if at not in self.given_up), None)
            if own is None and self._is_from(effect, source, tries):
                return effect
            if own and _was_made(own) and place == first_of_use():
                self._taken[mine] = place + 1
        return None

    def _is_from(self, effect: Effect, source: str, tries: list[list[Any]]) -> bool:
        """Whether the same function made it, and not just one of the same name.

        What a function holds, such as a token, may have changed since an earlier attempt at the
        run. So there it is enough that the same child is tried again.
        """
        for entry, _ in effect.entries():
            if (rivals := rival_tries(entry["tries"], tries)) is None:
                if entry["tries"] == tries and entry["source"] == source:  # a call that failed
                    return True
                continue
            is_same_child = len({id.split()[1] for id in rivals}) == 1
            if entry["source"] == source or (is_same_child and entry["call"] not in self.entered):
                return True
        return False

    def is_abandoned(self, try_id: str) -> bool:
        """Whether the try has failed, or its pattern has chosen another."""
        return try_id in self.failed_tries or self.chosen.get(set_of(try_id), try_id) != try_id

    def is_needed(self, effect: Effect, without: Container[str] = ()) -> bool:
        """Whether work that still counts rests on it, leaving aside the calls `without`."""

        def counts(entry: dict[str, Any], outer_tries: int = 0) -> bool:
            abandoned = any(self.is_abandoned(id) for id, _ in entry["tries"][outer_tries:])
            return not (abandoned or entry["call"] in self.given_up or entry["call"] in without)

        def is_reused(id: str) -> bool:
            calls = self.effects[id].entries() if id in self.effects else ()
            return any(call.reused and counts(entry) for entry, call in calls)

        # A try that reuses a call also reuses what was done inside that.
        return any(
            counts(entry) or any(is_reused(id) and counts(entry, n) for id, n in entry["within"])
            for entry, call in effect.entries()
            if not _has_failed(call)
        )

    def later_changes(self, call: Span) -> list[Span]:
        """The calls that have planned a change of the same target after this one, in order."""
        others = self._changes.get((call._notes.undo or {}).get("target", ""), {}).values()
        at = time_of(call)
        return sorted((other for other in others if time_of(other) > at), key=time_of)

    def built_on(self, effect: Effect) -> Iterator[Effect]:
        """The later effects on its target that were made, and are not being undone."""
        made = (c for c in self.later_changes(effect.maker) if stage_of(c) != NOT_MADE)
        ids = ((entry_of(call) or {})["id"] for call in made)
        return (self.effects[id] for id in ids if id not in self.undone and id not in self.undoing)

    def readers_of(self, effect: Effect) -> Iterator[Effect]:
        """The calls in tries that have read its target since."""
        reads = self._reads.get((effect.maker._notes.undo or {}).get("target", ""), {})
        return (reader for reader, at in reads.items() if at > time_of(effect.maker))

    def plans(self) -> Iterator[tuple[str, Any]]:
        """Each plan so far, after its target."""
        return ((t, plan_of(call)) for t, calls in self._changes.items() for call in calls.values())

    def calls_in(self, work: Span) -> Iterator[tuple[dict[str, Any], Effect]]:
        """The ledger's calls at or below `work`, but for those that undo others."""
        if (entry := entry_of(work)) is not None and entry["id"] in self.effects:
            yield entry, self.effects[entry["id"]]
        has_undone = work._notes.undone or work._notes.plan is not None
        for span in work._entries:
            # A Saga of 0.2 made its undos as its own tool calls.
            if span.kind != "undo" and not (has_undone and span.kind in ("tool", "around_tool")):
                yield from self.calls_in(span)

    def abandoned_sagas(
        self, span: Span, is_lost: bool = False, is_open: bool = False
    ) -> Iterator[Span]:
        """The patterns below `span` that owe an undo, once the pattern at `span` has ended.

        Those are the ones that did not succeed, and those in a try that has lost.

        Args:
            span: Where to look.
            is_lost: It is in a try that has lost.
            is_open: The pattern that its tries belong to never came to choose among them.
        """
        for entry in span._entries:
            notes, is_done = entry._notes, entry._state == DONE
            # If every try has failed, what the last one did stands, as in a chain that has failed.
            has_winner = bool(self.chosen.get(set_of(notes.try_id)))
            was_left = self.is_abandoned(notes.try_id) or (is_open and bool(notes.try_id))
            has_lost = is_lost or (was_left and (entry.ok or has_winner))
            if notes.owes_undo and (has_lost or not (is_done and entry.ok)):
                yield entry
            elif entry._entries:
                never_ended = not is_done if entry.kind == "pattern" else is_open
                yield from self.abandoned_sagas(entry, has_lost, never_ended)

    def to_undo(self, works: Iterable[Span]) -> list[tuple[dict[str, Any], Effect]]:
        """The calls in `works` that have an undo, may have taken effect, and are not dealt with."""
        calls = [pair for work in works for pair in self.calls_in(work)]
        undoable = {effect for effect in {e for _, e in calls} if _can_be_undone(effect.maker)}
        unsettled = (pair for pair in calls if pair[0]["call"] not in self.settled)
        return [(entry, effect) for entry, effect in unsettled if effect in undoable]


def unknown_outcomes(tree: Span) -> list[Span]:
    """The calls that began, and of which nobody has since learnt whether they took effect."""
    begun = (span for span in tree._everything() if span._tries)
    calls = [span for span in begun if span._state == RUNNING or span._notes.timed_out]
    if not calls:
        return []
    ledger = Ledger(tree)

    def is_settled(call: Span) -> bool:
        effect = (entry := entry_of(call)) and ledger.effects[entry["id"]]
        return bool(effect and (effect.id in ledger.taken_back or stage_of(effect.last) != BEGUN))

    return [call for call in calls if not is_settled(call)]


def outcome_questions(waits: Iterable[Span]) -> set[str]:
    """The ids of those of these questions that ask whether an effect has happened."""
    return {w._question["id"] for w in waits if w._question and w.name.startswith("outcome")}


def may_have_acted(span: Span) -> bool:
    """Whether it is a call that was started, or a step of plain code that has succeeded.

    Such a step says nothing of its effects, so it may have made some.
    """
    if span.kind == "pattern":
        return span.ok and (span._notes.own_code or all(e.kind in ASIDES for e in span._entries))
    return span.kind in ("tool", "once") and bool(span._tries or span._own_usage.tool_calls)


def has_acted(tree: Span, *, surely: bool = False) -> bool:
    """Whether doing this work anew could make an effect twice. One that was undone is gone.

    With `surely`, plain code and idempotent tools do not count.
    """
    undone = Ledger(tree).taken_back

    def acts(span: Span) -> bool:
        if span.kind == "undo" or ((entry := entry_of(span)) and entry["id"] in undone):
            return False
        has_own_effect = bool(span._tries) if surely else may_have_acted(span)
        return has_own_effect or any(map(acts, span._entries))

    return acts(tree)


def _was_made(call: Span) -> bool:
    return stage_of(call) != NOT_MADE or "result" in (call._notes.undo or ())


def _has_failed(call: Span) -> bool:
    return call._state == DONE and not _was_made(call)


def _can_be_undone(call: Span) -> bool:
    return call._notes.undo is not None and _was_made(call) and not call._notes.inherited


def set_of(try_id: str) -> str:
    """The set of tries that this try is one of."""
    return try_id.partition(" ")[0]


def rival_tries(first: list[list[Any]], second: list[list[Any]]) -> tuple[str, str] | None:
    """Where two calls part into tries of one pattern that share their calls, those two tries."""
    for (one, shares), (other, _) in zip(first, second, strict=False):
        if one != other:
            return (one, other) if shares and set_of(one) == set_of(other) else None
    return None


def ledger_of(frame: Frame) -> Ledger:
    """The run's ledger, which is built when it is first needed."""
    with (run := frame.run).lock:
        run.ledger = run.ledger or Ledger(run.record.tree)
        return run.ledger  # type: ignore[no-any-return]


def join(
    frame: Frame, keys: list[str], source: str, is_due_again: Callable[[Any], bool] | None = None
) -> Effect:
    """Enter a call that is in a try, and give the effect that it stands for.

    Args:
        frame: The call's.
        keys: An equal call has at least one of these.
        source: Tells apart functions that have one name.
        is_due_again: Tells from the plan of an equal call whether that must be made anew.
    """
    span, ledger, place = frame.span, ledger_of(frame), frame.place
    tries = [[each.id, each.shares] for each in frame.scope.tries]
    around = (above.span._notes.effect for above in frame.parent.upwards())
    within = [[entry["id"], len(entry["tries"])] for entry in around if entry is not None]
    about = {"call": place, "tries": tries, "within": within, "keys": keys, "source": source}
    while True:
        with frame.run.lock:
            matches = (ledger.find(key, source, tries) for key in keys if not span._notes.effect)
            found = next(filter(None, matches), None)
            if is_due_again and found and found.id not in ledger.undone:
                plan = plan_of(found.last) if stage_of(found.last) == FINISHED else None
                found = None if plan and is_due_again(plan) else found
            if found is None or found.id not in ledger.undone:
                entry = {"id": found.id if found else place, "turn": found.ended if found else 0}
                span._note(effect=span._notes.effect or entry | about)
                ledger.entered.add(place)
                return cast(Effect, ledger.add(span))
        _wait_for_undo(frame, found.id)


def _wait_for_undo(frame: Frame, id: str) -> None:
    """An effect is made again only after its undo, which might otherwise take back the new one."""
    ledger, give_up = ledger_of(frame), time.monotonic() + PATIENCE
    while id in ledger.undone and id not in ledger.taken_back:
        frame.check()
        if ledger.undoing.get(id):
            raise Pause("Waiting for a person.")
        if id not in ledger.undoing and time.monotonic() > give_up:
            ledger.passed_over.add(id)
            return
        time.sleep(0.005)


# Making finished work unfinished again: for `Runner.fork`, and for `retry_failed`.
#
# The rule: work that stays finished never depends on work that is to be done again.


def rewound(old: Record, at: Span | int, run_id: str | None) -> Record:
    """A new record with all that had finished before `at`. It uses up the spans of `old`."""
    if not isinstance(at, Span) and type(at) is not int:
        raise wrong_type("at must be a span of the run's trace", at)
    path = _path_to(old.tree, at)
    if path is None:
        raise ConfigError(
            f"{at!r} is not a step of run {old.id!r}. Take one from store.load({old.id!r}).trace."
        )
    first = Ledger(old.tree)
    _cut(old.tree, path[1:], path[-1].start)
    _inherit_calls(old, first)
    new = Record(run_id, old.task, old.kwargs)
    new.tree, new.format, new.had_context = old.tree, old.format, old.had_context
    new.origin, new.batch_row = attrs.evolve(old.origin, first_run=old.name), old.batch_row
    for span in new.tree._everything():
        span.number = None
        if span._question and span._state == DONE and span.exception is None:
            new.decisions[span._question["id"]] = old.decisions[span._question["id"]]
    return new


def _inherit_calls(old: Record, first: Ledger) -> None:
    """Mark the calls that a fork keeps as the first run's. Refuse to build on one that it undid."""
    kept = Ledger(old.tree)
    for span in old.tree._everything():
        if span._notes.undo is None or (entry := entry_of(span)) is None:
            continue
        span._note(inherited=span._notes.inherited or old.id)
        if entry["id"] in first.undone and entry["id"] not in kept.undone:
            if kept.is_needed(kept.effects[entry["id"]]):
                raise ConfigError(
                    f"A fork there would keep a call of {span.name} that run {old.id!r} went on to "
                    f"undo. To make it again, fork at that call, with at={span.number}, or earlier."
                )
            span._note(undone=[entry["id"]])


def check_inherited(fork: Record, read: Callable[[str], Record | None]) -> None:
    """Refuse to go on with a fork that rests on a call which its maker has since undone."""
    if fork.is_over or fork.is_cancelled or not (fork.root and fork.root._notes.has_sagas):
        return
    own, ledgers = Ledger(fork.tree), dict[str, Ledger | None]()
    for span in fork.tree._everything():
        if not (maker := span._notes.inherited) or (entry := entry_of(span)) is None:
            continue
        if maker not in ledgers:
            ledgers[maker] = Ledger(first.tree) if (first := read(maker)) else None
        is_undone = (theirs := ledgers[maker]) and entry["id"] in theirs.undone
        if is_undone and entry["id"] not in own.undone and own.is_needed(own.effects[entry["id"]]):
            raise ConfigError(
                f"Run {fork.id!r} keeps a call of {span.name} that run {maker!r} has since undone, "
                "so it cannot go on. Cancel it, and fork that run at that call or earlier."
            )


def _path_to(span: Span, at: Span | int) -> list[Span] | None:
    if span.number == at or (isinstance(at, Span) and _is_same_step(span, at)):
        return [span]
    paths = (_path_to(entry, at) for entry in span._entries)
    return next(([span, *path] for path in paths if path), None)


def _is_same_step(span: Span, at: Span) -> bool:
    alike = (span.number, span.kind, span.task) == (at.number, at.kind, at.task)
    return alike and abs(span.start - at.start) < 1e-5


def _cut(span: Span, path: list[Span], moment: float) -> None:
    """Make `span` unfinished, as it was at `moment`. `path` leads from it to the step to cut at.

    Keep earlier siblings, and parallel work that had finished.
    """
    kept = []
    for entry in span._entries:
        if entry.kind == "undo" and entry.start + entry.seconds > moment:
            break  # half an undoing is no use, since a fork undoes none of the calls that it keeps
        if path and entry is path[0]:
            if len(path) > 1 or span.kind == "fork":
                _cut(entry, path[1:], moment)
                kept.append(entry)
            if span.kind == "fork":
                continue
            break
        in_order = path and span.kind != "fork" and not entry._any_order
        if entry._state == DONE and (in_order or entry.start + entry.seconds <= moment + 2e-6):
            kept.append(entry)
        elif entry.kind == "branch" or (entry._entries and entry.start <= moment):
            _cut(entry, [], moment)
            kept += [entry] if entry._entries or entry.kind == "branch" else []
    span._entries, span._state, span._tries, span._own_usage = kept, OPEN, 0, NOTHING
    span.ok, span.answer, span.error = False, "", None
    span._result = span._reply = span._question = span._returned = span.exception = None
    notes = span._notes
    span._notes = Notes(try_id=notes.try_id, owes_undo=notes.owes_undo, has_sagas=notes.has_sagas)
    span.seconds = max(0.0, moment - span.start)
    outcome.total(span)


def reopen_failures(span: Span, ledger: Ledger | None = None) -> list[Span]:
    """Mark as unfinished the failures that `span` ended on, and give the spans changed.

    A failure that later work was built on stays, since to try it again would undo that work too.
    So does a tool's failure that a model was told of, whether or not the model answered.
    """
    if span.kind == "run" and any(root._notes.has_sagas for root in span._entries):
        ledger = Ledger(span)
    changed: list[Span] = []
    last_kind = span._bookmark = None
    for entry in reversed(_steps_in(span)):
        if entry.kind == "undo":  # work that was undone is never gone on with
            failed, built_on = not entry.ok, True
        elif entry.kind == "choice":  # the last ones led to the failure, so they are made again
            built_on = any(map(_has_success, entry._entries))
            failed = last_kind is None
        else:
            last_kind = last_kind or entry.kind
            failed = _failed(entry) and entry.kind == last_kind
            built_on = not failed or _has_success(entry)
        if failed and not (ledger and _has_lost_a_call(entry, ledger)):
            changed += reopen_failures(entry, ledger)
            if entry.kind == "fork" or (entry._state == DONE and entry.kind != "branch"):
                # If an earlier failure now goes well, the run may never come to this one.
                is_optional = span.kind != "run" and not built_on
                entry._any_order = is_optional or entry.kind in ("choice", "undo")
                timed_out = entry._notes.timed_out  # it may have taken effect
                entry._state, entry.exception = RUNNING if timed_out else OPEN, None
                if entry.kind == "wait":  # it gets its whole time again
                    entry._note(wait=None)
                changed.append(entry)
        if built_on and span.kind not in ("fork", "undo"):
            break
    return changed


def _has_lost_a_call(work: Span, ledger: Ledger) -> bool:
    """Whether it is a try that rests on an effect which another try's Saga has undone."""
    own = work._notes.try_id
    for entry, effect in ledger.calls_in(work) if own else ():
        tries = [id for id, _ in entry["tries"]]
        if effect.id in ledger.undone and entry["call"] not in ledger.given_up:
            inner = tries[tries.index(own) + 1 :] if own in tries else ()
            if not any(map(ledger.is_abandoned, inner)):
                return True
    return False


def _steps_in(span: Span) -> list[Span]:
    return [entry for entry in span._entries if entry.kind not in ASIDES]


def _has_success(span: Span) -> bool:
    """Whether anything at or below it worked, may have, or was put to a person."""
    worked = span.ok and span.kind != "choice"
    own = worked or span.kind in ("human", "undo") or span._state in (RUNNING, HALTED)
    return own or any(_has_success(entry) for entry in _steps_in(span))


def _failed(span: Span) -> bool:
    if span.kind == "fork":
        return any(_failed(branch) for branch in span._entries)
    if span.kind == "branch":
        return any(map(_failed, _steps_in(span)[-1:]))
    if span._state == DONE and span.kind == "pattern" and span._result.stop_reason == "rejected":
        return any(each.kind == "undo" and not each.ok for each in span._everything())
    if span._state == DONE and span._notes.refused:
        return span._notes.refused != "rejected"
    return not span.ok
