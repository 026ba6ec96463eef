"""A model call that goes through a provider's batch API: it pauses its run, and is answered later.

The call's span has an id in its `wait` note, under which the store has its requests. Each resume
calls the model as usual, but the store answers in place of the server. So a refused setting or a
list of models works as it always does, with a pause for each new request.

The rule: a request that was sent is never sent again unless the provider did not answer it, even
by a resume outside the batch. And `has_changed` keeps its reply from another prompt.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from brain._runtime.budget import Amount, Pause
from brain._runtime.dispatch import using_store
from brain._runtime.events import emit
from brain._runtime.frame import Frame
from brain._runtime.result import waiting_text
from brain._runtime.waits import paused_data
from brain._values.messages import Message, Model, Reply, Request
from brain._values.plain import digest
from brain._values.span import HALTED, Span, is_race
from brain._values.usage import Usage
from brain.errors import ModelError
from brain.models._batch_api import BatchApi, batch_api
from brain.models._choice import Failover, members_of, model_name, usd_for
from brain.models._cost import Forecast
from brain.models._endpoint import UNEXPECTED_SHAPE, Endpoint
from brain.models._failures import Failure, broken, failure_in
from brain.models._hosted import STREAM_FIELDS
from brain.models._wire import Json, Reader, decode, encode
from brain.stores._requests import SCHEMA, Asked, Requests

_SHARE = 0.5  # of the usual price of tokens
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d(\.\d+)?)?")
_TRIES = 3  # of a request that the provider fails to run


class _Unanswered(BaseException):
    """Comes out of a model's `complete`, past its handlers, with the request to wait for."""

    def __init__(self, asked: Asked, api: BatchApi, body: Json) -> None:
        self.asked, self.api, self.body = asked, api, body


def from_provider_batch(frame: Frame, model: Model, request: Request) -> Callable[[], Reply] | None:
    """A function that gives the batch's reply or raises its error, or None to call the model now.

    Raises:
        Pause: The reply is still to come.
    """
    waves, note = frame.scope.waves, frame.span._notes.wait or {}
    if not note and frame.in_effect:  # after a pause, its body would run again from the top
        waves.warn_of_full_price()
        return None
    members, table = members_of(model), Requests(frame.run.record.opened_by._beside(SCHEMA))
    for member in members:
        batch_api(member)
    call = note.get("call") or os.urandom(12).hex()
    with using_store():
        if waves is None:
            table.withdraw(call)
        made = table.of_call(call) if note else []
    models = digest([[getattr(each, "provider", ""), model_name(each)] for each in members])
    if is_new := not any(asked.batch for asked in made):
        sample = frame.span._notes.sample.partition(" ")[0]
        note = {"call": call, "models": models, "request": sample}
        note |= {"until": None, "tries": [], "place": ""}  # as every wait has
    elif note["models"] != models:
        return functools.partial(_read, frame, model, changed_error("model"))
    outcome = _Replay(call, members, made).outcome(frame, request)
    if not isinstance(outcome, _Unanswered):
        if isinstance(outcome, Reply) and has_changed(frame, frame.span, request.messages):
            usage, outcome = outcome.usage, changed_error("prompt")
            outcome.usage = usage
        return functools.partial(_read, frame, model, outcome)
    if waves is None and not outcome.asked.batch:
        frame.span._note(wait=None, prompt=())
        return None
    if waves is not None and outcome.asked.batch:
        waves.wait_for(frame, outcome.asked, outcome.api)
    elif waves is not None:
        body = {k: v for k, v in outcome.body.items() if k not in STREAM_FIELDS}
        likely = functools.partial(_likely_cost, members[outcome.asked.model], request)
        waves.add(frame, outcome.asked, outcome.api, encode(body), likely)
    if is_new:
        frame.span._note(prompt=[*_digests(request.messages), digest(frame.run.epoch)])
    frame.span._state = HALTED
    frame.span._note(wait=note)
    emit(frame, "paused", paused_data(frame.span))
    raise Pause(waiting_text([], [frame.span]))


def _digests(messages: Sequence[Message]) -> list[str]:
    """Two hashes: of the last message without its dates and times, and of all the messages."""
    each = [[m.role, m.text, [file._digest for file in m.attachments]] for m in messages]
    return [digest(_DATE_OR_TIME.sub("", messages[-1].text), each[-1][2]), digest(each)]


def has_changed(frame: Frame, call: Span, messages: Sequence[Message]) -> bool:
    """Whether the reply to what this call sent cannot stand for a reply to these messages.

    Instructions and dates may change while the call waits. But if the prompt is now exactly that of
    another call in the same attempt, the two calls have swapped places.
    """
    (was_last, was_all, attempt), (last, whole) = call._notes.prompt, _digests(messages)
    if whole == was_all or last != was_last:
        return whole != was_all
    with (run := frame.run).lock:
        if run.prompts is None:
            run.prompts = {tuple(span._notes.prompt[1:]) for span in run.record.tree._everything()}
    return (whole, attempt) in run.prompts


