"""A plan: steps, and which earlier ones each needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from brain.authoring import checks
from brain.errors import WrongTypeError
from brain.parsing import parse_json, parse_plan

_TASK_KEYS = ("task", "step", "description", "text")
_NEEDS_KEYS = ("needs", "depends_on", "dependencies", "deps", "after")

SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "task": {"type": "string"},
                    "needs": {"type": "array", "items": {"type": "integer"}},
                },
                "required": ["task", "needs"],
            },
        }
    },
    "required": ["steps"],
}


@attrs.frozen
class PlanStep:
    task: str
    needs: tuple[int, ...]  # places in the plan, all before this step's own


def read_plan(text: str) -> list[Any]:
    """A reply's steps: as dicts where it is JSON that has dependencies, else as texts."""
    try:
        data = parse_json(text)
    except ValueError:
        data = None
    items = data.get("steps", data.get("plan")) if isinstance(data, dict) else data
    if isinstance(items, list) and items and all(_task(item) for item in items):
        return items if any(_needs(item) is not None for item in items) else parse_plan(text)
    return list(parse_plan(text))


def plan_steps(items: Iterable[Any], limit: int) -> tuple[list[PlanStep], int]:
    """The first `limit` steps, and how many more there were.

    A step that does not say what it needs gets every earlier result. It names earlier steps by
    their `id`, or else by number from 1. What is not an earlier step is ignored, so no plan can
    wait for itself.
    """
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise WrongTypeError(
            f"plan_parser must give a list of steps, got {checks.describe(items)}."
        )
    usable = [item for item in items if _task(item)]
    first = 0 if any(0 in (_needs(item) or ()) for item in usable) else 1
    places: dict[str, int] = {}
    steps = []
    for place, item in enumerate(usable[:limit]):
        wanted = _needs(item)
        named = {places[str(each)] for each in wanted or () if str(each) in places}
        steps.append(
            PlanStep(_task(item), tuple(range(place) if wanted is None else sorted(named)))
        )
        default = place + first
        places[str(item.get("id", default) if isinstance(item, Mapping) else default)] = place
    return steps, len(usable) - len(steps)


def _task(item: Any) -> str:
    options = [item.get(key) for key in _TASK_KEYS] if isinstance(item, Mapping) else [item]
    return next((option.strip() for option in options if isinstance(option, str)), "")


def _needs(item: Any) -> list[Any] | None:
    for key in _NEEDS_KEYS if isinstance(item, Mapping) else ():
        if key in item:
            return list(item[key]) if isinstance(item[key], list | tuple) else [item[key]]
    return None


def waves(steps: list[PlanStep]) -> list[list[int]]:
    """The steps' places, grouped so that each group needs only the groups before it."""
    levels: list[int] = []
    for step in steps:
        levels.append(1 + max((levels[place] for place in step.needs), default=-1))
    return [[p for p, own in enumerate(levels) if own == level] for level in sorted(set(levels))]
