"""What is sent to a model and what comes back, in no provider's format."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    _SpecialForm,
    cast,
    runtime_checkable,
)

import attrs

from brain._values.attachment import Attachment
from brain._values.usage import Usage
from brain.errors import ConfigError, WrongTypeError

if TYPE_CHECKING:  # a TypeVar has a default only from Python 3.13
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", covariant=True, default=Any)
    """The type of a result's `value`, for a generic pattern. It is `Any` where none is given."""
else:
    Value = TypeVar("Value", covariant=True)

# `Literal[...]` and `Optional[...]` are special forms to a type checker, and not classes.
OutputType: TypeAlias = type[Value] | UnionType | _SpecialForm | dict[str, Any] | None
"""What `output=` takes: a type for the result's `value`, a JSON schema, or None for text."""

LEAST_TOKENS = 4  # what a message costs beside its text
_ROLES = ("system", "user", "assistant", "tool")


def _attachments(items: Iterable[Attachment]) -> tuple[Attachment, ...]:
    found = (items,) if isinstance(items, Attachment | str) else tuple(items)
    if found and not all(isinstance(each, Attachment) for each in found):
        raise WrongTypeError("A Message's attachments must each be an Attachment(...).")
    return found


def _check_role(_message: object, _field: object, role: str) -> None:
    if role not in _ROLES:
        raise ConfigError(f"A Message's role is user, assistant, system or tool, got {role!r:.40}.")


def _text(text: str) -> str:
    return str.__str__(text) if type(text) is not str and isinstance(text, str) else text


def _tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


def _logprobs(pairs: Iterable[Sequence[Any]] | None) -> tuple[Logprob, ...]:
    return tuple(Logprob(token, float(logprob)) for token, logprob in pairs) if pairs else ()


@attrs.frozen
class ToolCall:
    """A model's request to call a tool.

    `arguments` stays the model's own text where that was not a JSON object.

    >>> ToolCall("add", {"a": 1, "b": 2}).name
    'add'
    """

    name: str
    arguments: dict[str, Any] | str = attrs.Factory(dict)
    id: str = ""


@attrs.frozen
class Message:
    """One turn of a conversation, by `"system"`, `"user"`, `"assistant"` or `"tool"`.

    A tool message answers the call named by `tool_call_id`. `echo` holds what a provider wants
    back unchanged, such as signed reasoning: JSON data under that provider's name. A user's or a
    tool's message may have `attachments`.

    >>> Message("user", "Hello").text
    'Hello'
    """

    role: str = attrs.field(validator=_check_role)
    text: str = attrs.field(default="", converter=_text)
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_tuple)
    tool_call_id: str | None = None
    is_error: bool = False
    echo: dict[str, Any] | None = attrs.field(default=None, repr=False)
    attachments: tuple[Attachment, ...] = attrs.field(default=(), converter=_attachments)
    # It comes from a `Conversation`, which keeps it, so that no run's store needs to.
    _remembered: bool = attrs.field(default=False, init=False, eq=False, repr=False)

    def estimated_tokens(self) -> int:
        """Its size, at four bytes a token and 1,000 tokens an attachment."""
        text = self.text
        for call in self.tool_calls:
            text += f"{call.name}{call.arguments}"
        size = len(text.encode("utf-8", "replace")) // 4
        return LEAST_TOKENS + size + 1000 * len(self.attachments)

    def _from_memory(self) -> Message:
        """Mark this very message, which must be a new one, as kept by a `Conversation`."""
        object.__setattr__(self, "_remembered", True)
        return self


