"""What a model may tell of itself, though it need not: its name and its price."""

from brain._values.messages import Model, ModelLike
from brain._values.usage import Usage


def model_name(model: ModelLike | None) -> str:
    if isinstance(model, list | tuple):
        return ", ".join(map(model_name, model))
    if model is None or isinstance(model, str):
        return model or "default"
    return str(getattr(model, "name", None) or type(model).__name__)


def usd_for(model: Model, usage: Usage) -> float | None:
    """What these tokens cost, if the model can tell."""
    return getattr(model, "usd_for", lambda usage: None)(usage)
