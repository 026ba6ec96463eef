"""Patterns by name: the built-in ones, those of `register`, and those of installed packages."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from brain._values import checks
from brain.errors import ConfigError, UnknownPatternError, WrongTypeError
from brain.patterns._agent import Agent
from brain.patterns._author import BasePattern, ModelLike
from brain.patterns._critique import Critique
from brain.patterns._parallel import Parallel
from brain.patterns._plan_execute import PlanExecute
from brain.patterns._react import ReActAgent
from brain.patterns._reflexion import ReflexionAgent
from brain.patterns._runner import Runner
from brain.patterns._specialists import SPECIALISTS
from brain.patterns._tree_of_thoughts import TreeOfThoughts
from brain.patterns.compose import PatternChain

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "brain.patterns"
_CONNECTOR = r"<->|>|\|"

Entry = tuple[Callable[[], Any], str]  # a factory and its description

_named: dict[str, Entry] = {
    "react": (ReActAgent, "Thinks, calls tools and reads their results until it can answer."),
    "plan-and-execute": (PlanExecute, "Makes a plan, does each step, then answers."),
    "reflexion": (ReflexionAgent, "Scores its answer, and tries again with what it learnt."),
    "tree-of-thoughts": (TreeOfThoughts, "Searches several lines of reasoning for the best."),
    **{
        name: (functools.partial(Agent, instructions, name=name), description)
        for name, (description, instructions) in SPECIALISTS.items()
    },
}


def register(name: str, factory: Callable[[], BasePattern], description: str = "") -> None:
    """Give a pattern a name, which then stands wherever a child does. It replaces an earlier one.

    Args:
        name: The name.
        factory: A class, or a function of no arguments, that makes a new pattern for each use.
        description: What the pattern is for, in a line.
    """
    if not checks.text("name", name) or name != name.strip() or re.search(_CONNECTOR, name):
        raise ConfigError(
            f"A pattern cannot be named {name!r}. Give a name with no > or |, nor spaces around it."
        )
    if not callable(factory):
        raise WrongTypeError(
            f"factory must make the pattern, got {checks.describe(factory)}. "
            "Pass its class, or `lambda: pattern`."
        )
    _named[name] = factory, checks.text("description", description)


def resolve(spec: BasePattern | str | None = None) -> BasePattern:
    """A new pattern for a name, a pattern as it is, or a `ReActAgent` for None.

    Raises:
        UnknownPatternError: No pattern has this name. It is a `ConfigError` and a `KeyError`.

    >>> resolve("writer")
    <Agent 'writer'>
    """
    if spec is None:
        return ReActAgent()
    if isinstance(spec, BasePattern):
        return spec
    if not isinstance(spec, str):
        raise WrongTypeError(f"Expected a pattern, its name or None, got {checks.describe(spec)}.")
    entry = _named.get(spec) or _installed().get(spec)
    if entry is None:
        raise UnknownPatternError(
            f"No pattern is named {spec!r}. Known: {list(descriptions())}. Add one with register()."
        )
    pattern = entry[0]()
    if not isinstance(pattern, BasePattern):
        raise WrongTypeError(
            f"The factory of {spec!r} must return a pattern, got {checks.describe(pattern)}."
        )
    return pattern


def descriptions() -> dict[str, str]:
    """Every known name, sorted, with its description. No package is imported for this."""
    return {name: about for name, (_, about) in sorted((_installed() | _named).items())}


def quick(spec: str, *, model: ModelLike | None = None) -> BasePattern:
    """Compose named patterns: `"a > b"` is a chain, `"a | b"` a parallel, `"a <-> b"` a critique.

    >>> quick("researcher > writer"), quick("writer <-> critic")
    (<PatternChain>, <Critique>)
    """
    connectors = set(re.findall(_CONNECTOR, checks.text("quick()'s argument", spec)))
    names = [name.strip() for name in re.split(_CONNECTOR, spec)]
    if not all(names):
        raise ConfigError(f'{spec!r} has an empty name. Write it like "researcher > writer".')
    if len(connectors) > 1:
        raise ConfigError(
            f"{spec!r} mixes connectors. Use one kind, and nest with the classes: "
            'PatternChain([quick("a | b"), "c"]).'
        )
    if "<->" in connectors and len(names) != 2:
        raise ConfigError(f"<-> joins one generator and one critic, but {spec!r} has {len(names)}.")
    patterns = [resolve(name) for name in names]
    if "<->" in connectors:
        return Critique(patterns[0], patterns[1], model=model)
    if "|" in connectors:
        return Parallel(list(zip(names, patterns, strict=True)), model=model)
    if ">" in connectors:
        return PatternChain(patterns, model=model)
    return patterns[0] if model is None else Runner(patterns[0], model=model)


@functools.cache
def _installed() -> dict[str, Entry]:
    from importlib import metadata  # slow to import, and the built-in names do without it

    return {
        point.name: (functools.partial(_load, point), f"From {point.value}.")
        for point in metadata.entry_points(group=GROUP)
    }


def _load(point: EntryPoint) -> Any:
    try:
        found = point.load()
    except Exception as error:
        raise ConfigError(
            f"The pattern {point.name!r} could not be loaded from {point.value}: {error}. "
            "Mend or uninstall the package that provides it."
        ) from error
    return found() if callable(found) else found
