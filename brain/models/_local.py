"""The embedded model, `"local"`: llama.cpp inside this process.

This module writes its requests. `_local_engine` runs them, and `_local_weights` finds the model's
files.
"""

from __future__ import annotations

import io
import json
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from brain._runtime.frame import Run, current_frame
from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.messages import Message, Reply, Request, ToolCall, ToolSpec
from brain._values.recipe import Remembered
from brain._values.shape import inlined
from brain._values.usage import Usage
from brain.errors import ConfigError, ContextOverflowError
from brain.models import _local_engine as engine
from brain.models import _local_weights as weights
from brain.models._failures import Failure
from brain.models._hosted import check_reasoning
from brain.models._openai_chat import ChatReader, chat_messages, chat_tools
from brain.models._schemas import has_descriptions, in_words
from brain.models._wire import (
    Json,
    by_url_refused,
    cannot_take,
    kind_of,
    may_call,
    read_arguments,
    with_instruction,
)

_FIRST_TEMPERATURE, _REPEAT_TEMPERATURE = 0.2, 0.8
# Without a system message, SmolLM2's template adds one under which it often refuses to answer.
_SYSTEM = Message("system", "You are a helpful assistant. Answer directly.")
_UNWATCHED = Request(())  # it has no callbacks, so nothing is streamed
_ASKED: weakref.WeakKeyDictionary[Run, Counter[int]] = weakref.WeakKeyDictionary()
_COUNTING = threading.Lock()


