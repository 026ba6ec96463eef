"""What a model call is likely to cost before it is made, and what it did if the model does not say.

A budget only makes a call wait on an estimate, and never refuses it. So an estimate that is too
high costs a little time near the limit, while one that is too low costs money.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

import attrs

from brain._values.messages import Model, Reply, Request, prompt_tokens
from brain._values.usage import Usage
from brain.models._choice import kept_for, members_of, model_name, usd_for

# What is assumed of a model until its calls show better. Each such call shrinks the guess.
_REPLY_TOKENS = 2_000  # where it has no `max_tokens`
_LONG_REPLY_TOKENS = 8_000
_CALL_USD = 0.10  # where it cannot tell its price
_PROMPT_TOKEN_USD = 1e-5


class _Call(NamedTuple):
    """A call that a model has answered."""

    instructions: int  # a hash of its system prompt
    size: int  # the estimate of its prompt's tokens
    usage: Usage


class _Calls(collections.deque[_Call]):
    """A model's latest calls under a budget, in this process."""

    def __init__(self) -> None:
        super().__init__(maxlen=32)


class Forecast:
    """The estimates for one request to one model, or to a list of them."""

    def __init__(self, model: Model, request: Request) -> None:
        first = request.messages[0]
        self._models = members_of(model)
        self._instructions = hash(first.text if first.role == "system" else "")
        self._size = prompt_tokens(request)

    def is_guess(self) -> bool:
        """Whether any of the models has yet to answer a call with these instructions."""
        known = ({call.instructions for call in kept_for(each, _Calls)} for each in self._models)
        return not all(self._instructions in each for each in known)

    def likely(self) -> Usage:
        """Any model of a list may answer, so the dearest counts."""
        return _dearest([self._likely_at(model) for model in self._models])

    def at_worst(self) -> Usage:
        """With a reply as long as `max_tokens`, or else a very long one."""
        costs = [self.likely()]
        for model in self._models:
            usage = Usage(
                0, 0, self._size, getattr(model, "max_tokens", None) or _LONG_REPLY_TOKENS
            )
            costs.append(attrs.evolve(usage, usd=usd_for(model, usage)))
        return _dearest(costs)

    def _likely_at(self, model: Model) -> Usage:
        size, earlier = self._size, [*kept_for(model, _Calls)]
        # Short answers to a classifier say nothing of how long a writer's will be.
        doubt = 1 / (1 + sum(call.instructions == self._instructions for call in earlier))
        read = size + max([0, *(call.usage.input_tokens - call.size for call in earlier)])
        if type(written := getattr(model, "max_tokens", None)) is not int:
            written = max([int(_REPLY_TOKENS * doubt), *(c.usage.output_tokens for c in earlier)])
        if (usd := usd_for(model, Usage(0, 0, read, written))) is not None:
            # A call may cost more than its tokens do, as with web searches.
            paid = [call.usage.usd or 0.0 for call in earlier if call.size <= size]
        else:
            usd = (_CALL_USD + read * _PROMPT_TOKEN_USD) * doubt
            growth = max(1, size / max((call.size for call in earlier), default=size))
            paid = [(call.usage.usd or 0.0) * growth for call in earlier]
        return Usage(0, 0, read, written, max([usd, *paid]))

    def learn(self, reply: Reply, cost: Usage) -> None:
        """Note what the call cost, with any calls that the model itself made."""
        for model in self._models:
            if len(self._models) == 1 or model_name(model) == reply.model:
                kept_for(model, _Calls).append(_Call(self._instructions, self._size, cost))


def _dearest(costs: list[Usage]) -> Usage:
    return Usage(0, 0, max(each.tokens for each in costs), 0, max(e.usd or 0.0 for e in costs))


def estimated(model: Model, request: Request, written: int, stated: Usage) -> Usage:
    """The usage of a call whose tokens nobody counted. A price that was `stated` stands."""
    usage = attrs.evolve(stated, input_tokens=prompt_tokens(request), output_tokens=written)
    return usage if usage.usd is not None else attrs.evolve(usage, usd=usd_for(model, usage))
