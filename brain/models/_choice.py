"""Which model serves a call: the one given, the default, a name, or a list that fails over.

Every program imports this module, so the providers and their formats are imported only when a
name asks for them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from brain._runtime.events import logger
from brain._runtime.frame import Frame, current_frame, model_frame
from brain._runtime.spending import charge
from brain._runtime.work import any_frame
from brain._values.checks import EXAMPLE_MODEL, check_model, import_extra, install_hint, is_model
from brain._values.messages import Model, ModelLike, Reply, Request
from brain._values.usage import NOTHING, UNSTATED, Usage
from brain.errors import ConfigError, ContextOverflowError, ModelError, OutputError

_BUILDING = threading.Lock()  # or two threads could each build a model for one name
_KEPT: dict[tuple[int, type], Any] = {}
_HELD: collections.deque[tuple[tuple[int, type], object]] = collections.deque()
_MOST_HELD = 256

T = TypeVar("T")


@attrs.frozen(eq=False)
class StandIn:
    """Serves a test's model calls, for `testing.override` and the pytest plugin.

    Attributes:
        model_for: Gives the model to use in place of the one that was asked for.
        label: If its replies are not the real model's, this keeps them apart in caches and batches.
    """

    model_for: Callable[[ModelLike | None], Model]
    label: str = ""


# For the whole process, since the threads of a server or a worker do not share a test's context.
_STAND_INS: list[StandIn] = []


@contextlib.contextmanager
def standing_in(stand_in: StandIn) -> Iterator[None]:
    """The stand-in that was added last serves. Threads may end their blocks in any order."""
    _STAND_INS.append(stand_in)
    try:
        yield
    finally:
        _STAND_INS.remove(stand_in)


def stand_in_label() -> str:
    """The label of the stand-in that serves now, or ""."""
    return "".join(each.label for each in _STAND_INS[-1:])


def _stand_in_at(frame: Frame | None) -> StandIn | None:
    """The current stand-in. Inside a model call there is none, or it would call itself for ever."""
    for stand_in in _STAND_INS[-1:]:
        if frame is None or all(above.span.kind != "model" for above in frame.upwards()):
            return stand_in
    return None


def choose_model(given: ModelLike | None, frame: Frame) -> Model:
    """The one given; else the nearest pattern's; else the default."""
    if given is None:
        given = enclosing_model(frame)
    stand_in = _stand_in_at(frame)
    return as_model(given) if stand_in is None else stand_in.model_for(check_model(given))


def enclosing_model(frame: Frame) -> ModelLike | None:
    """The `model` of the innermost running pattern that has one."""
    models = (getattr(above.pattern, "model", None) for above in frame.upwards())
    return next((own for own in models if own is not None and is_model(own)), None)


def as_model(spec: ModelLike | None) -> Model:
    """The model object for a name, a list or an object. None stands for the default model."""
    if spec is None:
        return default_model()
    if hasattr(spec, "complete") and not isinstance(spec, type):
        return spec
    check_model(spec)
    try:
        return named_model(spec)  # type: ignore[arg-type]
    except ConfigError:
        # A name that is checked ahead of its use, as a judge's is, needs no key under a stand-in.
        if (stand_in := _stand_in_at(current_frame())) is None:
            raise
        return stand_in.model_for(spec)


def named_model(spec: str | Sequence[Model | str]) -> Model:
    """The model for a name such as `"openai:NAME"`, or for a list of models and names.

    A name gives the same object each time, for as long as its key and URL stay the same. So all
    who use the name share one rate limit, and what it has learned of refused settings.
    """
    if not isinstance(spec, str):
        listed = [item if hasattr(item, "complete") else named_model(item) for item in spec]
        return Failover(listed) if len(listed) > 1 else listed[0]
    prefix, _, name = spec.strip().partition(":")
    if prefix == "local":
        import_extra("xllamacpp", "local")
        from brain.models._local import Local

        return Local(name.strip() or None)
    from brain.models._providers import split_name

    row, name = split_name(spec)
    account = hash((os.environ.get(row.key_variable), os.environ.get(row.url_variable)))
    with _BUILDING:
        return _hosted_model(row.prefix, name, account)


@functools.lru_cache(maxsize=256)
def _hosted_model(prefix: str, name: str, _account: int) -> Model:
    """Build a provider's model. `_account` only keeps accounts apart in the cache."""
    from brain.models._anthropic import Anthropic
    from brain.models._openai_chat import OpenAIChat
    from brain.models._openai_responses import OpenAIResponses
    from brain.models._providers import PROVIDERS

    row = PROVIDERS[prefix]
    classes = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}
    # Azure's older addresses, one for each deployment, have no Responses API.
    older = row.prefix == "azure" and "/deployments/" in row.base_url()
    model = classes["chat" if older else row.format](name, provider=row.prefix)
    model._endpoint.check()
    return model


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


def model_name(model: ModelLike | None) -> str:
    """The name that traces show. A model need not have a `name`: its class then names it."""
    if isinstance(model, list | tuple):
        return ", ".join(map(model_name, model))
    if model is None or isinstance(model, str):
        return model or "default"
    return str(getattr(model, "name", None) or type(model).__name__)


