"""The stored format of a run: its tree and decisions, as a journal of JSON entries.

Entries are only ever added, one for each commit. An entry has:

- `spans`: those that began, changed or ended. A span that is written again replaces its last state.
- `decisions`: answers to questions that no other process could yet see, and before format 4 all
  answers. The rest are in the run's inbox.
- `events`: `[span's number, kind, data]` for each event of the run's own.
- `texts`: those that are new in it (see `_codec.py`).
- `at`: the time.
- `context`: true in the first entry after the run was given one, which itself is never stored.

The first entry is also the header. It has the `format`, the `task`, the `kwargs`, under `with` any
value and attachments of the task, under `origin` the fields of `Origin` that are set, and under
`row` the run's batch and whether that is an evaluation. A fork's has all the spans that it kept.

A span is an array, to keep stores small:

    [number, parent, kind, name, occurrence, task, start, length, state, ok, answer, more]

`start` and `length` are microseconds. `more` is an object with only what is not at its default.

To store one more fact about a span, add a field to `Notes` in `_values/span.py`. Those are stored
under `details`, with no change here, unless `_check_notes` should check it.

What is read is checked here, so that damage is reported as such and does not fail obscurely later.
"""

from __future__ import annotations

import itertools
import json
import operator
import time
from collections.abc import Sequence
from typing import Any

import attrs

from brain._runtime.frame import UNTRUSTED
from brain._runtime.people import checked_choices
from brain._runtime.record import BatchRow, Decision, Origin, Record
from brain._runtime.result import PatternResult
from brain._values.attachment import Attachment
from brain._values.messages import History, Message, Reply, ToolCall, optional_parts, parts_in
from brain._values.span import (
    DONE,
    HALTED,
    NO_NOTES,
    OPEN,
    RUNNING,
    Change,
    Notes,
    Span,
    Step,
    arguments_text,
)
from brain._values.task import Task, with_attachments
from brain._values.usage import MODEL_CALL, NOTHING, Usage, as_row, from_row
from brain.stores._codec import Codec, dumps, loads
from brain.stores._old_formats import move_old_changes

_NUMBER = (int, float)
_REPLIES = ("model", "around_model")  # the kinds of span whose value is a `Reply`
# The keys of `more` that are left out at their defaults, each with its field of `Span` and that.
_OPTIONAL = {
    "error": ("error", None),
    "basis": ("_match_key", None),
    "loose": ("_any_order", False),
    "tries": ("_tries", 0),
}
_STEP_NAMES = ("index", "text", "thought", "action", "action_input", "observation")
_STEP_FIELDS = operator.attrgetter(*_STEP_NAMES)


