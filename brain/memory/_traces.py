"""What a turn keeps of its trace: what each step was given, the checks' verdicts, and the work."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from brain._runtime.deliveries import NOTES, elsewhere
from brain._values.messages import Message
from brain._values.span import DONE, Span
from brain._values.turn import EDITED, Version
from brain.memory._earlier import READER
from brain.memory._screening import VERDICTS

IS_CHAT = "chat"  # in a span's details: it has a turn of its own, and the notes below are for that
_LONGEST_RESULT = 2000  # characters of one call of an interrupted turn
_MOST_CALLS = 50
_HIDDEN = Version("")

Versions = dict[str, Version | None]
Texts = dict[str, Version]  # the message, and each text made of it on the way to a place


def versions_in(chat: Span, question: Message, answer: str) -> Versions:
    """Of a place that was reached several times, the first text and the last answer count.

    Where a text was split among branches, all the parts do. If a model never got a text whole,
    what it got is kept for that model too, since another route may lead to it.
    """
    found: Versions = {}
    branches: dict[str, set[Span | None]] = {}
    drafting: set[Span] = set()  # patterns that withhold work, of which some has been done
    had_whole: set[str] = set()
    as_sent = Version(question.text, question.attachments)
    edits = dict(d[EDITED] for s in _everything(chat, chat) if EDITED in (d := s.details or {}))

    def keep(key: str, version: Version | None, branch: Span | None) -> None:
        is_new_branch = branch not in branches.setdefault(key, set())
        branches[key].add(branch)
        found[key] = _joined(found[key], version, is_new_branch) if key in found else version

    def keep_for(model: str, version: Version, texts: Texts, branch: Span | None) -> None:
        for name, text in texts.items():
            if text.text.strip() in version.text and {*text.attachments} <= {*version.attachments}:
                had_whole.add(elsewhere(name, model))
            else:
                keep(elsewhere(name, model), version, branch)

    def visit(
        span: Span, given: Versions, texts: Texts, branch: Any, ok: bool, holders: list[Span]
    ) -> None:
        branch = span if span.kind == "branch" else branch
        ok, details = ok and (span.ok or span.kind != "pattern"), span.details or {}
        for key, note in details.get(NOTES, {}).items():
            if note.get("source", "") not in given:  # the tree was changed while the run waited
                continue
            own = (note.get("answer") if "is_question" in note else span.answer) if ok else None
            version = _version(span, note, given, edits.get(own, own), answer)
            if "source" not in note and any(h.state == DONE or h in drafting for h in holders):
                version = _HIDDEN
            elif version is None and VERDICTS in details and span.answer != answer:
                # The rest of the answer was made beside these checks, which may refuse it.
                version = Version(question.text, question.attachments, own)
            given = {**given, key: version}
            for name in filter(None, (key, note.get("step"))):
                keep(name, version, branch)
            if "model" in note:
                keep_for(note["model"], version or as_sent, texts, branch)
            elif version and "source" not in note:
                texts = {**texts, note.get("step") or key: version}
        if span.kind in ("model", "tool"):
            drafting.update(holders)
        for entry in _below(span, chat):
            visit(entry, given, texts, branch, ok, [*holders, span] if span._withheld else holders)

    for entry in chat.entries:
        visit(entry, {"": None}, {"": as_sent}, None, True, [])
    return {key: version for key, version in found.items() if key not in had_whole}


def verdicts_in(chat: Span) -> dict[str, tuple[bool, int]]:
    found: dict[str, tuple[bool, int]] = {}
    for span in _everything(chat, chat):
        for key, (passed, screened_to) in (span.details or {}).get(VERDICTS, {}).items():
            found[key] = passed and found.get(key, [True])[0], screened_to
    return found


def work_in(chat: Span) -> dict[str, str]:
    """The calls that each agent had seen finish, by the key under which it reads."""
    calls: dict[str, list[str]] = {}
    for span in _everything(chat, chat):
        reader = (span.details or {}).get(READER)
        if reader or (reader == "" and span is chat):  # "" is for a turn of that span's own
            calls.setdefault(reader, []).extend(map(_line, _calls_of(span)))
    return {reader: "\n".join(lines[-_MOST_CALLS:]) for reader, lines in calls.items() if lines}


def echo_in(result: Any) -> dict[str, Any]:
    """What the patterns below want to find in this turn later: their `metadata["echo"]`."""
    found: dict[str, Any] = {}
    for each in result.children:
        found |= echo_in(each)
    echo = result.metadata.get("echo")
    return found | echo if isinstance(echo, dict) else found


def _version(
    span: Span, note: dict[str, Any], given: Versions, own: str | None, final: str
) -> Version | None:
    if "source" not in note:
        texts = filter(None, [note.get("text", span.task), note.get("last")])
        return Version("\n\n".join(texts), tuple(note.get("files", ())), own)
    if (source := given[note["source"]]) is None:
        return None
    # A model is shown the turn's answer only if that came out from behind the step as it was. A
    # later step may have put back into it what was removed.
    is_asked = "is_question" in note
    return source if is_asked and source.answer == final else attrs.evolve(source, answer=own)


def _joined(first: Version | None, later: Version | None, is_new_branch: bool) -> Version | None:
    if first is None or later is None:
        return first
    if first.is_hidden or later.is_hidden:
        return later if first.is_hidden else first
    if is_new_branch and later.text != first.text:
        answers = "\n\n".join(filter(None, [first.answer, later.answer]))
        files = tuple(dict.fromkeys(first.attachments + later.attachments))
        return Version(f"{first.text}\n\n{later.text}", files, answers)
    return attrs.evolve(first, answer=later.answer or first.answer)


def _below(span: Span, chat: Span) -> list[Span]:
    return [] if span is not chat and (span.details or {}).get(IS_CHAT) else span.entries


def _everything(span: Span, chat: Span) -> Iterator[Span]:
    stack = [span]
    while stack:
        yield (span := stack.pop())
        stack += reversed(_below(span, chat))


def _calls_of(agent: Span) -> Iterator[Span]:
    for entry in agent.entries:
        if entry.kind in ("tool", "around_tool"):
            yield from [entry] if entry.state == DONE else []
        elif entry.kind in ("fork", "branch"):
            yield from _calls_of(entry)


def _line(call: Span) -> str:
    outcome = call.answer if call.ok else f"Error: {call.error}"
    cut = " [... the rest is left out]" if len(outcome) > _LONGEST_RESULT else ""
    return f"- {call.name}({call.task[:_LONGEST_RESULT]}) gave: {outcome[:_LONGEST_RESULT]}{cut}"
