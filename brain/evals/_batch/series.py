"""Batches, one after another, that share a total and a progress bar."""

from __future__ import annotations

import time
from typing import Any

from brain._runtime.budget import LIMITS, Budget
from brain._runtime.result import PatternResult
from brain._values.usage import NOTHING
from brain.evals._batch.progress import Progress
from brain.evals._batch.total import USED_UP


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