def changed_error(what: str) -> ModelError:
    return ModelError(
        f"The {what} of this call is not what it was when the call went to the provider's batch, "
        "so the reply is not used. Plain code runs again after each wave: put a random choice in "
        "once(), and sort a set before you go through it."
    )


def _read(frame: Frame, model: Model, outcome: Reply | ModelError) -> Reply:
    """End the call's wait, and give its reply or raise its error."""
    frame.span._note(wait=None)  # so that `retry_failed` makes a new request
    # A budget or a race's winner could stop the run before its other replies are read and counted.
    may_be_stopped = any(meter.account for meter in frame.scope.meters)
    may_be_stopped |= any(is_race(above.span) for above in frame.upwards())
    if may_be_stopped and frame.scope.waves:
        frame.scope.waves.rest(frame)
        frame.parent.halt = Pause("Waiting for the other replies to be read.")
    if isinstance(outcome, Reply):
        return attrs.evolve(outcome, usage=_discounted(model, outcome.usage))
    outcome.usage = outcome.usage and _discounted(model, outcome.usage)
    raise outcome


def _likely_cost(model: Model, request: Request) -> Amount:
    """A guess is doubled, since all the calls of a wave would be wrong together."""
    forecast = Forecast(model, request)
    likely, margin = _discounted(model, forecast.likely()), 2 if forecast.is_guess() else 1
    return Amount(1, 0, margin * likely.tokens, margin * (likely.usd or 0.0))


def _discounted(model: Model, usage: Usage) -> Usage:
    """The usage at the batch's price. The fees for web searches stay as they are."""
    if not usage.usd:
        return usage
    fees = 0.0
    if usage.web_searches:
        without = attrs.evolve(usage, web_searches=0)
        fees = (usd_for(model, usage) or 0.0) - (usd_for(model, without) or 0.0)
    return attrs.evolve(usage, usd=fees + (usage.usd - fees) * _SHARE)


class _Replay:
    """One try at a call, with the store in place of the servers.

    It uses copies of the models, each with the refused settings that it knew of at its last
    request. So that request is made again as it was, whatever other calls have learned since.
    """

    def __init__(self, call: str, models: Sequence[Any], made: list[Asked]) -> None:
        self._call, self._models, self._made = call, models, made
        self._last = {asked.model: asked for asked in made}
        self._copies = [object.__new__(type(each)) for each in models]
        for place, copy in enumerate(self._copies):
            vars(copy).update(vars(models[place]))
            if place in self._last:
                copy._refused = frozenset(decode(self._last[place].refused))

    def outcome(self, frame: Frame, request: Request) -> Reply | ModelError | _Unanswered:
        model = Failover(self._copies) if self._copies[1:] else self._copies[0]
        frame.answer_from_store = self._answer
        try:
            outcome = model.complete(attrs.evolve(request, on_token=None, on_reasoning=None))
        except ModelError as error:
            return error
        except _Unanswered as unanswered:
            outcome = unanswered
        finally:
            frame.answer_from_store = None
        for original, copy in zip(self._models, self._copies, strict=True):
            original._refused |= copy._refused
        return outcome

    def _answer(
        self, endpoint: Endpoint, path: str, body: Json, new_reader: Callable[..., Reader[Any]]
    ) -> Any:
        """Stands in for the server, in `Endpoint.post`."""
        place = next(n for n, each in enumerate(self._models) if each._endpoint is endpoint)
        copy, last = self._copies[place], self._last.get(place)
        refused, api = encode(sorted(copy._refused)).decode(), batch_api(copy, path)
        if last is not None and last.refused == refused:
            if not last.outcome:
                raise _Unanswered(last, api, body)
            try:
                return _result(decode(last.outcome), new_reader(None))
            except Failure as failure:
                tries = sum((each.model, each.refused) == (place, refused) for each in self._made)
                if not failure.retry or tries >= _TRIES:
                    copy._refused |= self._models[place]._refused
                    raise
        turn = len(self._made)
        raise _Unanswered(
            Asked(f"{self._call}-{turn}", self._call, place, turn, refused), api, body
        )


def _result(outcome: Json, reader: Reader[Any]) -> Any:
    status, body = outcome["status"], outcome["body"]
    try:
        if status != 200 or body.get("error"):
            raise failure_in(body, None if status == 200 else status)
        reader.read_body(body)
        return reader.result()
    except UNEXPECTED_SHAPE as error:
        raise broken(f"The reply is not in the expected format ({error}).") from None
