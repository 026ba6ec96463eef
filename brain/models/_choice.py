"""Which model serves a call."""

from __future__ import annotations

import importlib.util
import os

from brain._runtime.frame import Frame
from brain._runtime.pattern import check_model, is_model
from brain._values.checks import install_hint
from brain._values.messages import Model, ModelLike
from brain.errors import ConfigError


def choose_model(given: ModelLike | None, frame: Frame) -> Model:
    """The one given; else the nearest pattern's; else `BRAIN_MODEL`; else the embedded one."""
    if given is not None:
        return as_model(given)
    for above in reversed(frame.line()):
        if is_model(own := getattr(above.pattern, "model", None)):
            return as_model(own)  # type: ignore[arg-type]
    if name := os.environ.get("BRAIN_MODEL", "").strip():
        return as_model(name)
    if _has_engine():
        return as_model("local")
    raise ConfigError(
        'No model is set. Pass model= to the pattern or a Runner (such as "ollama:llama3.2" or '
        '"openai:gpt-5-mini"), or set the BRAIN_MODEL variable, or install the `local` extra '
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
