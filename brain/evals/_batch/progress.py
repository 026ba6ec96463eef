"""The progress bar of a batch."""

from __future__ import annotations

import warnings
from typing import Any

from brain._runtime.result import PatternResult
from brain._values.notebook import is_watched
from brain._values.usage import NOTHING

_COUNTED = (
    "{desc}{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} done{postfix} [{elapsed}<{remaining}]"
)
_ENDLESS = "{desc}{n_fmt} done{postfix} [{elapsed}]"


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
                bar_format=_COUNTED if count else _ENDLESS,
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
