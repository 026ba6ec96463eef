"""What a pattern tells of its children: their names, descriptions and types of answer."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brain.authoring import (
    BasePattern,
    Changed,
    Child,
    ChildLike,
    Converted,
    PatternResult,
    gives_value,
    hint_of,
    parse_as,
    to_text,
    without_partial,
)
from brain.errors import ConfigError
from brain.patterns.compose import PatternChain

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


# The type that a child's answer must have, as far as its settings and hints tell.


def has_output(child: Child) -> bool:
    """Whether it is an agent with an `output`, alone or inside wrappers such as `Retry`."""
    held = child.target
    while isinstance(inner := getattr(held, "pattern", None), Child | BasePattern):
        held = Child(inner).target
    return isinstance(held, BasePattern) and getattr(held, "output", None) is not None


def value_of_edit(child: Child | None, draft: PatternResult, text: str) -> Any:
    """The value in a new text for a child's draft, or None if the draft has no type.

    Raises:
        ValueError: The text does not fit that type.
    """
    hints = _declared(child, draft, set())
    if not hints and draft.value is not None:  # nothing declares a type, so the value's own serves
        kinds = set(map(type, draft.value)) if type(draft.value) is list else set()
        hint: Any = list[kinds.pop()] if len(kinds) == 1 else type(draft.value)  # type: ignore[misc]
        hints = [hint] if _describes(hint, draft) else []
    for hint in hints[1:]:
        with contextlib.suppress(ValueError):
            return parse_as(hint, text)
    return parse_as(hints[0], text) if hints else None


def _declared(held: Any, draft: PatternResult, seen: set[int]) -> list[Any]:
    """Each `output` and return hint, at or below `held`, that may be the type of the draft."""
    held = held.target if isinstance(held, Child) else held
    if id(held) in seen:
        return []
    seen.add(id(held))
    if (hint := own_type(held)) is not None:
        return [hint] if _describes(hint, draft) else []
    if isinstance(held, PatternChain):  # a later step's type replaces an earlier one's
        found = (_declared(step, draft, seen) for step in reversed(held._children()))
        return next(filter(None, found), [])
    return [hint for part in _parts(held) for hint in _declared(part, draft, seen)]


def own_type(held: Any) -> Any:
    """A pattern's `output`, or a function's return hint if that is not text. Else None."""
    if isinstance(held, BasePattern):
        return getattr(held, "output", None)
    with contextlib.suppress(Exception):  # a hint may name what cannot be found
        return hint_of(held, "return") if callable(held) and gives_value(held) else None
    return None


def _parts(held: Any) -> Iterator[Any]:
    if isinstance(held, BasePattern):
        yield from (part for name, part in vars(held).items() if name != "_recipe")
    elif isinstance(held, dict | list | tuple):
        yield from held.values() if isinstance(held, dict) else held


def _describes(hint: Any, draft: PatternResult) -> bool:
    """Whether the draft's text, read as this type, is its value."""
    try:
        return to_text(parse_as(hint, draft.answer)) == to_text(draft.value)
    except ValueError:
        return False
