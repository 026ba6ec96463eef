"""The names of the built-in patterns and specialists, and composing patterns from names."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from brain.authoring import BasePattern, Child, ModelLike, checks, register
from brain.errors import ConfigError

SPECIALISTS = {
    "researcher": (
        "Sets out what is known about a subject.",
        "You are a researcher. Set out the facts that bear on the request, the most important "
        "first. Say which are uncertain, and never invent a source or a figure.",
    ),
    "writer": (
        "Turns a request or notes into clear prose.",
        "You are a writer. Turn the request or the notes into clear, well-ordered prose. Keep to "
        "the facts that you were given, and reply with the text alone.",
    ),
    "critic": (
        "Reviews a draft, and approves it or says what to change.",
        "You are a critic. Name each real fault of the draft and how to mend it. Only if nothing "
        "needs to change, reply with the one word APPROVED.",
    ),
    "summarizer": (
        "Shortens a text to its main points.",
        "You summarize. Give the main points of the text in a few sentences. Keep its names and "
        "figures exact, and add nothing.",
    ),
    "fact_checker": (
        "Judges each claim of a text.",
        "You are a fact checker. List the text's factual claims. Mark each as right, wrong or "
        "not verifiable, with a short reason, and correct the wrong ones.",
    ),
}


_CONNECTOR = r"<->|>|\|"
_CLASSES = {
    "react": ("ReActAgent", "Thinks, calls tools and reads their results until it can answer."),
    "plan-and-execute": ("PlanExecute", "Makes a plan, does each step, then answers."),
    "reflexion": ("ReflexionAgent", "Scores its answer, and tries again with what it learnt."),
    "tree-of-thoughts": ("TreeOfThoughts", "Searches several lines of reasoning for the best."),
}


def _build(cls: str, *args: Any, **kwargs: Any) -> BasePattern:
    """By its exported name, so that a class is loaded only when it is used."""
    return getattr(importlib.import_module(__package__), cls)(*args, **kwargs)  # type: ignore[no-any-return]


for _name, (_cls, _about) in _CLASSES.items():
    register(_name, functools.partial(_build, _cls), _about)
for _name, (_about, _instructions) in SPECIALISTS.items():
    register(_name, functools.partial(_build, "Agent", _instructions, name=_name), _about)


def resolve(spec: BasePattern | str | None = None) -> BasePattern:
    """A new pattern for a name, a pattern as it is, or a `ReActAgent` for None.

    Raises:
        UnknownPatternError: No pattern has this name. It is a `ConfigError` and a `KeyError`.

    >>> resolve("writer")
    <Agent 'writer'>
    """
    if spec is None:
        return _build("ReActAgent")
    if isinstance(spec, BasePattern):
        return spec
    checks.instance("Expected a pattern, its name or None", spec, str)
    return Child(spec).target  # type: ignore[no-any-return]


def quick(spec: str, *, model: ModelLike | None = None) -> BasePattern:
    """Compose named patterns: `"a > b"` is a chain, `"a | b"` a parallel, `"a <-> b"` a critique.

    >>> quick("researcher > writer"), quick("writer <-> critic")
    (<PatternChain>, <Critique>)
    """
    from brain.patterns._critique import Critique
    from brain.patterns._parallel import Parallel
    from brain.patterns.compose import PatternChain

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
    return patterns[0] if model is None else _build("Runner", patterns[0], model=model)
