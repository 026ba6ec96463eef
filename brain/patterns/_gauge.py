"""How long an agent's prompts may be."""

from __future__ import annotations

import functools
import math

from brain.authoring import model_limits

_REPLY = 8192  # tokens kept free for the reply of a model that has no `max_tokens`
_LEAST_LEARNED = 1500  # no window is so small, so a refusal of less has another cause


class Gauge:
    """Works in estimated tokens, and corrects them by what the provider counts and refuses."""

    def __init__(self, context_tokens: int | None) -> None:
        self.context_tokens = context_tokens
        self._after_refusal = math.inf
        self._estimated = self._counted = 0  # of the last prompt that the provider counted
        self._density = 1.25  # counted tokens for each estimated one, in text not yet sent

    @functools.cached_property
    def _limit(self) -> float:
        window, max_tokens = model_limits()
        if not (total := min(filter(None, [self.context_tokens, window]), default=0)):
            return math.inf
        return total - (min(max_tokens, total // 2) if max_tokens else min(_REPLY, total // 4))

    @property
    def most(self) -> float:
        """The size that a prompt may have. It is infinite while nothing is known."""
        by_count = self._estimated + (self._limit - self._counted) / self._density
        learned = self._after_refusal if self._after_refusal >= _LEAST_LEARNED else math.inf
        return min(self._limit, by_count, learned)

    def accepted(self, estimated: int, counted: int) -> None:
        if not counted:
            return
        if self._counted and (added := estimated - self._estimated) >= 100:
            self._density = min(max((counted - self._counted) / added, 1.25), 4)
        self._estimated, self._counted = estimated, counted

    def refused(self, estimated: int) -> None:
        self._after_refusal = min(self._after_refusal, estimated * 0.75)
