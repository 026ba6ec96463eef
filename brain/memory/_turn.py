"""Recording a turn. A `Chat`, an agent's `memory`, a history and a server all do it through `Turn`.

The rule is that a turn which was begun is saved once, however its pattern ends. Its key is made of
the run and its place in the run, so a resume or a fork fills in the same turn.

A chat's turn also keeps what later turns need from its trace: the version of the message that each
step was given, the verdicts of checks, and the tool calls that finished before an interruption.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from brain._runtime.budget import Pause
from brain._runtime.deliveries import Delivery, attachments_at, delivery_at, elsewhere
from brain._runtime.frame import UNTRUSTED, Frame, mark, marks
from brain._runtime.record import OwnerError
from brain._runtime.result import PatternResult, open_questions
from brain._values import checks
from brain._values.messages import Message, ModelLike
from brain._values.plain import digest
from brain._values.span import DONE, Span
from brain._values.task import Prompt
from brain._values.turn import (
    ANSWERED,
    FAILED,
    INTERRUPTED,
    NOTES,
    PAUSED,
    REJECTED,
    WAITING,
    KeptTurn,
    Version,
)
from brain.errors import ConfigError
from brain.memory._conversation import (
    Conversation,
    EarlierTurns,
    Readers,
    add_turn,
    running,
)
from brain.memory._moderation import hold, screen
from brain.memory._storage import (
    UNNAMED,
    InMemoryTurns,
    Owner,
    Turns,
    owner_name,
    seen_from,
    turns_in,
)
from brain.memory._timeline import (
    Timeline,
    batch_at,
    latest_sources,
    merged_in_conversation,
    recognise,
    save_in_history,
)
from brain.memory._visibility import SUMMARISE, Limit

_LONGEST_RESULT = 2000  # characters that an interrupted turn keeps of one tool call
_MOST_CALLS = 50
_HIDDEN = Version("")

Versions = dict[str, Version | None]
Texts = dict[str, Version]  # the message, and each text made of it on the way to a place


class Turn:
    """One turn of a `Conversation`, for a pattern of your own. Make it inside `run`.

    If the pattern waits for a person, is interrupted or is turned down before `answer`, the turn is
    kept with a note that says so. A resume or a fork fills in the same turn.

    Args:
        conversation: Where it is kept.
        task: The user's message. The attachments of the pattern's task go with it.

    Attributes:
        earlier: The turns before it.
        task: The message, for the children of a turn from `Turn.of_chat`.

    >>> from brain.patterns import BasePattern, Message, PatternResult
    >>> class Count(BasePattern):
    ...     memory = Conversation()
    ...     def run(self, task, **kwargs):
    ...         turn = Turn(self.memory, task)
    ...         turn.answer([Message("assistant", count := str(len(turn.earlier.turns)))])
    ...         return PatternResult(count)
    >>> [Count().run("Hi").answer for _ in range(2)]
    ['0', '1']
    """

    SUMMARY_PROMPT = SUMMARISE

    def __init__(self, conversation: Conversation, task: str) -> None:
        frame = self._begin(task)
        limit = Limit(conversation.max_tokens)
        if conversation.max_tokens or frame.run.record.is_before_owners:
            limit = attrs.evolve(limit, prompt=None)
        self._open(frame, conversation._timeline(self._key), limit)

    @classmethod
    def of_chat(
        cls,
        conversations: Conversation,
        task: str,
        *,
        id: Owner = None,
        history: Any = None,
        keywords: Mapping[str, Any],
        summary_prompt: Prompt,
        model: ModelLike | None = None,
    ) -> Turn:
        """A turn whose earlier ones are shown to all below this pattern. Give those `turn.task`.

        Args:
            conversations: Any conversation in the place where they are kept. Past its `max_tokens`,
                the oldest turns are summarised.
            task: The user's message.
            id: Which conversation it is.
            history: Or the earlier messages, in which each tool call needs its result. With
                neither, it is part of the chat around it.
            keywords: Those that the children are given. A history is recognised under the same
                ones and the same context. Of an object that is not plain data, the texts and whole
                numbers count.
            summary_prompt: With `{turns}` and `{words}`.
            model: Writes the summaries for this pattern's own child.
        """
        if id is not None and history is not None:
            raise ConfigError("Give a Chat's run either conversation= or history=, not both.")
        self = cls.__new__(cls)
        frame, limit = self._begin(task), Limit(conversations.max_tokens, summary_prompt, model)
        record, outer = frame.run.record, delivery_at(frame)
        if id is None and history is None and outer is not None:
            if limit.max_tokens and outer.chat is not None:
                frame.delivery = attrs.evolve(outer, limit=attrs.evolve(limit, key=outer.key))
            return self
        id, keywords = checks.owner("conversation", id), {**record.kwargs, **keywords}
        self._open(frame, self._find(conversations._turns, id, history, keywords), limit)
        frame.run.has_history, self._is_chat = True, True
        if record.is_before_owners:  # an old run showed every step the same messages
            frame.delivery = Delivery(messages=tuple(self.earlier.messages))
            return self
        frame.span._note(chat=True)
        if history is not None and history is record.kwargs.get("history"):
            # A subclass may have redacted the message. The caller's history has it as it was sent.
            is_changed = task is not frame.handed if frame.handed else task != frame.span.task
            self._delivery.chat.hides_foreign = is_changed
        frame.delivery, self.task = self._delivery, self._delivery.named(task)
        for name, passes in (s for above in frame.line()[:-1] for s in above.screens):
            screen(frame, name, passes)(True)
        return self

    def answer(self, messages: Iterable[Message]) -> list[Message]:
        """Save the turn with the messages that answered it, and give all its messages."""
        return self._end(ANSWERED, tuple(messages))

    def end(self, result: PatternResult) -> list[Message]:
        """Save the turn as a child's result ends it, and give its messages: none if it failed.

        If any result in the tree has a dict as `metadata["echo"]`, the answer keeps that for
        `EarlierTurns.echo`. A `Swarm` remembers who spoke last this way.
        """
        if not result.ok:
            return self._end(REJECTED if result.stop_reason == "rejected" else FAILED)
        return self.answer([Message("assistant", result.answer, echo=_echo_in(result) or None)])

    def _begin(self, task: str) -> Frame:
        frame = running()
        self.task, self._is_chat, self._has_ended = task, False, False
        self._timeline: Timeline | None = None  # stays None if it is part of an outer chat's turn
        self._question = Message("user", task, attachments=attachments_at(frame, task))
        self._key = digest(frame.run.record.name, frame.place, frame.count(Turn))
        return frame

    def _open(self, frame: Frame, timeline: Timeline, limit: Limit) -> None:
        """Attach the earlier turns, and see that this one is saved however the pattern ends."""
        self._timeline = timeline
        self._delivery = Delivery(Readers(timeline, frame.pattern), limit=limit)
        self.earlier = EarlierTurns._at(self._delivery)
        for source in timeline.newest.untrusted if timeline.newest else ():
            mark(frame, UNTRUSTED, source)
        frame.at_end += (self._keep_unfinished,)

    def _find(self, turns: Turns, id: Owner, history: Any, keywords: Mapping[str, Any]) -> Timeline:
        """The earlier turns of a `Chat`: those of the conversation `id`, or else of `history`."""
        frame = running()
        record = frame.run.record
        if record.is_before_owners:
            from brain.stores._old_formats import old_turn_key

            if key := old_turn_key(frame, history is not None):
                self._key, unnamed = key, Timeline(frame, turns, UNNAMED, key)
                if id is None or unnamed.get([key]):  # old runs gave a workflow's nodes no id
                    return unnamed
        if id is not None:
            name = owner_name("this conversation", "conversation", id, may_be_shared=False)
            return Timeline(frame, turns, name, self._key)
        if history is None:
            if batch_at(frame) is None:
                raise OwnerError(
                    "A Chat needs to know whose message this is. Write run(task, conversation=id), "
                    "or run(task, history=messages) if you keep those yourself. The command "
                    "`brain run` takes --conversation."
                )
            return Timeline(frame, InMemoryTurns(), UNNAMED)  # each row is a new conversation
        _check_history_is_for(frame, history)
        turns = turns if record.opened_by is None else turns_in(record.opened_by)
        last = recognise(seen_from(frame, turns), history, record, frame.scope.context, keywords)
        return Timeline(frame, turns, None, last=last)

    def _keep_unfinished(self, error: BaseException | None) -> None:
        """Called as the pattern ends. If it gave no answer, save the turn with a note of why."""
        result = running().span._result
        if isinstance(error, Pause):
            self._end(WAITING)
        elif self._has_ended or isinstance(error, ConfigError):
            return
        elif error is None or isinstance(error, Exception):
            is_rejected = isinstance(result, PatternResult) and result.stop_reason == "rejected"
            self._end(REJECTED if is_rejected else FAILED)
        else:
            self._end(INTERRUPTED)

    def _end(self, ended: str, answers: tuple[Message, ...] = ()) -> list[Message]:
        """Save the turn as `ended`. One that waits or was interrupted may be saved again later."""
        if self._has_ended:
            return []
        frame, self._has_ended = running(), ended not in (WAITING, INTERRUPTED)
        span, sources = frame.span, latest_sources(marks(frame, UNTRUSTED))
        is_paused = ended == WAITING and not open_questions(span, frame.run.record.decisions)
        answers = answers or (Message("assistant", NOTES[PAUSED if is_paused else ended]),)
        messages = [self._question, *answers]
        if sources:  # so that they come back with a history, wherever it is kept
            echo = {**(messages[-1].echo or {}), UNTRUSTED: sources}
            messages[-1] = attrs.evolve(messages[-1], echo=echo)
        turn = KeptTurn(
            tuple(messages),
            ended,
            sources,
            _versions_in(span, self._question, messages[-1].text) if self._is_chat else {},
            _verdicts_in(span) if self._is_chat else {},
            work=_work_in(span) if ended == INTERRUPTED else {},
            held_by=hold(frame) if ended == ANSWERED else [],
        )
        if self._timeline is not None:
            self._save(frame, self._timeline, turn)
        return [] if ended == FAILED else messages

    def _save(self, frame: Frame, timeline: Timeline, turn: KeptTurn) -> None:
        if timeline.id is None:  # the caller may keep the message as it was sent, or as it is here
            for text in dict.fromkeys([self._question.text, frame.span.task]):
                save_in_history(frame, timeline, turn, attrs.evolve(self._question, text=text))
        elif self._is_chat or not frame.run.record.is_before_owners:
            timeline.write(frame, self._key, functools.partial(merged_in_conversation, frame, turn))
        elif turn.ended == ANSWERED:  # an old run may have added it already, under `add_turn`'s key
            add_turn(timeline, turn.messages)


def _check_history_is_for(frame: Frame, history: Any) -> None:
    """Refuse a run's `history=` at a `Chat` that is behind another step.

    The caller's history has the messages as they were sent, so it would bypass a step that redacts.
    """
    record, task = frame.run.record, frame.span.task
    if history is not record.kwargs.get("history") or record.is_before_owners:
        return
    before = (entry for above in frame.line() for entry in above.span._entries)
    steps = (entry for entry in before if entry.kind == "pattern" and entry.ok)
    if record.task not in task or any(step.answer == task for step in steps):
        raise ConfigError(
            "history= has reached a Chat that is behind another step, which never saw those "
            "messages. Put the Chat around the whole tree."
        )


def _versions_in(chat: Span, question: Message, answer: str) -> Versions:
    """The version of the message that each place below `chat` was given, by its delivery's key.

    None stands for the message as it was sent. A place that was reached several times keeps its
    first text and its last answer. If branches gave it different texts, those are joined.

    If a model got a text only in changed form, that form is also kept under a key for the model. A
    later turn may reach the same model by another route, and must not show it more.
    """
    found: Versions = {}
    branches: dict[str, set[Span | None]] = {}
    drafting: set[Span] = set()  # holders below which a model or a tool has been called
    had_whole: set[str] = set()  # keys for a model and a text that it got unchanged
    steered: dict[str, tuple[list[str], str | None]] = {}  # what a model was told, and its answer
    as_sent = Version(question.text, question.attachments)
    edited = filter(None, (span._notes.edited for span in _spans_of_turn(chat)))
    edits: dict[Any, str] = {pair[0]: pair[1] for pair in edited}  # a person's text, by the draft

    def keep(key: str, version: Version | None, branch: Span | None) -> None:
        is_new_branch = branch not in branches.setdefault(key, set())
        branches[key].add(branch)
        found[key] = _joined(found[key], version, is_new_branch) if key in found else version

    def keep_for(model: str, version: Version, texts: Texts, branch: Span | None) -> None:
        """Note the `texts` that this model got whole, and what it got in place of the others."""
        for name, text in texts.items():
            if text.text.strip() in version.text and {*text.attachments} <= {*version.attachments}:
                had_whole.add(elsewhere(name, model))
            else:
                keep(elsewhere(name, model), version, branch)

    def visit(
        span: Span, given: Versions, texts: Texts, branch: Any, ok: bool, holders: list[Span]
    ) -> None:
        """Collect the deliveries at and below `span`.

        `given` and `texts` are those on the way to it, `ok` says whether no pattern on the way
        failed, and `holders` are the patterns above it that withhold their children's work.
        """
        branch = span if span.kind == "branch" else branch
        ok = ok and (span.ok or span.kind != "pattern")
        for key, note in span._notes.delivered.items():
            if note.get("source", "") not in given:  # the tree was changed while the run waited
                continue
            own = (note.get("answer") if "is_question" in note else span.answer) if ok else None
            version = _version(span, note, given, edits.get(own, own), answer)
            if "source" not in note and any(h._state == DONE or h in drafting for h in holders):
                version = _HIDDEN  # the text may quote a draft that was withheld
            elif version is None and span._notes.verdicts and span.answer != answer:
                # Part of the turn's answer was made outside these checks, and might not pass them.
                version = Version(question.text, question.attachments, own)
            steering = [e.task for e in span._entries if e.kind == "steering" and e.ok]
            if "is_question" in note and steering:
                earlier = steered.get(key, ([], None))[0]
                steered[key] = [*dict.fromkeys(earlier + steering)], edits.get(own, own)
            given = {**given, key: version}
            for name in filter(None, (key, note.get("step"))):
                keep(name, version, branch)
            if "model" in note:
                keep_for(note["model"], version or as_sent, texts, branch)
            elif version and "source" not in note:
                texts = {**texts, note.get("step") or key: version}
        if span.kind in ("model", "tool"):
            drafting.update(holders)
        holders = [*holders, span] if span._notes.withheld else holders
        for entry in _entries_in_turn(span, chat):
            visit(entry, given, texts, branch, ok, holders)

    for entry in chat._entries:
        visit(entry, {"": None}, {"": as_sent}, None, True, [])
    for key, (told, own) in steered.items():  # only that model is shown it again
        if not (version := found[key] or attrs.evolve(as_sent, answer=own)).is_hidden:
            found[key] = attrs.evolve(version, text="\n\n".join([version.text, *told]))
    return {key: version for key, version in found.items() if key not in had_whole}


def _version(
    span: Span, note: dict[str, Any], given: Versions, own: str | None, final: str
) -> Version | None:
    """The version for one delivery's `note`. `own` is that place's answer, and `final` the turn's.

    A note with a `source` is of a text that was handed on unchanged from there.
    """
    if "source" not in note:
        texts = filter(None, [note.get("text", span.task), note.get("last")])
        return Version("\n\n".join(texts), tuple(note.get("files", ())), own)
    if (source := given[note["source"]]) is None:
        return None
    # A model behind a step is shown the turn's final answer only if that is what came out from
    # behind the step. Otherwise a later step may have put back what the first one removed.
    is_asked = "is_question" in note
    return source if is_asked and source.answer == final else attrs.evolve(source, answer=own)


def _joined(first: Version | None, later: Version | None, is_new_branch: bool) -> Version | None:
    """One version for a place that was reached twice."""
    if first is None or later is None:
        return first
    if first.is_hidden or later.is_hidden:
        return later if first.is_hidden else first
    if is_new_branch and later.text != first.text:
        answers = "\n\n".join(filter(None, [first.answer, later.answer]))
        files = tuple(dict.fromkeys(first.attachments + later.attachments))
        return Version(f"{first.text}\n\n{later.text}", files, answers)
    return attrs.evolve(first, answer=later.answer or first.answer)


def _verdicts_in(chat: Span) -> dict[str, tuple[bool, int]]:
    """The turn's `KeptTurn.verdicts`. Checks that ran several times must have passed each time."""
    found: dict[str, tuple[bool, int]] = {}
    for span in _spans_of_turn(chat):
        for key, (passed, screened_to) in span._notes.verdicts.items():
            found[key] = passed and found.get(key, [True])[0], screened_to
    return found


