"""Turning a name such as `"openai:NAME"`, or a list, into a model."""

from __future__ import annotations

import difflib
import functools
import os
import threading
from collections.abc import Sequence

from brain._values.checks import import_extra
from brain._values.messages import Model
from brain.errors import ConfigError
from brain.models._failover import Failover
from brain.models._providers import PROVIDERS, Provider

_BUILDING = threading.Lock()


def named_model(spec: str | Sequence[Model | str]) -> Model:
    """One object for each name and account, so that all who use it share its pace."""
    if not isinstance(spec, str):
        listed = [item if hasattr(item, "complete") else named_model(item) for item in spec]
        return Failover(listed) if len(listed) > 1 else listed[0]
    prefix, _, name = spec.strip().partition(":")
    if prefix == "local":
        import_extra("xllamacpp", "local")
        from brain.models._local.model import Local

        return Local(name.strip() or None)
    row, name = split_name(spec)
    account = hash((os.environ.get(row.key_variable), os.environ.get(row.url_variable)))
    with _BUILDING:
        return _hosted(row, name, account)


def split_name(spec: str) -> tuple[Provider, str]:
    prefix, colon, name = (part.strip() for part in spec.partition(":"))
    if prefix in PROVIDERS:
        if not name:
            raise ConfigError(f'{spec!r} names no model. Write "{prefix}:NAME".')
        return PROVIDERS[prefix], name
    prefixes = ["local", *PROVIDERS]
    close = difflib.get_close_matches(prefix.lower().partition("/")[0], prefixes, n=1)
    problem = f"Unknown provider {prefix!r}" if colon else f"The model {spec!r} has no provider"
    raise ConfigError(
        f'{problem}. Write PROVIDER:NAME, such as "{close[0] if close else "openai"}:NAME". '
        f"The providers are {', '.join(prefixes)}."
    )


@functools.lru_cache(maxsize=256)
def _hosted(row: Provider, name: str, _account: int) -> Model:
    from brain.models._anthropic import Anthropic
    from brain.models._openai_chat import OpenAIChat
    from brain.models._openai_responses import OpenAIResponses

    classes = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}
    # Azure's older addresses, one for each deployment, have no Responses API.
    older = row.prefix == "azure" and "/deployments/" in row.base_url()
    model = classes["chat" if older else row.format](name, provider=row.prefix)
    model._endpoint.check()
    return model
