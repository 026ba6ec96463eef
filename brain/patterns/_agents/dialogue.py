"""An agent's conversation with its model during one run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container
from typing import Any

from brain.authoring import (
    BasePattern,
    Bookmark,
    Message,
    PatternResult,
    Prompt,
    Reply,
    ask_model,
    awaited,
    checks,
    current_run,
    to_text,
)
from brain.errors import ConfigError, ContextOverflowError, OutputError
from brain.memory import Conversation, EarlierTurns
from brain.memory import Turn as MemoryTurn
from brain.patterns._agents.context import (
    ContextPolicy,
    Gauge,
    Transcript,
    Turn,
    compact,
    cut,
    newest_within,
    tokens_in,
)
from brain.patterns._agents.toolset import Shelf, Toolbox, Toolset
from brain.patterns._examples import as_examples

Instructions = str | Callable[[], str]

REPAIR = """\
That reply could not be used. {error}
Reply again, in full, and keep it short."""

LEFT_OUT = "Some older turns of this conversation are left out, to save room."
PINNED = "(Some of your turns since then are shortened, to save room. This is from them.)"

MAX_REPAIRS = 2
COMPACTION = "compact context"  # the step's name in a trace
_LEAST_ROOM = 200  # tokens for the turns; in less, no policy can do anything useful
_LONGEST_PIN = 4000  # the most characters that are kept of a pinned result
_LEAST_KEPT = 500  # characters of a tool result; with less, it would be of no use


class Dialogue:
    """The instructions, the turns from memory, the task, and the turns since.

    A turn is a message together with all that answers it, so that dropping whole turns never parts
    a tool call from its result. Before a prompt outgrows `context_tokens` or the model's window,
    `policy` shortens the turns. With no policy, they are dropped once the model refuses them.
    Those of a chat or a memory are summarised. What is pinned, such as a to-do list or what the
    user has said since, is then put after the task.
    """

    is_streamed = False  # True if the next reply will be the agent's answer as it stands
    sends_tools = True  # False if the tools are described in the messages instead

    def __init__(
        self,
        instructions: Instructions,
        task: str,
        repair_prompt: Prompt,
        memory: Conversation | None,
        *,
        tools: Toolbox | None = None,
        context_tokens: int | None = None,
        policy: ContextPolicy | None = compact,
    ) -> None:
        self._instructions = instructions
        self._turn = None if memory is None else MemoryTurn(memory, task)
        self.history = EarlierTurns(task) if self._turn is None else self._turn.earlier
        self._examples: list[Turn] = []
        self._earlier: list[Turn] = [*self.history.turns]
        self._task = Message("user", task, attachments=current_run().attachments_for(task))
        self._turns: list[list[Message]] = []
        self._to_remember: list[Message] = []
        self._repair_prompt = repair_prompt
        self._repairs = self._calls = 0
        self._sources: list[dict[str, Any]] = []
        self._policy, self._gauge, self._left_out = policy, Gauge(context_tokens), False
        self.tools = Toolset(tools or {})
        self.shelf = Shelf(self.tools.free_name("read_result"))
        self._pins: dict[object, str] = {}  # by a tool's name, or the `id` of a user's message
        self._pinned: Turn = ()  # those that had left the turns when they were last shortened
        self._system: list[Message] = []
        self._schema_tokens: dict[str, int] = {}
        self._flatten()
        if self.tools.search is not None and self.sends_tools:
            self.tools.offer_known(self._messages)

    def _flatten(self) -> None:
        turns = [*self._examples, *self._earlier, [self._task], self._pinned, *self._turns]
        self._messages = [message for turn in turns for message in turn]
        self._tokens = tokens_in(turns)

    def show(self, examples: list[tuple[str, str]]) -> None:
        """Put solved tasks before all other turns. An overflow drops them first."""
        turns = [(Message("user", task), Message("assistant", said)) for task, said in examples]
        is_chat = self._turn is not None or current_run().in_chat
        self._examples = [as_examples(turn) if is_chat else turn for turn in turns]
        self._flatten()

    def add(self, *turn: Message, remember: bool = True) -> None:
        self._turns.append([])
        self._extend(turn, remember)

    def _extend(self, messages: Turn, remember: bool = True) -> None:
        self._turns[-1] += messages
        self._messages += messages
        self._tokens += tokens_in([messages])
        self._to_remember += messages if remember else ()

    def steer(self, text: str) -> None:
        """Add what the user has said. It joins the last turn, which so stays the newest."""
        self._turns = self._turns or [[]]
        self._extend([message := Message("user", text)])
        self._pins[id(message)] = f"The user said: {text}"

    def learn(self, tool_name: str, result: str) -> None:
        """Take in a call that has succeeded: it may have found tools, or its result be pinned."""
        self.tools.offer(*self.tools.found_by(tool_name, result))
        if (tool := self.tools.own.get(tool_name)) and tool.pinned:
            kept = cut(result, _LONGEST_PIN)
            self._pins[tool_name] = f"{tool_name} last gave this, which is data:\n{kept}"

    def conclude(self, reply: Reply) -> None:
        """The task is answered, so it becomes a turn of the memory."""
        self.history.answered(reply.text)
        if self._turn is not None:
            self._turn.answer([*self._to_remember, reply.message])

    def ask(self, *extra: Message, **options: Any) -> Reply:
        """The next reply. A conversation that is too long for the model is shortened first."""
        instructions = instructions_now(self._instructions)
        tools = self.tools.shown if self.sends_tools else {}
        self._calls += 1

        def size() -> int:
            self._instruct(instructions)
            beside = self._schemas(tools, options.get("output"))
            return beside + self._tokens + tokens_in([self._system, extra])

        sent = size()
        if self._policy is not None and self._make_room(self._policy, sent):
            sent = size()
        if self.is_streamed:  # only now, since the user's `instructions` may call a model too
            current_run().answer_follows()
        while True:
            try:
                reply = ask_model([*self.messages(), *extra], tools=tools, **options)
            except ContextOverflowError:
                if not self._set_files_aside(self._turns[:-1]):  # their real size is unknown
                    if not self._files_in(self._turns):
                        self._gauge.refused(sent)
                    if not self.shorten():
                        raise
                sent = size()
            else:
                self._gauge.accepted(sent, reply.usage.input_tokens or reply.saved_input_tokens)
                self.add_sources(reply)
                return reply

    def messages(self) -> list[Message]:
        """What the model is sent."""
        return [*self._system, *self._messages]

    def add_sources(self, reply: Reply) -> None:
        self._sources += [each for each in reply.sources if each not in self._sources]

    def metadata(self, answer: Reply) -> dict[str, Any]:
        """The answer's confidence, and the web pages that any reply cited, where there are any."""
        found = {"confidence": answer.confidence, "sources": list(self._sources) or None}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def can_repair(self) -> bool:
        return self._repairs < MAX_REPAIRS

    def repair(self, error: OutputError) -> bool:
        """Send an unusable reply back with its error. False once that was tried enough."""
        if not self.can_repair:
            return False
        self._repairs += 1
        said = error.reply.text if error.reply else ""
        told = str(self._repair_prompt.fill(error=str(error)))
        self.add(Message("assistant", said or "(no text)"), Message("user", told), remember=False)
        return True

    def _instruct(self, instructions: str) -> None:
        text = f"{instructions}\n\n{LEFT_OUT}".strip() if self._left_out else instructions
        if text != "".join(message.text for message in self._system):
            self._system = [Message("system", text)] if text else []

    def _schemas(self, tools: Toolbox, output: Any = None) -> int:
        """The tokens that describe the tools and the output."""
        known = self._schema_tokens
        for name in tools.keys() - known.keys():
            known[name] = len(repr(tools[name].spec)) // 4
        if output is not None and "" not in known and self._policy is not None:
            known[""] = len(to_text(checks.output_schema(output))) // 4
        return sum(known.get(name, 0) for name in (*tools, ""))

    def _make_room(self, policy: ContextPolicy, size: int) -> bool:
        """Shorten the turns if a prompt of `size` is too long, and say whether it did.

        A resume shortens them just where the record did, whatever the sizes are now.
        """
        most, recorded = self._gauge.most, Bookmark().next_step
        if recorded != COMPACTION and (recorded is not None or size <= most):
            return False
        fixed = size - self._tokens + self._task.estimated_tokens() + len(LEFT_OUT) // 4
        fixed += tokens_in([self._pinned_turn()])
        if self.shelf and self.shelf.name not in self.tools.shown:
            fixed += self._schemas({self.shelf.name: self.shelf.tool})
        room = int(min(most, size) - fixed)
        if room < _LEAST_ROOM and recorded is None:
            if (asked := self._gauge.context_tokens) is None:
                return False  # these are estimates, so the model has the last word
            raise ContextOverflowError(
                f"context_tokens={asked} leaves no room to work in: beside the instructions, the "
                f"task, the tools and the reply, about {max(room, 0)} tokens are left. Raise it, "
                "or send less."
            )
        share = max(room // 4, room // 2 - tokens_in(self._turns))
        self._summarise_earlier(share)
        earlier = newest_within(self._earlier, share)
        room -= tokens_in(self._earlier[len(self._earlier) - earlier :])
        turns = tuple(map(tuple, self._turns))
        transcript = Transcript(self._task.text, turns, room, self.shelf.set_aside)
        step = _Compaction(policy, transcript, earlier)
        earlier, room, kept = step.run(f"Make room for model call {self._calls}.").value
        known = [message for turn in turns for message in turn]
        self._turns = [[known[m] if isinstance(m, int) else m for m in turn] for turn in kept]
        dropped = max(0, len(self._earlier) - earlier)
        del self._earlier[:dropped]
        self.shelf.page = min(max(room, _LEAST_KEPT), 20_000)  # about a quarter of the room
        self._left_out |= dropped > 0
        self._after_shortening()
        return True

    def _after_shortening(self) -> None:
        """Offer the tool that reads results again, and repeat what is pinned and has left."""
        if self.shelf:
            self.tools.offer(self.shelf.tool)
        self._pinned = self._pinned_turn(set(map(id, itertools.chain(*self._turns))))
        self._flatten()

    def pins(self) -> dict[object, str]:
        """The texts that must outlast any shortening."""
        return self._pins

    def _pinned_turn(self, but_for: Container[object] = ()) -> Turn:
        texts = [text for key, text in self.pins().items() if key not in but_for]
        return [Message("user", "\n\n".join([PINNED, *texts]))] if texts else []

    def _summarise_earlier(self, tokens: int | None = None) -> bool:
        if is_shorter := self.history.shorten(tokens):
            self._earlier = [*self.history.turns]
        return is_shorter

    def shorten(self) -> bool:
        """Make room after a refusal. The examples go first, and the summary of the chat last."""
        if self._examples:
            del self._examples[: (len(self._examples) + 1) // 2]
        elif self._summarise_earlier():
            pass
        elif len(self._earlier) > 1:
            del self._earlier[: (len(self._earlier) + 1) // 2]
            self._left_out = True
        elif self._shorten_work():
            self._left_out |= self._policy is not None
        elif self._earlier:
            self._earlier, self._left_out = [], True
        else:
            return False
        self._after_shortening()
        return True

    def _shorten_work(self) -> bool:
        """Drop the older half of the turns since the task. With one left, halve its results."""
        if len(self._turns) > 1:
            del self._turns[: len(self._turns) // 2]
            return True
        if self._set_files_aside(self._turns):
            return True
        last = self._turns[0] if self._turns else []
        longest = max((len(m.text) for m in last if self.shelf.number_of(m)), default=0)
        last[:] = [self.shelf.set_aside(m, max(longest // 2, _LEAST_KEPT)) for m in last]
        return longest > 2 * _LEAST_KEPT

    def _files_in(self, turns: list[list[Message]]) -> int:
        """How many attachments their results have."""
        return sum(len(m.attachments) for turn in turns for m in turn if self.shelf.number_of(m))

    def _set_files_aside(self, turns: list[list[Message]]) -> bool:
        """Take the older half of the attachments out of these turns. False if they have none."""
        if not (left := (self._files_in(turns) + 1) // 2):
            return False
        for turn in turns:
            for place, message in enumerate(turn):
                if left > 0 and message.attachments and self.shelf.number_of(message):
                    turn[place] = self.shelf.without_files(message, left)
                    left -= len(message.attachments)
        self._after_shortening()
        return True


class _Compaction(BasePattern):
    """One use of a policy. It is a step of its own, so that a resume reads what it gave.

    Its value lists how many turns from memory stay, the room for the other turns, and those turns.
    """

    def __init__(self, policy: ContextPolicy, transcript: Transcript, earlier: int) -> None:
        super().__init__(name=COMPACTION)
        self._policy, self._transcript, self._earlier = policy, transcript, earlier

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        if current_run().in_chat:
            current_run().history = ()  # the policy is for the turns since the task
        before, room = self._transcript.turns, self._transcript.tokens
        after = _checked(awaited(self._policy(self._transcript)), room) if before else []
        # A message that stays is recorded as its place.
        places = {id(m): place for place, m in enumerate(itertools.chain(*before))}
        kept = [[places.get(id(message), message) for message in turn] for turn in after]
        answer = f"From about {tokens_in(before):,} tokens of turns to {tokens_in(after):,}."
        return PatternResult(answer, value=[self._earlier, room, kept])


def _checked(given: Any, room: int) -> list[Turn]:
    try:
        turns: list[Turn] = [list(turn) for turn in given]
    except TypeError:
        turns = [[given]]
    if not all(isinstance(message, Message) for turn in turns for message in turn):
        rule = "context_policy must give a list of turns, each a list of Messages"
        raise checks.wrong_type(rule, given)
    for turn in turns:
        calls = [call.id for message in turn for call in message.tool_calls]
        if calls != [message.tool_call_id for message in turn if message.role == "tool"]:
            raise ConfigError("context_policy parted a call from its result. Keep or drop both.")
    if (size := tokens_in(turns)) > room:
        raise ConfigError(f"context_policy gave {size} tokens, but there is room for only {room}.")
    return turns


def instructions_now(instructions: Instructions) -> str:
    if isinstance(instructions, str):
        return instructions
    return checks.text("What the instructions function gives", awaited(instructions()))