class Local(Remembered):
    """A model that runs inside this process. It needs the `local` extra.

    **Weights** are downloaded on the first call, into Hugging Face's cache. Safetensors of SmolLM2
    and SmolVLM are converted once to 8-bit GGUF, into `BRAIN_CACHE_DIR` or else `brain` in your
    user cache folder. Other families need a GGUF file. One copy is loaded for each file, context
    size and thread count, and stays until the process ends. Models with a `seed` share a separate
    copy, so using both kinds takes memory for two.

    **Threads.** Any number may call it, and up to eight calls are generated together. Calls start
    in order, and each may use the whole `context_size`. The next one waits:

    - until its prompt and `max_tokens` fit beside those of the running calls, in `context_size`
      plus 2,048 tokens. So a lower `max_tokens` lets more run at once;
    - while another call's prompt is being read, or another loaded copy is at work;
    - for a while, for a running call whose prompt has the same long start, in order to reuse that;
    - until it is alone, if it has a `seed` or an attachment.

    Ctrl-C, a deadline or a cancellation returns at once, and the engine stops after its batch.

    **Processes.** The engine listens on a random loopback port, which is locked with a random key.
    A forked child loads its own copy. Except on Linux with glibc, end such a child with `os._exit`,
    as `multiprocessing` does, or the engine may keep it from exiting.

    **Prompts.** One with no system message is given a short, neutral one. A chat template's own
    markers in it, such as `<|im_end|>`, are read as markers. If the template has no tools, the
    model makes one call a turn, and choosing the same call twice running counts as choosing none.

    **Images** need a projector: a file `mmproj*.gguf` in the model's repository, or beside it on
    disk. Of several, the closest in name is loaded, at the first attachment. An image is turned
    upright and put on white, and of an animation only the first frame is seen. A PDF, a URL, or a
    file that the model has no projector for is a `ModelError`.

    Args:
        name: A Hugging Face repository (`"owner/repo"`, or `"owner/repo:Q8_0"` to pick a file),
            a GGUF file, or a folder. By default, a small model that calls tools. One that has a
            projector, such as `"HuggingFaceTB/SmolVLM-256M-Instruct"`, takes images.
        temperature: By default 0.2 for a prompt's first answer in a run, and 0.8 when that run asks
            it again, as a vote or a retry does.
        seed: Makes runs repeatable on one machine. Repeats of a prompt within a run still differ.
            Without it, calls that run together change each other's rounding, and so their replies,
            even at `temperature=0`.
        max_tokens: The longest reply. One that reaches it, or the end of the context, is `cut_off`.
        context_size: The most tokens in a prompt and its reply together. A longer prompt is a
            `ContextOverflowError`.
        threads: By default `BRAIN_LOCAL_THREADS`, or else one per core. They wait for each other,
            so on a busy machine fewer are much faster.
        reasoning: `"none"`, `"low"`, `"medium"` or `"high"`, for a model whose template thinks.
        prompt_cache: Reuse the work on the start of a prompt that was sent before.
        logprobs: Give each reply its `logprobs` and `confidence`. If the template handles tools,
            the final answer is then written twice, since the engine has no logprobs beside tools.
        web_search: Must be false: there is no provider to search.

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
        reasoning: str | None = None,
        prompt_cache: bool = True,
        logprobs: bool = False,
        web_search: bool = False,
    ) -> None:
        if web_search:
            raise ConfigError(
                "The embedded model cannot search the web. Leave web_search out, and give a "
                "ReActAgent a search tool."
            )
        check_reasoning(reasoning)
        if name is not None:
            name = checks.text("name", os.fspath(name) if isinstance(name, os.PathLike) else name)
            weights.check_name(name)
        if threads is None and os.environ.get("BRAIN_LOCAL_THREADS", "").isdecimal():
            threads = int(os.environ["BRAIN_LOCAL_THREADS"]) or None
        self.name = name or "local"
        self.temperature = temperature and checks.amount("temperature", temperature)
        self.seed = None if seed is None else checks.whole_number("seed", seed, least=0)
        self.max_tokens = checks.whole_number("max_tokens", max_tokens)
        self.reasoning, self.prompt_cache, self.logprobs = reasoning, prompt_cache, logprobs
        self._setup = engine.Setup(
            name,
            checks.whole_number("context_size", context_size),
            checks.optional_cap("threads", threads),
        )

    def __repr__(self) -> str:
        return f"Local({self._setup.source!r})" if self._setup.source else "Local()"

    @property
    def context_window(self) -> int:
        """The most tokens that a prompt and its reply may have: `context_size`."""
        return self._setup.context_size

    @property
    def _to_load(self) -> engine.Setup:
        return self._setup if self.seed is None else engine.SeededSetup(*attrs.astuple(self._setup))

    def usd_for(self, usage: Usage) -> float:
        return 0.0

    def complete(self, request: Request) -> Reply:
        """Answer one request. Calls from several threads are served together where they fit."""
        checks.import_extra("xllamacpp", "local")
        settings = self._sampling(request)
        messages = [_with_readable_attachments(each, self._to_load) for each in request.messages]
        request = attrs.evolve(request, messages=messages)
        if not request.tools and not any(message.tool_calls for message in messages):
            return self._answer(messages, settings, request)
        spent = Usage()
        if may_call(request):
            choice, is_final = self._choose(request, settings)
            if is_final:
                return choice
            spent = choice.usage
        answer = self._answer(_prompt_to_answer(messages), settings, request)
        return attrs.evolve(answer, usage=spent + answer.usage)

    def _answer(self, messages: Sequence[Message], settings: Json, request: Request) -> Reply:
        # The engine holds the model to a schema without showing it, which loses the descriptions.
        if request.output is not None and has_descriptions(request.output):
            messages = with_instruction(messages, in_words(request.output))
        if not any(message.role == "system" for message in messages):
            messages = [_SYSTEM, *messages]
        if self.logprobs:
            settings = settings | {"logprobs": True, "top_logprobs": 1}
        return self._generate(messages, settings, request.output, request)

    def _choose(self, request: Request, settings: Json) -> tuple[Reply, bool]:
        """Let the model call a tool. The flag says whether this reply is the one to return.

        It is false if the model called nothing, and its answer must be asked for separately.
        """
        if engine.abilities(self._to_load).tools:
            # A schema would rule out calls, and the engine streams no logprobs beside tools. So an
            # answer that needs either is written again without the tools.
            again = request.output is not None or self.logprobs
            tools = {"tools": chat_tools(request.tools)}
            watcher = attrs.evolve(request, on_token=None) if again else request
            reply = self._generate(request.messages, settings | tools, None, watcher)
            return reply, bool(reply.tool_calls) or reply.cut_off or not again
        prompt = _prompt_to_choose(request.messages, request.tools)
        reply = self._generate(prompt, settings, _choice_schema(request.tools))
        call = None if reply.cut_off else _chosen_call(reply.text, request.messages)
        reply = attrs.evolve(reply, text="", tool_calls=[call] if call else ())
        return reply, bool(call) or reply.cut_off

    def _sampling(self, request: Request) -> Json:
        prompt = ((m.role, m.text, m.attachments) for m in request.messages)
        repeats = _count_repeat(hash((self._setup, *prompt)))
        usual = _REPEAT_TEMPERATURE if repeats else _FIRST_TEMPERATURE
        settings: Json = {
            "temperature": usual if self.temperature is None else self.temperature,
            "seed": -1 if self.seed is None else (self.seed + repeats * 1_000_003) % 2**31,
            "max_tokens": self.max_tokens,
            "cache_prompt": bool(self.prompt_cache),
        }
        if self.reasoning is not None:  # a template reads one or the other, or neither
            settings["chat_template_kwargs"] = {
                "enable_thinking": self.reasoning != "none",
                "reasoning_effort": self.reasoning,
            }
        return settings

    def _generate(
        self,
        messages: Sequence[Message],
        settings: Json,
        schema: Json | None,
        watcher: Request = _UNWATCHED,
    ) -> Reply:
        """One request to the engine. Tokens go to the callbacks of `watcher`."""
        body = dict(settings)
        if schema is not None:
            closed = {"schema": _without_extras(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": closed}
        body["messages"] = chat_messages(messages, self.provider, self.name)
        reader = ChatReader(self.provider, watcher.on_token)
        reader.text.on_reasoning = watcher.on_reasoning
        try:
            engine.generate(self._to_load, body, reader.read_event)
            reply = reader.result()
        except Failure as failure:
            if isinstance(failure.error, ContextOverflowError):
                raise ContextOverflowError(
                    f"The prompt is too long for the embedded model: {failure.error}. "
                    "Send less, or use Local(context_size=...) if the model allows more."
                ) from None
            raise failure.error from None
        return attrs.evolve(reply, usage=attrs.evolve(reply.usage, usd=0.0))


def _count_repeat(prompt: int) -> int:
    """Count this prompt, and return how often the current run has sent it before."""
    if (frame := current_frame()) is None:
        return 0
    with _COUNTING:
        asked = _ASKED.setdefault(frame.run, Counter())
        asked[prompt] += 1
        return asked[prompt] - 1


def _with_readable_attachments(message: Message, setup: engine.Setup) -> Message:
    """The message, with each attachment in a form that the engine reads rightly."""
    return attrs.evolve(message, attachments=[_readable(a, setup) for a in message.attachments])


def _readable(attachment: Attachment, setup: engine.Setup) -> Attachment:
    who, kind = "The embedded model", kind_of(attachment)
    if kind == "pdf":
        fix = "Attach its pages as images, or put its text in the task."
        raise cannot_take(who, attachment, "PDF", fix)
    if attachment.data is None:  # the engine would fetch it
        raise by_url_refused(who, attachment)
    abilities = engine.abilities(setup, with_projector=True)
    if kind == "audio" and not abilities.audio:
        fix = "Name a GGUF model that has one (mmproj*.gguf), or put a transcript in the task."
        raise cannot_take(who, attachment, "audio without a projector for it", fix)
    if kind == "image" and not abilities.images:
        fix = f'Use a model that sees, such as "local:{weights.VISION}", '
        fix += "or put this model's mmproj*.gguf file beside it."
        raise cannot_take(who, attachment, "image without a projector", fix)
    return _as_displayed(attachment, attachment.data) if kind == "image" else attachment


def _as_displayed(attachment: Attachment, data: bytes) -> Attachment:
    """The image as a viewer shows it: upright, on white, and as PNG or JPEG.

    The engine reads no WebP, and ignores transparency and EXIF orientation.
    """
    from PIL import ExifTags, Image, ImageOps

    with Image.open(io.BytesIO(data)) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if image.format in ("PNG", "JPEG") and is_upright and not image.has_transparency_data:
            return attachment
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    on_white.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
    return Attachment._stored(file.getvalue(), "image/png", attachment.name)


# Tool calls for a model whose chat template has none.
#
# The model first chooses a call or none, as JSON, and is then asked for its answer. These are two
# prompts, because a small model that sees calls in its conversation makes nothing but calls.

_CHOOSE = (
    "Pick the function that serves the request, and call it in JSON. "
    'If no function fits, pick "none".'
)
_GO_ON = 'If that serves the request, pick "none".'
_ANSWER = "Answer from this result: {request}"
_REPAIR = "That reply could not be used."  # how an agent begins to ask for a better one

# Without these, the smallest models often pick none, or a function that does not fit.
_EXAMPLES = (
    """\
