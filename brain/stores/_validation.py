"""Checks that stored data has the types that a run relies on.

Without them a damaged record is read, and fails later with an error that does not name it.
"""

from __future__ import annotations

from typing import Any

from brain._runtime.current import UNTRUSTED
from brain._runtime.people import checked_choices
from brain._runtime.record import Decision
from brain._runtime.result import PatternResult
from brain._values.messages import Message
from brain._values.span import DONE, HALTED, OPEN, RUNNING, Span, Step
from brain._values.usage import NOTHING, Usage

_NUMBER = (int, float)


def expect(kind: Any, *values: object) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"a value of type {type(value).__name__} is out of place")


def check_span(span: Span) -> None:
    expect(str, span.kind, span.name, span.task, span.answer)
    expect(int, span.number, span.occurrence, span.tries)
    expect(dict | None, span.details)
    expect(BaseException | None, span.exception)
    if span.details:
        _check_details(span.details)
    if span.state not in (OPEN, RUNNING, HALTED, DONE):
        raise ValueError(f"span {span.number} has an unknown state")
    if span.own is not NOTHING:
        check_usage(span.own)
    if span.history is not None:
        check_messages(*span.history.added)
    if span.kind == "model" and span.state == DONE and span.exception is None:
        check_messages(span.value.message)
        expect(str, span.value.reasoning, span.value.model)
        expect(int | float | None, span.value.confidence)
        expect(dict, *span.value.sources)
    elif span.kind == "human" and span.value is not None:
        _check_question(span.value)


def _check_details(details: dict[str, Any]) -> None:
    for kind, text in details.get("marks", ()):
        expect(str, kind, text)
    at, pairs, removed = details.get("state", (0, (), ()))
    expect(_NUMBER, at)
    dict(pairs), set(removed)
    if (undo := details.get("undo")) is not None:
        expect(str, undo["id"], undo["tool"], undo["object"])
        expect(str, *undo["arguments"].keys(), *undo["context"])
    expect(str, *details.get("undone", ()))


def check_result(result: PatternResult) -> None:
    expect(dict, result.metadata)
    expect(str, result.stop_reason)
    expect(_NUMBER, result.iterations)
    expect(BaseException | None, result.exception)
    expect(_NUMBER, *(step.index for step in result.steps if isinstance(step, Step)))


def check_decision(decision: Decision) -> None:
    _check_question(decision.question)
    expect(_NUMBER, decision.at)
    in_time = decision.at < decision.question.get("expires_at", float("inf"))
    if in_time and (choices := decision.question.get("choices")) is not None:
        needed = choices[decision.answer["decision"]]
        if needed is not None and needed not in decision.answer:
            raise ValueError(f"a decision lacks its {needed}")


def _check_question(question: dict[str, Any]) -> None:
    expect(str, question["id"], question["question"])
    expect(_NUMBER, question.get("expires_at", 0))
    if (choices := question.get("choices")) is not None:
        expect(dict, choices)
        checked_choices(choices)


def check_usage(usage: Usage) -> None:
    expect(_NUMBER, usage.model_calls, usage.tool_calls, usage.input_tokens, usage.output_tokens)
    expect(_NUMBER, usage.cached_tokens, usage.reasoning_tokens)
    expect(_NUMBER, usage.cache_write_tokens, usage.web_searches)
    expect(int | float | None, usage.usd)
    float(usage.usd or 0)  # a vast integer could not be added to a cost


def check_messages(*messages: Message) -> None:
    for message in messages:
        expect(str, message.text)
        expect(dict | None, message.echo)
        expect(str, *(message.echo or {}).get(UNTRUSTED, ()))
        for call in message.tool_calls:
            expect(str, call.name)
            expect(str | int | None, call.id)
