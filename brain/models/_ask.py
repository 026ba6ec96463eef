"""`ask_model`: one model call inside a run, and reading its reply as the type that was asked for.

Every call to a model passes through here, so that each one is reserved with the budgets above it,
traced, and recorded. A resumed run gets the recorded reply, and does not call again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import attrs

from brain import parsing
from brain._runtime.budget import Halt
from brain._runtime.deliveries import attachments_at, deliver
from brain._runtime.effects import raise_recorded
from brain._runtime.events import announce, emit, emitter
from brain._runtime.frame import Frame
from brain._runtime.spending import charge, count_made, reserve
from brain._runtime.threads import at_work
from brain._runtime.work import Work, any_frame, through_hooks
from brain._values.attachment import Attachment
from brain._values.checks import wrong_type
from brain._values.messages import (
    History,
    Message,
    Model,
    ModelLike,
    OutputType,
    Reply,
    Request,
    ToolCall,
    Value,
    as_message,
)
from brain._values.plain import digest, snapshot
from brain._values.shape import Shape, inlined
from brain._values.span import DONE, Notes, Span
from brain._values.task import read_task
from brain._values.usage import MODEL_CALL, UNSTATED, Usage, as_row, summed
from brain.errors import (
    ConfigError,
    ContextOverflowError,
    CutOffError,
    ModelError,
    OutputError,
)
from brain.models._choice import choose_model, model_name, with_price
from brain.models._cost import Forecast, estimated
from brain.tools._tool import Tools, toolbox

Asked = (
    str | Attachment | Iterable[Message | Mapping[str, Any] | str | Attachment | os.PathLike[str]]
)

_NO_WAIT = contextlib.nullcontext()


def ask_model(
    prompt_or_messages: Asked,
    *,
    model: ModelLike | None = None,
    tools: Tools = (),
    output: OutputType[Value] = None,
    must_answer: bool = False,
    lenient: bool = False,
) -> Reply[Value]:
    """Make one model call, which is budgeted, traced and never repeated on a resume.

    Args:
        prompt_or_messages: A prompt, as text or a list of texts and attachments. It is sent with
            the task's attachments and, in a chat, after the earlier turns. Or a conversation of
            `Message`s, or dicts with `role` and `content`, which is sent just as it is.
        model: By default the nearest enclosing pattern's.
        tools: Tools to offer. The reply's `tool_calls` are not run; see `Tool.invoke`.
        output: A type, or a JSON schema, for the reply's `value`.
        must_answer: The model may not call the tools this time.
        lenient: Return a reply that is cut off or does not fit `output`, with no `value`.

    Raises:
        OutputError: The reply is cut off or does not fit `output`. The error has it as `.reply`.
        ModelError: The call failed.

    >>> from brain.testing import ScriptedModel
    >>> ask_model("Two primes?", model=ScriptedModel(["[2, 3]"]), output=list[int]).value
    [2, 3]
    """
    parent = any_frame()
    messages, text = _as_messages(prompt_or_messages, parent)
    chosen = choose_model(model, parent)
    typed = None if output is None else _Typed(output_for(output))
    specs = [tool.spec for tool in toolbox(tools).values()] if tools else ()

    def call(messages: tuple[Any, ...]) -> Reply:
        request = Request(messages, specs, typed.schema if typed else None, must_answer)
        return _step(parent, parent, chosen, request, typed, bool(parent.scope.around_model))

    reader = deliver(parent, text, model) if text is not None and parent.run.has_history else None
    if reader is None or reader.chat is None:
        reply = call((*reader.messages, *messages) if reader else messages)
    else:
        earlier = reader.chat.asked(parent, reader, messages[0], model, chosen)
        reply = _after_earlier_turns(earlier, messages[0], call)
    reply, problem = _checked_reply(reply, typed)
    if problem is not None and not lenient:
        raise problem
    return reply


def _after_earlier_turns(earlier: Any, question: Message, call: Callable[[Any], Reply]) -> Reply:
    """Ask a question after a chat's earlier turns, shortening those until the prompt fits."""
    while True:
        try:
            reply = call((*earlier.messages, question))
        except ContextOverflowError:
            if not earlier.shorten():
                raise
        else:
            earlier.answered(reply.text)
            return reply


