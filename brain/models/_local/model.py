"""The model behind the name `"local"`."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from brain._runtime.frame import Run, current_frame
from brain._values import checks
from brain._values.messages import Message, Reply, Request
from brain.errors import ContextOverflowError
from brain.models._chat_format import ChatReader, chat_messages, chat_tools
from brain.models._failures import Failure
from brain.models._local import engine, tool_prompt, weights
from brain.models._wire import Json

_FIRST_TEMPERATURE, _REPEAT_TEMPERATURE = 0.2, 0.8
_ASKED: weakref.WeakKeyDictionary[Run, Counter[int]] = weakref.WeakKeyDictionary()
_COUNTING = threading.Lock()


class Local:
    """A model that runs inside this process. It needs the `local` extra.

    The weights are downloaded and loaded on the first call, once per process.

    Args:
        name: A Hugging Face repository (`"owner/repo"`, or `"owner/repo:Q8_0"` to pick a file),
            a GGUF file, or a folder. By default, a small model that calls tools.
        temperature: By default a prompt's first answer in a run is close to the likeliest one,
            and asking it again in that run samples more freely.
        seed: Makes runs repeatable. Repeats of a prompt within a run still differ.
        max_tokens: The longest reply.
        context_size: The most tokens in a prompt and its reply together.
        threads: By default `BRAIN_LOCAL_THREADS`, or else one per core.

    >>> Local("HuggingFaceTB/SmolLM2-360M-Instruct", seed=1).name
    'HuggingFaceTB/SmolLM2-360M-Instruct'
    """

    provider = "local"
    priced = True

    def __init__(
        self,
        name: str | os.PathLike[str] | None = None,
        *,
        temperature: float | None = None,
        seed: int | None = None,
        max_tokens: int = 1024,
        context_size: int = 8192,
        threads: int | None = None,
    ) -> None:
        if name is not None:
            name = checks.text("name", os.fspath(name) if isinstance(name, os.PathLike) else name)
            weights.check_name(name)
        if threads is None and os.environ.get("BRAIN_LOCAL_THREADS", "").isdecimal():
            threads = int(os.environ["BRAIN_LOCAL_THREADS"]) or None
        self.name = name or "local"
        self.temperature = temperature and checks.amount("temperature", temperature)
        self.seed = None if seed is None else checks.whole_number("seed", seed, least=0)
        self.max_tokens = checks.whole_number("max_tokens", max_tokens)
        self._setup = engine.Setup(
            name,
            checks.whole_number("context_size", context_size),
            None if threads is None else checks.whole_number("threads", threads),
        )

    def __repr__(self) -> str:
        return f"Local({self._setup.source!r})" if self._setup.source else "Local()"

    def complete(self, request: Request) -> Reply:
        """Answer one request. Calls from several threads take turns."""
        checks.import_extra("xllamacpp", "local")
        settings = self._sampling(request)
        messages, output, on_token = request.messages, request.output, request.on_token
        if not request.tools and not any(message.tool_calls for message in messages):
            return self._generate(messages, settings, output, on_token)
        if not engine.calls_tools(self._setup):
            return self._through_schema(request, settings)
        if request.tools:
            settings["tools"] = chat_tools(request.tools)
            settings["tool_choice"] = "none" if request.must_answer else "auto"
        return self._generate(messages, settings, output, on_token)

    def _through_schema(self, request: Request, settings: Json) -> Reply:
        """Choose a call or none, and only then answer: so the answer is free text, and streams."""
        messages, choice = request.messages, Reply(usage=attrs.evolve(Reply().usage, usd=0.0))
        if request.tools and not request.must_answer:
            prompt = tool_prompt.choosing(messages, request.tools)
            choice = self._generate(prompt, settings, tool_prompt.choice_schema(request.tools))
            call = tool_prompt.chosen_call(choice.text, messages)
            if call or choice.cut_off:
                return attrs.evolve(choice, text="", tool_calls=[call] if call else ())
        prompt = tool_prompt.answering(messages)
        answer = self._generate(prompt, settings, request.output, request.on_token)
        return attrs.evolve(answer, usage=choice.usage + answer.usage)

    def _sampling(self, request: Request) -> Json:
        repeats = _count(hash((self._setup, *((m.role, m.text) for m in request.messages))))
        usual = _REPEAT_TEMPERATURE if repeats else _FIRST_TEMPERATURE
        return {
            "temperature": usual if self.temperature is None else self.temperature,
            "seed": -1 if self.seed is None else (self.seed + repeats * 1_000_003) % 2**31,
            "max_tokens": self.max_tokens,
        }

    def _generate(
        self,
        messages: Sequence[Message],
        settings: Json,
        schema: Json | None,
        on_token: Callable[[str], None] | None = None,
    ) -> Reply:
        body = {**settings, "messages": chat_messages(messages, self.provider)}
        if schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        reader = ChatReader(self.provider, on_token)
        try:
            engine.generate(self._setup, body, reader.read_event)
            reply = reader.result()
        except Failure as failure:
            if isinstance(failure.error, ContextOverflowError):
                raise ContextOverflowError(
                    f"The prompt is too long for the embedded model: {failure.error}. "
                    "Send less, or use Local(context_size=...) if the model allows more."
                ) from None
            raise failure.error from None
        return attrs.evolve(reply, usage=attrs.evolve(reply.usage, usd=0.0))


def _count(prompt: int) -> int:
    """How often the current run has sent this prompt before."""
    frame = current_frame()
    if frame is None:
        return 0
    with _COUNTING:
        asked = _ASKED.setdefault(frame.run, Counter())
        asked[prompt] += 1
        return asked[prompt] - 1