class Entries:
    """Writes and reads the entries of one run.

    They must be taken in order, since an entry refers to the texts and requests of earlier ones.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.count = 0  # of the entries written or read
        self.had_context = False
        self.spans: dict[int | None, Span] = {}  # each as it was last read, by its number
        self.parents: dict[int | None, int] = {}  # for each span read or to be written
        self.questions: dict[str, dict[str, Any]] = {}  # all that they have, by id
        self._histories: list[History] = []
        self._history_numbers: dict[History, int] = {}
        self._last_usage: dict[int, Usage] = {}  # of the last reply read, by its span's parent
        self._changes: dict[int | None, Sequence[Change]] = {}  # as last written, by span

    def write(
        self, record: Record, spans: list[Span], decisions: list[Decision], events: list[Any]
    ) -> str:
        """The next entry as JSON."""
        is_first = self.count == 0
        entry = self._write_header(record) if is_first else {}
        if spans or not is_first:
            entry["spans"] = [self._write_span(span) for span in spans]
            entry["at"] = int(time.time() * 1000) / 1000
            if made := [attrs.asdict(decision, recurse=False) for decision in decisions]:
                entry["decisions"] = [self.codec.encode(decision) for decision in made]
        if events:
            entry["events"] = self.codec.encode(events)
        self.count += 1
        if record.had_context and not self.had_context:
            self.had_context = entry["context"] = True
        if texts := self.codec.new_texts():
            entry["texts"] = texts
        return dumps(entry)

    def read(self, body: str) -> dict[str, Any]:
        """The next entry, decoded. Its `spans` are pairs of a span and any that it replaces."""
        entry: dict[str, Any] = loads(body)
        self.count += 1
        self.codec.add_texts(entry.get("texts", []))
        self.had_context |= "context" in entry
        entry["spans"] = [self._take_span(row) for row in entry.get("spans", ())]
        entry["decisions"] = list(map(read_decision, self.codec.decode(entry.get("decisions", []))))
        if "events" in entry:
            entry["events"] = self.codec.decode(entry["events"])
        return entry

    def _write_header(self, record: Record) -> dict[str, Any]:
        encode, task = self.codec.encode, record.task
        entry = {"format": record.format, "task": encode(str.__str__(task))}
        given = record.kwargs.items()
        pairs = [[encode(k), self.codec.whole(v, f"kwargs[{k!r}]")] for k, v in given]
        entry["kwargs"] = {"$": "dict", "v": pairs} if pairs else {}
        if isinstance(task, Task):
            entry["with"] = encode([task.value, list(task.attachments)], "the task")
        if origin := attrs.asdict(record.origin, filter=lambda _, value: bool(value)):
            entry["origin"] = origin
        if record.batch_row is not None:
            entry["row"] = [record.batch_row.batch, record.batch_row.is_measured]
        return entry

    def read_header(self, first: dict[str, Any], record: Record) -> None:
        """Give `record` what the first entry, as `read` gave it, says of how the run began."""
        record.task, record.kwargs = self.codec.decode([first["task"], first["kwargs"]])
        record.format = first.get("format", 1)
        expect(int, record.format)
        record.origin = Origin(**first.get("origin", {}))
        record.batch_row = BatchRow(*first["row"]) if first.get("row") else None
        if (given := self.codec.decode(first.get("with"))) is not None:
            expect(Attachment, *given[1])
            record.task = Task(record.task).carrying(value=given[0], attachments=tuple(given[1]))
        expect(str, record.task, *record.kwargs.keys())

    def _write_span(self, span: Span) -> list[Any]:
        encode, text = self.codec.encode, self.codec.text
        more: dict[str, Any] = {}
        for key, (field, default) in _OPTIONAL.items():
            if (value := getattr(span, field)) != default:
                more[key] = encode(value)
        if span._notes is not NO_NOTES and (notes := span._notes.that_are_set()):
            more["details"] = encode(notes, span.name)
        if span._changes:
            more["changes"] = self._write_changes(span)
        if span._own_usage is not NOTHING:
            more["own"] = encode(as_row(span._own_usage))
        if span._sent is not None:
            more["sent"] = self._write_history(span._sent)
        done = span._state == DONE
        if span.exception is not None:
            more["raised"] = encode(span.exception)
        elif span.kind == "pattern":
            if done:
                self._write_result(span, more)
        elif span._reply is not None:
            more |= self._write_reply(span._reply, span) if done else {}
        elif span._question:
            self.questions[span._question["id"]] = span._question
            more["value"] = self.codec.shown(span._question, span.name)
        elif span._returned is not None:
            more["value"] = self.codec.whole(span._returned, f"the result of {span.name}")
        # As data, a tool's arguments share their texts with the call that asked for them.
        task = encode(json.loads(span.task)) if span.kind == "tool" else text(span.task)
        name, parent = text(span.name), self.parents[span.number]
        head = span.number, parent, span.kind, name, span._occurrence, task
        times = round(span.start * 1e6), round(span.seconds * 1e6)
        return [*head, *times, span._state, 1 if span.ok else 0, text(span.answer), more]

    def _take_span(self, row: list[Any]) -> tuple[Span, Span | None]:
        span = self._read_span(row)
        replaced = self.spans.get(span.number)
        self.spans[span.number], self.parents[span.number] = span, row[1]
        return span, replaced

    def line(self, span: Span) -> list[Span]:
        """The spans that were read, from the outermost down to this one."""
        line = [span]
        while parent := self.parents[line[-1].number]:
            if parent >= (line[-1].number or 0):
                raise ValueError(f"span {line[-1].number} comes before its parent")
            line.append(self.spans[parent])
        return line[::-1]

    def _read_span(self, row: list[Any]) -> Span:
        number, parent, kind, name, occurrence, task, start, length, state, ok, answer, more = (
            self.codec.decode(row)
        )
        task = arguments_text(task) if kind == "tool" else task
        span = Span(kind, name, task, start / 1e6, answer, bool(ok), None, length / 1e6)
        span.number, span._state, span._occurrence = number, state, occurrence
        span.exception = more.get("raised")
        for key, (field, default) in _OPTIONAL.items():
            setattr(span, field, more.get(key, default))
        if notes := more.get("details"):
            span._notes = Notes(**{name: notes[name] for name in notes.keys() & Notes._fields})
        if "changes" in more:
            span._changes = self._read_changes(number, *more["changes"])
        elif span._notes.state:
            move_old_changes(span)
        if "own" in more:
            span._own_usage = from_row(more["own"])
        if "sent" in more:
            span._sent = self._read_history(*more["sent"])
        if kind == "pattern":
            span._result = more  # for `finish_result`, which needs children that may come later
        elif kind in _REPLIES and state == DONE and span.exception is None:
            calls = [ToolCall(*call) for call in more.get("calls", ())]
            usage = from_row(more["usage"]) if "usage" in more else _usage_of_reply(span)
            if kind != "model" and "usage" not in more:  # 0.2 kept only that of the calls below
                usage = self._last_usage.get(number, usage)
            self._last_usage[parent] = usage
            parts = {"model": name, "value": more.get("value"), **parts_in(more)}
            span._reply = Reply(answer, calls, usage=usage, **parts)
        elif kind == "human":
            span._question = more.get("value")
        else:
            span._returned = more.get("value")
        _check_span(span)
        if span._question is not None:
            self.questions[span._question["id"]] = span._question
        return span

    def _write_changes(self, span: Span) -> list[Any]:
        """Its changes to the state, as how many of those last written still stand, and the rest."""
        before, changes = self._changes.get(span.number, ()), span._changes
        self._changes[span.number] = changes
        kept = sum(1 for _ in itertools.takewhile(bool, map(operator.is_, before, changes)))
        rows = []
        for at, id, path, item, *flags in changes[kept:]:
            where = f"current_run().state[{path[0]!r}]"
            value = [self.codec.whole(each, where) for each in item]
            rows.append([at, *self.codec.encode([id, list(path)], where), value, *map(int, flags)])
        return [kept, rows]

    def _read_changes(self, number: int, kept: int, rows: list[list[Any]]) -> list[Change]:
        changes = [*self._changes.get(number, ())][:kept]
        for at, id, (first, *rest), item, is_basis, is_whole in rows:
            changes.append(Change(at, id, (first, *rest), item, bool(is_basis), bool(is_whole)))
        self._changes[number] = changes
        return changes

    def _write_reply(self, reply: Reply, span: Span) -> dict[str, Any]:
        """Those parts of a reply that its span does not tell. A hook may have changed any."""
        parts = optional_parts(reply) | {"model": reply.model}
        if reply.model == span.name:
            del parts["model"]
        if span.kind != "model" or reply.usage != _usage_of_reply(span):
            parts["usage"] = as_row(reply.usage)
        if reply.value is not None:
            parts["value"] = reply.value
        if calls := reply.tool_calls:
            parts["calls"] = _calls(calls)
        return {name: self.codec.encode(part, name) for name, part in parts.items()}

    def _write_history(self, history: History) -> list[Any]:
        """A model's request, as the number of an earlier one and the messages that it adds to that.

        Messages from a conversation are only counted, since the conversation has them.
        """
        base = self._history_numbers.get(history.base) if history.base else None
        messages = history.messages() if base is None else history.added
        self._remember(history)
        rows = []
        for remembered, group in itertools.groupby(messages, lambda m: m._remembered):
            if remembered:
                rows.append(["system", f"({len(list(group))} messages from the agent's memory)"])
            else:
                rows += map(message_row, group)
        return [base, self.codec.encode(rows, "messages")]

    def _read_history(self, base: int | None, rows: list[list[Any]]) -> History:
        added = tuple(map(read_message, rows))
        return self._remember(History(None if base is None else self._histories[base], added))

    def _remember(self, history: History) -> History:
        """Number a request, so that a later one can refer to it."""
        self._history_numbers[history] = len(self._histories)
        self._histories.append(history)
        return history

    def _write_result(self, span: Span, more: dict[str, Any]) -> None:
        """Add to `more` those parts of a pattern's result that the span itself does not have."""
        result: PatternResult = span._result
        encode, name = self.codec.encode, span.name
        children = span.patterns()
        child = children[0]._result if len(children) == 1 and children[0]._state == DONE else None
        # Steps or metadata that are the only child's, as a Runner's are, are written as `true`.
        if steps := result.steps:
            same = child is not None and _identical(_step_fields(steps), _step_fields(child.steps))
            more["steps"] = same or [self._write_step(step, name) for step in steps]
        if result.iterations:
            more["iterations"] = 1 if result.iterations == 1 else encode(result.iterations)
        if metadata := result.metadata:
            same = child is not None and _same_items(metadata, child.metadata)
            more["metadata"] = same or encode(metadata, f"{name}'s metadata")
        if result.stop_reason != "done":
            more["stop_reason"] = encode(result.stop_reason)
        if result.value is not None:
            more["value"] = self.codec.whole(result.value, f"{name}'s value")
        if result.exception is not None:
            more["exception"] = encode(result.exception, f"{name}'s exception")

    def _write_step(self, step: Any, name: str) -> Any:
        """A pattern may put any object among its steps, so one that is no `Step` is wrapped."""
        if not isinstance(step, Step):
            return self.codec.encode({"other": step}, f"{name}'s steps")
        is_text = type(step.index) is int and type(step.text) is str and step.thought == ""
        if is_text and step.action is step.action_input is step.observation is None:
            return [step.index, self.codec.text(step.text)]  # the common case, for speed
        return self.codec.encode(_trimmed(list(_STEP_FIELDS(step))), f"{name}'s steps")


