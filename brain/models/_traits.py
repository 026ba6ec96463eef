"""What a model may tell of itself, though it need not: its name, price and settings."""

from typing import Any

from brain._values.messages import Model, ModelLike
from brain._values.usage import Usage

_SETTINGS = (
    "provider",
    "temperature",
    "max_tokens",
    "seed",
    "extra",
    "reasoning",
    "logprobs",
    "web_search",
)


def model_name(model: ModelLike | None) -> str:
    if isinstance(model, list | tuple):
        return ", ".join(map(model_name, model))
    if model is None or isinstance(model, str):
        return model or "default"
    return str(getattr(model, "name", None) or type(model).__name__)


def usd_for(model: Model, usage: Usage) -> float | None:
    """What these tokens cost, if the model can tell."""
    return getattr(model, "usd_for", lambda usage: None)(usage)


def identity(model: Any) -> dict[str, Any]:
    """What tells one model's replies from another's: its class, its name, and its settings."""
    plain = (str, int, float, dict, list, tuple)
    settings = {name: getattr(model, name, None) for name in _SETTINGS}
    settings["url"] = getattr(getattr(model, "_endpoint", None), "_base_url", None)
    return {
        "class": type(model).__qualname__,
        "name": model_name(model),
        "of": [identity(each) for each in getattr(model, "_models", ())],
        **{name: value for name, value in settings.items() if isinstance(value, plain)},
    }
