"""A list of models, each standing in for the one before."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from brain._runtime.events import logger
from brain._runtime.frame import current_frame
from brain._values.messages import Model, Reply, Request
from brain._values.usage import NOTHING, Usage
from brain.errors import ConfigError, ContextOverflowError, ModelError, OutputError
from brain.models._retries import HAS_STAND_IN
from brain.models._traits import model_name, usd_for


class Failover:
    """Gives the reply of the first model that does not fail."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self.name = model_name(models)

    @property
    def priced(self) -> bool:
        return all(getattr(model, "priced", True) for model in self._models)

    def usd_for(self, usage: Usage) -> float | None:
        costs = [usd_for(model, usage) for model in self._models]
        return None if None in costs else max(filter(None, costs), default=0.0)

    def complete(self, request: Request) -> Reply:
        shown = False

        def show(text: str) -> None:
            nonlocal shown
            shown = shown or bool(text)
            request.on_token(text)  # type: ignore[misc]

        watched = attrs.evolve(request, on_token=show) if request.on_token else request
        errors: list[Exception] = []
        for model in self._models:
            is_last = len(errors) == len(self._models) - 1
            token = HAS_STAND_IN.set(not is_last or HAS_STAND_IN.get())
            try:
                return _answered_by(model, model.complete(watched), _spent(errors) or NOTHING)
            except Exception as error:
                if shown or isinstance(error, ConfigError):  # text must not be shown twice
                    raise
                errors.append(error)
            finally:
                HAS_STAND_IN.reset(token)
            if frame := current_frame():
                frame.check(in_flight=True)
            if not is_last:
                logger().warning(
                    "failing over", model=model_name(model), error=type(errors[-1]).__name__
                )
        raise self._all_failed(errors) from errors[-1]

    def _all_failed(self, errors: list[Exception]) -> ModelError:
        """It has the last error's kind, unless a shorter prompt could satisfy one of the models."""
        main = next((e for e in errors if isinstance(e, ContextOverflowError)), errors[-1])
        each = " ".join(f"[{model_name(m)}] {e}" for m, e in zip(self._models, errors, strict=True))
        ours = isinstance(main, ModelError) and type(main).__module__ == ModelError.__module__
        error = (type(main) if ours else ModelError)(f"Every model failed. {each}")
        assert isinstance(error, ModelError)
        error.status, error.usage = getattr(main, "status", None), _spent(errors)
        if isinstance(error, OutputError) and isinstance(main, OutputError):
            error.reply = main.reply
        return error


def _answered_by(model: Model, reply: Reply, spent: Usage) -> Reply:
    """Name the model in the reply and in the trace, and add what the failed ones cost."""
    if not isinstance(reply, Reply):
        return reply  # `ask_model` says what is wrong with it
    name = model_name(model)
    if (frame := current_frame()) and frame.span.kind == "model":
        who = {"model": name, "provider": str(getattr(model, "provider", None) or "custom")}
        frame.span.details = who | (frame.span.details or {})
    return attrs.evolve(reply, usage=spent + reply.usage, model=reply.model or name)


def _spent(errors: list[Exception]) -> Usage | None:
    costs = [e.usage for e in errors if isinstance(e, ModelError) and e.usage is not None]
    return sum(costs, NOTHING) if costs else None