Functions:
- translate(text: string, language: string): Translate a text.
- stock_price(ticker: string): The price of a share.

Request: How much is AAPL trading at?""",
    '{"name": "stock_price", "arguments": {"ticker": "AAPL"}}',
    f'stock_price(ticker="AAPL") returned: 212.4\n\n{_GO_ON}',
    '{"name": "none"}',
    "Request: Good morning!",
    '{"name": "none"}',
    """\
Functions:
- play_song(title: string): Play music.
- translate(text: string, language: string): Translate a text.
- book_table(guests: integer): Reserve a table.

Request: How do you say 'cat' in French?""",
    '{"name": "translate", "arguments": {"text": "cat", "language": "French"}}',
)


def _prompt_to_choose(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
    """The prompt for the next call."""
    earlier, request, since = _around_request(messages)
    instructions = [message.text for message in messages if message.role == "system"]
    turns = [Message("system", "\n\n".join([*instructions, _CHOOSE]))]
    turns += [Message("assistant" if n % 2 else "user", text) for n, text in enumerate(_EXAMPLES)]
    offer = "\n".join(["Functions:", *map(_described, _likeliest_first(tools, request.text))])
    history = [f"{m.role.title()}: {m.text}" for m in _with_results(earlier) if m.role != "system"]
    text = "\n\n".join([offer, *history, f"Request: {request.text}"])
    attached = [each for message in (*earlier, request) for each in message.attachments]
    turns.append(Message("user", text, attachments=attached))
    return _alternating([*turns, *_with_results(since, _GO_ON, keep_calls=True)])


def _prompt_to_answer(messages: Sequence[Message]) -> list[Message]:
    """The prompt for the answer, with what the tools gave as part of the user's turn."""
    earlier, request, since = _around_request(messages)
    last = max((n + 1 for n, message in enumerate(since) if message.role == "tool"), default=0)
    turns = [*_with_results(earlier), request, *_with_results(since[:last])]
    if last:
        turns.append(Message("user", _ANSWER.format(request=request.text)))
    return _alternating([*turns, *since[last:]])


