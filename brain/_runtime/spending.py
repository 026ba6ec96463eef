"""Counting what a frame's calls cost, against every budget above it.

The rule, for a run's budget, a shared one and a batch's total alike: a call is refused only if a
limit is really used up, and it waits if the calls in flight are likely to use up the rest. So only
the last call to start can pass a limit.

No wait is endless, since a call that waits has claimed nothing, and it does not wait for a call
that it may be a part of, or for long for one that was cancelled or is held up by a listener.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from brain._runtime.budget import (
    LEFT_BEHIND,
    OF_MODEL_CALLS,
    Account,
    Amount,
    Claim,
    Estimate,
    Halt,
    Meter,
    Stop,
)
from brain._runtime.frame import Frame
from brain._runtime.threads import POLL, idle
from brain._values import checks
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain._values.usage import NOTHING, UNSTATED, Usage, as_dict, as_row, summed
from brain.errors import ConfigError, StoreError

_LONGEST_NAP = 0.02  # seconds between two looks at an account


def reserve(
    frame: Frame,
    call: Usage,
    likely: Callable[[], Usage] | None = None,
    announce: Callable[[], None] | None = None,
) -> None:
    """Count a call before it is made. Wait for room if need be, and stop if none is left.

    Args:
        frame: The call's own.
        call: One model call or one tool call.
        likely: Gives its estimate, which is set aside until the frame closes.
        announce: Is called once the call has its place. If that stops it, it is not counted.
    """
    reservation = None
    for meter in frame.scope.meters:
        if meter.account is not None:
            (reservation := _Reservation(frame, call, likely)).make()
            break
    with frame.run.lock:
        frame.check(in_flight=reservation is not None)  # a call that has its place keeps it
        _spend(frame, call)
    if announce is None:
        return None
    try:
        if reservation is None:
            return announce()
        if reservation.lasts_through(announce):
            return None
    except (Halt, ConfigError):
        charge(frame, NOTHING - call)
        raise
    charge(frame, NOTHING - call)
    reservation.settle()
    return reserve(frame, call, likely)


def count_made(frame: Frame, call: Usage) -> None:
    """Count a call that has been made already, so that no budget can refuse it or make it wait."""
    before = Amount.of(frame.span._own_usage)

    def settle() -> None:
        cost = Amount.of(frame.span._own_usage).minus(before)
        for account in {meter.account.current() for meter in frame.scope.meters if meter.account}:
            with contextlib.suppress(Stop, StoreError):
                account.total()  # which begins a new period
                account.settle(Claim(Amount(), frame.run.record), cost)

    frame.to_settle += (settle,)
    charge(frame, call)


def charge(frame: Frame, cost: Usage) -> None:
    """Add to the cost of the call that this frame has reserved."""
    with frame.run.lock:
        _spend(frame, cost)


def _spend(frame: Frame, cost: Usage) -> None:
    frame.span._own_usage += cost
    for meter in frame.scope.meters:
        meter.spent += cost


class _Reservation:
    """One call's claim on all the accounts above it. It gets a place in all of them, or in none."""

    def __init__(self, frame: Frame, call: Usage, likely: Callable[[], Usage] | None) -> None:
        self._frame, self._likely = frame, likely
        self._claim = Claim(Amount.of(call), frame.run.record)
        self._before = Amount.of(frame.span._own_usage)
        self._depth = sum(above.span.kind == "model" for above in frame.parent.upwards())
        self._accounts: dict[Meter, Account] = {}
        self._timer: threading.Timer | None = None
        self._has_run_out = self._is_settled = False

    def make(self) -> None:
        frame = self._frame
        if (full := self._try()) is not None:
            asked = time.perf_counter()
            with idle(for_other_tasks=True):
                while full is not None:
                    full = self._wait_at(full)
            frame.span._add_queued(time.perf_counter() - asked)
        frame.to_settle += (self.settle,)
        for meter in frame.scope.meters if self._likely else ():
            meter.wakers.add(self._run_out_soon)

    def _wait_at(self, meter: Meter) -> Meter | None:
        """Wait until this meter has room, and give any other that then has none.

        The calls that wait here form a line, and only the first looks at the account.
        """
        line, nap = meter.lines.setdefault(self._depth, threading.Lock()), 0.001
        while not line.acquire(timeout=POLL):
            self._frame.check()
        try:
            while (full := self._try()) is meter:
                time.sleep(nap := min(nap * 1.5, _LONGEST_NAP))
            return full
        finally:
            line.release()

    def _try(self) -> Meter | None:
        """Take a place in every account, or else give the meter to wait for."""
        self._frame.check()
        if self._likely is not None:  # asked anew, since calls may have finished meanwhile
            usage = self._likely()
            self._claim.estimate = Estimate(usage.tokens, usage.usd or 0.0, self._depth)
        meters = self._frame.scope.meters
        self._accounts = {meter: meter.account.current() for meter in meters if meter.account}
        # Databases come first, so that no lock in memory is held while one is waited for.
        meter, used_up = self._open(sorted(self._distinct(), key=lambda a: not a.database), {})
        if meter is not None and used_up is not None:
            raise meter.refuse(used_up)
        return meter

    def _distinct(self) -> list[Account]:
        """Nested budgets with one key have one account, in which a call counts once."""
        return [*dict.fromkeys(self._accounts.values())]

    def _open(self, rest: list[Account], opened: dict[Any, Any]) -> tuple[Meter | None, str | None]:
        """Open one account inside another, and decide once all are open."""
        if not rest:
            return self._decide(opened)
        database = rest[0].database
        together = [each for each in rest if each.database == database] if database else rest[:1]
        later = [each for each in rest if each not in together]
        return rest[0].open(lambda it: self._open(later, opened | dict.fromkeys(together, it)))

    def _decide(self, opened: dict[Account, Any]) -> tuple[Meter | None, str | None]:
        """The meter that has no room, if any, and the name of its limit if that is used up."""
        claim, full = self._claim, None
        standing = {account: account.read(it, claim) for account, it in opened.items()}
        names = OF_MODEL_CALLS if claim.call.model_calls else ("tool_calls",)
        for meter, account in self._accounts.items():
            spent, in_flight = standing[account]
            if used_up := meter.reached(spent, names):
                return meter, used_up
            # A call that is nested less deeply may be waiting for this one.
            others = [each for each in in_flight if each.depth >= self._depth]
            held = Amount(0, 0, sum(e.tokens for e in others), sum(e.usd for e in others))
            if full is None and meter.reached(spent.plus(held), names):
                full = meter
        for account, it in opened.items() if full is None else ():
            account.hold(it, claim)
        return full, None

    def lasts_through(self, announce: Callable[[], None]) -> bool:
        """Tell the listeners. One may be waiting for another run that shares a stored budget."""
        if not (self._frame.scope.listeners and any(each.database for each in self._distinct())):
            announce()
            return True
        timer = self._start_timer()
        try:
            announce()
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()
        return not self._has_run_out

    def _run_out_soon(self) -> None:
        """The call is cancelled. But a model that cannot be interrupted may never return."""
        self._timer = self._timer or self._start_timer()

    def _start_timer(self) -> threading.Timer:
        timer = threading.Timer(LEFT_BEHIND, self._run_out)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            timer.start()
        return timer

    def _run_out(self) -> None:
        """Give up the estimate, so that nobody waits for this call. It stays counted."""
        self._has_run_out = True
        self._book(Amount())

    def settle(self) -> None:
        """Book the true cost. If the call was never made, that takes it off the count again."""
        if self._is_settled:
            return
        self._is_settled = True
        cost = Amount.of(self._frame.span._own_usage).minus(self._before)
        self._book(cost.minus(self._claim.call))
        for meter in self._frame.scope.meters:
            meter.wakers.discard(self._run_out_soon)
        if self._timer is not None:
            self._timer.cancel()

    def _book(self, cost: Amount) -> None:
        for account in self._distinct():
            # A store that fails has stopped the run, but the call is to be recorded first.
            with contextlib.suppress(Stop, StoreError):
                account.settle(self._claim, cost)


