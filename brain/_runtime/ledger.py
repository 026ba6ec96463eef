"""The ledger of a run's effects: whether each began, finished or was undone, and whose it is.

An effect is one thing done to the world, by a tool or by `once`. Several calls stand for one effect
where a pattern tries the same task again: the first makes it, and the others take its result.

The ledger is kept in the notes of the spans, and `Ledger` is an index of those. Tries, resumes,
undoing, races and forks all ask it.

A call in a try has the note `effect`, with:

    id       the effect that it stands for, which is the place of its first call
    call     its own place
    tries    `[id, whether it shares its calls]` for each try around it, outermost first
    within   `[id, number of tries around that]` for each effect whose call it is inside
    keys     digests of what was called with which arguments; `source` is one of whose function
    turn     how many calls of the effect had ended before this one came
    start    how often the effect had been started, with this call's start
    result   what it gave

An undoing has the note `plan`, with:

    calls    the calls that it gives up
    effects  the effects that it takes back, newest first
    around   the effects whose calls those were made inside
    failed   once it has ended, those that could not be
    stop     the reason and the message, if a stop is why the work was given up

The rule: equal calls stand for one effect only if each is in another try of the same pattern.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple, cast

from brain._runtime.budget import Pause
from brain._runtime.frame import Frame
from brain._runtime.record import identity_of
from brain._values.plain import digest
from brain._values.span import DONE, OPEN, Span

# How far a call, or an effect, has come. One that has only begun may or may not have happened.
NOT_MADE, BEGUN, FINISHED = "not made", "begun", "finished"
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


def stage_of(call: Span) -> str:
    if call._notes.timed_out or call._state not in (OPEN, DONE):
        return BEGUN
    return FINISHED if call._state == DONE and call.ok else NOT_MADE


class Effect:
    """One effect, and the calls that stand for it.

    Attributes:
        calls: Each call's span, by its place.
        lock: Held by the call that is making it, or asking about it.
    """

    def __init__(self, id: str) -> None:
        self.id, self.lock = id, threading.Lock()
        self.calls: dict[str, Span] = {}

    def entries(self) -> list[tuple[dict[str, Any], Span]]:
        return [(entry_of(call) or {}, call) for call in list(self.calls.values())]

    def holders(self) -> list[tuple[dict[str, Any], Span]]:
        """As `entries`, without the calls that have failed, and so have no part in it."""
        return [(e, call) for e, call in self.entries() if call._state != DONE or _was_made(call)]

    @property
    def maker(self) -> Span:
        """The call that has made it, or else the one that was the last to start."""

        def rank(pair: tuple[dict[str, Any], Span]) -> tuple[Any, ...]:
            entry, call = pair
            stage = NOT_MADE if call.reused else stage_of(call)
            return stage == FINISHED, entry.get("start", 0), stage == BEGUN

        return max(self.entries(), key=rank)[1]

    @property
    def stage(self) -> str:
        return stage_of(self.maker)

    @property
    def starts(self) -> int:
        return sum(call._tries for _, call in self.entries())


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
        self._alike: dict[str, list[Effect]] = {}  # by each of their calls' `keys`
        self._taken: dict[object, int] = {}  # how many of those a try has no more use for
        for span in tree._everything():
            notes = span._notes
            self.add(span)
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
        known = {key for other, _ in effect.entries() for key in other.get("keys", ())}
        self.effects[effect.id], effect.calls[entry["call"]] = effect, span
        for key in set(entry.get("keys", ())) - known:
            self._alike.setdefault(key, []).append(effect)
        return effect

    def add_key(self, span: Span, key: str) -> None:
        """Let the call's effect be found by this key too."""
        entry = span._notes.effect
        if entry is not None and key not in entry["keys"]:
            span._note(effect={**entry, "keys": [*entry["keys"], key]})
            self._alike.setdefault(key, []).append(self.effects[entry["id"]])

    def add_plan(self, plan: dict[str, Any]) -> None:
        self.given_up.update(plan["calls"])
        self._taken.clear()  # a try that has given a call up may want its effect again
        effects = set(plan["effects"]).difference(plan.get("failed", ()))
        self.undone.update(effects, plan.get("around", ()))
        if "failed" in plan:
            self.taken_back.update(effects, plan.get("around", ()))
            self.settled.update(plan["calls"])

    def forget(self, ids: Iterable[str]) -> None:
        """Count these calls of 0.2, each of which is its own effect, as not yet undone."""
        for done in self.settled, self.taken_back:
            done.difference_update(ids)

    def find(self, key: str, source: str, tries: list[list[Any]]) -> Effect | None:
        """The earliest effect that another try has for this call, and that this one has not."""
        alike, mine = self._alike.get(key, []), (key, *(id for id, _ in tries))
        for place in range(self._taken.get(mine, 0), len(alike)):
            effect = alike[place]
            holders = (pair for pair in effect.holders() if pair[0]["call"] not in self.given_up)
            own = [call for entry, call in holders if not _rival_tries(entry["tries"], tries)]
            is_gone = effect.id in self.taken_back or effect.id in self.passed_over
            if not own and not is_gone and self._is_from(effect, source, tries):
                return effect
            if place == self._taken.get(mine, 0) and any(map(_was_made, own)):
                self._taken[mine] = place + 1
        return None

    def _is_from(self, effect: Effect, source: str, tries: list[list[Any]]) -> bool:
        """Whether the same function made it, and not just one of the same name.

        What a function holds, such as a token, may have changed since an earlier attempt at the
        run. So there it is enough that the same child is tried again.
        """
        for entry, _ in effect.entries():
            if (rivals := _rival_tries(entry["tries"], tries)) is None:
                if entry["tries"] == tries and entry["source"] == source:  # a call that failed
                    return True
                continue
            is_same_child = len({id.split()[1] for id in rivals}) == 1
            if entry["source"] == source or (is_same_child and entry["call"] not in self.entered):
                return True
        return False

    def is_abandoned(self, try_id: str) -> bool:
        """Whether the try has failed, or its pattern has chosen another."""
        return try_id in self.failed_tries or self.chosen.get(_set_of(try_id), try_id) != try_id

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
            for entry, _ in effect.holders()
        )

    def calls_in(self, work: Span) -> Iterator[tuple[dict[str, Any], Effect]]:
        """The ledger's calls at or below `work`, but for those that undo others."""
        if (entry := entry_of(work)) is not None and entry["id"] in self.effects:
            yield entry, self.effects[entry["id"]]
        has_undone = work._notes.undone or work._notes.plan is not None
        for span in work._entries:
            # A Saga of 0.2 made its undos as its own tool calls.
            if span.kind != "undo" and not (has_undone and span.kind in ("tool", "around_tool")):
                yield from self.calls_in(span)

    def abandoned_sagas(self, span: Span) -> Iterator[Span]:
        """The patterns below `span` that owe an undo if it does not go on with them."""
        for entry in span._entries:
            notes = entry._notes
            stands = entry._state == DONE and entry.ok and not self.is_abandoned(notes.try_id)
            if notes.owes_undo and not stands:
                yield entry
            elif entry._entries:
                yield from self.abandoned_sagas(entry)

    def to_undo(self, works: Iterable[Span]) -> list[tuple[dict[str, Any], Effect]]:
        """The calls in `works` that have an undo, may have taken effect, and are not dealt with."""
        return [
            (entry, effect)
            for work in works
            for entry, effect in self.calls_in(work)
            if entry["call"] not in self.settled and _can_be_undone(effect.maker)
        ]


