"""Children that a model chooses among, by name and description."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brain.authoring import BasePattern, Changed, Child, ChildLike, Converted, without_partial
from brain.errors import ConfigError

OptionalChild = Converted[ChildLike | None, Child | None]  # such as a team's judge
TeamLike = Mapping[str, Any] | Iterable[ChildLike | tuple[str, ChildLike]]


def team(given: TeamLike) -> list[Child]:
    """The members, each with a name of its own and a description.

    `given` is a list, `{name: child}` or `{name: (child, description)}`.
    """
    told = {}
    if isinstance(given, Mapping):
        told = {str(name): entry[1] for name, entry in given.items() if _is_described(entry)}
        given = {name: entry[0] if str(name) in told else entry for name, entry in given.items()}
        if not all(str(name).strip() for name in given):
            raise ConfigError("A model picks a child by its name, but one name is empty.")
    members: dict[str, Child] = {}
    for child in Child.each(given):
        if isinstance(child.target, Changed) and None in (child.target.new, child.target.old):
            raise ConfigError(f"A member is chosen by name, so add {child.name} without Changed.")
        name, number = child.name, 1
        while name in members:
            name = f"{child.name}_{(number := number + 1)}"
        members[name] = Child((name, child))  # type: ignore[arg-type]
        members[name].description = told.get(name) or child.description or _description(child)
    return list(members.values())


def present(children: Iterable[Child]) -> Iterator[Child]:
    """The children that are steps in this run. A `Changed` is decided when its turn comes."""
    return filter(None, map(Child.in_this_run, children))


def roster(members: Iterable[Child], without: str | None = None) -> str:
    """A line for each member, for a prompt."""
    return "\n".join(
        f"- {each.name}: {each.description}" if each.description else f"- {each.name}"
        for each in members
        if each.name != without
    )


def transcript(title: str, entries: Iterable[tuple[str, str]]) -> str:
    """What each member wrote, under its name."""
    written = "\n\n".join(f"## {name}\n{text}" for name, text in entries if text)
    # With no entries there is no section: a small model would copy a placeholder as its own work.
    return written and f"\n{title}:\n{written}\n"


def _is_described(entry: object) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], str)


def _description(child: Child) -> str:
    """The first paragraph of its instructions, or of a docstring that its user wrote."""
    target = without_partial(child.target)
    text = getattr(target, "description", None) or getattr(target, "instructions", None)
    is_ours = isinstance(target, BasePattern) and type(target).__module__.startswith("brain.")
    if not isinstance(text, str) or not text:
        text = "" if is_ours else target.__doc__ or ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())
