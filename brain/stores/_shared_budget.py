"""An account in a store, for a budget that runs in many processes share.

`brain_spent` has what was spent in each period, and a call is counted there before it is made. A
model call in flight also has a row in `brain_held`, whose ticket says what it is likely to cost and
which process is making it. That row goes when the process or its run has ended, so a crash holds
nothing back.

What other libraries' calls cost is in the period's row, and also by itself in a second row.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from brain._runtime.budget import (
    LEFT_BEHIND,
    PERIODS,
    Account,
    Amount,
    Budget,
    Claim,
    Estimate,
    Meter,
    T,
)
from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain.stores._database import Database, Query, key
from brain.stores._journal import Journal
from brain.stores._run_tables import is_dead, new_owner, retire_owner

_WHERE = "WHERE name = ? AND period = ?"
_NEW_ROW = "INSERT INTO brain_spent VALUES (?, ?, 0, 0, 0, 0) ON CONFLICT DO NOTHING"
_SUMS = f"SELECT model_calls, tool_calls, tokens, usd FROM brain_spent {_WHERE}"
_OUTSIDE = " outside"  # is added to the period, to name the second row


def shared_meter(budget: Budget, parent: Frame) -> Meter:
    """The meter for a Runner below `parent` whose budget has a key."""
    assert isinstance(parent.run.record, Journal)
    account = StoredAccount(parent.run.record._tables.db, key(budget.key or ""), budget.per)
    parent.run.record.note_use(account.database, "budget", budget.key or "")
    return Meter(budget, account)


@attrs.frozen(slots=False)
class StoredAccount(Account):
    """The account of one name. `current` gives that of the hour, day or month, if `per` is set."""

    _db: Database = attrs.field(eq=lambda db: db.location)
    _name: str
    _per: str | None = None
    _period: str = ""

    @property
    def database(self) -> str:  # type: ignore[override]
        return self._db.location

    def current(self) -> Account:
        period = time.strftime(PERIODS.get(self._per or "", ""), time.gmtime())
        return StoredAccount(self._db, self._name, self._per, period)

    def open(self, work: Callable[[Any], T]) -> T:
        with using_store():
            return self._db.transaction(work)

    def read(self, opened: Query, claim: Claim) -> tuple[Amount, Iterable[Estimate]]:
        place = self._name, self._period
        opened(_NEW_ROW, *place)
        [spent] = opened(_SUMS + " {take}", *place)
        in_flight, never_made = self._in_flight(opened, claim)
        if never_made:
            self._add(opened, Amount(model_calls=-never_made))
        return Amount(*spent).minus(Amount(model_calls=never_made)), in_flight

    def _in_flight(self, query: Query, claim: Claim) -> tuple[list[Estimate], int]:
        """Delete the rows of calls that are gone. Gives the others, and how many to count no more.

        A call that a crash cut off is made again by a resume, and counts then. One that its run
        left behind, as a race leaves its losers, stays counted.
        """
        rows = query(
            "SELECT ticket, owner <> '', owner = holder, run = 0 OR "
            "(owner = holder AND lease_end > {now}) OR (owner = '' AND updated > {now} - ?) "
            f"FROM brain_held LEFT JOIN brain_runs ON number = run {_WHERE}",
            *(LEFT_BEHIND, self._name, self._period),
        )
        in_flight, never_made = [], 0
        for ticket, is_owned, has_same_owner, may_go_on in rows:
            if ticket == claim.tickets.get(self):  # this transaction is being repeated
                never_made += 1
            elif ticket.startswith("["):  # 0.2 wrote other tickets, and counted no call ahead
                caller, *estimate = json.loads(ticket)
                if not (has_died := is_dead(caller)) and may_go_on:
                    in_flight.append(Estimate(*estimate))
                    continue
                never_made += bool(has_same_owner or (is_owned and has_died))
            query("DELETE FROM brain_held WHERE ticket = ?", ticket)
        return in_flight, never_made

    def hold(self, opened: Query, claim: Claim) -> None:
        self._add(opened, claim.call)
        if claim.call.model_calls:
            # A call has an owner's name of its own, since it may outlast its run's.
            ticket = claim.tickets.setdefault(self, json.dumps([new_owner(), *claim.estimate]))
            run, holder = claim.record, (0, "")
            if isinstance(run, Journal) and run._tables.db.location == self.database:
                holder = run.row.number, run._owner_name
            sql = "INSERT INTO brain_held VALUES (?, ?, ?, 1, ?, ?)"
            opened(sql, ticket, self._name, self._period, *holder)

    def book(self, opened: Query, claim: Claim, cost: Amount) -> None:
        self._add(opened, cost)
        opened("DELETE FROM brain_held WHERE ticket = ?", claim.tickets.get(self, ""))

    def settle(self, claim: Claim, cost: Amount) -> None:
        ticket = claim.tickets.get(self)
        try:
            if ticket or any(cost):
                super().settle(claim, cost)
        finally:
            if ticket:
                retire_owner(json.loads(ticket)[0])

    def add_outside(self, cost: Amount) -> None:
        def add(query: Query) -> None:
            for row in ("", _OUTSIDE):
                query(_NEW_ROW, self._name, self._period + row)
                self._add(query, cost, row)

        self.open(add)

    def outside(self) -> Amount:
        with using_store():
            rows = self._db.query(_SUMS, self._name, self._period + _OUTSIDE)
        return Amount(*rows[0]) if rows else Amount()

    def _add(self, query: Query, cost: Amount, row: str = "") -> None:
        query(
            "UPDATE brain_spent SET model_calls = model_calls + ?, "
            f"tool_calls = tool_calls + ?, tokens = tokens + ?, usd = usd + ? {_WHERE}",
            *(*cost, self._name, self._period + row),
        )

    def delete(self) -> None:
        for table in ("brain_spent", "brain_held"):
            self._db.query(f"DELETE FROM {table} WHERE name = ?", self._name)