def task_in(first_entry: str) -> str:
    """The text of a run's task. Unlike `Entries.read`, it reads no attachment."""
    entry, codec = loads(first_entry), Codec()
    codec.add_texts(entry.get("texts", []))
    return codec.decode(entry["task"])  # type: ignore[no-any-return]


def finish_result(span: Span) -> PatternResult:
    """Build the result of a finished pattern that was read. Its children's must be built first."""
    more = span._result
    result = PatternResult(span.answer, [], more.get("iterations", 0), span.ok, span.error)
    result.stop_reason = more.get("stop_reason", "done")
    result.value, result.exception = more.get("value"), more.get("exception")
    if (text := with_attachments(result.value)) == result.answer:
        result.answer = text
    steps, metadata = more.get("steps", []), more.get("metadata", {})
    result.metadata = span.patterns()[0]._result.metadata if metadata is True else metadata
    result.steps = span.patterns()[0]._result.steps if steps is True else list(map(_step, steps))
    return result


def _usage_of_reply(span: Span) -> Usage:
    """What a reply says that it cost, as a rule: what its call was charged."""
    own = span._own_usage
    return NOTHING if own == MODEL_CALL else attrs.evolve(own, model_calls=0)


def _step_fields(steps: list[Any]) -> list[Any]:
    return [field for s in steps for field in (_STEP_FIELDS(s) if type(s) is Step else [s])]