# Outside spending: what another library's calls cost, as told by `current_run().spend`.
#
# Each spend is a hidden span that holds only its usage. It is told after the money is gone, so no
# budget can refuse it, and nothing says which step will spend next.
#
# The rule: a spend is always counted, and a body that is replayed does not count it twice. Once a
# limit that such spending draws on is used up, no new step starts under that budget.


_TOO_MUCH = 10**15  # a store's columns must hold the sums


def spend(frame: Frame, given: Usage) -> None:
    """Count a cost in the tree, in every budget above this frame, and in the store."""
    usage, meters = _checked(given), frame.scope.meters
    span = Span("spend", "(spend)", start=frame.run.clock(), ok=True, usage=usage, state=DONE)
    span._own_usage, span._match_key, span._any_order = usage, digest(as_row(usage)), True
    with frame.run.lock:
        if is_new := not frame.replays_spend(span):
            _add_to_tree(frame, span)
    if is_new:
        # Nested budgets with one key have one account. A store that fails has stopped the run.
        for account in {meter.account.current() for meter in meters if meter.account}:
            with contextlib.suppress(Stop, StoreError):
                account.add_outside(Amount.of(usage))
        with contextlib.suppress(Stop):
            frame.run.record.write([*(above.span for above in frame.line()), span], commit=True)
    with contextlib.suppress(Stop, StoreError):
        notice_used_up(frame, meters)
    for meter in meters:
        if usage.usd is None and meter.budget.usd is not None:
            meter.lacks_price = frame.run.is_overspent = True
            meter.check_outside()


