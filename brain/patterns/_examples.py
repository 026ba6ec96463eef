"""Solved examples, of which a model is shown those nearest to its task.

`best_matches` ranks them as an `Index` does. It also serves an agent's search for its tools.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import threading
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from brain.authoring import Message, checks, current_run, parse_as, to_text
from brain.errors import ConfigError

if TYPE_CHECKING:
    from brain.retrieval import Index

EXAMPLE = "(An example, and no part of this conversation.)"
TASK_KEYS = ("task", "question", "input", "prompt")
ANSWER_KEYS = ("expected", "answer", "answers", "output", "target")
_FORMS = 'a Case, a (task, answer) pair, or {"task": ..., "expected": ...}'
_building = threading.Lock()


def as_examples(messages: Sequence[Message]) -> list[Message]:
    """Solved tasks for a chat, where they would else read as what this user had said."""
    return [
        attrs.evolve(m, text=f"{EXAMPLE}\n{m.text}") if m.role == "user" else m for m in messages
    ]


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
        hidden = self._of_measured_case(task)
        most = shots + len(hidden)
        found = itertools.chain(best_matches(self.tasks, task, most), range(len(self.tasks))[:most])
        places = [n for n in dict.fromkeys(found) if n not in hidden]
        return [(self.tasks[n], self.answers[n]) for n in reversed(places[:shots])]

    def _of_measured_case(self, task: str) -> set[int]:
        """In a measurement, the places of the examples that would give away the case's answer.

        They have the case's task, either as it was given or as earlier steps have made it.
        """
        with contextlib.suppress(ConfigError):  # a `classify` may be called outside any run
            if (case := current_run().case_task) is not None:
                own = _folded(case), _folded(task)
                return {n for n, each in enumerate(_all_folded(self.tasks)) if each in own}
        return set()


def best_matches(texts: tuple[str, ...], query: str, most: int) -> list[int]:
    """The places of the texts that match the query best, best first."""
    with _building:
        index = _index_of(texts)
    found = (int(hit.id) for hit in index.search(query, 8 * most))  # long ones hit many times
    return list(dict.fromkeys(found))[:most]


@functools.lru_cache(128)  # not on the pattern, so that its copies share one and pickles have none
def _index_of(texts: tuple[str, ...]) -> Index:
    from brain.retrieval import Index  # most agents have no examples, and need not load it

    index = Index()
    for place, text in enumerate(texts):
        index.add(text, id=str(place))
    return index


def _folded(task: str) -> str:
    """A task without what makes no difference: case, spacing, and the order of keys in JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(task), dict | list):
            task = json.dumps(data, sort_keys=True, ensure_ascii=False)
    return "".join(unicodedata.normalize("NFC", task).casefold().split())


@functools.lru_cache(128)  # not on the pattern, whose fingerprint and pickles it would change
def _all_folded(tasks: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(_folded, tasks))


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
