"""What a batch spends: keeping it within `total=`, counting it, and showing it as it goes.

The total is an account like any budget's, on which all the runs draw call by call. It is in memory
for threads, and in a database for other processes.
"""

from __future__ import annotations

import time
import warnings
from collections import Counter
from typing import Any

import attrs

from brain._runtime.budget import Account, Amount, Budget, Meter, Stop, capped
from brain._runtime.result import PatternResult
from brain._values.plain import count
from brain._values.usage import NOTHING, Usage
from brain._views import is_watched
from brain.evals._tables import Row

_USED_UP = "The batch's total of"
_BAR_FORMAT = (
    "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} done{postfix} [{elapsed}<{remaining}]"
)
_ENDLESS_BAR_FORMAT = "{desc}{n_fmt} done{postfix} [{elapsed}]"


@attrs.define
class Total:
    """The limits of a whole batch, and how it stands. A copy goes with a task to another process.

    Attributes:
        before: What was spent outside its account, such as by stored runs.
        used_up: The name of the limit that has run out, after which no new task may spend.
        ends: The deadline by the wall clock, which other machines share.
    """

    budget: Budget
    before: Amount = Amount()  # noqa: RUF009
    used_up: str | None = None
    ends: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.budget.seconds is not None:
            self.ends = time.time() + self.budget.seconds

    def left(self) -> dict[str, float]:
        """For each limit on calls, tokens or dollars, what the account may come to."""
        limits = capped(self.budget).items()
        return {name: max(0, most - getattr(self.before, name)) for name, most in limits}


class TotalMeter(Meter):
    """Holds one run to the batch's total."""

    is_total = True

    def __init__(self, total: Total, account: Account | None) -> None:
        super().__init__(total.budget, account)
        self.refused: str | None = None  # the name of the limit that stopped the run
        self.receipt = Receipt()
        self._before = total.before
        if total.ends is not None:
            self.deadline = time.monotonic() + total.ends - time.time()
        if total.used_up:
            self.refuse(total.used_up)

    def start(self, spent: Usage, seconds: float) -> None:
        """Do nothing: the total already has this run's stored cost, and keeps its own clock."""

    def pause_clock(self, change: int) -> None:
        """Keep the clock running while one task waits, since the other tasks go on."""

    def reached(self, spent: Amount, names: tuple[str, ...]) -> str | None:
        return super().reached(spent.plus(self._before), names)

    def refuse(self, name: str) -> Stop:
        self.refused = name
        return super().refuse(name)

    def _used_up(self, name: str) -> str:
        return (
            f"{_USED_UP} {name}={getattr(self.budget, name)} is used up. "
            "With a store, the same call under a larger total goes on from here."
        )


class Receipt(Meter):
    """Counts what one attempt at a run pays for, without what earlier attempts paid."""

    ran = False  # a run that the store has finished is never started

    def start(self, spent: Usage, seconds: float) -> None:
        self.ran = True


@attrs.define
class Tally:
    """What one call of a batch has cost so far, and so what its other tasks are likely to.

    Attributes:
        total: The limits that its tasks share.
        usage: What the finished tasks cost, stored ones included.
        spent: What this call paid for.
        stopped: How many tasks the total has stopped.
    """

    total: Total
    usage: Usage = NOTHING
    spent: Usage = NOTHING
    stopped: int = 0
    _ran: set[int] = attrs.Factory(set)  # the unfinished tasks that this call has worked on
    _ended: int = 0  # the tasks that ran to their end, and what those cost
    _of_ended: Usage = NOTHING
    # Cheap tasks end first, so a task counts towards the mean only once all before it have.
    _next: int = 0
    _ahead: dict[int, Usage | None] = attrs.Factory(dict)

    def charge(self, number: int, spent: Usage, has_run: bool) -> None:
        """Count one attempt at a task. Through a provider's batches, a task takes several."""
        self.spent += spent
        if has_run:
            self._ran.add(number)

    def finish(self, number: int, result: PatternResult) -> Row:
        """Count a task's final result."""
        self.usage += result.usage
        self.stopped += (is_stopped := is_stopped_by_total(result))
        self._ahead[number] = None if is_stopped or result.suspended else result.usage
        while self._next in self._ahead:
            if (usage := self._ahead.pop(self._next)) is not None:
                self._ended, self._of_ended = self._ended + 1, self._of_ended + usage
            self._next += 1
        # A task that a lost worker or the total kept from starting has not run, but has no trace.
        is_stored = number not in self._ran and result.trace.number is not None
        self._ran.discard(number)
        return Row(result, is_stored)

    def cost_of(self, tasks: int) -> Amount | None:
        """At the mean cost of those that have ended. None if none has."""
        parts = Amount.of(self._of_ended)
        return Amount(*(part * tasks / self._ended for part in parts)) if self._ended else None

    def can_pay_for(self, tasks: int) -> bool:
        """Whether so many more tasks are likely to fit in the total."""
        if not (limits := capped(self.total.budget)):
            return True
        if (cost := self.cost_of(tasks)) is None:
            return False
        needed = cost.plus(Amount.of(self.usage))
        return all(getattr(needed, name) <= most for name, most in limits.items())

    def to_finish(self) -> str:
        """A sentence on what the tasks that the total stopped would still cost."""
        left = f"the {count(self.stopped, 'task')} left"
        if (whole := self.cost_of(self._ended + self.stopped)) is None:
            return f"No task has ended, so what finishing {left} would cost is unknown."
        more = Amount(*(max(0, part) for part in whole.minus(Amount.of(self.usage))))
        usd = f"${more.usd:,.4f} more, in " if self.usage.usd else ""
        calls = count(round(more.model_calls), "model call")
        return f"Finishing {left} would cost about {usd}{calls} and {more.tokens:,.0f} tokens."


