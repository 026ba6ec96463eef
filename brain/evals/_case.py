"""A task with its right answer, and finding the two among the columns of a table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from brain._runtime.dispatch import checked_task
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import clip, digest, fields_of, is_subclass
from brain._values.task import Task, read_task
from brain.errors import ConfigError, WrongTypeError

USUAL = {
    "task": ("task", "question", "input", "prompt"),
    "expected": ("expected", "answer", "answers", "output", "target"),
}


def attachments_of(task: str) -> tuple[Attachment, ...]:
    return getattr(task, "attachments", ())


def task_key(task: str) -> str:
    """Tells tasks apart by their text, their attachments and the classes in their value."""
    files, value = attachments_of(task), getattr(task, "value", None)
    return digest(task, files, _classes(value)) if files or value is not None else digest(task)


def _classes(value: Any, depth: int = 20) -> list[Any]:
    """What a value's JSON does not tell: `Cat("Tom")` and `Dog("Tom")` have the same."""
    fields = value if isinstance(value, Mapping) else fields_of(value)
    parts = fields.values() if fields else value if isinstance(value, list | tuple) else ()
    return [type(value).__qualname__, *(_classes(part, depth - 1) for part in parts if depth)]


def _as_task(given: Any) -> str:
    return checked_task("a case", given)


@attrs.frozen
class Case:
    """One task to score.

    Attributes:
        task: What the pattern is given: text, a typed value, or a list of texts and attachments.
            It reads as its text, and carries the rest along.
        expected: The right answer, or a list of right answers.
        metadata: Anything else, such as the other columns of its row.

    >>> Case("2 + 2?", ["4", "four"]).expected
    ['4', 'four']
    """

    task: str = attrs.field(converter=_as_task, eq=task_key)
    expected: Any = None
    metadata: dict[str, Any] = attrs.Factory(dict)


def plain_name(name: object) -> str:
    return " ".join(re.split(r"[\W_]+", str(name)[:200].casefold())).strip()


def column(names: Sequence[Any], role: str, given: str | None, taken: Any = None) -> Any:
    """The name in `names` that plays this role. None if no column holds the right answers."""
    wanted = USUAL[role] if given is None else (plain_name(given),)
    found = [name for name in names if name == given and given is not None] or [
        name for name in names if plain_name(name) in wanted and name != taken
    ]
    if len(found) > 1:
        raise ConfigError(
            f"It is ambiguous which column is the {role}: {_listed(found)}. "
            f"Name one with {role}= in load_cases, or rename the others."
        )
    if not found and (given is not None or role == "task"):
        what = repr(given) if given is not None else f"for the task ({', '.join(wanted)})"
        raise ConfigError(
            f"There is no column {what}. The columns are {_listed(names)}. "
            f"Name one with {role}= in load_cases."
        )
    return found[0] if found else None


def _listed(names: Sequence[Any]) -> str:
    return ", ".join(repr(clip(str(name), 40)) for name in names[:20]) or "none"


def from_records(
    records: Iterable[tuple[str, Mapping[Any, Any]]],
    task: str | None = None,
    expected: str | None = None,
) -> list[Case]:
    """Each record comes with its place, such as `row 3`. Empty ones are left out."""
    filled = [(place, row) for place, row in records if not all(map(is_blank, row.values()))]
    if not filled:
        return []
    # Records may spell one name in several ways.
    spellings: dict[Any, Any] = dict.fromkeys(name for _, row in filled for name in row)
    plain = {name: plain_name(name) or name for name in spellings}
    is_table = any(len({plain[name] for name in row}) < len(row) for _, row in filled)
    first: dict[Any, Any] = {}
    for name in spellings:
        is_own = is_table or name in (task, expected)
        spellings[name] = name if is_own else first.setdefault(plain[name], name)
    names = list(dict.fromkeys(spellings.values()))
    asked = column(names, "task", task, expected)
    right = column(names, "expected", expected, asked)
    cases = []
    for place, record in filled:
        row = {spellings[name]: value for name, value in record.items()}
        text = row.pop(asked, None)
        if is_blank(text):
            raise ConfigError(f"The task is empty in {place}. Fill in {asked!r}, or remove it.")
        if isinstance(text, int | float) and not isinstance(text, bool):
            text = str(text)
        if is_subclass(type(text), "numpy", "ndarray"):
            text = text.tolist()
        if is_chat(text):
            text = _chat_text(text, place)
        # In a file, a list of texts alone is more likely a mistake than one task.
        only_texts = isinstance(text, list) and all(isinstance(part, str) for part in text)
        if only_texts or (given := read_task(text)) is None:
            raise WrongTypeError(f"The task in {place} must be text, got {checks.describe(text)}.")
        answer = None if right is None else row.pop(right, None)
        cases.append(Case(given if type(given) is Task else str(given), _answer(answer), row))
    return cases


def is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(each, dict) and "role" in each for each in messages)


def _chat_text(messages: list[dict[str, Any]], place: str) -> str:
    """All the messages as one task. Where there are replies among them, each has its role."""
    has_replies = any(each["role"] not in ("system", "developer", "user") for each in messages)
    texts = []
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        parts: list[Any] = content if isinstance(content, list) else [content]
        parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if message.get("tool_calls") or not all(isinstance(part, str) for part in parts):
            raise ConfigError(
                f"The task in {place} is a list of chat messages, and message {number} is not "
                "text alone. Give the task as text, or make a Case with attachments."
            )
        texts.append(f"{message['role']}: " * has_replies + "\n".join(parts))
    if is_blank(text := "\n\n".join(texts)):
        raise ConfigError(f"The task is empty in {place}. Fill in its messages, or remove it.")
    return text


def _answer(value: Any) -> Any:
    if is_subclass(type(value), "numpy", "ndarray"):
        return value.tolist()
    if isinstance(value, dict) and value.keys() == {"text", "answer_start"}:  # SQuAD's layout
        return _answer(value["text"])
    return None if is_blank(value) else value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")