def _choice_schema(tools: Sequence[ToolSpec]) -> Json:
    """The schema of a choice: a call of one of the tools, or `{"name": "none"}`."""

    def exactly(**properties: Json) -> Json:
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    calls = [
        exactly(name={"const": t.name}, arguments=_without_extras(t.parameters)) for t in tools
    ]
    return inlined({"anyOf": [*calls, exactly(name={"const": "none"})]})


def _without_extras(schema: Json) -> Json:
    """Forbid extra properties, which the engine otherwise lets a model invent."""
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def _chosen_call(text: str, messages: Sequence[Message]) -> ToolCall | None:
    """The call in a choice, or None. A small model repeats its last call when it is done."""
    choice = read_arguments(text)
    if isinstance(choice, str) or "arguments" not in choice:
        return None
    made = [(c.name, c.arguments) for m in _around_request(messages)[2] for c in m.tool_calls]
    call = choice["name"], choice["arguments"]
    return None if made[-1:] == [call] else ToolCall(*call)


def _likeliest_first(tools: Sequence[ToolSpec], request: str) -> list[ToolSpec]:
    """A small model leans to the first tool, so let that be the closest to the request in words."""
    asked = _stems(request)
    shared = {tool.name: asked & _stems(_described(tool)) for tool in tools}
    spread = Counter(stem for stems in shared.values() for stem in stems)
    return sorted(tools, key=lambda tool: -sum(1 / spread[stem] for stem in shared[tool.name]))