def as_message(given: Any, where: str) -> Message:
    """A `Message`, or a dict in OpenAI's form, with any tool calls. `where` is for an error."""
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping):
        raise WrongTypeError(
            f'A message in {where} is a Message("user", text), or a dict of role and content, '
            f"got {type(given).__name__}."
        )
    if (role := given.get("role", "user")) not in _ROLES:
        raise ConfigError(
            f"A role in {where} is user, assistant, system or tool, got {role!r:.40}."
        )
    if given.get("function_call"):
        raise ConfigError(f"A message in {where} has a function_call. Give it as tool_calls.")
    calls = [_as_call(call, where) for call in given.get("tool_calls") or ()]
    text, answered = given.get("content", given.get("text")), given.get("tool_call_id")
    if not isinstance(text, str) and not (calls and text is None):
        got = "a list of parts" if isinstance(text, list | tuple) else type(text).__name__
        raise WrongTypeError(
            f"A message's content in {where} must be text, got {got}. For a file, "
            'write Message("user", text, attachments=[Attachment(path)]).'
        )
    if role == "tool" and not answered:
        raise ConfigError(f"A tool's message in {where} needs the tool_call_id that it answers.")
    files, failed = given.get("attachments") or (), bool(given.get("is_error"))
    return Message(role, text or "", calls, answered, failed, given.get("echo"), files)


def _as_call(given: Any, where: str) -> ToolCall:
    if isinstance(given, ToolCall):
        return given
    named = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(named, Mapping) and named.get("name") and given.get("id")):
        raise WrongTypeError(
            f"A tool call in {where} is a ToolCall, or "
            '{"id": ..., "function": {"name": ..., "arguments": ...}}.'
        )
    arguments: Any = named.get("arguments", named.get("args")) or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # then it stays as it is
        arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    return ToolCall(named["name"], arguments, given["id"])


@attrs.frozen
class ToolSpec:
    """A tool as a model sees it. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]


@attrs.frozen
class Request:
    """One call of a model.

    Attributes:
        messages: The conversation so far.
        tools: The tools on offer.
        output: The JSON schema, of an object, that the reply's text must fit.
        must_answer: The model may not call a tool now. `tools` is still given, because some
            providers reject a history that names tools they were not told of.
        on_token: Set when someone is watching. A model that streams calls it with each piece.
        on_reasoning: As `on_token`, for the pieces of its reasoning.
    """

    messages: tuple[Message, ...] = attrs.field(converter=_tuple)
    tools: tuple[ToolSpec, ...] = attrs.field(default=(), converter=_tuple)
    output: dict[str, Any] | None = None
    must_answer: bool = False
    on_token: Callable[[str], None] | None = attrs.field(default=None, eq=False, repr=False)
    on_reasoning: Callable[[str], None] | None = attrs.field(
        default=None, kw_only=True, eq=False, repr=False
    )


def prompt_tokens(request: Request) -> int:
    """An estimate of a request's size, with its tools and its output schema."""
    described = len(f"{request.tools or ''}{request.output or ''}") // 4
    return described + sum(message.estimated_tokens() for message in request.messages)


