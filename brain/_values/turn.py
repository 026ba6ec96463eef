"""One turn of a conversation, as it is kept between runs."""

from __future__ import annotations

from collections.abc import Set

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import Message

# How a turn ended. A failed one only holds its place, or in a caller's history has its message.
ANSWERED, WAITING, REJECTED = "answered", "waiting", "rejected"
INTERRUPTED, FAILED = "interrupted", "failed"

# How much of a turn has passed a set of checks. It is `CHANGED` if it has another answer since.
ALL, ONLY_MESSAGE, CHANGED, NONE = "all", "message", "changed", "none"

# What stands in for the answer of a turn that has none.
PAUSED = "paused"  # it is `WAITING`, but for no person
NOTES = {
    PAUSED: "(This request is waiting, and will go on later.)",
    WAITING: "(This request is waiting for a person to decide.)",
    REJECTED: "(A person turned this request down.)",
    INTERRUPTED: "(This request was interrupted before it was answered.)",
    FAILED: "(This request was blocked.)",
}


@attrs.frozen
class Version:
    """A turn as one step of the tree had it, after a step before it had changed the message."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    answer: str | None = None

    @property
    def is_hidden(self) -> bool:
        """An empty one stands for a text that was withheld, and must not be shown again."""
        return not (self.text or self.attachments)


@attrs.frozen
class Summary:
    """A summary of the turn that keeps it and all before that, as one agent was shown them.

    Attributes:
        text: The summary.
        reader: The key of the step whose versions were summarised, or "" for the messages as sent.
        screens: The keys of the checks that the turns had to pass.
        changed: The keys of all steps that had a version of their own of any of these turns.
        unsettled: The state of each turn that could still change, by its key. One whose state now
            differs is not covered, and is shown beside the summary.
        untrusted: The untrusted sources of these turns.
        files: The names of their latest attachments.
        has_gaps: Whether any turn was left out of it.
    """

    text: str
    reader: str = ""
    screens: list[str] = attrs.Factory(list)
    changed: list[str] = attrs.Factory(list)
    unsettled: dict[str, str] = attrs.Factory(dict)
    untrusted: list[str] = attrs.Factory(list)
    files: list[str] = attrs.Factory(list)
    has_gaps: bool = False


@attrs.frozen
class KeptTurn:
    """A message and what came of it.

    Attributes:
        messages: The user's message and all that answered it. The last has the speaker, in `echo`.
        ended: How it ended.
        untrusted: The latest sources of untrusted text that it or an earlier turn had read.
        versions: By the key of each step that it reached: what that was given, or None for the
            message as sent.
        verdicts: By the key of each set of checks that it came to: whether it passed, and the
            number of the newest turn up to which all had been checked.
        screened: By the key of each set of checks that saw it only later: how much of it passed.
        work: If it was interrupted, the finished tool calls of each agent, by the agent's key.
        summaries: Those that end with this turn.
        held_by: The checks and reviews that have not let its answer go. It is not shown then.
        replaces: What is shown in its place: a note, a person's edit, or for a fork the first turn.
        is_foreign: Whether it came in a caller's history, and was not had here.
        run: In a history, the run that has yet to answer it. Two may have the same message.
        key: Its name in its conversation.
        number: Its place. A later turn has a higher one.
    """

    messages: tuple[Message, ...] = ()
    ended: str = ANSWERED
    untrusted: list[str] = attrs.Factory(list)
    versions: dict[str, Version | None] = attrs.Factory(dict)
    verdicts: dict[str, tuple[bool, int]] = attrs.Factory(dict)
    screened: dict[str, str] = attrs.Factory(dict)
    work: dict[str, str] = attrs.Factory(dict)
    summaries: list[Summary] = attrs.Factory(list)
    held_by: list[str] = attrs.Factory(list)
    replaces: KeptTurn | None = None
    is_foreign: bool = False
    run: str = ""
    key: str = attrs.field(default="", eq=False)
    number: int = attrs.field(default=0, eq=False)

    def seen_within(self, holders: Set[str] = frozenset()) -> KeptTurn | None:
        """The turn, or what replaces it while it is held, for a reader inside these checks."""
        if not self.held_by or holders >= set(self.held_by):
            return self
        return self.replaces and self.replaces.seen_within(holders)

    def passed(self, checks: str) -> str | None:
        """How much of it has passed these checks, if they have seen it."""
        if checks in self.verdicts:
            return ALL if self.verdicts[checks][0] else NONE
        return self.screened.get(checks)