def _step(
    parent: Frame, asker: Frame, model: Model, request: Request, typed: _Typed | None, hooked: bool
) -> Reply:
    """Make the call as the next step of `parent`: through the `around_model` hooks, or directly.

    A step that had finished before a resume gives its recorded reply instead. `asker` is the frame
    that called `ask_model`. It differs from `parent` inside a hook.
    """
    text = _message(request.messages[-1]).text
    kind, task = ("around_model", "") if hooked else ("model", text)  # a hook may redact the text
    span = parent.next(kind, model_name(model), task, by_place=True)
    if span._state == DONE:
        if span.kind == "model":
            asker.conversation = span._sent, None
        raise_recorded(span)
        if parent.scope.waves and span._notes.prompt:
            from brain.models._deferred import changed_error, has_changed

            if has_changed(parent, span, [*map(_message, request.messages)]):
                raise changed_error("prompt")
        return cast(Reply, span._reply)
    # Not `hooked`: a resumed call that had begun keeps its kind, even if the hooks have changed.
    make = _call_through_hooks if span.kind == "around_model" else _call_and_record
    return make(parent, asker, span, model, request, typed)


def _call_and_record(
    parent: Frame, asker: Frame, span: Span, model: Model, request: Request, typed: _Typed | None
) -> Reply:
    """Make the call, and keep it on its span."""
    with Work(parent, span) as frame:
        if provider := getattr(model, "provider", None):
            was = span._notes
            span._notes = Notes(provider=str(provider), wait=was.wait, prompt=was.prompt)
        span._sent, messages = _history(asker, request.messages)
        if messages is not request.messages:
            request = attrs.evolve(request, messages=messages)
        span._reply = reply = _from_cache_or_model(frame, model, request, typed)
        problem = _checked_reply(reply, typed)[1] if typed or reply.cut_off else None
        if not problem and _is_empty(reply):  # so that `retry_failed` asks again
            problem = OutputError("The reply was empty.", reply)
        span.answer, span.ok, span.error = reply.text, not problem, problem and str(problem)  # type: ignore[assignment]
    if parent.halt is not None and (parent.scope.waves or parent.scope.throttle):
        # The batch has had the reply recorded, but the code that asked for it is not to go on.
        raise parent.halt
    if not span.cached:
        _check_price(parent, span.name)
    return reply


def _call_through_hooks(
    parent: Frame, asker: Frame, span: Span, model: Model, request: Request, typed: _Typed | None
) -> Reply:
    """Let the `around_model` hooks make the call. Each call that they make is a step of its own."""

    def make(request: Request) -> Reply:
        return _step(frame, asker, model, request, typed, hooked=False)

    with Work(parent, span) as frame:
        request = attrs.evolve(request, messages=map(_message, request.messages))
        reply = _with_call_ids(through_hooks(frame, "around_model", request, make, Reply), frame)
        span._reply, span.answer, span.ok = reply, reply.text, _is_usable(reply, typed)
    return reply


def _from_cache_or_model(
    frame: Frame, model: Model, request: Request, typed: _Typed | None
) -> Reply:
    """The cached reply, which costs nothing, or else the model's, which is cached if usable."""
    if (cache := frame.scope.cache) is None:
        return _call_model(frame, model, request)
    sample = cache.sample_for(frame, model, request)
    # A request that is in a provider's batch is paid for, so its reply must be read and counted.
    sent = frame.span._notes.wait
    reply: Reply | None = None if sent else cache.original(sample)
    if reply is not None and not _is_usable(reply, typed):  # as earlier releases kept
        cache.drop(sample)
        reply = None
    frame.span._note(sample=sample, cached=reply is not None)
    if reply is not None:
        cache.note_use(frame, sample)
        frame.span._note(saved=as_row(attrs.evolve(reply.usage, model_calls=1)))
        announce(frame)
        for kind, text in ("reasoning", reply.reasoning), ("token", reply.text):
            if text:
                emit(frame, kind, text)
        return attrs.evolve(
            reply, usage=Usage(usd=0.0), saved_input_tokens=reply.usage.input_tokens
        )
    is_kept = False
    try:
        with cache.answering(model):
            reply = _call_model(frame, model, request)
        is_same = not sent or sample.startswith(f"{sent['request']} ")
        if is_kept := is_same and _is_usable(reply, typed):
            cache.note_use(frame, sample)
            cache.put(sample, reply)
        return reply
    finally:
        if not is_kept:  # another try asks for the same sample
            frame.span._note(sample="")
            (frame.run.samples or set()).discard(sample)


