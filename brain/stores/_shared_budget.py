"""A budget that all runs with the same key share, through their store.

`brain_spent` has what was spent in each period. A call in flight has a row in `brain_held`, so that
many processes cannot overspend together. That row counts only while its run's owner is alive, so a
crash holds nothing back.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from brain._runtime.budget import PERIODS, Budget, Meter, Stop
from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.usage import Usage
from brain.stores._database import Query, key
from brain.stores._journal import Journal
from brain.stores._run_tables import is_dead

_FIRST_GUESS = 4_000, 0.05  # the tokens and dollars of a call, until one has been counted
_POLL_SECONDS = 0.02
_WHERE = "WHERE name = ? AND period = ?"


def shared_meter(budget: Budget, parent: Frame) -> Meter:
    """The meter for a Runner below `parent` whose budget has a key."""
    assert isinstance(parent.run.record, Journal)
    return SharedMeter(budget, parent.run.record)


class SharedMeter(Meter):
    """The meter of a `Budget` that has a `key`."""

    def __init__(self, budget: Budget, journal: Journal) -> None:
        super().__init__(budget)
        self._journal, self._db = journal, journal._tables.db

    def refusal(self, call: Usage) -> None:
        """Refuse nothing here: `hold` checks the limits, in the store."""

    def hold(self, frame: Frame, call: Usage) -> Callable[[Usage], None]:
        """Reserve a call, waiting if need be. Gives the function to call with what it cost."""
        period = time.strftime(PERIODS.get(self.budget.per or "", ""), time.gmtime())
        place, ticket = (key(self.budget.key or ""), period), os.urandom(12).hex()
        # A call inside a model call must not wait, since it would wait for the one around it.
        patient = not any(above.span.kind == "model" for above in frame.line()[:-1])
        while True:
            with using_store():
                verdict = self._db.transaction(lambda q: self._ask(q, place, ticket, call, patient))
            if verdict == "go":
                return lambda spent: self._settle(place, ticket, spent)
            if verdict != "wait":
                raise self.stop("budget", self._used_up(verdict))
            time.sleep(_POLL_SECONDS)
            frame.check()

    def _ask(
        self, query: Query, place: tuple[str, str], ticket: str, call: Usage, patient: bool
    ) -> str:
        """Try to reserve a call. Gives "go", "wait", or the name of the limit that is used up."""
        query("INSERT INTO brain_spent VALUES (?, ?, 0, 0, 0, 0) ON CONFLICT DO NOTHING", *place)
        [(model_calls, tool_calls, tokens, usd)] = query(
            f"SELECT model_calls, tool_calls, tokens, usd FROM brain_spent {_WHERE} {{take}}",
            *place,
        )
        running = self._in_flight(query, place, ticket, call)
        spent = {"tool_calls": tool_calls + running}
        if call.model_calls:
            spent = {"model_calls": model_calls + running, "tokens": tokens, "usd": usd}
        limits = {name: n for name in spent if (n := getattr(self.budget, name)) is not None}
        if used_up := [name for name, limit in limits.items() if spent[name] >= limit]:
            return used_up[0]
        # If the calls in flight are likely to use up the rest, wait to see whether they do.
        each = (tokens / model_calls, usd / model_calls) if tokens else _FIRST_GUESS
        likely = {"tokens": tokens + running * each[0], "usd": usd + running * each[1]}
        if patient and any(likely.get(name, 0) >= limit for name, limit in limits.items()):
            return "wait"
        holder = self._journal.row.number, self._journal._owner_name
        sql = "INSERT INTO brain_held VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        query(sql, ticket, *place, call.model_calls, *holder)
        return "go"

    def _in_flight(self, query: Query, place: tuple[str, str], own: str, call: Usage) -> int:
        """How many other calls of this kind are in flight. Rows of dead owners are deleted."""
        rows = query(
            "SELECT ticket, is_model, holder, owner = holder AND lease_end > {now} FROM brain_held "
            f"LEFT JOIN brain_runs ON number = run {_WHERE} AND ticket <> ?",
            *(*place, own),
        )
        count = 0
        for ticket, is_model, holder, has_lease in rows:
            if has_lease and not is_dead(holder):
                count += is_model == call.model_calls
            else:
                query("DELETE FROM brain_held WHERE ticket = ?", ticket)
        return count

    def _settle(self, place: tuple[str, str], ticket: str, spent: Usage) -> None:
        """Add what a call cost, and end its reservation."""

        def work(query: Query) -> None:
            query(
                "UPDATE brain_spent SET model_calls = model_calls + ?, "
                f"tool_calls = tool_calls + ?, tokens = tokens + ?, usd = usd + ? {_WHERE}",
                *(spent.model_calls, spent.tool_calls, spent.tokens, spent.usd or 0.0, *place),
            )
            query("DELETE FROM brain_held WHERE ticket = ?", ticket)

        with contextlib.suppress(Stop), using_store():  # record the call before the run stops
            self._db.transaction(work)

    def _used_up(self, name: str) -> str:
        if name == "seconds":
            return super()._used_up(name)
        budget, per = self.budget, f" per {self.budget.per}" if self.budget.per else ""
        when = f"next {budget.per}, or " if budget.per else ""
        return (
            f"The budget {budget.key!r} of {name}={getattr(budget, name)}{per} is used up. "
            f"Resume the run {when}under a larger Budget to go on."
        )
