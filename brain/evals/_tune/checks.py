"""What is wrong with a search, said before anything is spent."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from brain._runtime.budget import Budget
from brain._values import checks
from brain._values.plain import state_of
from brain.authoring._tree import patterns_in, runnables
from brain.errors import ConfigError, WrongTypeError
from brain.models._choice import as_model, model_name
from brain.tools import Tool


def listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise WrongTypeError(f"{name} must be a list of values, got {checks.describe(given)}.")
    return list(given)


def space_of(given: Any) -> dict[str, list[Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(path, str) for path in given):
        raise WrongTypeError(f"space must be {{path: values}}, got {checks.describe(given)}.")
    space = {path: listed(f"space[{path!r}]", values) for path, values in given.items()}
    if empty := [path for path, values in space.items() if not values]:
        raise ConfigError(f"space[{empty[0]!r}] is empty. Give the values to try.")
    return space


def check_models(models: list[Any], total: Budget | None, budget: Any) -> None:
    """Looking a model up also finds a wrong name."""
    is_capped = any(getattr(each, "usd", None) is not None for each in (total, budget))
    for model in models:
        if not getattr(as_model(model), "priced", True) and is_capped:
            raise ConfigError(
                f"A budget in dollars cannot be kept: the price of the model {model_name(model)!r} "
                "is unknown. Give the model a price, or cap tokens= or model_calls= instead."
            )


def check_tools(patterns: list[Any]) -> None:
    held = [state_of(each) for each in patterns_in(patterns)]
    tools = (each for each in runnables([patterns, held]) if isinstance(each, Tool))
    if names := sorted({each.name for each in tools if not each.idempotent}):
        raise ConfigError(
            f"A search calls tools many times, and these are not idempotent: {', '.join(names)}. "
            "Mark them with tool(..., idempotent=True), or pass repeat_tools=True if that is safe."
        )