def _work_in(chat: Span) -> dict[str, str]:
    """The finished tool calls of each agent, as text, by the key under which it reads turns."""
    calls: dict[str, list[str]] = {}
    for span in _spans_of_turn(chat):
        reader = span._notes.reader
        if reader or (reader == "" and span is chat):  # "" is an agent with its own memory
            calls.setdefault(reader, []).extend(map(_call_line, _calls_of(span)))
    return {reader: "\n".join(lines[-_MOST_CALLS:]) for reader, lines in calls.items() if lines}


def _calls_of(agent: Span) -> Iterator[Span]:
    """The finished tool calls that an agent made itself, in any of its branches."""
    for entry in agent._entries:
        if entry.kind in ("tool", "around_tool") and entry._state == DONE:
            yield entry
        elif entry.kind in ("fork", "branch"):
            yield from _calls_of(entry)


def _call_line(call: Span) -> str:
    outcome = call.answer if call.ok else f"Error: {call.error}"
    cut = " [... the rest is left out]" if len(outcome) > _LONGEST_RESULT else ""
    return f"- {call.name}({call.task[:_LONGEST_RESULT]}) gave: {outcome[:_LONGEST_RESULT]}{cut}"


def _echo_in(result: Any) -> dict[str, Any]:
    """The `metadata["echo"]` of all these results together, which later turns can read."""
    found: dict[str, Any] = {}
    for each in result.children:
        found |= _echo_in(each)
    echo = result.metadata.get("echo")
    return found | echo if isinstance(echo, dict) else found


def _spans_of_turn(chat: Span) -> Iterator[Span]:
    stack = [chat]
    while stack:
        yield (span := stack.pop())
        stack += reversed(_entries_in_turn(span, chat))


def _entries_in_turn(span: Span, chat: Span) -> list[Span]:
    """A span's entries. An inner chat has none here, since they belong to its own turn."""
    return [] if span is not chat and span._notes.chat else span._entries