def _same_items(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return list(first) == list(second) and _identical(list(first.values()), list(second.values()))


def _identical(first: list[Any], second: list[Any]) -> bool:
    """Whether the items are the same objects. `==` on a DataFrame, say, gives no bool."""
    return len(first) == len(second) and all(
        a is b or (type(a) is int and type(b) is int and a == b)
        for a, b in zip(first, second, strict=True)
    )


def _step(row: Any) -> Any:
    if isinstance(row, dict):
        return row["other"]
    return Step(**dict(zip(_STEP_NAMES[: len(row)], row, strict=True)))


def message_row(m: Message) -> list[Any]:
    """A message as an array. Conversations store theirs this way too."""
    calls = _calls(m.tool_calls)
    files = list(m.attachments) or None
    return _trimmed([m.role, m.text, calls, m.tool_call_id, m.is_error, m.echo, files])


def read_message(row: list[Any]) -> Message:
    calls = [ToolCall(*call) for call in row[2]] if len(row) > 2 else []
    return Message(row[0], row[1], calls, *row[3:])


def _calls(calls: tuple[ToolCall, ...]) -> list[list[Any]]:
    return [[call.name, call.arguments, call.id] for call in calls]


def _trimmed(row: list[Any]) -> list[Any]:
    """The row without the empty fields at its end. The first two always stay."""
    while len(row) > 2 and (row[-1] is None or row[-1] is False):
        row.pop()
    return row[:2] if len(row) == 3 and type(row[2]) in (str, list) and not row[2] else row


def expect(kind: Any, *values: object) -> None:
    """Raise a `TypeError` unless all the stored `values` are of this type."""
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"a value of type {type(value).__name__} is out of place")


