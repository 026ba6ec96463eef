"""`brain doctor`: a few small calls that show what works with a model."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any, Literal

import attrs
import click

from brain._values.usage import Usage
from brain.cli._terminal import show
from brain.errors import (
    AuthError,
    ConfigError,
    CutOffError,
    OutputError,
    QuotaError,
    RateLimitError,
    ServerError,
)
from brain.memory import Conversation
from brain.models._choice import as_model, default_name
from brain.patterns import Agent, Attachment, Budget, PatternResult, ReActAgent, Runner, ask_model

_LIMITS = Budget(model_calls=4, seconds=180)  # for each run
_RED_SQUARE = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAAA1BMVEX/AAAZ4gk3AAAAD0lEQVR42mNgGAWjgHwA"
    "AAJAAAHgTR1EAAAAAElFTkSuQmCC"
)
_FIXES: dict[type, str] = {
    AuthError: "Check the key, and that it may use this model.",
    QuotaError: "Add credit to the account.",
    RateLimitError: "Wait a minute, and try again.",
    ServerError: "Check the base URL, and that the server is up.",
    CutOffError: "Raise max_tokens, or use a model that keeps to the point.",
}
_TOOLS_DROPPED = (
    "The server drops the tools: it counts as many prompt tokens without them. Use a chat template "
    "that has tools. For llama-server, pass --jinja and --chat-template-file."
)

# What a check returns: the result of its last run, and whether the model did what was asked.
Finding = tuple[PatternResult, bool]


class _Session:
    """Runs patterns on the model, and adds up what they cost."""

    def __init__(self, model: Any) -> None:
        self.model, self.usage = model, Usage()

    def run(self, pattern: Any, task: Any, on_event: Any = None) -> PatternResult:
        result = Runner(pattern, model=self.model, budget=_LIMITS, on_event=on_event).run(task)
        self.usage += result.usage
        return result


@attrs.frozen
class _Capital:
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


def _reply(session: _Session) -> Finding:
    result = session.run(Agent(), "What is the capital of France? Answer in one word.")
    return result, bool(result.answer.strip())


def _stream(session: _Session) -> Finding:
    events: list[Any] = []
    result = session.run(Agent(), "Count from one to ten, in words.", events.append)
    return result, sum(event.kind == "token" for event in events) > 1


def weather(city: str) -> str:
    """The weather in a city."""
    return "17 degrees"


def _tool_loop(session: _Session) -> Finding:
    result = session.run(ReActAgent([weather], max_steps=3), "What is the weather in Oslo?")
    return result, result.usage.tool_calls > 0 and "17" in result.answer


def _drops_tools(session: _Session) -> bool:
    """Whether the server keeps tools from the model: then a prompt is no longer with them."""

    def size(tools: list[Any]) -> int:
        result = session.run(
            lambda task: ask_model(task, tools=tools, lenient=True).text, "Say OK."
        )
        return result.usage.input_tokens if result.ok else 0

    return 0 < size([]) == size([weather])


def _typed_output(session: _Session) -> Finding:
    result = session.run(Agent(output=_Capital), "Give the capital of France, and its continent.")
    return result, result.ok


def _image(session: _Session) -> Finding:
    image = Attachment(base64.b64decode(_RED_SQUARE), name="square.png")
    result = session.run(Agent(), ["What colour is this image? Answer in one word.", image])
    return result, "red" in result.answer.lower()


def _second_turn(session: _Session) -> Finding:
    agent = Agent(memory=Conversation())
    result = session.run(agent, "My cat is called Biscuit. Say OK.")
    if result.ok:
        result = session.run(agent, "What is my cat called?")
    return result, "biscuit" in result.answer.lower()


# Each check, with the advice to give if it fails and `_FIXES` has none for its error.
_CHECKS: dict[str, tuple[Callable[[_Session], Finding], str]] = {
    "reply": (_reply, "Check the model's name, and the base URL."),
    "stream": (_stream, "Check that the server streams, and that no proxy holds its reply back."),
    "tool loop": (_tool_loop, "Use a model trained for tools. Start llama-server with --jinja."),
    "typed output": (_typed_output, "Use a larger model, or a server that enforces JSON schemas."),
    "image": (_image, "To send images, use a model that sees."),
    "second turn": (_second_turn, "Use a larger model, or check the server's chat template."),
}


@click.command(short_help="Try what works with a model.")
@click.argument("model", required=False)
def doctor(model: str | None) -> None:
    """Try a reply, a stream, a tool loop, typed output, an image and a second turn on MODEL.

    It makes about eight small calls, which a provider bills. MODEL is by default BRAIN_MODEL, or
    else the embedded model. The exit status is 0 if all works but perhaps images, 1 if something
    else does not, and 2 for a wrong set-up, such as a bad key or an empty account.

    If the first call fails, no more are made. If the model calls no tool, two more calls show
    whether the server drops the tools, as llama-server does with a chat template that has none.
    """
    session = _Session(as_model(model))
    show(f"Model: {model or default_name() or 'local'}")
    status = 0
    for name, (check, fix) in _CHECKS.items():
        result, is_right = check(session)
        if result.ok and is_right:
            show(f"{name:<14}ok")
            continue
        error, is_optional = result.exception, check is _image
        problem = result.error or f"The answer was {result.answer[:200]!r}."
        show(f"{name:<14}{'no' if is_optional else 'FAILED':<8}{problem}")
        if check is _tool_loop and result.ok and not result.usage.tool_calls:
            fix = _TOOLS_DROPPED if _drops_tools(session) else fix
        if not isinstance(error, ConfigError):  # a ConfigError's message already says what to do
            show(f"{'':<14}{'fix':<8}{fix if is_optional else _FIXES.get(type(error), fix)}")
        if not is_optional:
            status = 2 if isinstance(error, ConfigError | AuthError | QuotaError) else 1
        if check is _reply and not result.ok and not isinstance(error, OutputError):
            show("The rest was not tried.")
            break
    show(f"Usage: {session.usage}")
    raise click.exceptions.Exit(status)