def usd_for(model: Model, usage: Usage) -> float | None:
    """What these tokens cost, if the model can tell."""
    return getattr(model, "usd_for", lambda usage: None)(usage)


def with_price(model: Model, usage: Usage) -> Usage:
    """A usage that a model reported. If it states no `usd`, that is its price, or else unknown."""
    if usage.usd is not UNSTATED:
        return usage
    return attrs.evolve(usage, usd=usd_for(model, usage) if usage.tokens else None)


def members_of(model: Model) -> Sequence[Model]:
    """The models of a list, or else just this one."""
    return model._models if isinstance(model, Failover) else [model]


def kept_for(model: object, kind: type[T]) -> T:
    """The one `kind()` that belongs to this model object, for as long as that lives."""
    if (kept := _KEPT.get(key := (id(model), kind))) is None:
        try:
            weakref.finalize(model, _KEPT.pop, key, None)
        except TypeError:  # its class has slots, so only holding it keeps its id from being reused
            _HELD.append((key, model))
            if len(_HELD) > _MOST_HELD:
                _KEPT.pop(_HELD.popleft()[0], None)
        kept = _KEPT.setdefault(key, kind())
    return kept  # type: ignore[no-any-return]


def model_limits(model: ModelLike | None = None) -> tuple[int | None, int | None]:
    """The `context_window` and `max_tokens` of the model that `ask_model` would use, or None.

    For a list of models, they are the smallest window and the longest reply.
    """
    models = members_of(choose_model(model, any_frame()))

    def known(name: str) -> list[int]:
        return [value for each in models if type(value := getattr(each, name, None)) is int]

    return min(known("context_window"), default=None), max(known("max_tokens"), default=None)


class Failover:
    """A list of models as one model. It gives the reply of the first that does not fail."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self.name = model_name(models)

    @property
    def priced(self) -> bool:
        return all(getattr(model, "priced", True) for model in self._models)

    def usd_for(self, usage: Usage) -> float | None:
        """The cost at the dearest of the models, since any of them may have answered."""
        costs = [usd_for(model, usage) for model in self._models]
        return None if None in costs else max(filter(None, costs), default=0.0)

    def complete(self, request: Request) -> Reply:
        from brain.models._failures import CAN_FAIL_OVER

        shown = False

        def show(text: str) -> None:
            nonlocal shown
            shown = shown or bool(text)
            request.on_token(text)  # type: ignore[misc]

        watched = attrs.evolve(request, on_token=show) if request.on_token else request
        errors: list[Exception] = []
        frame, call = current_frame(), model_frame()
        # The run pays for a failed model at once, so that the reply keeps its own token counts.
        # But a provider batch replays its calls, and counts only their outcome, at its own price.
        payer = call if call and not call.answer_from_store else None
        unpaid: Usage | None = None
        for model in self._models:
            is_last = len(errors) == len(self._models) - 1
            token = CAN_FAIL_OVER.set(not is_last or CAN_FAIL_OVER.get())
            try:
                return _answered_by(model, model.complete(watched), unpaid or NOTHING)
            except Exception as error:
                if shown or isinstance(error, ConfigError):  # text must not be shown twice
                    raise
                if isinstance(error, ModelError) and error.usage is not None:
                    cost = with_price(model, error.usage)
                    if payer and not is_last:
                        charge(payer, cost)
                    else:
                        unpaid = (unpaid or NOTHING) + cost
                errors.append(error)
            finally:
                CAN_FAIL_OVER.reset(token)
            if frame:
                frame.check(in_flight=True)
            if not is_last:
                logger().warning(
                    "failing over", model=model_name(model), error=type(errors[-1]).__name__
                )
        raise self._all_failed(errors, unpaid) from errors[-1]

    def _all_failed(self, errors: list[Exception], usage: Usage | None) -> ModelError:
        """One error that quotes all the errors.

        Its class is that of the last error. But if the prompt was too long for any of the models,
        it is a `ContextOverflowError`, so that an agent shortens the prompt and tries again.
        """
        main = next((e for e in errors if isinstance(e, ContextOverflowError)), errors[-1])
        each = " ".join(f"[{model_name(m)}] {e}" for m, e in zip(self._models, errors, strict=True))
        ours = isinstance(main, ModelError) and type(main).__module__ == ModelError.__module__
        error = (type(main) if ours else ModelError)(f"Every model failed. {each}")
        assert isinstance(error, ModelError)
        error.status, error.usage = getattr(main, "status", None), usage
        if isinstance(error, OutputError) and isinstance(main, OutputError):
            error.reply = main.reply
        return error


def _answered_by(model: Model, reply: Reply, spent: Usage) -> Reply:
    """Name the model in the reply and in the trace, and add any cost that is still to count."""
    if not isinstance(reply, Reply):
        return reply  # `ask_model` says what is wrong with it
    name = model_name(model)
    if (frame := model_frame()) and not frame.span._notes.model:
        provider = frame.span._notes.provider or getattr(model, "provider", None) or "custom"
        frame.span._note(model=name, provider=str(provider))
    usage = spent + with_price(model, reply.usage)
    return attrs.evolve(reply, usage=usage, model=reply.model or name)
