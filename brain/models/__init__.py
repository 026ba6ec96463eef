"""Models, and the values that they take and give."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from brain._values.messages import Message, Model, Reply, Request, ToolCall, ToolSpec
from brain._values.usage import Usage

if TYPE_CHECKING:
    from brain.models._anthropic import Anthropic
    from brain.models._local.model import Local
    from brain.models._openai_chat import OpenAIChat
    from brain.models._openai_responses import OpenAIResponses
    from brain.models._prices import Price
    from brain.models._recorded import Recorded

__all__ = [
    "Anthropic",
    "Local",
    "Message",
    "Model",
    "OpenAIChat",
    "OpenAIResponses",
    "Price",
    "Recorded",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
]

# `brain.patterns` imports this package, and must not pay for clients that a program never uses.
_HOMES = {
    "Anthropic": "_anthropic",
    "Local": "_local.model",
    "OpenAIChat": "_openai_chat",
    "OpenAIResponses": "_openai_responses",
    "Price": "_prices",
    "Recorded": "_recorded",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
