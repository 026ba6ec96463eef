"""Passing a model or tool call through the hooks of the Runners above it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from brain._runtime.awaiting import resolved
from brain._runtime.frame import Frame
from brain._values.checks import describe
from brain.errors import WrongTypeError


def through_hooks(
    frame: Frame, name: str, given: Any, make: Callable[[Any], Any], gives: type
) -> Any:
    """Hand `given` to each hook in turn, the outermost first, and to `make` after the last."""
    scope = frame.scope
    hooks = getattr(scope, name)

    def proceed(place: int, passed: Any) -> Any:
        if not isinstance(passed, type(given)):
            kind = type(given).__name__
            raise WrongTypeError(f"In {name}, proceed() takes a {kind}, got {describe(passed)}.")
        before = frame.scope
        try:
            if place == len(hooks):
                frame.scope = scope
                return make(passed)
            # A call that the hook makes by itself must not come back to it.
            frame.scope = attrs.evolve(scope, **{name: hooks[:place] + hooks[place + 1 :]})
            result = resolved(hooks[place](passed, lambda onward: proceed(place + 1, onward)))
        finally:
            frame.scope = before
        if not isinstance(result, gives):
            raise WrongTypeError(
                f"{name} must return a {gives.__name__}, as proceed() does, got {describe(result)}."
            )
        return result

    return proceed(0, given)
