"""Delivering a wave of requests to the providers' batch APIs, and putting the replies in the store.

The rule: when it is not known whether a provider has taken a batch, as after a crash or a broken
connection, it is looked for. Its requests are sent again only once it is surely not there.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import attrs

from brain._runtime.events import warn
from brain._values.plain import count
from brain.errors import AuthError, ConfigError, ModelError, QuotaError, RateLimitError, ServerError
from brain.models._batch_api import MOST_BYTES, MOST_REQUESTS, BatchApi, Standing
from brain.models._failures import failure_in
from brain.models._wire import Json, encode
from brain.stores._requests import Requests, Submitted
from brain.stores._run_tables import new_owner, retire_owner

_LISTED_WITHIN = 10.0  # seconds, after which a batch that is not in its provider's list is none
_SHORTEST_NAP, _LONGEST_NAP = 0.05, 60.0
_MOST_MISSES = 3  # batches in a row that may fail to arrive
_QUEUE_WAIT, _MOST_WAITS = 300.0, 600  # for a queue that others have filled: two days in all
_QUEUE_IS_FULL = re.compile(r"(?i)token_limit_exceeded|enqueued")
_LARGE = re.compile(r"(?i)too[ _](large|big)|size")


class _Unsent(NamedTuple):
    """A request, and where its body is in the temporary file."""

    id: str
    start: int
    size: int


@attrs.define(eq=False)
class _Route:
    """What is to go to one model of one account.

    Attributes:
        most: How many requests to put in a batch. It is halved when one is refused for its size.
        is_full: The provider takes no more until one of our batches has ended.
        has_taken_any: It has run a batch, so a request that it refuses alone is itself at fault.
        misses: How many batches in a row were created but never appeared in its list.
        waits: How often we have waited for a queue that others have filled.
        not_before: When that wait ends, by the monotonic clock.
    """

    api: BatchApi
    unsent: deque[_Unsent] = attrs.Factory(deque)
    most: int = MOST_REQUESTS
    is_full: bool = False
    has_taken_any: bool = False
    misses: int = 0
    waits: int = 0
    not_before: float = 0.0


@attrs.define(eq=False)
class _Batch:
    """A batch that has not ended. It has its `requests` only if this process sent it."""

    name: str
    route: _Route
    requests: list[_Unsent] = attrs.Factory(list)
    uploads: list[str] = attrs.Factory(list)
    is_accepted: bool = False
    missing_since: float | None = None
    error: ModelError | None = None  # with which its creation ended


class Courier:
    """Keeps a wave's bodies in a temporary file until they are sent.

    Args:
        table: The store's tables of requests and batches.
        ends: The Unix time at which to stop waiting.
        resend: Whether to send again the requests whose results the provider no longer has.
        note: Is told what is being waited for.
    """

    def __init__(
        self, table: Requests, ends: float, resend: bool, note: Callable[[str], None]
    ) -> None:
        self._table, self._ends, self._resend, self._note = table, ends, resend, note
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._routes: dict[object, _Route] = {}
        self._open: dict[str, _Batch] = {}
        self._waves = 0

    def add(self, api: BatchApi, id: str, body: bytes) -> None:
        with self._lock:
            self._route(api).unsent.append(_Unsent(id, self._file.seek(0, 2), len(body)))
            self._file.write(body)

    def wait_for(self, name: str, api: BatchApi) -> None:
        with self._lock:
            self._open.setdefault(name, _Batch(name, self._route(api)))

    def _route(self, api: BatchApi) -> _Route:
        return self._routes.setdefault(api.destination(), _Route(api))

    def knows(self, name: str) -> bool:
        return name in self._open

    def close(self) -> None:
        self._file.close()

    def deliver(self, ids: Container[str]) -> bool:
        """Send these requests, and wait for all batches. Gives whether there were any.

        When the time is up, what the provider takes at once is still sent.
        """
        routes = self._routes.values()
        for route in routes:  # a task that went on twice may have added a request twice
            by_id = {each.id: each for each in route.unsent if each.id in ids}
            route.unsent = deque(by_id.values())
        self._waves += (has_work := bool(self._open or any(route.unsent for route in routes)))
        self._note(f"waiting for wave {self._waves}")
        last_news = time.monotonic()
        while self._open or any(route.unsent for route in routes):
            ready = list(filter(self._may_send, routes))
            for route in ready:
                self._send_some(route)
            changes = [self._look_at(batch) for batch in list(self._open.values())]
            if ready or any(changes):
                last_news = time.monotonic()
            elif time.time() >= self._ends:
                break
            else:
                nap = min(max((time.monotonic() - last_news) / 10, _SHORTEST_NAP), _LONGEST_NAP)
                time.sleep(max(0, min(nap, self._ends - time.time())))
        self._note("")
        self._file.truncate(0)
        for route in routes:
            route.unsent.clear()
        return has_work

    def clear_away(self, apis: list[BatchApi]) -> None:
        """Cancel and delete the batches whose runs have all ended or been deleted.

        No store says whose account a batch is in, so each is asked. One that is still being
        cancelled is deleted by a later call.
        """
        known = {api.destination(): api for api in apis}
        known |= {destination: route.api for destination, route in self._routes.items()}
        for name, remote in self._table.unwanted():
            for api in known.values():
                with contextlib.suppress(ModelError):
                    if (standing := api.standing(remote)).stage in ("checking", "running"):
                        warn("No run waits for a batch, so it is cancelled", batch=remote)
                        api.cancel(remote)
                        standing = api.standing(remote)
                    if standing.stage in ("ended", "refused"):
                        api.delete(standing.leftovers)
                        self._table.end_batch(name, encode(standing.if_missing).decode())
                    break

    def _open_batches(self, route: _Route) -> list[_Batch]:
        return [batch for batch in self._open.values() if batch.route is route]

    def _may_send(self, route: _Route) -> bool:
        """One batch at a time is checked, so that a full queue refuses one and not all."""
        batches = self._open_batches(route)
        route.is_full &= bool(batches)
        is_ready = not route.is_full and time.monotonic() > route.not_before
        return bool(route.unsent) and is_ready and all(batch.is_accepted for batch in batches)

    def _send_some(self, route: _Route) -> None:
        some, size = list[_Unsent](), 0
        if len(self._open_batches(route)) > 3:  # the provider has room again
            route.most = min(2 * route.most, MOST_REQUESTS)
        while route.unsent and len(some) < route.most:
            if (size := size + route.unsent[0].size + 200) > MOST_BYTES and some:
                break
            some.append(route.unsent.popleft())
        owner = new_owner()
        try:
            name, ours = self._table.begin_batch([each.id for each in some], owner)
            if ours:
                self._create(_Batch(name, route, [each for each in some if each.id in ours]))
        finally:
            retire_owner(owner)

    def _create(self, batch: _Batch) -> None:
        api, may_exist = batch.route.api, False
        lines = [api.line(f"{batch.name}-{each.id}", self._body(each)) for each in batch.requests]
        self._open[batch.name] = batch
        try:
            body, batch.uploads = api.prepare(batch.name, lines)
            may_exist = True
            self._table.set_remote(batch.name, api.create(body))
        except ModelError as error:
            if may_exist and isinstance(error, ServerError):
                batch.error = error
                return
            self._refused(batch, error)

    def _body(self, request: _Unsent) -> bytes:
        self._file.seek(request.start)
        return self._file.read(request.size)

    def _refused(self, batch: _Batch, error: ModelError) -> None:
        """None of it was run. Send it again in a way that the provider takes, or else raise."""
        route, size = batch.route, len(batch.requests)
        is_full = isinstance(error, RateLimitError) or bool(_QUEUE_IS_FULL.search(str(error)))
        # It is too large, or has a bad request, which halving finds too.
        is_too_much = error.status in (400, 413) and not isinstance(error, AuthError | QuotaError)
        is_alone_at_fault = route.has_taken_any or error.status == 413 or _LARGE.search(str(error))
        if is_too_much and not is_full and size == 1 and is_alone_at_fault:
            route.api.delete(batch.uploads)
            route.has_taken_any = False  # if the next is refused too, the fault is not theirs
            return self._end(batch, {"status": error.status, "body": str(error).partition(": ")[2]})
        self._end(batch, None)
        if is_full and self._open_batches(route):
            route.is_full = True
        elif (is_full or is_too_much) and size > 1:
            route.most = size // 2
        elif is_full and route.waits < _MOST_WAITS:
            warn("The provider's queue is full of other work. Trying again in five minutes")
            route.most, route.not_before = MOST_REQUESTS, time.monotonic() + _QUEUE_WAIT
            route.waits += 1
        elif error.status in (404, 405):
            advice = "This server has no batch API for the model. Leave provider_batch= out."
            raise ConfigError(f"{error} [{advice}]")
        else:
            error.add_note("The provider refused a batch. The same call goes on from here.")
            raise error
        return None

    def _end(self, batch: _Batch, outcome: Json | None) -> None:
        """Give its unanswered requests this outcome, or with None take them back to be sent."""
        self._table.end_batch(batch.name, encode(outcome).decode() if outcome else None)
        del self._open[batch.name]
        if outcome is None:
            batch.route.api.delete(batch.uploads)
            batch.route.unsent.extendleft(reversed(batch.requests))

    def _look_at(self, batch: _Batch) -> bool:
        """Ask the provider how a batch stands, and act on that. Gives whether anything changed."""
        if (sent := self._table.batch(batch.name)) is None:  # another process has seen it end
            del self._open[batch.name]
            return True
        if not sent.remote:
            return not sent.is_being_sent and self._look_for(batch, sent)
        try:
            return self._act_on(batch, batch.route.api.standing(sent.remote))
        except (ServerError, RateLimitError) as error:
            warn("The provider did not say how a batch stands. Asking again later", error=error)
        except ModelError as error:
            if error.status != 404:
                raise
            if not self._stays_missing(batch):
                return False
            if self._resend:
                self._end(batch, None)
            elif self._table.batch(batch.name) is not None:
                raise ConfigError(
                    f"The provider does not have the batch {sent.remote}, or its results. Use the "
                    "key of the account that sent it. If they are gone, as after a month, "
                    f"retry_failed=True sends its {count(sent.size, 'request')} again."
                ) from error
        return False

    def _look_for(self, batch: _Batch, sent: Submitted) -> bool:
        """Search the provider's list for a batch whose creation was never confirmed."""
        if remote := batch.route.api.find(sent):
            self._table.set_remote(batch.name, remote)
            return True
        if remote is not None or not self._stays_missing(batch):
            return False
        self._end(batch, None)
        batch.route.misses += 1
        if batch.error is not None and batch.route.misses >= _MOST_MISSES:
            raise batch.error
        return True

    def _stays_missing(self, batch: _Batch) -> bool:
        """Whether it has been missing for longer than a provider takes to list a new batch."""
        batch.missing_since = batch.missing_since or time.monotonic()
        return time.monotonic() > batch.missing_since + _LISTED_WITHIN

    def _act_on(self, batch: _Batch, standing: Standing) -> bool:
        api, was_accepted = batch.route.api, batch.is_accepted
        batch.is_accepted, batch.route.misses = standing.stage != "checking", 0
        batch.route.has_taken_any |= standing.stage in ("running", "ended")
        if standing.stage == "refused":
            batch.uploads = standing.leftovers
            self._refused_lines(batch, standing.errors)
        elif standing.stage == "ended":
            api.read(standing, lambda outcomes: self._keep(batch, outcomes))
            self._end(batch, standing.if_missing)
            batch.route.is_full = False
            api.delete(standing.leftovers)
        batch.missing_since = None
        return batch.is_accepted != was_accepted or not self.knows(batch.name)

    def _refused_lines(self, batch: _Batch, errors: list[Json]) -> None:
        """Fail the requests that the errors blame, and send the others again."""
        if not batch.requests:  # the next round gathers them, and learns the reason if it holds
            return self._end(batch, None)
        blamed = {each["line"] - 1: each for each in errors if each.get("line")}
        if not blamed or len(blamed) < len(errors):
            said = "; ".join(f"{each.get('code')}: {each.get('message')}" for each in errors[:3])
            kind = type(failure_in(errors, 400).error)
            return self._refused(batch, kind(f"The provider refused a batch: {said}", 400))
        outcomes = (
            (each.id, {"status": 400, "body": {"error": blamed[place]}})
            for place, each in enumerate(batch.requests)
            if place in blamed
        )
        self._keep(batch, outcomes)
        batch.requests = [each for place, each in enumerate(batch.requests) if place not in blamed]
        return self._end(batch, None)

    def _keep(self, batch: _Batch, outcomes: Iterator[tuple[str, Any]]) -> None:
        """Write the outcomes to the store, a few hundred at a time."""
        while some := list(itertools.islice(outcomes, 500)):
            rows = [(id.removeprefix(f"{batch.name}-"), encode(each).decode()) for id, each in some]
            self._table.answer(batch.name, rows)
