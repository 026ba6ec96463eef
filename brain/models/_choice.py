"""Which model serves a call."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable

from brain._runtime.frame import Frame
from brain._runtime.work import any_frame
from brain._values.checks import EXAMPLE_MODEL, check_model, install_hint, is_model
from brain._values.messages import Model, ModelLike
from brain.errors import ConfigError

# Set by the pytest plugin, to replay whichever model a test's code asks for.
stand_in: Callable[[ModelLike | None], Model] | None = None


def choose_model(given: ModelLike | None, frame: Frame) -> Model:
    """The one given; else the nearest pattern's; else the default."""
    if given is None:
        given = enclosing_model(frame)
    if stand_in is not None:
        return stand_in(given)
    return default_model() if given is None else as_model(given)


def model_limits(model: ModelLike | None = None) -> tuple[int | None, int | None]:
    """The `context_window` and `max_tokens` of the model that `ask_model` would use, or None.

    For a list of models, they are the smallest window and the longest reply.
    """
    chosen = choose_model(model, any_frame())
    models = getattr(chosen, "_models", None) or [chosen]

    def known(name: str) -> list[int]:
        return [value for each in models if type(value := getattr(each, name, None)) is int]

    return min(known("context_window"), default=None), max(known("max_tokens"), default=None)


def enclosing_model(frame: Frame) -> ModelLike | None:
    models = (getattr(above.pattern, "model", None) for above in reversed(frame.line()))
    return next((own for own in models if own is not None and is_model(own)), None)


def default_name() -> str | None:
    return os.environ.get("BRAIN_MODEL", "").strip() or None


def default_model() -> Model:
    """The one that `BRAIN_MODEL` names; else the embedded one."""
    if name := default_name():
        return as_model(name)
    if _has_engine():
        return as_model("local")
    raise ConfigError(
        'No model is set. Pass model= to the pattern or a Runner (such as "ollama:llama3.2" or '
        f'"{EXAMPLE_MODEL}"), or set the BRAIN_MODEL variable, or install the `local` extra '
        f"for the embedded model: {install_hint('local')}."
    )


def _has_engine() -> bool:
    try:
        return importlib.util.find_spec("xllamacpp") is not None
    except (ImportError, ValueError):
        return False


def as_model(spec: ModelLike) -> Model:
    """The model object for a name, a list or an object."""
    if hasattr(spec, "complete") and not isinstance(spec, type):
        return spec
    check_model(spec)
    from brain.models._names import named_model

    return named_model(spec)  # type: ignore[arg-type]
