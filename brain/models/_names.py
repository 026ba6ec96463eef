"""Turning a name such as `"openai:gpt-5-mini"` into a model."""

from __future__ import annotations

from brain._values.messages import Model
from brain.models._local.model import Local


def named_model(spec: str) -> Model:
    return Local(spec.partition(":")[2] or None)