def _is_usable(reply: Reply, typed: _Typed | None) -> bool:
    return not _is_empty(reply) and not _checked_reply(reply, typed)[1]


def _is_empty(reply: Reply) -> bool:
    return not (reply.tool_calls or reply.text.strip())


def _as_messages(given: Any, frame: Frame) -> tuple[tuple[Any, ...], str | None]:
    """The messages to send, and the prompt's text, which is None if a conversation was given."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | Attachment | os.PathLike) and (task := read_task(given)) is not None:
        files = dict.fromkeys((*attachments_at(frame, task), *getattr(task, "attachments", ())))
        question = Message("user", task, attachments=files)
        return (question,), first if isinstance(first, str) and first == task else task
    items = given if isinstance(given, Iterable) and not isinstance(given, Mapping) else [given]
    messages = tuple(items)
    if not messages:
        raise ConfigError("ask_model() needs a prompt or at least one message.")
    return messages, None


def _message(item: Any) -> Message:
    return as_message(item, "ask_model()")


def _history(frame: Frame, messages: tuple[Any, ...]) -> tuple[History, tuple[Message, ...]]:
    """The conversation twice: as a `History` for the span to keep, and as `Message`s to send.

    If it continues the frame's previous call, the `History` holds only the messages added since.
    """
    base, sent = frame.conversation or (None, ())
    if sent is None:  # the call before was replayed
        sent = tuple(base.messages()) if base else ()
    # Only the new messages are checked one by one, so that long conversations stay cheap.
    continues = messages[: len(sent)] == sent
    if not continues or set(map(type, messages[len(sent) :])) - {Message}:
        messages = tuple(map(_message, messages))
        continues = messages[: len(sent)] == sent
    history = History(base, messages[len(sent) :]) if continues else History(None, messages)
    frame.conversation = history, messages
    return history, messages


def _call_model(frame: Frame, model: Model, request: Request) -> Reply:
    """Call the model within the budgets, and stream its tokens to whoever is listening."""
    shown: dict[str, list[str]] = {"reasoning": [], "token": []}  # the pieces so far
    throttle, paid_for = frame.scope.throttle, None
    watched = bool(request.on_token or request.on_reasoning) or any(
        getattr(listener, "tokens", True) for listener in frame.scope.listeners
    )
    if watched:
        request = attrs.evolve(
            request,
            on_token=_streamer(frame, "token", shown["token"], request.on_token),
            on_reasoning=_streamer(frame, "reasoning", shown["reasoning"], request.on_reasoning),
        )
    forecast = Forecast(model, request) if _counts_tokens(frame) else None
    if forecast:
        _check_price(frame, frame.span.name, model)
    if frame.scope.waves or frame.span._notes.wait:
        from brain.models._deferred import from_provider_batch

        paid_for = from_provider_batch(frame, model, request)
    with (
        throttle.calling(frame, model, forecast, watched) if throttle else _NO_WAIT,
        _concurrency_slots(frame) if frame.scope.slots else _NO_WAIT,
    ):
        if paid_for:
            _begin(frame)
            count_made(frame, MODEL_CALL)
        elif forecast or frame.scope.listeners:
            reserve(frame, MODEL_CALL, forecast.likely if forecast else None, lambda: _begin(frame))
        else:
            reserve(frame, MODEL_CALL)
        try:
            reply = paid_for() if paid_for else model.complete(request)
        except (Exception, Halt) as error:
            pieces = shown["reasoning"] + shown["token"]
            if isinstance(error, ModelError) and error.usage is not None:
                charge(frame, with_price(model, error.usage))
            elif pieces or frame.scope.stopped(in_flight=True):
                charge(frame, _usage_if_cut_short(frame, model, request, pieces))
            frame.check(in_flight=True)  # cut short by the deadline or a cancel: not a failure
            raise
    if not isinstance(reply, Reply):
        raise wrong_type(f"{type(model).__name__}.complete() must return Reply(text)", reply)
    cost = with_price(model, reply.usage) if reply.usage.usd is UNSTATED else reply.usage
    if frame.span._entries and (cost.tokens or cost.usd) and _is_counted_below(frame.span, cost):
        cost = Usage(usd=0.0)
    elif forecast and not cost.tokens:  # a call that nobody counted must not slip past the budget
        frame.span._note(estimated=True)
        written = reply.message.estimated_tokens() + len(reply.reasoning) // 4
        cost = estimated(model, request, written, cost)
    charge(frame, attrs.evolve(cost, model_calls=0) if cost.model_calls else cost)
    if forecast:
        forecast.learn(reply, summed([cost, *(inner.usage for inner in frame.span._entries)]))
    for kind, text in ("reasoning", reply.reasoning), ("token", reply.text):
        if watched and text and not shown[kind]:
            emit(frame, kind, text)
    if not reply.model or cost is not reply.usage:
        reply = attrs.evolve(reply, model=reply.model or frame.span.name, usage=cost)
    return _with_call_ids(reply, frame)


def _streamer(
    frame: Frame, kind: str, pieces: list[str], of_hook: Callable[[str], None] | None
) -> Callable[[str], None]:
    """The callback for a reply's pieces. It tells the listeners, and then a hook's own callback."""
    tell_listeners = emitter(frame, kind)

    def show(text: str) -> None:
        if text:
            pieces.append(text)
        frame.check(in_flight=True)
        if text:
            tell_listeners(text)
            if of_hook is not None:
                of_hook(text)

    def show_at_work(text: str) -> None:
        with at_work(in_call=True):
            show(text)

    return show_at_work if frame.scope.throttle else show


def _is_counted_below(span: Span, usage: Usage) -> bool:
    """Whether a model that is made of other calls has only handed on what one of its steps cost."""
    steps = (step for entry in span._entries for step in entry._everything())
    return any(usage is each.usage for step in steps for each in (step, step._reply) if each)


def _begin(frame: Frame) -> None:
    _check_price(frame, frame.span.name)  # a call that it waited for may have shown it unknown
    if frame.scope.listeners:
        with at_work(in_call=True):
            announce(frame)


def _counts_tokens(frame: Frame) -> bool:
    """Whether a budget limits tokens or dollars, or shares its sums with others that may."""
    for meter in frame.scope.meters:
        budget = meter.budget
        if meter.account and (budget.key or budget.tokens is not None or budget.usd is not None):
            return True
    return False


def _usage_if_cut_short(frame: Frame, model: Model, request: Request, pieces: list[str]) -> Usage:
    """The likely cost of a call that was cut short.

    A provider reports its counts at the end of a reply, but bills an unfinished one too.
    """
    frame.span._note(estimated=True)
    written = max(len(pieces), len("".join(pieces)) // 4)
    usage = estimated(model, request, written, Usage(usd=None))
    capped = any(meter.budget.usd is not None for meter in frame.scope.meters)
    return attrs.evolve(usage, usd=0.0) if usage.usd is None and capped else usage


@contextlib.contextmanager
def _concurrency_slots(frame: Frame) -> Iterator[None]:
    """Hold a slot under each enclosing `max_concurrency`, waiting for one if need be."""
    asked = time.perf_counter()
    with contextlib.ExitStack() as held:
        for slot in frame.scope.slots:
            while not slot.acquire(timeout=0.05):
                frame.check()
            held.callback(slot.release)
        frame.span._add_queued(time.perf_counter() - asked)
        # A model that is made of other model calls must not wait for the slots that it holds.
        frame.scope = attrs.evolve(frame.scope, slots=())
        yield


def _check_price(frame: Frame, name: str, model: Model | None = None) -> None:
    """Refuse to go on under a budget in dollars if this model's price or a call's is unknown."""
    for meter in frame.scope.meters:
        if meter.budget.usd is None:
            continue
        if meter.spent.usd is None or not getattr(model, "priced", True):
            raise ConfigError(
                f"Budget(usd={meter.budget.usd}) cannot be kept: the price of the model {name!r} "
                "is unknown. Give the model a price, or cap tokens= or model_calls= instead. "
                "A model of your own states it in its reply, as Usage(usd=), with 0.0 for free."
            )


def _with_call_ids(reply: Reply, frame: Frame) -> Reply:
    """Give each tool call a unique id for its result to name. Some models omit or repeat ids."""
    ids = {call.id for call in reply.tool_calls}
    if len(ids) == len(reply.tool_calls) and "" not in ids:
        return reply
    place = frame.place
    calls = [attrs.evolve(c, id=digest(place, i)[:9]) for i, c in enumerate(reply.tool_calls)]
    return attrs.evolve(reply, tool_calls=calls)


def _checked_reply(reply: Reply, typed: _Typed | None) -> tuple[Reply, OutputError | None]:
    """The reply as the caller gets it, and what is wrong with it."""
    if reply.cut_off:
        reply = attrs.evolve(reply, tool_calls=())  # their arguments may be incomplete
        message = "The reply was cut off at the token limit. Raise max_tokens, or ask for less."
        return reply, CutOffError(message, reply)
    if reply.tool_calls:  # the caller may change their arguments, and the record must not change
        calls = [ToolCall(c.name, snapshot(c.arguments), c.id) for c in reply.tool_calls]
        return attrs.evolve(reply, tool_calls=calls), None
    if typed is None:
        return reply, None
    try:
        return attrs.evolve(reply, value=typed.read(reply.text)), None
    except ValueError as error:
        return reply, OutputError(f"The reply does not fit the output type: {error}", reply)


class _Typed:
    """One call's `Output`. A reply is checked several times on its way, and read only once."""

    def __init__(self, output: Output) -> None:
        self.schema = output.schema
        self._output = output
        self._values: dict[str, Any] = {}

    def read(self, text: str) -> Any:
        if text not in self._values:
            self._values[text] = self._output.read(text)
        return self._values[text]