def is_stopped_by_total(result: PatternResult) -> bool:
    """Whether `total=` stopped it. Only the message tells that from a run's own budget."""
    return result.stop_reason in ("budget", "deadline") and _USED_UP in (result.error or "")


class Progress:
    """A bar on stderr: done, failed, spend, and with a `tally` the projected total."""

    def __init__(
        self, show: bool | None, tasks: int | None, label: str, tally: Tally | None
    ) -> None:
        self._done = self._failed = self._waiting = 0
        self._usage, self._tally, self._tasks, self._note = NOTHING, tally, tasks, ""
        self._bar: Any = None
        if is_watched() if show is None else show:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # without ipywidgets, a notebook gets text
                from tqdm.auto import tqdm
            self._bar = tqdm(
                total=tasks,
                desc=label and f"{label}: ",
                postfix=self._state(),
                bar_format=_BAR_FORMAT if tasks else _ENDLESS_BAR_FORMAT,
                dynamic_ncols=True,
            )

    def add(self, result: PatternResult) -> None:
        if self._bar is not None:
            self._done += 1
            self._waiting += result.suspended
            self._failed += not (result.ok or result.suspended)
            self._usage += result.usage
            self._bar.set_postfix_str(self._state(), refresh=False)
            self._bar.update()

    def note(self, text: str) -> None:
        """Say what the batch is waiting for."""
        self._note = text and f", {text}"
        if self._bar is not None:
            self._bar.set_postfix_str(self._state())

    def _state(self) -> str:
        usage, whole = self._usage, self._tally and self._tally.cost_of(self._tasks or 0)
        spend = f"${usage.usd:,.4f}" if usage.usd else f"{usage.tokens:,} tokens"
        if whole and whole.tokens + whole.usd and self._done != self._tasks:
            likely = f"${whole.usd:,.4f}" if usage.usd else f"{whole.tokens:,.0f}"
            spend += f" of about {likely}"
        waiting = f"{self._waiting} waiting, " if self._waiting else ""
        return f"{self._failed} failed, {waiting}{spend}{self._note}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Series(Progress):
    """Several batches in a row that share one total and one progress bar, as in `tune`.

    Attributes:
        spent: What all the batches cost, including runs that came from a store.
        ran_out: Whether the total has stopped a run.
        earlier: How often each task came before the next batch's, by its `task_key`. An equal task
            in that batch is then a further repeat, with a run and replies of its own.
    """

    def __init__(self, total: Budget, show: bool | None, label: str) -> None:
        super().__init__(show, None, label, None)
        self.spent, self.ran_out, self.earlier = NOTHING, False, Counter[str]()
        self._total, self._start = total, time.monotonic()

    def left(self) -> Budget:
        """What remains of the total, for the next batch."""
        used = Amount.of(self.spent)._asdict()
        used["seconds"] = time.monotonic() - self._start
        caps = {name: getattr(self._total, name) for name in used}
        left: Any = {n: max(0, cap - used[n]) for n, cap in caps.items() if cap is not None}
        return Budget(**left)

    def add(self, result: PatternResult) -> None:
        super().add(result)
        self.spent += result.usage
        self.ran_out |= is_stopped_by_total(result)