def _stems(text: str) -> set[str]:
    return {word[:5] for word in re.findall(r"[^\W_]{3,}", text.lower())} - {"the", "and", "for"}


def _around_request(
    messages: Sequence[Message],
) -> tuple[Sequence[Message], Message, Sequence[Message]]:
    """Split at the user's last turn, leaving aside one that follows up on a result or a reply.

    If that were taken for a new request, the model would make its last call again.
    """
    for n in reversed(range(len(messages))):
        follows_up = n > 0 and (
            messages[n - 1].role == "tool" or messages[n].text.startswith(_REPAIR)
        )
        if messages[n].role == "user" and not follows_up:
            return messages[:n], messages[n], messages[n + 1 :]
    return messages, Message("user"), ()


def _with_results(
    messages: Sequence[Message], note: str = "", *, keep_calls: bool = False
) -> list[Message]:
    """The messages with tool results as user's turns. Calls are dropped unless `keep_calls`."""
    turns = []
    calls: dict[str | None, str] = {}
    for message in messages:
        if message.tool_calls:
            calls = {call.id: _written(call) for call in message.tool_calls}
            made = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            turns += [Message("assistant", "\n".join(made))] if keep_calls else []
        elif message.role == "tool":
            result = f"{calls.get(message.tool_call_id, 'A function')} returned: {message.text}"
            text = f"{result}\n\n{note}" if note else result
            turns.append(Message("user", text, attachments=message.attachments))
        else:
            turns.append(message)
    return turns


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join turns in a row by one speaker, which many templates refuse."""
    turns: list[Message] = []
    for message in messages:
        text, attached = message.text, message.attachments
        if turns and turns[-1].role == message.role:
            before = turns.pop()
            text, attached = f"{before.text}\n\n{text}", before.attachments + attached
        turns.append(Message(message.role, text, attachments=attached))
    return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return f"{call.name}({call.arguments})"
    return f"{call.name}({', '.join(f'{k}={_json(v)}' for k, v in call.arguments.items())})"


def _described(tool: ToolSpec) -> str:
    """A tool as a signature, which is half as long as its schema, and easier for a small model."""
    properties = tool.parameters.get("properties", {})
    required = tool.parameters.get("required", ())
    signature = ", ".join(
        f"{name}{'' if name in required else '?'}: {_type(part)}"
        for name, part in properties.items()
    )
    notes = [
        f"\n  {name}: {part['description']}"
        for name, part in properties.items()
        if isinstance(part, dict) and part.get("description")
    ]
    return f"- {tool.name}({signature}): {tool.description}{''.join(notes)}"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "enum" in schema:
        return " | ".join(map(_json, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(map(_type, schema["anyOf"]))
    if "items" in schema:
        return f"list[{_type(schema['items'])}]"
    if "properties" in schema:
        return f"{{{', '.join(f'{n}: {_type(p)}' for n, p in schema['properties'].items())}}}"
    return str(schema.get("type", "any"))