class Output:
    """An `output=` type: the JSON schema that a model is given, and the reader of its reply.

    Providers want an object at the root, so any other type is asked for as `{"value": ...}`.
    """

    def __init__(self, wanted: Any) -> None:
        self._shape = None if isinstance(wanted, dict) else Shape(wanted, "output=")
        # The type's own schema, without that wrapper.
        self._bare: dict[str, Any] = wanted if self._shape is None else self._shape.schema
        self._wrapped = "properties" not in self._bare
        self.schema = self._bare
        if self._wrapped:
            wrapper = {"type": "object", "properties": {"value": self._bare}, "required": ["value"]}
            self.schema = inlined(wrapper)

    def read(self, text: str) -> Any:
        """The value in a reply, or a `ValueError` that a model can act on."""
        try:
            data = parsing.parse_json(text)
        except ValueError:
            if self._bare.get("type") in ("object", "array"):
                raise
            return self._convert(self._scalar(text))
        if self._wrapped and isinstance(data, dict) and len(data) == 1:
            [(key, inner)] = data.items()
            if key != "value" and self._bare.keys() & {"anyOf", "oneOf"}:
                with contextlib.suppress(ValueError):  # it may be a record with only one field
                    return self._convert(data)
            if key == "value" or self._bare.get("type") != "object":
                return self._convert(inner)
        return self._convert(text if self._is_free_text() else data)

    def _is_free_text(self) -> bool:
        return self._bare.get("type") == "string" and "enum" not in self._bare

    def _scalar(self, text: str) -> Any:
        """The value in a reply that is not JSON: an option that it names, or its bare text."""
        options = {str(option): option for option in self._bare.get("enum", ())}
        if options and (choice := parsing.parse_choice(text, list(options))) is not None:
            return options[choice]
        return text.strip() if self._is_free_text() else text.strip().strip('`"').rstrip(".")

    def _convert(self, data: Any) -> Any:
        return data if self._shape is None else self._shape.convert(data)


def output_for(wanted: Any) -> Output:
    """The `Output` for a type or a schema. Those of types are cached, being slow to build."""
    try:
        hash(wanted)
    except TypeError:
        return Output(wanted)
    return _cached_output(wanted, repr(wanted))  # Literal["a", "b"] equals Literal["b", "a"]


@functools.lru_cache(maxsize=256)
def _cached_output(wanted: Any, _order: str) -> Output:
    return Output(wanted)
