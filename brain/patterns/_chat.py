"""A conversation around a whole tree of patterns."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from brain.authoring import (
    BasePattern,
    Child,
    ChildLike,
    Message,
    ModelLike,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    ask_model,
    checks,
    current_run,
    once,
    warn,
)
from brain.errors import ConfigError, ModelError, WrongTypeError
from brain.memory import Conversation

if TYPE_CHECKING:
    from brain.stores import Store

SUMMARISE = """\
{turns}

Summarise this conversation in at most {words} words, for whoever goes on with it. Keep its names, \
numbers, decisions and open requests."""

WAITS = "(This request is waiting for a person to decide.)"
REJECTED = "(A person turned this request down.)"


class Chat(BasePattern):
    """Give a whole tree a conversation: every model call below sees the earlier turns.

    A turn is the user's message and the tree's final answer. One that waits for a person, or that
    a person turned down, has a note in place of the answer. One that failed is not kept.

    Args:
        pattern: What answers each message.
        store: Where conversations are kept. By default the Runner's store, and else memory.
        max_tokens: Past this, the oldest turns are sent as a summary. All stay stored.
        summary_prompt: Asks for that summary, with `{turns}` and `{words}`.

    >>> from brain.patterns import Agent
    >>> from brain.testing import ScriptedModel
    >>> chat = Chat(Agent(model=ScriptedModel(lambda messages: f"{len(messages)} so far")))
    >>> [chat.run("Hi", conversation=user).answer for user in ("ada", "bob", "ada")]
    ['1 so far', '1 so far', '3 so far']
    """

    _runner_store: Store | None = None  # set by a Runner above it

    def __init__(
        self,
        pattern: ChildLike,
        *,
        store: str | os.PathLike[str] | Store | None = None,
        max_tokens: int | None = None,
        summary_prompt: str = SUMMARISE,
        name: str | None = None,
        model: ModelLike | None = None,
    ) -> None:
        super().__init__(name=name, model=model)
        self.pattern, self.store = Child(pattern), store
        self.max_tokens = checks.optional_cap("max_tokens", max_tokens)
        self.summary_prompt = Prompt(summary_prompt, "turns", "words")
        self._held = Conversation(store, max_tokens=max_tokens)

    def conversation(self, id: str = "default") -> Conversation:
        """The conversation with this id, to read or clear."""
        return self._held.sibling(id, None if self.store else self._runner_store)

    def run(
        self,
        task: str,
        *,
        conversation: str | None = None,
        history: Iterable[Message | Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> PatternResult:
        """Answer one message.

        Args:
            task: The user's message.
            conversation: The id of its conversation. By default `"default"`.
            history: Or the earlier messages, if you keep them. Add `metadata["turn"]` to them.
            **kwargs: These go on to the pattern.
        """
        if conversation is not None and history is not None:
            raise ConfigError("Give a Chat's run either conversation= or history=, not both.")
        steps, run = StepLog("chat_steps", **kwargs), current_run()
        if conversation is None and (history is not None or run.in_chat):
            key, kept = "new", self._given(run.history if history is None else history)
        else:
            id = "default" if conversation is None else conversation
            key = once(uuid.uuid4).hex
            kept = self._held.sibling(id, None if self.store else run.store)
        question = Message("user", task, attachments=run.attachments)
        run.history = kept.history(self._summary, before=key)
        run.answer_follows()
        try:
            result = steps.run(self.pattern, task)
        finally:
            if run.is_waiting:
                kept.set_turn(key, [question, Message("assistant", WAITS)])
        text = result.answer if result.ok else REJECTED
        answer = Message("assistant", text, echo=_carried(result) or None)
        turn = [question, answer] if result.ok or result.stop_reason == "rejected" else []
        return steps.pass_on(result, turn=kept.set_turn(key, turn))

    def draw_flow(self, pen: Pen) -> Part:
        return pen.chain(pen.node("conversation"), pen.child(self.pattern))

    def _given(self, history: Iterable[Message | Mapping[str, Any]]) -> Conversation:
        kept, turn = Conversation(max_tokens=self.max_tokens), list[Message]()
        if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
            raise WrongTypeError(
                f"history must be a list of messages, got {checks.describe(history)}."
            )
        for number, message in enumerate(map(_message, history)):
            if message.role == "user" or not number:
                key, turn = str(number), []
            kept.set_turn(key, turn := [*turn, message])
        return kept

    def _summary(self, before: str, messages: list[Message]) -> str:
        said = [f"{message.role}: {message.text}" for message in messages]
        words = max((self.max_tokens or 0) // 4, 20)
        prompt = self.summary_prompt.fill(
            turns="\n".join([before, *said]).strip(), words=str(words)
        )
        try:
            return ask_model([Message("user", str(prompt))], lenient=True).text.strip()[: 8 * words]
        except ModelError as error:
            warn("The summary failed, so the oldest turns are left out this time", error=error)
            return ""


def _message(given: Any) -> Message:
    if isinstance(given, Mapping) and isinstance(given.get("content"), str):
        if (role := given.get("role", "user")) not in ("system", "user", "assistant", "tool"):
            raise ConfigError(
                "A role in history is user, assistant, system or tool, "
                f"got {checks.describe(role)}."
            )
        return Message(role, given["content"])
    if not isinstance(given, Message):
        raise WrongTypeError(
            f"A message in history is a Message, or a dict of role and text as content, "
            f"got {checks.describe(given)}."
        )
    return given


def _carried(result: PatternResult) -> dict[str, Any]:
    """What the patterns below want to find in this turn later: their `metadata["echo"]`."""
    found: dict[str, Any] = {}
    for each in result.children:
        found |= _carried(each)
    echo = result.metadata.get("echo")
    return found | echo if isinstance(echo, dict) else found
