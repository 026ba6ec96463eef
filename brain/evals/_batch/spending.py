"""What a batch spends: keeping it within `total=`, billing it, and showing it as it goes.

The total is kept by the same meters that keep a run's budget. Runs in this process draw on it call
by call. A run in another process cannot, so it is granted a share beforehand, and what it leaves
unspent is taken back.
"""

from __future__ import annotations

import math
import threading
import time
import warnings
from typing import Any

import attrs

from brain._runtime.budget import UNLIMITED, Budget, Meter
from brain._runtime.result import PatternResult
from brain._values.usage import NOTHING, Usage
from brain._views import is_watched
from brain.errors import ConfigError

_USED_UP = "The batch's total of"
_COUNTED = ("model_calls", "tool_calls", "tokens", "usd")

# What one call of a batch paid for. For each attempt at a task: the task's number, what the attempt
# spent, and whether it ran at all or came from the store.
Bill = list[tuple[int, Usage, bool]]
_BAR_FORMAT = (
    "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} done{postfix} [{elapsed}<{remaining}]"
)
_ENDLESS_BAR_FORMAT = "{desc}{n_fmt} done{postfix} [{elapsed}]"


class Total:
    """What a batch has spent, and what it has granted to tasks in other processes.

    Attributes:
        capped: The names of the limits that are set, other than time.
        used_up: The name of the limit that has run out, after which no new task may spend.
    """

    def __init__(self, budget: Budget, workers: int, resumable: bool, bill: Bill | None) -> None:
        if budget.tool_errors is not None:
            raise ConfigError("tool_errors counts for each run. Give it in budget=, not total=.")
        self.budget = budget
        self.spent = NOTHING
        self.bill = bill  # a stream keeps none, so that its memory stays flat
        self.lock = threading.Lock()
        self.used_up: str | None = None
        self.ends = None if budget.seconds is None else time.time() + budget.seconds
        self.capped = [name for name in _COUNTED if getattr(budget, name) is not None]
        self._shares = workers if resumable else 1  # with no store, one run may need it all
        self._resumable = resumable
        self._earlier: dict[str, Usage] = {}  # by run id: what earlier attempts spent
        self._granted: dict[int, dict[str, float]] = {}  # by task number: the shares in flight
        self._settled = dict.fromkeys(self.capped, 0.0)  # by limit: what is spent for certain

    def count_stored(self, run_id: str, usage: Usage) -> None:
        """Count what a stored run spent in an earlier call."""
        self.spent += usage
        self._earlier[run_id] = usage
        for name in self.capped:
            self._settled[name] += getattr(usage, name) or 0

    def grant(self, number: int, run_id: str | None, own: Budget | None) -> Grant | None:
        """Set a share aside for a task whose budget is `own`. None if it must wait for one."""
        earlier = self._earlier.get(run_id or "", NOTHING)
        shares: dict[str, float] = {}
        limits: dict[str, Any] = {}
        for name in self.capped:
            left = max(0, getattr(self.budget, name) - self._settled[name])
            before, cap = getattr(earlier, name) or 0, getattr(own, name, None)
            share = left / self._shares if cap is None else min(left, max(0, cap - before))
            shares[name] = share = share if name == "usd" else math.ceil(share)
            if self._granted and share + sum(g[name] for g in self._granted.values()) > left:
                return None
            # The limit counts the run's earlier spending, so it holds if a worker is lost too.
            limits[name] = None if cap is not None and before + share >= cap else before + share
        self._granted[number] = shares
        return Grant(self.budget, Budget(**limits), self.ends, self.used_up)

    def settle(
        self, number: int, run_id: str | None, usage: Usage | None, refused: str | None
    ) -> bool:
        """Take back what is left of a task's grant. True if it should go on under a new one.

        `usage` is that of the whole run, or None if its worker was lost. `refused` names the limit
        of the grant that stopped it, if one did.
        """
        shares = self._granted.pop(number)
        earlier = self._earlier.pop(run_id or "", NOTHING)
        for name in self.capped:
            if usage is None:  # the worker was lost, and may have spent it all
                self._settled[name] += shares[name]
            else:
                self._settled[name] += (getattr(usage, name) or 0) - (getattr(earlier, name) or 0)
        if refused is None or usage is None:
            return False
        is_left = self._settled[refused] < getattr(self.budget, refused)
        if is_left and self._resumable and run_id is not None and usage != earlier:
            self._earlier[run_id] = usage
            return True
        self.used_up = refused
        return False


