"""A model for tests, and a way to put it in the place of every other."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from brain._values.checks import is_model, wrong_type
from brain._values.messages import Message, ModelLike, Reply, Request, ToolCall
from brain._values.recipe import Remembered
from brain._values.usage import Usage
from brain.errors import ModelError
from brain.models._choice import StandIn, as_model, standing_in

__all__ = ["ScriptedModel", "ToolCall", "override"]

M = TypeVar("M", bound=ModelLike)

_LOCK = threading.Lock()  # not on the object, which must pickle


class Sent(list[Message]):
    """The messages of one call, with its `tools` and `output` schema."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.messages)
        self.messages, self.tools, self.output = request.messages, request.tools, request.output


class ScriptedModel(Remembered):
    """Gives the replies that it was handed, and keeps what it was sent. A word counts as a token.

    Args:
        replies: A list of replies, or a function of the messages that gives one. A reply is a
            text, a `ToolCall`, a list of those, a whole `Reply`, or an exception to raise.
            Running out of replies is a `ModelError`.
        usd: The price of each call. By default it is unknown.
        name: Its name in traces. A cache knows it by this and not by its replies, so
            `ScriptedModel([])` can show that a run made no call.

    Attributes:
        calls: For each call, the list of its messages, which also has `.tools` and `.output`.

    >>> from brain.patterns import Agent
    >>> model = ScriptedModel(["Paris"])
    >>> Agent(model=model).run("Capital of France?").answer
    'Paris'
    >>> model.calls[0][-1].text
    'Capital of France?'
    """

    def __init__(
        self,
        replies: Iterable[Any] | Callable[[list[Message]], Any],
        *,
        usd: float | None = None,
        name: str = "scripted",
    ) -> None:
        if isinstance(replies, str) or not (callable(replies) or isinstance(replies, Iterable)):
            raise wrong_type("replies must be a list or a function", replies)
        self.replies = replies if callable(replies) else list(replies)
        self.usd = usd
        self.name = name
        self.calls: list[Sent] = []

    @property
    def priced(self) -> bool:
        return self.usd is not None

    def usd_for(self, usage: Usage) -> float | None:
        return self.usd

    def complete(self, request: Request) -> Reply:
        """Give the next reply. Running out of them is a `ModelError`."""
        with _LOCK:
            number = len(self.calls)
            self.calls.append(Sent(request))
        if callable(self.replies):
            given = self.replies(list(request.messages))
        elif number < len(self.replies):
            given = self.replies[number]
        else:
            raise ModelError(
                f"ScriptedModel ran out of replies: it has {len(self.replies)}, and this is call "
                f"{number + 1}. Add one, or pass a function of the messages."
            )
        if isinstance(given, BaseException):
            raise given
        reply = given if isinstance(given, Reply) else self._reply(given, request)
        if request.on_reasoning is not None and reply.reasoning:
            request.on_reasoning(reply.reasoning)
        if request.on_token is not None:
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                request.on_token(word)
        return reply

    def _reply(self, given: Any, request: Request) -> Reply:
        parts = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(part, str | ToolCall) for part in parts):
            raise wrong_type("A scripted reply is text, a ToolCall or a list of them", given)
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [part for part in parts if isinstance(part, ToolCall)]
        usage = Usage(
            input_tokens=sum(message.text.count(" ") + 1 for message in request.messages),
            output_tokens=len(text.split()) + len(calls),
            usd=self.usd,
        )
        return Reply(text, calls, usage=usage)


@contextlib.contextmanager
def override(model: M) -> Iterator[M]:
    """Within this block, `model` serves every call, also those that name another.

    It holds in all threads of this process, and the block that began last wins, also over
    `brain_replay`. Caches and stored batches keep each block's replies apart from all others.

    >>> from brain.patterns import Agent
    >>> with override(ScriptedModel(["Paris"])):
    ...     Agent(model="openai:gpt-6.1-terra").run("Capital of France?").answer
    'Paris'
    """
    if not is_model(model):
        raise wrong_type("override() takes a model", model, 'Give one, as ScriptedModel(["Hi"]).')
    chosen = as_model(model)
    with standing_in(StandIn(lambda asked: chosen, f"override-{os.urandom(6).hex()}-")):
        yield model