def _check_span(span: Span) -> None:
    expect(str, span.kind, span.name, span.task, span.answer)
    expect(int, span.number, span._occurrence, span._tries)
    expect(BaseException | None, span.exception)
    if span._notes is not NO_NOTES:
        _check_notes(span._notes)
    for change in span._changes:
        expect(_NUMBER, change.at)
        expect(str, change.id)
        expect(list, change.item)
        hash(change.path), round(change.at * 1e6)  # these raise for what a resume could not use
    if span._state not in (OPEN, RUNNING, HALTED, DONE):
        raise ValueError(f"span {span.number} has an unknown state")
    if span._own_usage is not NOTHING:
        check_usage(span._own_usage)
    if span._sent is not None:
        check_messages(*span._sent.added)
    if (reply := span._reply) is not None:
        check_reply(reply)
        check_usage(reply.usage)
    if span._question is not None:
        _check_question(span._question)


def _check_notes(notes: Notes) -> None:
    for kind, text in notes.marks:
        expect(str, kind, text)
    expect(int, notes.changed)
    if (undo := notes.undo) is not None:
        expect(str, undo["id"], undo["tool"], undo["object"])
        expect(str, *undo["arguments"].keys(), *undo["context"])
    expect(str, *notes.undone, *notes.given_back, *notes.prompt, notes.call_id)
    if notes.wait is not None:
        expect(int | float | None, notes.wait["until"])
        expect(str, notes.wait["place"], *(id for id, _ in notes.wait["tries"]))


def check_result(result: PatternResult) -> None:
    expect(dict, result.metadata)
    expect(str, result.stop_reason)
    expect(_NUMBER, result.iterations)
    expect(BaseException | None, result.exception)
    expect(_NUMBER, *(step.index for step in result.steps if isinstance(step, Step)))


def read_decision(fields: dict[str, Any]) -> Decision:
    """A stored decision, checked."""
    decision = Decision(**fields)
    _check_question(decision.question)
    expect(_NUMBER, decision.at)
    if not decision.has_expired and (choices := decision.question.get("choices")) is not None:
        needed = choices[decision.answer["decision"]]
        if needed is not None and needed not in decision.answer:
            raise ValueError(f"a decision lacks its {needed}")
    return decision


def _check_question(question: dict[str, Any]) -> None:
    expect(str, question["id"], question["question"])
    expect(_NUMBER, question.get("expires_at", 0), question.get("remind_at", 0))
    if (choices := question.get("choices")) is not None:
        expect(dict, choices)
        checked_choices(choices)


def check_usage(usage: Usage) -> None:
    expect(_NUMBER, *(n for name, n in attrs.asdict(usage).items() if name != "usd"))
    expect(int | float | None, usage.usd)
    float(usage.usd or 0)  # a vast integer could not be added to a cost


def check_reply(reply: Reply) -> None:
    check_messages(reply.message)
    expect(str, reply.reasoning, reply.model)
    expect(int | float | None, reply.confidence)
    expect(dict, *reply.sources)
    expect(int, reply.saved_input_tokens)


def check_messages(*messages: Message) -> None:
    for message in messages:
        expect(str, message.text)
        expect(dict | None, message.echo)
        expect(str, *(message.echo or {}).get(UNTRUSTED, ()))
        for call in message.tool_calls:
            expect(str, call.name)
            expect(str | int | None, call.id)
