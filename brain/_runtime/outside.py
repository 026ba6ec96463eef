"""Outside spending: what another library's calls cost, as told by `current_run().spend`.

Each spend is a hidden span that holds only its usage. It is told after the money is gone, so no
budget can refuse it, and nothing says which step will spend next.

The rule: a spend is always counted, and a body that is replayed does not count it twice. Once a
limit that such spending draws on is used up, no new step starts under that budget.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from brain._runtime.accounts import Amount
from brain._runtime.budget import Meter, Stop
from brain._runtime.frame import Frame
from brain._values import checks
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain._values.usage import UNSTATED, Usage, as_dict, as_row, summed
from brain.errors import ConfigError, StoreError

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
