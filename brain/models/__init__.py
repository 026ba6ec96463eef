"""Models, and the values that they take and give."""

from typing import TYPE_CHECKING

from brain._values.attachment import Attachment
from brain._values.exports import lazy
from brain._values.messages import Message, Model, Reply, Request, ToolCall, ToolSpec
from brain._values.usage import Usage

if TYPE_CHECKING:
    from brain.models._anthropic import Anthropic
    from brain.models._catalogue import Price
    from brain.models._local import Local
    from brain.models._openai_chat import OpenAIChat
    from brain.models._openai_responses import OpenAIResponses
    from brain.models._recorded import Recorded
else:  # a program pays only for what it uses
    __getattr__, __dir__ = lazy(
        __name__,
        {
            "._anthropic": "Anthropic",
            "._local": "Local",
            "._openai_chat": "OpenAIChat",
            "._openai_responses": "OpenAIResponses",
            "._catalogue": "Price",
            "._recorded": "Recorded",
        },
    )

__all__ = [
    "Anthropic",
    "Attachment",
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
