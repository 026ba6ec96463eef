"""Checking people's decisions and matching them to a run's open questions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from brain._runtime.record import Decision, Record
from brain._values.checks import describe
from brain._values.plain import clip, snapshot
from brain.errors import ConfigError, WrongTypeError

Choices = Mapping[str, str | None]
_FIELD_TYPES = {"text": str, "arguments": dict}


def checked_choices(given: Choices | Iterable[str]) -> dict[str, str | None]:
    listed = isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)
    choices: Any = dict.fromkeys(given) if listed else given
    if not (isinstance(choices, Mapping) and choices) or not all(
        isinstance(name, str) and isinstance(field, str | None) for name, field in choices.items()
    ):
        raise WrongTypeError(
            f'choices must be like ["yes", "no"] or {{"edit": "text"}}, got {describe(given)}.'
        )
    return dict(choices)


def checked(question: dict[str, Any], answer: Any) -> Any:
    """`answer`, as a dict if the question has choices. A `ValueError` if it is none of them."""
    choices: Choices | None = question.get("choices")
    if choices is None:
        return snapshot(answer)
    given = dict(answer) if isinstance(answer, Mapping) else {"decision": answer}
    choice = given.get("decision")
    if isinstance(choice, str) and choice in choices:
        needed = choices[choice]
        typed = all(isinstance(given[f], kind) for f, kind in _FIELD_TYPES.items() if f in given)
        # The result of an effect that is reported as done may be any value.
        if (typed or choice == "done") and (needed is None or needed in given):
            return snapshot(given)
    forms = (
        f'"{name}"' if field is None else f'{{"decision": "{name}", "{field}": ...}}'
        for name, field in choices.items()
    )
    raise ConfigError(
        f"{clip(repr(answer), 80)} is not a decision on {clip(question['question'], 80)!r}. "
        f"Give one of: {', '.join(forms)}."
    )


def apply(record: Record, decision: Any, answers: Mapping[str, Any] | None, by: str | None) -> None:
    """Add the decisions to the record: all of them or, with a `ValueError`, none."""
    pending = {question["id"]: question for question in record.pending()}
    if decision is not None and answers is not None:
        raise ConfigError("Give either one decision or answers={id: decision}, not both.")
    if decision is not None:
        answers = {_target(record, pending): decision}
    elif answers is not None and not isinstance(answers, Mapping):
        raise ConfigError(f"answers must be {{id: decision}}, got {type(answers).__name__}.")
    new = []
    for key, answer in (answers or {}).items():
        earlier = record.decisions.get(key)
        question = earlier.question if earlier else pending.get(key)
        if question is None:
            raise ConfigError(
                f"Run {record.id!r} has no open question {key!r}. Open: {list(pending)}."
            )
        answer = record.storable(checked(question, answer), "the decision", strict=True)
        if earlier is None:
            new.append(Decision(question, answer, by))
        elif earlier.answer != answer:
            raise ConfigError(
                f"Question {key!r} was already decided as {clip(repr(earlier.answer), 80)}, "
                "and a decision cannot be changed. Resume without one to go on."
            )
    record.decide(new)


def _target(record: Record, pending: dict[str, Any]) -> str:
    """The question that a bare decision is for."""
    if len(pending) > 1:
        raise ConfigError(
            f"Run {record.id!r} has {len(pending)} open questions, so say which one this is for: "
            f"answers={{id: decision}}, with ids from {list(pending)}."
        )
    # With none open, it can only be the last decision again, as after a crash.
    if known := list(pending or record.decisions):
        return known[-1]
    if record.is_over:
        raise ConfigError(f"Run {record.id!r} is over, and never asked for a decision.")
    raise ConfigError(f"Run {record.id!r} is not waiting for a decision. Resume without one.")