@attrs.frozen
class Grant:
    """What one run may spend of the total. It can be sent to another process."""

    total: Budget  # the whole batch's, for error messages
    limits: Budget  # this run's share
    ends: float | None  # the deadline by the wall clock, which other machines share
    used_up: str | None  # the limit that an earlier task has run into


class GrantMeter(Meter):
    """Stops one run when it has used up its grant."""

    def __init__(self, grant: Grant) -> None:
        super().__init__(attrs.evolve(grant.limits, seconds=grant.total.seconds))
        self.refused: str | None = None  # the name of the limit that stopped the run
        self.receipt = Receipt()
        self._total = grant.total
        if grant.ends is not None:
            self.deadline = time.monotonic() + grant.ends - time.time()
        if grant.used_up:
            self.stop("budget", self._used_up(grant.used_up))

    def start(self, spent: Usage, seconds: float) -> None:
        """Count the run's earlier spending, but not its time: the deadline is the batch's."""
        self.spent = spent

    def wait_for_person(self, change: int) -> None:
        """Keep the clock running while a person is asked, since the other tasks go on."""

    def _used_up(self, name: str) -> str:
        if name in _COUNTED:
            self.refused = name
        return (
            f"{_USED_UP} {name}={getattr(self._total, name)} is used up. "
            "With a store, the same call under a larger total goes on from here."
        )


class SharedMeter(GrantMeter):
    """The meter of a run in this process. Its `spent` is the whole batch's."""

    def __init__(self, total: Total) -> None:
        # `Meter.__init__` resets `spent`, which must not wipe the real total.
        self._sum = Total(UNLIMITED, 1, resumable=False, bill=None)
        super().__init__(Grant(total.budget, total.budget, total.ends, total.used_up))
        self._sum, self.shared_lock = total, total.lock

    @property
    def spent(self) -> Usage:
        return self._sum.spent

    @spent.setter
    def spent(self, spent: Usage) -> None:
        self._sum.spent = spent

    def start(self, spent: Usage, seconds: float) -> None:
        """What the store had of this run is in the total already."""


class Receipt(Meter):
    """Counts what one attempt at a run pays for, without what earlier attempts paid."""

    ran = False  # a run that the store has finished is never started

    def start(self, spent: Usage, seconds: float) -> None:
        self.ran = True


class Progress:
    """Shows done, failed and spend on stderr. By default only in a terminal or a notebook."""

    def __init__(self, show: bool | None, count: int | None, label: str) -> None:
        self._failed, self._waiting, self._usage = 0, 0, NOTHING
        self._bar: Any = None
        if is_watched() if show is None else show:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # without ipywidgets, a notebook gets text
                from tqdm.auto import tqdm
            self._bar = tqdm(
                total=count,
                desc=label and f"{label}: ",
                postfix=self._state(),
                bar_format=_BAR_FORMAT if count else _ENDLESS_BAR_FORMAT,
                dynamic_ncols=True,
            )

    def add(self, result: PatternResult) -> None:
        if self._bar is not None:
            self._waiting += result.suspended
            self._failed += not (result.ok or result.suspended)
            self._usage += result.usage
            self._bar.set_postfix_str(self._state(), refresh=False)
            self._bar.update()

    def _state(self) -> str:
        usage = self._usage
        spend = f"${usage.usd:,.4f}" if usage.usd else f"{usage.tokens:,} tokens"
        waiting = f"{self._waiting} waiting, " if self._waiting else ""
        return f"{self._failed} failed, {waiting}{spend}"

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Series:
    """Several batches in a row that share one total and one progress bar, as in `tune`.

    A batch uses it in place of its own `Progress`.

    Attributes:
        spent: What all the batches cost, including runs that came from a store.
        ran_out: Whether the total has stopped a run.
    """

    def __init__(self, total: Budget, progress: Progress) -> None:
        self.spent, self.ran_out = NOTHING, False
        self._total, self._progress, self._start = total, progress, time.monotonic()

    def left(self) -> Budget:
        """What remains of the total, for the next batch."""
        used = {name: getattr(self.spent, name) or 0 for name in _COUNTED}
        used["seconds"] = time.monotonic() - self._start
        caps = {name: getattr(self._total, name) for name in used}
        left: Any = {n: max(0, cap - used[n]) for n, cap in caps.items() if cap is not None}
        return Budget(**left)

    def add(self, result: PatternResult) -> None:
        self.spent += result.usage
        self._progress.add(result)
        if result.stop_reason in ("budget", "deadline"):
            # A run's own budget gives these reasons too, so the message has to decide.
            self.ran_out |= _USED_UP in (result.error or "")

    def close(self) -> None:
        """Called when a batch ends. The bar stays open for the next."""