def _was_made(call: Span) -> bool:
    return stage_of(call) != NOT_MADE or "result" in (call._notes.undo or ())


def _can_be_undone(call: Span) -> bool:
    return call._notes.undo is not None and _was_made(call) and not call._notes.inherited


def _set_of(try_id: str) -> str:
    return try_id.partition(" ")[0]


def _rival_tries(first: list[list[Any]], second: list[list[Any]]) -> tuple[str, str] | None:
    """Where two calls part into tries of one pattern that share their calls, those two tries."""
    for (one, shares), (other, _) in zip(first, second, strict=False):
        if one != other:
            return (one, other) if shares and _set_of(one) == _set_of(other) else None
    return None


def ledger_of(frame: Frame) -> Ledger:
    """The run's ledger, which is built when it is first needed."""
    with (run := frame.run).lock:
        run.ledger = run.ledger or Ledger(run.record.tree)
        return run.ledger  # type: ignore[no-any-return]


def join(frame: Frame, what: object, source: str = "") -> Effect:
    """Enter a call that is in a try, and give the effect that it stands for.

    Args:
        frame: The call's.
        what: Plain data that is equal for equal calls.
        source: Tells apart functions that have one name.
    """
    span, ledger, place = frame.span, ledger_of(frame), frame.place
    tries = [[each.id, each.shares] for each in frame.scope.tries]
    key = key_for(frame, what)
    around = (above.span._notes.effect for above in frame.parent.upwards())
    within = [[entry["id"], len(entry["tries"])] for entry in around if entry is not None]
    about = {"call": place, "tries": tries, "within": within, "keys": [key], "source": source}
    while True:
        with frame.run.lock:
            found = None if span._notes.effect else ledger.find(key, source, tries)
            if found is None or found.id not in ledger.undone:
                turn = sum(call._state == DONE for call in found.calls.values()) if found else 0
                entry = {"id": found.id if found else place, "turn": turn, **about}
                span._note(effect=span._notes.effect or entry)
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


def key_for(frame: Frame, what: object) -> str:
    """A digest of a call, in which a try's own task counts as the task that all tries are for."""
    tries = frame.scope.tries

    def for_goal(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(for_goal, part))
        if isinstance(part, dict):
            return {name: for_goal(item) for name, item in part.items()}
        for each in reversed(tries):
            part = each.goal if part == each.task else part
        return part

    return digest(_set_of(tries[0].id), for_goal(what))


def own_context(frame: Frame) -> str:
    """A digest of the context that an inner Runner was given. Empty if it is the run's own."""
    context = frame.scope.context
    return "" if context is frame.run.record.context else identity_of(context).digest


def idempotency_key(frame: Frame) -> str:
    """The same for all the calls that stand for one effect, and after a resume."""
    span, tries = frame.span, frame.scope.tries
    if tries and frame.count("idempotency_key") == 0:
        if span.kind == "pattern":  # lambdas all have one name, so each child's are its own
            child = tries[-1].id.split()[1] if span.name == "<lambda>" else ""
            join(frame, [span.name, child, span.task])
        frame.write(commit=True)  # before the key is used, so that a resume gives the same
    entry = span._notes.effect
    return digest(frame.run.id, frame.place if entry is None else entry["id"])
