"""`OpenTelemetry`: a run as spans that follow OpenTelemetry's conventions for generative AI.

Prompts, replies, arguments and error messages are recorded only with `content=True`.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import brain
from brain._runtime.events import Event
from brain._values.checks import import_extra
from brain._values.messages import Message, Reply
from brain._values.span import Span

_OPERATIONS = {"model": "chat", "tool": "execute_tool", "retrieval": "retrieval"}
_NAME_ATTRIBUTES = {
    "chat": "gen_ai.request.model",
    "execute_tool": "gen_ai.tool.name",
    "retrieval": "gen_ai.data_source.id",
    "invoke_agent": "gen_ai.agent.name",
    "invoke_workflow": "gen_ai.workflow.name",
}
# The conventions' names for the providers that we name otherwise.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class OpenTelemetry:
    """Emits a span for each pattern, model call, tool call and retrieval. Needs the `otel` extra.

    They nest under the caller's own span, also across threads, and spans that your tools start
    nest under them. They are named:

    - `chat MODEL` for a model call, with its provider, tokens and finish reason;
    - `execute_tool NAME` for a tool call, and `retrieval NAME` for a search;
    - `invoke_agent NAME` for a pattern that called a model itself;
    - `invoke_workflow NAME` for any other pattern.

    Each has `brain.run.id` and `brain.path`. A failure sets `error.type`. A pause is no failure,
    and adds the event `brain.waiting`. A resume emits spans only for the work that it does.

    Args:
        tracer_provider: By default the global one.
        content: Also record prompts, replies, tool arguments, results and error messages.

    >>> from brain.patterns import Runner
    >>> Runner(str.upper, on_event=OpenTelemetry()).run("hi").answer
    'HI'
    """

    tokens = False  # it needs no token events, so models need not stream for it

    def __init__(self, tracer_provider: Any = None, *, content: bool = False) -> None:
        self._trace = import_extra("opentelemetry.trace", "otel")
        self._context = import_extra("opentelemetry.context", "otel")
        self._tracer = self._trace.get_tracer("brain.patterns", brain.__version__, tracer_provider)
        self._content = content
        self._open: dict[Span | None, tuple[Any, object]] = {}  # with the token of its context

    def __call__(self, event: Event) -> None:
        span, (parent, _) = event.span, self._open.get(event.parent, (None, None))
        if span is None:
            return
        if event.kind in ("start", "tool_call") and span not in self._open:
            self._start(span, parent, event)
        elif event.kind in ("end", "tool_result", "tool_waiting") and span in self._open:
            self._end(span, event)
        elif event.kind == "waiting" and parent is not None:
            parent.add_event("brain.waiting", {"brain.question.id": event.data["id"]})

    def _start(self, span: Span, parent: Any, event: Event) -> None:
        trace, context = self._trace, None
        if parent is not None and not trace.get_current_span().get_span_context().is_valid:
            context = trace.set_span_in_context(parent)  # this thread did not inherit it
        operation = _OPERATIONS.get(span.kind, "invoke_workflow")
        attributes = {"brain.run.id": event.run_id, "brain.path": "/".join(event.path)}
        if span.kind == "model":
            attributes |= _provider_attributes(span)
        if span.call_id:
            attributes["gen_ai.tool.call.id"] = span.call_id
        started = self._tracer.start_span(
            f"{operation} {span.name}",
            context,
            trace.SpanKind.CLIENT if span.kind == "model" else trace.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
        )
        token = self._context.attach(trace.set_span_in_context(started))
        self._open[span] = started, token

    def _end(self, span: Span, event: Event) -> None:
        ended, token = self._open.pop(span)
        self._context.detach(token)
        try:
            operation = _OPERATIONS.get(span.kind) or _pattern_operation(span)
            # With a list of fallback models, the span is named after the one that answered.
            name = span._notes.model or span.name
            ended.update_name(f"{operation} {name}")
            attributes = {"gen_ai.operation.name": operation, _NAME_ATTRIBUTES[operation]: name}
            ended.set_attributes(attributes | (_content_attributes(span) if self._content else {}))
            if span._reply is not None and span.kind == "model":
                ended.set_attributes(_reply_attributes(span._reply) | _provider_attributes(span))
            if event.result is not None:
                ended.set_attribute("brain.stop_reason", event.result.stop_reason)
            if (kind := _error_type(span, event)) is not None:
                ended.set_attribute("error.type", kind)
                description = span.error if self._content else kind
                ended.set_status(self._trace.StatusCode.ERROR, description)
        finally:
            ended.end()

    def __reduce__(self) -> tuple[Any, ...]:
        """A tracer cannot be pickled, so a copy uses the global provider of its own process."""
        return functools.partial(OpenTelemetry, content=self._content), ()


def _provider_attributes(span: Span) -> dict[str, str]:
    provider = span._notes.provider or "custom"
    return {"gen_ai.provider.name": _PROVIDERS.get(provider, provider)}


def _pattern_operation(span: Span) -> str:
    """A pattern is an agent if it called a model itself, which is known only when it ends."""
    return "invoke_agent" if any(c.kind == "model" for c in span.children) else "invoke_workflow"


def _error_type(span: Span, event: Event) -> str | None:
    """The `error.type` of a span that failed, or else None. Waiting is no failure."""
    result = event.result
    paused = result.suspended if result else event.kind == "tool_waiting"
    if span.ok or (paused and span.exception is None):
        return None
    error = span.exception or (result and result.exception)
    return type(error).__name__ if error else result.stop_reason if result else "_OTHER"


def _finish_reason(reply: Reply) -> str:
    return "length" if reply.cut_off else "tool_call" if reply.tool_calls else "stop"


def _reply_attributes(reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    extra = {
        "gen_ai.response.model": reply.model,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,  # its older name
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "brain.usage.usd": usage.usd,
    }
    return {
        "gen_ai.response.finish_reasons": [_finish_reason(reply)],
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        **{name: value for name, value in extra.items() if value},
    }


def _content_attributes(span: Span) -> dict[str, str]:
    """What went into a span and what came out."""
    if span.kind == "tool":
        return {"gen_ai.tool.call.arguments": span.task, "gen_ai.tool.call.result": span.answer}
    if span.kind == "retrieval":
        return {"gen_ai.retrieval.query.text": span.task}
    reply = span._reply or Reply(span.answer)
    sent = [_message(message) for message in span.messages or [Message("user", span.task)]]
    said = [{**_message(reply.message), "finish_reason": _finish_reason(reply)}]
    if reply.reasoning:
        said[0]["parts"].insert(0, {"type": "reasoning", "content": reply.reasoning})
    return {
        "gen_ai.input.messages": json.dumps(sent, default=str),
        "gen_ai.output.messages": json.dumps(said, default=str),
    }


def _message(message: Message) -> dict[str, Any]:
    """A message in the conventions' JSON form."""
    text, parts = message.text, list[dict[str, Any]]()
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": text})
    elif text:
        parts.append({"type": "text", "content": text})
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    # An attachment's bytes are never recorded, and nor is its URL, which may hold a secret.
    parts += [
        {"type": "attachment", **{k: v for k, v in file._as_plain().items() if k != "url"}}
        for file in message.attachments
    ]
    return {"role": message.role, "parts": parts}
