"""A conversation around a whole tree of patterns."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

from brain.authoring import (
    Child,
    ChildLike,
    Converted,
    DeclaredPattern,
    Message,
    Part,
    PatternResult,
    Pen,
    Prompt,
    StepLog,
    checks,
    current_run,
    declared,
    setting,
)
from brain.memory import Conversation, Turn

if TYPE_CHECKING:
    from brain.stores import Store


@declared
class Chat(DeclaredPattern):
    """Give a whole tree a conversation: the agents below see the earlier turns.

    A turn is the user's message and the tree's final answer. One that waits for a person, was
    turned down or was interrupted has a note in place of the answer. One that failed is not shown.
    An agent behind a step that changes the message sees earlier ones only as that step left them.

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

    _begins_chat = True
    _runner_store = None  # the store of a Runner around it, for `conversation` outside a run

    pattern: Converted[ChildLike, Child] = setting(Child)
    _: KW_ONLY
    store: str | os.PathLike[str] | Store | None = None
    max_tokens: int | None = setting(checks.optional_cap, default=None)
    summary_prompt: Prompt = setting(Prompt, "turns", "words", default=Turn.SUMMARY_PROMPT)

    def settings_changed(self, names: Collection[str]) -> None:
        if vars(self).get("_held_in", ...) != self.store:  # an equal store keeps its turns
            self._held, self._held_in = Conversation(self.store), self.store

    def conversation(self, id: str | Callable[[Any], str] = "default") -> Conversation:
        """The conversation with this id, to read or clear."""
        return self._kept_in(self._runner_store, id)

    def run(
        self,
        task: str,
        *,
        conversation: str | Callable[[Any], str] | None = None,
        history: Iterable[Message | Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> PatternResult:
        """Answer one message.

        Args:
            task: The user's message.
            conversation: The id of its conversation, or a function of the context that gives it.
            history: Or the earlier messages, if you keep them. Add `metadata["turn"]` to them.
            **kwargs: These go on to the pattern.
        """
        steps, run = StepLog("chat_steps", **kwargs), current_run()
        turn = Turn.of_chat(
            self._kept_in(run.store),
            task,
            id=conversation,
            history=history,
            keywords=kwargs,
            summary_prompt=self.summary_prompt,
            model=getattr(self, "model", None),
        )
        run.answer_follows()
        result = steps.run(self.pattern, turn.task)
        return steps.pass_on(result, turn=turn.end(result))

    def draw_flow(self, pen: Pen) -> Part:
        return pen.chain(pen.node("conversation"), pen.child(self.pattern))

    def _kept_in(self, runner_store: Store | None, id: Any = None) -> Conversation:
        kept = self._held.sibling(id, None if self.store else runner_store)
        kept.max_tokens = self.max_tokens
        return kept

    def _use_store(self, store: Store) -> None:
        vars(self)["_runner_store"] = store

    def _copied_from(self, original: Chat) -> None:
        if self.store == original.store:
            vars(self).update(_held=original._held, _runner_store=original._runner_store)
