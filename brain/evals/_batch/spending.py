"""The cap on a whole batch, kept by the same meters that keep a run's budget.

The progress bar of a batch.

Batches, one after another, that share a total and a progress bar.
"""

from __future__ import annotations

import math
import threading
import time
import warnings
from typing import Any

import attrs

from brain._runtime.budget import LIMITS, UNLIMITED, Budget, Meter
from brain._runtime.result import PatternResult
from brain._values.notebook import is_watched
from brain._values.usage import NOTHING, Usage
from brain.errors import ConfigError

USED_UP = "The batch's total of"
_COUNTED = ("model_calls", "tool_calls", "tokens", "usd")


@attrs.frozen
class Grant:
    """What one run may spend of the total. It can be sent to another process."""

    total: Budget
    limits: Budget
    ends: float | None  # by the wall clock, which another machine has too
    used_up: str | None  # the limit that an earlier task has run into


class Receipt(Meter):
    """What one attempt at a run pays for, without what earlier attempts did."""

    ran = False  # a run that the store has finished is never started

    def start(self, spent: Usage, seconds: float) -> None:
        self.ran = True


class Bill:
    """What one call of a batch has paid for, and the numbers of the tasks that it ran."""

    def __init__(self) -> None:
        self.spent = NOTHING
        self.ran: set[int] = set()

    def add(self, number: int, spent: Usage, ran: bool) -> None:
        self.spent += spent
        if ran:
            self.ran.add(number)


class GrantMeter(Meter):
    """Holds one run to its grant."""

    def __init__(self, grant: Grant) -> None:
        super().__init__(attrs.evolve(grant.limits, seconds=grant.total.seconds))
        self.refused: str | None = None
        self.receipt = Receipt()
        self._total = grant.total
        if grant.ends is not None:
            self.deadline = time.monotonic() + grant.ends - time.time()
        if grant.used_up:
            self.stop("budget", self._used_up(grant.used_up))

    def start(self, spent: Usage, seconds: float) -> None:
        self.spent = spent

    def wait_for_person(self, change: int) -> None:
        """The other tasks go on meanwhile, and so does the batch's clock."""

    def _used_up(self, name: str) -> str:
        if name in _COUNTED:
            self.refused = name
        return (
            f"{USED_UP} {name}={getattr(self._total, name)} is used up. "
            "With a store, the same call under a larger total goes on from here."
        )


class SharedMeter(GrantMeter):
    """For a run in this process, which draws on the total call by call."""

    def __init__(self, total: Total) -> None:
        self._sum = Total(UNLIMITED, 1, resumable=False)  # a placeholder, which `Meter` resets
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


class Total:
    """What a batch has spent, and what it has granted to tasks in other processes."""

    def __init__(self, budget: Budget, workers: int, *, resumable: bool) -> None:
        if budget.tool_errors is not None:
            raise ConfigError("tool_errors counts for each run. Give it in budget=, not total=.")
        self.budget = budget
        self.spent = NOTHING
        self.bill: Bill | None = None  # a stream keeps none, so that its memory stays flat
        self.lock = threading.Lock()
        self.used_up: str | None = None
        self.ends = None if budget.seconds is None else time.time() + budget.seconds
        self.capped = [name for name in _COUNTED if getattr(budget, name) is not None]
        self._shares = workers if resumable else 1  # with no store, one run may need it all
        self._resumable = resumable
        self._earlier: dict[str, Usage] = {}
        self._granted: dict[int, dict[str, float]] = {}
        self._settled = dict.fromkeys(self.capped, 0.0)

    def count_stored(self, run_id: str, usage: Usage) -> None:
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
        """Take back what is left of a grant. True if the run should go on under another."""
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


_BAR_FORMAT = (
    "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} done{postfix} [{elapsed}<{remaining}]"
)
_ENDLESS_BAR_FORMAT = "{desc}{n_fmt} done{postfix} [{elapsed}]"


class Progress:
    """Shows done, failed and spend on stderr. By default only in a terminal or a notebook."""

    def __init__(self, show: bool | None, count: int | None, label: str) -> None:
        self._failed, self._waiting, self._usage = 0, 0, NOTHING
        self._bar: Any = None
        if show is None:
            show = is_watched()
        if show:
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
    """`spent` includes what a store had of them. `ran_out` is set once the total stops a run."""

    def __init__(self, total: Budget, progress: Progress) -> None:
        self.spent, self.ran_out = NOTHING, False
        self._total, self._progress, self._start = total, progress, time.monotonic()

    def left(self) -> Budget:
        limits: dict[str, Any] = {}
        for name in LIMITS:
            if (limit := getattr(self._total, name)) is not None:
                clock = time.monotonic() - self._start
                used = clock if name == "seconds" else getattr(self.spent, name) or 0
                limits[name] = max(0, limit - used)
        return Budget(**limits)

    def add(self, result: PatternResult) -> None:
        self.spent += result.usage
        self._progress.add(result)
        if result.stop_reason in ("budget", "deadline"):  # which a run's own budget gives too
            self.ran_out |= USED_UP in (result.error or "")

    def close(self) -> None:
        """A batch has ended, but the bar stays for the next."""
