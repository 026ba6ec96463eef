"""`provider_batch=True`: taking every task to its next model calls, and sending those together.

A round runs each unfinished task until it pauses. The calls that it has gathered are a wave, which
`courier.py` delivers. The next round reads the replies. `models/_deferred.py` is a call's side.

The rule for budgets: a reply that was paid for is always read and counted. A call joins a wave only
if what is spent, what is still unread and the calls before it are not likely to use up the rest.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import attrs

from brain._runtime.budget import OF_MODEL_CALLS, Account, Amount, Meter
from brain._runtime.dispatch import using_store
from brain._runtime.events import warn
from brain._runtime.frame import Frame, current_frame
from brain._runtime.result import PatternResult, open_waits
from brain._values.checks import is_model
from brain._work.executors import is_local
from brain.authoring._settings import parts, runnables
from brain.errors import ConfigError, StoreError
from brain.evals._batch.courier import Courier
from brain.evals._batch.spending import is_stopped_by_total
from brain.evals._batch.workers import Flight, Task
from brain.models._batch_api import BatchApi, batch_api
from brain.models._choice import as_model, members_of
from brain.patterns import Agent, CodeAgent, RAGAgent, ReActAgent, Runner
from brain.stores._requests import SCHEMA, Asked, Outline, Requests

_DRAWN_ON = "It was left waiting, since requests in other batches are likely to use up its budget."
_MOST_ASTRAY = 3
_ASTRAY = (
    "It was left waiting, since it makes new model calls and does not read the replies to its "
    "earlier ones. Use parallel_map in place of threads of your own, whose calls a resume can "
    "tell apart only by their prompts."
)


class _Call(NamedTuple):
    """One that is gathered for a wave, with the budgets above it."""

    run: str
    likely: Amount
    meters: dict[Meter, Account]


@attrs.define
class _Attempt:
    """What is known of a run while it is in flight.

    Attributes:
        earlier: The requests that it had when the attempt began.
        added: The calls that it has gathered since.
        has_paused: Whether it has paused at a model call.
        is_resting: Whether it has paused after reading a reply, and can go on without a new wave.
    """

    earlier: list[Outline] = attrs.Factory(list)
    added: set[str] = attrs.Factory(set)
    has_paused: bool = False
    is_resting: bool = False


class Waves:
    """The rounds of one call of a batch. `Courier` describes the arguments."""

    def __init__(
        self, runners: list[Runner[Any]], ends: float, resend: bool, note: Callable[[str], None]
    ) -> None:
        store: Any = runners[0].store
        self._table, self._ends = Requests(store._beside(SCHEMA)), ends
        self._courier = Courier(self._table, ends, resend, note)
        self._runners, self._warnings = runners, itertools.count()
        self._gathered: dict[str, _Call] = {}  # by the request's id
        self._attempts: dict[str, _Attempt] = defaultdict(_Attempt)  # by run
        self._unread: dict[str, Amount] = {}  # by run, the likely cost of what was sent before
        self._astray: dict[str, int] = {}  # by run, the rounds in a row in which it read no reply
        self._read: list[str] = []  # the calls whose rows can go

    def results(
        self, tasks: Iterable[Task], flight: Flight
    ) -> Iterator[tuple[Task, PatternResult]]:
        """Each task with its result, once that no longer waits for a provider."""
        try:
            empty_waves = 0
            while True:
                waiting: list[Task] = []
                while tasks:
                    tasks = yield from self._round(tasks, flight, waiting, empty_waves > 1)
                if not waiting:
                    break
                tasks = sorted(waiting, key=lambda task: task.number)
                has_sent = self._courier.deliver(self._affordable({task.run_id for task in tasks}))
                empty_waves = 0 if has_sent else empty_waves + 1
            apis = _apis_in(self._runners)
            for runner in self._runners:
                with contextlib.suppress(ConfigError):  # nothing may use its model
                    apis += map(batch_api, members_of(as_model(runner.model or "")))
            self._courier.clear_away(apis)
        finally:
            self._courier.close()
            with contextlib.suppress(StoreError):
                self._forget_read(0)

    def count_unread(self, runs: Iterable[str]) -> None:
        """Have the total count what these stored runs have sent, though this call may skip them."""
        for run in runs:
            self._note_unread(run, self._table.of_run(run))

    def _round(
        self, tasks: Iterable[Task], flight: Flight, waiting: list[Task], is_last: bool
    ) -> Generator[tuple[Task, PatternResult], None, list[Task]]:
        """Attempt each task once, and yield the results of those that are over.

        Tasks that wait for a provider are added to `waiting`. It returns those that can go on at
        once. With `is_last`, no wave will follow, so a waiting task is yielded as it is.
        """
        resting: list[Task] = []
        for task, result in flight.attempts(self._able_to_go_on(tasks, waiting)):
            run = task.run_id or ""
            attempt = self._attempts.pop(run)
            is_late = is_stopped_by_total(result) and time.time() > self._ends
            has_paused = attempt.has_paused and (result.suspended or is_late)
            is_astray = self._note_progress(run, attempt, result)
            if has_paused and attempt.is_resting:
                resting.append(task)
            elif has_paused and not (is_astray or is_last):
                waiting.append(task)
            else:
                if has_paused:
                    result.error = _ASTRAY if is_astray else _DRAWN_ON
                yield task, result
        self._forget_read(0)
        return resting

    def _able_to_go_on(self, tasks: Iterable[Task], waiting: list[Task]) -> Iterator[Task]:
        """The tasks to attempt. Those that wait for a known batch are added to `waiting` instead.

        The store does not say where a batch was sent, so one of its tasks must be resumed to tell.
        """
        for task in tasks:
            rows = self._table.of_run(run := task.run_id or "")
            pending = (row.batch for row in rows if not row.is_answered)
            if time.time() < self._ends and any(map(self._courier.knows, pending)):
                self._note_unread(run, rows)
                waiting.append(task)
            else:
                self._attempts[run].earlier = rows
                yield task

    def _note_progress(self, run: str, attempt: _Attempt, result: PatternResult) -> bool:
        """Note which calls an attempt has closed. Gives whether the run must be given up.

        That is so if it keeps making new calls without reading the replies to its earlier ones.
        """
        waits = open_waits(result.trace)
        if not (result.ok or result.suspended):  # `retry_failed` may yet come back to its calls
            waits = result.trace._everything()
        still_open = {(wait._notes.wait or {}).get("call") for wait in waits}
        rows, added = attempt.earlier, attempt.added
        earlier = {row.call for row in rows}
        # A result with no numbered trace is from a run that was not opened, and so read nothing.
        closed = (earlier | added) - still_open if result.trace.number else set()
        self._note_unread(run, [row for row in rows if row.call not in closed])
        self._read += closed
        self._forget_read(500)
        rounds = self._astray.pop(run, 0) + 1
        if earlier and not earlier & closed and added - earlier:
            self._astray[run] = rounds
        return self._astray.get(run, 0) >= _MOST_ASTRAY

    def _note_unread(self, run: str, rows: list[Outline]) -> None:
        self._unread.pop(run, None)
        if sent := [row.likely for row in rows if row.batch]:
            self._unread[run] = functools.reduce(Amount.plus, sent)

    def _forget_read(self, above: int) -> None:
        """Delete the rows of the calls that were read, if there are more than `above`."""
        if len(self._read) > above:
            self._table.forget(self._read)
            self._read = []

    def _affordable(self, runs: set[Any]) -> set[str]:
        """The gathered requests of these runs that join the wave. The rest wait for the next."""
        unread = functools.reduce(Amount.plus, self._unread.values(), Amount())
        by_key, drawn, taken = self._table.drawn_on_budgets(), dict[Account, Amount](), set[str]()
        gathered, self._gathered = self._gathered, {}
        for id, call in gathered.items():
            for meter, account in call.meters.items():
                if account not in drawn:
                    sent = by_key[meter.budget.key or ""]
                    drawn[account] = account.total().plus(unread if meter.is_total else sent)
            used_up = (m.reached(drawn[each], OF_MODEL_CALLS) for m, each in call.meters.items())
            if call.run in runs and not any(used_up):
                taken.add(id)
                for account in set(call.meters.values()):
                    drawn[account] = drawn[account].plus(call.likely)
        return taken

    # The rest is called by the tasks' threads.

    def add(
        self, frame: Frame, asked: Asked, api: BatchApi, body: bytes, likely: Callable[[], Amount]
    ) -> None:
        """Gather a request. If a budget is used up, that stops the run, once it has read all."""
        run, attempt = frame.run.id, self._attempts[frame.run.id]
        meters = {meter: meter.account.current() for meter in frame.scope.meters if meter.account}
        has_replies = any(row.is_answered and row.call != asked.call for row in attempt.earlier)
        for meter, account in () if has_replies else meters.items():
            if used_up := meter.reached(account.total(), OF_MODEL_CALLS):
                if not asked.turn:
                    frame.span._note(wait=None)
                raise meter.refuse(used_up)
        call = self._gathered[asked.id] = _Call(run, likely() if meters else Amount(), meters)
        keys = {meter.budget.key for meter in meters if meter.budget.key}
        with using_store():
            self._table.add(run, asked, call.likely, keys)
        self._courier.add(api, asked.id, body)
        attempt.has_paused = True
        attempt.added.add(asked.call)

    def wait_for(self, frame: Frame, asked: Asked, api: BatchApi) -> None:
        """The request was sent by an earlier call of the batch, or by another process."""
        self._attempts[frame.run.id].has_paused = True
        self._courier.wait_for(asked.batch, api)

    def rest(self, frame: Frame) -> None:
        """The run pauses with no request, and goes on when the others have read their replies."""
        attempt = self._attempts[frame.run.id]
        attempt.has_paused = attempt.is_resting = True

    def warn_of_full_price(self) -> None:
        if not next(self._warnings):
            warn(
                "A model call inside a tool or once() is made at once, at the full price, since a "
                "pause would repeat its effect. If it has none, make it a tool with idempotent=True"
            )


def check_set_up(runners: list[Runner[Any]], executor: Any) -> None:
    """Refuse what cannot work, before anything is spent."""
    places = {each.store and each.store._location for each in runners}
    if None in places or len(places) > 1:
        raise ConfigError("provider_batch=True needs a store=, where the tasks wait for replies.")
    if not is_local(executor):
        raise ConfigError(
            "provider_batch=True gathers the calls in this process. Leave executor= out, or give "
            "a ThreadPoolExecutor."
        )
    if current_frame() is not None:
        raise ConfigError("provider_batch=True cannot be used inside a run. Call it from outside.")
    _apis_in(runners)


def _apis_in(runners: list[Runner[Any]]) -> list[BatchApi]:
    models = (model for runner in runners for model in _models_in(runner, None, set()))
    return [batch_api(each) for model in models for each in members_of(as_model(model))]


def _models_in(pattern: Any, model: Any, seen: set[tuple[int, int]]) -> Iterator[Any]:
    """The models that are sure to be asked. One that plain code names is met when it is called."""
    if (id(pattern), id(model)) in seen or not hasattr(pattern, "_begin_run"):
        return
    seen.add((id(pattern), id(model)))
    own = getattr(pattern, "model", None)
    has_own = own is not None and is_model(own)
    model = own if has_own else model
    is_agent = isinstance(pattern, Agent | ReActAgent | CodeAgent | RAGAgent)
    if is_agent or (has_own and not isinstance(pattern, Runner)):
        yield model
    for child in runnables(list(parts(pattern).values())):
        yield from _models_in(child, model, seen)