def _checked(given: Usage) -> Usage:
    """The usage in plain numbers. Tokens or model calls with no `usd` have an unknown price."""
    advice = "Give Usage(model_calls=, input_tokens=, output_tokens=, usd=)."
    fields = as_dict(checks.instance("spend() takes a Usage", given, Usage, advice))
    for name, number in fields.items():
        what = f"In spend(), {name}"
        if name != "usd":
            fields[name] = checks.whole_number(what, number, least=0)
        if number is not None and checks.amount(what, fields[name]) >= _TOO_MUCH:
            raise ConfigError(f"{what} must be less than {_TOO_MUCH:.0e}, got {number}.")
    is_unknown = given.usd is UNSTATED and (given.tokens or given.model_calls)
    fields["usd"] = None if is_unknown or given.usd is None else float(given.usd)
    return Usage(**fields)


def _add_to_tree(frame: Frame, span: Span) -> None:
    """Steps that have ended get it too, since a tool that has timed out may still spend."""
    frame.span._entries.append(span)
    for above in frame.upwards():
        above.span.usage += span.usage
        if above.span._result is not None:
            above.span._result.usage = above.span.usage
    for meter in frame.scope.meters:
        meter.spent += span.usage


def notice_used_up(frame: Frame, meters: Iterable[Meter]) -> None:
    """Mark those of these meters that have reached a limit on which outside spending draws."""
    for meter in meters:
        if meter.account is None:
            continue
        account = meter.account.current()
        outside = account.outside()
        if frame.span._is_resumed and meter.reached(Amount.of(meter.spent), Amount._fields):
            outside = outside.plus(outside_in(frame.span))  # that of earlier attempts
        if names := outside.names():
            meter.used_up = meter.reached(account.total(), names) or meter.used_up
        if meter.used_up is not None:
            frame.run.is_overspent = True


def outside_in(tree: Span) -> Amount:
    """The outside spending at or below a span."""
    return Amount.of(summed([span.usage for span in tree._everything() if span.kind == "spend"]))
