"""Solved examples, of which a model is shown those nearest to its task."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from brain.authoring import checks, parse_as, to_text
from brain.errors import ConfigError
from brain.patterns._agents.ranking import best_matches

TASK_KEYS = ("task", "question", "input", "prompt")
ANSWER_KEYS = ("expected", "answer", "answers", "output", "target")
_FORMS = 'a Case, a (task, answer) pair, or {"task": ..., "expected": ...}'


def listed(examples: Any) -> tuple[Any, ...]:
    """The argument `examples`, which may be None or a generator."""
    rule = f"examples must be a list, each {_FORMS}"
    return () if examples is None else tuple(checks.iterable(rule, examples, str | Mapping))


@attrs.frozen
class Examples:
    """Tasks and their answers, as text."""

    tasks: tuple[str, ...]
    answers: tuple[str, ...]

    @classmethod
    def read(cls, examples: Iterable[Any], output: Any = None) -> Examples:
        pairs = [_pair(f"examples[{n}]", each, output) for n, each in enumerate(examples)]
        return cls(tuple(task for task, _ in pairs), tuple(answer for _, answer in pairs))

    def nearest(self, task: str, shots: int) -> list[tuple[str, str]]:
        """The nearest comes last. If too few share a word with the task, the first ones fill up."""
        if not shots or not self.tasks:
            return []
        found = best_matches(self.tasks, task, shots)
        places = list(dict.fromkeys(itertools.chain(found, range(len(self.tasks))[:shots])))
        return [(self.tasks[n], self.answers[n]) for n in reversed(places[:shots])]


def _pair(place: str, example: Any, output: Any) -> tuple[str, str]:
    if isinstance(example, list | tuple) and len(example) == 2:
        task, answer = example
    elif isinstance(example, Mapping):
        task, answer = (
            next((example[key] for key in keys if key in example), None)
            for keys in (TASK_KEYS, ANSWER_KEYS)
        )
        answer = _one_of(answer, output)
    elif hasattr(example, "task") and hasattr(example, "expected"):
        task, answer = example.task, _one_of(example.expected, output)
    else:
        raise checks.wrong_type(f"{place} must be {_FORMS}", example)
    if getattr(task, "attachments", ()):
        raise ConfigError(f"{place} has an attachment, but examples are shown as text. Remove it.")
    for role, part in ("task", task), ("answer", answer):
        if part is None or not to_text(part).strip():
            raise ConfigError(f"{place} has no {role}. An example is {_FORMS}.")
    return str.__str__(to_text(task)), to_text(answer)


def _one_of(expected: Any, output: Any) -> Any:
    """A case's list holds several right answers, unless the list itself fits `output`."""
    if not isinstance(expected, list | tuple):
        return expected
    if output is not None and output is not str:
        with contextlib.suppress(ValueError):
            parse_as(output, to_text(expected))
            return expected
    return expected[0] if expected else None
