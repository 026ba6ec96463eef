"""Models, and the values that they take and give.

A call goes from `_ask` (budget, trace, cache) to the model that `_choice` picks. A hosted model
writes the request in its wire format, and `_endpoint` sends it over `_http`.

- To add a provider that speaks one of the three wire formats, add a row to `_providers`.
- To add a wire format, subclass `HostedModel` as `_anthropic`, `_openai_chat` and
  `_openai_responses` do. List the class in `_choice._hosted_model`, and export it here.
- To tell a model's output limit, or the settings that it refuses, add a row to `_providers`.
"""

from typing import TYPE_CHECKING

from brain import _lazy
from brain._values.attachment import Attachment
from brain._values.messages import Message, Model, Reply, Request, ToolCall, ToolSpec
from brain._values.usage import Usage

if TYPE_CHECKING:
    from brain.models._anthropic import Anthropic
    from brain.models._embeddings import ProviderEmbedder
    from brain.models._local import Local
    from brain.models._openai_chat import OpenAIChat
    from brain.models._openai_responses import OpenAIResponses
    from brain.models._providers import Price
    from brain.models._recorded import Recorded
else:  # a program pays only for what it uses
    __getattr__, __dir__ = _lazy(
        __name__,
        {
            "._openai_chat": "OpenAIChat",
            "._openai_responses": "OpenAIResponses",
            "._providers": "Price",
            "._embeddings": "ProviderEmbedder",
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
    "ProviderEmbedder",
    "Recorded",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "Usage",
]