@attrs.frozen(repr=False)
class Reply(Generic[Value]):
    """A model's answer to one request.

    Attributes:
        text: What it said, without its reasoning.
        tool_calls: The tools that it wants called.
        usage: Tokens and dollars. The run itself counts the call.
        cut_off: It hit the token limit before its end.
        echo: What the provider wants back with this turn; see `Message`.
        value: The typed answer. `ask_model` fills it in, where `output=` was given.
        reasoning: What it thought before it answered, as far as the provider shows that.
        logprobs: Each token that it wrote, as `(token, logprob)`, with `logprobs=True`.
        confidence: From 0 to 1, or None without `logprobs`: the probability of the answer's first
            token. In JSON each value has a first token, and the least likely one counts.
        sources: The web pages that it cites, as dicts with `id`, `text`, `source` (the URL),
            `score` and `metadata` (`url` and `title`).
        model: The name of the model that answered, where that is known.
        saved_input_tokens: For a reply from the Runner's cache, whose `usage` is nothing: how many
            tokens its prompt had.

    >>> Reply("Paris").message.role
    'assistant'
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_tuple)
    usage: Usage = attrs.field(default=Usage(usd=None), kw_only=True)
    cut_off: bool = attrs.field(default=False, kw_only=True)
    echo: dict[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    value: Value = attrs.field(default=cast(Any, None), kw_only=True)
    reasoning: str = attrs.field(default="", kw_only=True)
    logprobs: tuple[Logprob, ...] = attrs.field(default=(), kw_only=True, converter=_logprobs)
    confidence: float | None = attrs.field(default=None, kw_only=True)
    sources: tuple[dict[str, Any], ...] = attrs.field(default=(), kw_only=True, converter=_tuple)
    model: str = attrs.field(default="", kw_only=True, eq=False)
    saved_input_tokens: int = attrs.field(default=0, kw_only=True, eq=False)

    def __attrs_post_init__(self) -> None:
        if self.logprobs and self.confidence is None:
            object.__setattr__(self, "confidence", confidence_in(self.text, self.logprobs))

    def __repr__(self) -> str:
        names = ["text", "tool_calls", "usage", "cut_off", "value"]
        optional = ("reasoning", "confidence", "sources", "model")
        names += [name for name in optional if getattr(self, name) not in ("", None, ())]
        return f"Reply({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @property
    def message(self) -> Message:
        """This reply as the next turn of the conversation."""
        return Message("assistant", self.text, self.tool_calls, echo=self.echo)


# What a reply may have beside its text, calls and usage. Stores and recordings keep those it has.
_OPTIONAL_PARTS = (
    *("cut_off", "echo", "reasoning", "logprobs", "confidence"),
    *("sources", "model", "saved_input_tokens"),
)


def optional_parts(reply: Reply) -> dict[str, Any]:
    """The optional parts that a reply has, as JSON data."""
    parts = {name: getattr(reply, name) for name in _OPTIONAL_PARTS}
    parts |= {"logprobs": list(map(list, reply.logprobs)), "sources": list(reply.sources)}
    return {name: part for name, part in parts.items() if part or type(part) is float}


def parts_in(data: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a `Reply` in what `optional_parts` gave."""
    return {name: data[name] for name in _OPTIONAL_PARTS if name in data}


@runtime_checkable
class Model(Protocol):
    """Anything with `complete`. Subclassing is optional, and so is a `name` for the trace."""

    def complete(self, request: Request) -> Reply:
        """Answer one request, or raise. Many threads may call this at once."""
        ...


ModelLike = Model | str | Sequence[Model | str]
"""A model, its name, or a list of them to try in order."""


class History:
    """A conversation that shares its start with an earlier one.

    An agent sends all its turns again in each call. Kept whole, those requests would grow with
    the square of the conversation, in memory and in a store.
    """

    def __init__(self, base: History | None, added: tuple[Message, ...]) -> None:
        self.base, self.added = base, added

    def messages(self) -> list[Message]:
        parts = []
        link: History | None = self
        while link is not None:
            parts.append(link.added)
            link = link.base
        return [message for part in reversed(parts) for message in part]


# A JSON string, with its colon if it is a key, or else a number, true, false or null.
_JSON_PART = r'"(?:[^"\\]|\\.)*"(?P<key>\s*:)?|[-\w][\w.+-]*'


class Logprob(NamedTuple):
    """A token that a model wrote, and the natural logarithm of its probability."""

    token: str
    logprob: float


def confidence_in(answer: str, logprobs: Sequence[Logprob]) -> float | None:
    """The probability of the answer's first token. In JSON, that of the least sure value's first.

    Later tokens mostly follow from the first. Keys and punctuation are left out because a schema
    forces them, and a server reports how likely they were without it.
    """
    written, answer = "".join(token for token, _ in logprobs), answer.strip()
    if not answer or not written.strip():
        return None
    start = written.rfind(answer)  # reasoning may come before it
    if start < 0:
        start = len(written) - len(written.rpartition("</think>")[2].lstrip())
    places = [start]
    if answer[0] + answer[-1] in ("{}", "[]"):
        parts = re.compile(_JSON_PART).finditer(written, start)
        places = [part.start() + part[0].startswith('"') for part in parts if not part["key"]]
    ends = list(itertools.accumulate(len(token) for token, _ in logprobs))
    firsts = [logprobs[bisect.bisect(ends, place)].logprob for place in places if place < ends[-1]]
    return math.exp(min(0.0, *firsts)) if firsts else None
