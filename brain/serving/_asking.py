"""Who has sent a request, and which run it starts or goes on with.

The rule: a request that is sent again never repeats an effect. It goes on with the run of its
first try, or is refused if that run might be someone else's.

A run's id starts with a hash of the sender and the messages. With an `Idempotency-Key` that is the
whole id, so a retry gets the same one. Without a key, the time and a random part follow. Stored
runs are found by these hashes, so what goes into them must not change.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from starlette.requests import Request

from brain._runtime.dispatch import Resumption
from brain._runtime.events import Start
from brain._runtime.frame import Scope
from brain._runtime.ledger import has_acted
from brain._runtime.record import Origin, identity_of
from brain._runtime.threads import POLL
from brain._values.plain import digest, to_plain
from brain.authoring import PatternResult
from brain.display._clients import failure_of, note_for, report_failed
from brain.errors import ConfigError, RunBusyError, UnknownRunError
from brain.serving._http import Refusal, safe_error
from brain.serving._service import Service, call_given
from brain.stores._needs import is_dismissed
from brain.stores._run_tables import Row
from brain.stores._stored_run import StoredRun

BUSY_SECONDS = 30.0  # how long a request waits for whoever else has its run
_RETRY_SECONDS = 3600  # how far back an equal request is looked for
_RANDOM_KEY = re.compile("brain-[0-9a-f]{32}")  # as our own client makes, so that no other has it
OPEN = ("queued", "running", "suspended")  # the statuses of a run that goes on without its client


@attrs.frozen
class Sender:
    """Who has sent a request.

    Attributes:
        service: The one that it is sent to. Several may be served from one store.
        headers: The request's.
        context: What the app's `context` function gave.
        user: What its `user` function gave.
        label: The name in the request's body, which anyone may write.
    """

    service: Service
    headers: Mapping[str, str]
    context: Any
    user: Any
    label: str | None

    @classmethod
    async def of(cls, service: Service, request: Request, label: str | None = None) -> Sender:
        request.state.run = None  # tells the `context` function that this is no resume
        context = await call_given(service.context, request)
        user = to_plain(await call_given(service.user, request), _refuse_as_name)
        return cls(service, request.headers, context, user, label)

    @property
    def token(self) -> str | bool | None:
        """The `Authorization` header stands in for a user who has no name. Otherwise, False."""
        return self.user is None and self.headers.get("authorization")

    @property
    def client(self) -> str:
        return digest(self.user, self.label, self.token)

    def reader(self, thread: str = "") -> str:
        """A request that reads a run back has no body, so the label is no part of this."""
        return digest(self.user, self.token, self.service.runner._run_name, thread)

    def own_run(self, run_id: str, thread: str = "") -> StoredRun:
        """Read a run of this sender's. Another's is refused just as one that does not exist."""
        context = "" if self.context is None else identity_of(self.context).digest
        run = self.service.store._read(run_id)
        if run is None or (run.origin.reader, run.origin.context) != (self.reader(thread), context):
            raise not_found(run_id)
        return run


def _refuse_as_name(user: object) -> str:
    raise ConfigError(f"user= must give a name or an id, and not a {type(user).__name__}.")


def not_found(id: str) -> Refusal:
    return Refusal(404, "not_found", f"Nothing that you have sent has the id {id[:120]!r}.")


class Asking:
    """One request of a client. Call it in a thread, with a `Scope`, to do its run.

    Args:
        sender: Who has sent it.
        kind: How the ids of its route's runs begin.
        content: All that makes it equal to another request of that sender.
        read: Gives its task and its history. It may add to `origin`.
        **about: The fields of `origin` that only its route knows.

    Attributes:
        run_id: The id of its run, once that is known.
        origin: What is stored of who began the run.
    """

    def __init__(
        self, sender: Sender, kind: str, content: bytes, read: Callable[[], Any], **about: Any
    ) -> None:
        self._runner, self._store = sender.service.chatting, sender.service.store
        self._context, self._read = sender.context, read
        self._resumption: Resumption | None = None
        self._key = key = sender.headers.get("idempotency-key")
        # OpenAI's clients send no key, and count their retries in this header.
        self._is_retry = sender.headers.get("x-stainless-retry-count", "0") != "0"
        user, context = sender.user, sender.context
        identity, is_sure = ("", True) if context is None else identity_of(context)[:2]
        if key and not is_sure and user is None and not _RANDOM_KEY.fullmatch(key):
            message = (
                "This server cannot tell whose Idempotency-Key this is. It needs a user= function, "
                "or a context that is plain data."
            )
            raise Refusal(400, "unknown_user", message)
        is_named = bool(user or sender.label)
        self.origin = Origin(
            client=sender.client, is_named=is_named, is_personal=is_named and is_sure, **about
        )
        who = [sender.token, to_plain(context, lambda part: "")] if user is None else [user]
        hashed = json.dumps([who, sender.label, key]).encode() + content
        # Release 0.2 went by this alone. But one login may serve several tenants and Runners.
        self._old_start = kind + hashlib.sha256(hashed).hexdigest()[:32]
        tenant = "" if user is None else identity
        self._id_start = kind + digest(self._old_start, tenant, sender.service.runner._run_name)
        self.run_id = ""

    def __call__(self, scope: Scope) -> PatternResult:
        result = attempted(self._start_or_go_on, scope, lambda: self.run_id)
        if scope.stopped() and has_acted(result.trace):  # its client may well send it again
            StoredRun(self._store._tables, self.run_id).note_action("undelivered")
        return result

    def _start_or_go_on(self, scope: Scope) -> PatternResult:
        """Once it has found an earlier run it keeps to that, though it may end meanwhile."""
        if self._resumption is None:
            task, history = self._read()
            newest = self._newest_equal()
            if newest is None or (earlier := self._to_go_on_with(newest)) is None:
                return self._start(task, history, newest, scope)
            self.run_id = earlier.id
            self._resumption = Resumption(retry_failed=may_be_retried(earlier))
        try:
            return self._runner._resume(self.run_id, self._resumption, self._context, scope)
        except UnknownRunError:
            self._resumption = None
            raise RunBusyError("The earlier run has been deleted, so look again.") from None
        except RunBusyError:
            if not self.origin.is_queued:
                raise
            return PatternResult(ok=False, stop_reason="suspended")  # its client will come back

    def _start(self, task: Any, history: Any, newest: Row | None, scope: Scope) -> PatternResult:
        """Of equal requests that come at one moment, the store lets only one begin its run."""
        self.run_id, rivals = self._id_start, None
        if not self._key:
            first, end = self._recent_ids()
            last = newest.id if newest and newest.id < end else first
            moment = max(_microseconds(), int(last.removeprefix(self._id_start)[:16], 16) + 1)
            self.run_id += f"{moment:016x}{os.urandom(8).hex()}"
            rivals = last, end
        options = {"run_id": self.run_id, "context": self._context, "history": history}
        own = attrs.evolve(scope, origin=self.origin, rivals=rivals)
        return self._runner._starter(task, options)(own)

    def _recent_ids(self) -> tuple[str, str]:
        """The ids of the last hour's equal requests lie between these."""
        earliest = _microseconds() - _RETRY_SECONDS * 10**6
        return f"{self._id_start}{earliest:016x}", f"{self._id_start}001"

    def _newest_equal(self) -> Row | None:
        tables, old = self._store._tables, self._old_start
        if self._key:
            return tables.find(old if self._store._is_before_owners(old) else self._id_start)
        newest = tables.last_between(*self._recent_ids(), by="id")
        if newest is None and self._is_retry:
            return tables.last_between(old, f"{old}g", by="created")
        return newest

    def _to_go_on_with(self, row: Row) -> StoredRun | None:
        """The run of an equal request, or None if this one is to have its own."""
        has_ended = row.status in ("done", "cancelled") and not (self._is_retry or row.mail)
        if not self._key and (has_ended or row.created < time.time() - _RETRY_SECONDS):
            return None
        if (run := self._store._read(row.id)) is None or self._key:
            return run
        status, is_own = run.row.status, self.origin.is_personal and not run.is_before_owners
        was_left = status == "stopped" and run.result().stop_reason == "cancelled"
        if status in OPEN or (was_left and is_own):
            goes_on = True
        elif not has_acted(run.tree):
            return None
        else:
            goes_on = status == "stopped" or may_be_retried(run)
        if goes_on and is_own:
            return run
        if not (goes_on or self._is_retry or run.actions):  # any action means it had no answer
            return None
        message = (
            "An equal request has already begun, so its effects may have happened. If this is the "
            "same one, wait for it. Send an Idempotency-Key header to tell the two apart."
        )
        raise Refusal(409, "unsafe_retry", message, retry=status == "running")


def attempted(work: Start, scope: Scope, run_id: Callable[[], str]) -> PatternResult:
    """Do a client's run, once nobody else has it. An error is logged, and raised in a safe form."""
    end = time.monotonic() + BUSY_SECONDS
    while time.monotonic() < end and scope.stopped() is None:
        try:
            result = work(scope)
        except RunBusyError:
            time.sleep(POLL)
        except (Exception, SystemExit) as error:
            raise safe_error(error, run_id()) from None
        else:
            if not (result.ok or note_for(result) or result.stop_reason == "cancelled"):
                report_failed(result)
            return result
    raise Refusal(409, "busy", "This request is still being worked on.", retry=True)


def may_be_retried(run: StoredRun) -> bool:
    """Whether it has failed, and no check or person has ended it."""
    return run.row.status == "failed" and not (is_dismissed(run) or note_for(run.result()))


def _microseconds() -> int:
    return time.time_ns() // 1000


def reply_text(result: PatternResult) -> str:
    """The answer, or a note that the run waits or was rejected or blocked. Any other raises."""
    if result.ok:
        return result.answer
    if note := note_for(result):
        return note
    raise Refusal(*failure_of(result))
