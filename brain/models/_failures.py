"""Failed attempts: telling from a provider's error what went wrong, and when to try again.

All formats share one retry policy, and all threads that use a model share its pace: a 429 that
one of them gets holds back the others too.
"""

from __future__ import annotations

import email.utils
import json
import math
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs

from brain._runtime.events import logger
from brain._runtime.frame import current_frame
from brain._values.messages import Reply
from brain.errors import (
    AuthError,
    ContextOverflowError,
    ModelError,
    OutputError,
    QuotaError,
    RateLimitError,
    RefusalError,
    ServerError,
)

T = TypeVar("T")

USUAL_RETRIES, FEW_RETRIES = 10, 2
FIRST_BACKOFF, LONGEST_BACKOFF, LONGEST_WAIT = 0.25, 5.0, 120.0

# True while a list of models has another to try, which is better than a long wait.
CAN_FAIL_OVER: ContextVar[bool] = ContextVar("brain_has_stand_in", default=False)

_jitter = random.SystemRandom()  # leaves the user's seeded `random` alone

_BILLING = {"insufficient_quota", "credit_balance_exhausted", "enforced_spend_limit_reached"}
_BILLING |= {"billing_error", "billing_hard_limit_reached", "billing_not_active"}
_FILTERED = re.compile(r"content_filter|invalid_prompt|\w+_policy(_violation)?")
_TOO_LONG = re.compile(r"context_(length|window)_exceeded|exceed_context_size|prompt_too_long")
_TOO_LONG_WORDS = re.compile(
    r"(prompt|input|messages|conversation|request) (is |are |was )?too long|reduce the length"
    r"|context (length|window|size|limit)|max(imum)?[ _](prompt|model|input|sequence)[ _](len|tok)"
    r"|exceeds the maximum number of tokens|too many (input |prompt )?tokens|model token limit"
    r"|(prompt|input)( length| tokens?( count)?)?[\d() ]* exceed|range of input length"
    r"|`inputs` (tokens \+|must have less than)",
    re.IGNORECASE,
)
_BAD_KEY_WORDS = re.compile(
    r"(incorrect|invalid|pass a valid) api[ _-]?key|api key (not valid|expired)", re.IGNORECASE
)
# An error inside a 200 has no status of its own.
_STATUS_OF_CODE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "overloaded_error": 529,
}
# Codes that blame the request, which would fail in the same way again.
_BAD_REQUEST = re.compile(
    r"invalid|unsupported|bad_?request|image|mismatch|not_found|too_(large|small|long)",
    re.IGNORECASE,
)


@attrs.define
class Failure(Exception):
    """One attempt's error, with what the retry policy needs to know. Callers see only `error`.

    Attributes:
        retry: Another attempt may succeed.
        wait: The seconds that the provider asks us to wait first.
        connected: The server was reached.
        timed_out: The attempt ran out of time.
        is_throttled: A batch has slowed its other calls for this, so they need not pause.
    """

    error: ModelError
    retry: bool = False
    wait: float | None = None
    connected: bool = True
    timed_out: bool = False
    is_throttled: bool = False


def broken(message: str) -> Failure:
    """A fault of the server or the connection, which is worth another attempt."""
    return Failure(ServerError(message), retry=True)


def refused(words: str = "") -> Failure:
    """The model or a filter declined, with its explanation if it gave one."""
    return Failure(RefusalError(f"The model declined to answer{f': {words}' if words else '.'}"))


def failure_in(body: Any, status: int | None = None) -> Failure:
    """Read an error's body, which may be any JSON or plain text."""
    error = _error_in(body)
    fields = error if isinstance(error, dict) else {}
    codes = set(_codes(fields))
    message = _message(error) or "The provider gave no reason."
    status = status or _status(fields, codes)
    if "failed_generation" in fields or "tool_use_failed" in codes:
        return _invalid_generation(message, status, str(fields.get("failed_generation") or ""))
    kind = _kind(status, codes, message)
    # OpenAI's answer to a request that is larger than a whole minute's allowance.
    hopeless = status == 429 and message.startswith("Request too large")
    # A stream's headers have gone by the time it fails, so this stands for `x-should-retry`.
    hopeless |= fields.get("should_retry") is False
    retry = kind in (RateLimitError, ServerError) and not hopeless
    status = status or (200 if kind is ServerError else None)  # with none, no server has answered
    return Failure(kind(message, status), retry=retry, wait=_retry_delay(fields))


def _invalid_generation(message: str, status: int | None, written: str) -> Failure:
    """Groq itself checks a reply's tool calls and JSON. An agent passes this on to the model."""
    # Drop Groq's advice to the programmer, which names a field that the model cannot see.
    why = re.sub(r" ?(Please adjust your prompt|See 'failed_generation')[^.]*\.?", "", message)
    error = OutputError(f"A tool call or JSON in the reply is not valid: {why}", Reply(written))
    error.status = status
    return Failure(error)


def _kind(status: int | None, codes: set[str], message: str) -> type[ModelError]:
    if status == 402 or codes & _BILLING or any(c.endswith("spend_limit_exceeded") for c in codes):
        return QuotaError
    if any(map(_TOO_LONG.search, codes)) or status == 413:
        return ContextOverflowError
    if any(map(_FILTERED.fullmatch, codes)):
        return RefusalError
    if status in (401, 403) or (status == 400 and _BAD_KEY_WORDS.search(message)):
        return AuthError
    if status == 429:
        return RateLimitError
    if status in (400, 422, None) and _TOO_LONG_WORDS.search(message):
        return ContextOverflowError
    if status == 400 and "credit balance is too low" in message:  # Anthropic has no code for it
        return QuotaError
    return ServerError if status is None or status in (408, 409) or status >= 500 else ModelError


def _error_in(body: Any) -> Any:
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        return body["error"]
    return body


def _details(fields: dict[str, Any]) -> list[dict[str, Any]]:
    details = fields.get("details")
    return [d for d in (details if isinstance(details, list) else [details]) if isinstance(d, dict)]


def _codes(fields: dict[str, Any]) -> Iterator[str]:
    codes = [fields.get("code"), fields.get("type")]
    codes += [detail.get("error_code") for detail in _details(fields)]
    return (code for code in codes if isinstance(code, str))


def _status(fields: dict[str, Any], codes: set[str]) -> int | None:
    for key in "status_code", "status", "code":
        if re.fullmatch(r"[45]\d\d", str(fields.get(key))):
            return int(fields[key])
    otherwise = 400 if any(map(_BAD_REQUEST.search, codes)) else None
    return next((status for code, status in _STATUS_OF_CODE.items() if code in codes), otherwise)


def _message(error: Any) -> str:
    if not isinstance(error, dict):
        return error.strip() if isinstance(error, str) else json.dumps(error)
    said = error.get("message") or error.get("error") or error.get("detail") or error
    message = said if isinstance(said, str) else json.dumps(said)
    metadata = error.get("metadata")  # OpenRouter keeps the words of the provider behind it here
    if isinstance(metadata, dict) and metadata.get("raw"):
        message += f": {metadata['raw']}"
    return message


def _retry_delay(fields: dict[str, Any]) -> float | None:
    """The wait that Gemini asks for, which it gives in the body and not in a header."""
    for detail in _details(fields):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)s", str(detail.get("retryDelay"))):
            return float(match[1])
    return None


class RetryPolicy:
    """Paces and retries the requests of one model."""

    def __init__(self, max_retries: int | None, per_minute: float | None) -> None:
        self._max_retries, self._per_minute = max_retries, per_minute
        self._gap = 60 / per_minute if per_minute else 0.0
        self._lock = threading.Lock()
        self._waiting: deque[object] = deque()
        self._paused_until = self._next_turn = 0.0
        self._has_connected = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RetryPolicy, (self._max_retries, self._per_minute)

    def run(self, attempt: Callable[[], T]) -> T:
        """The result of the first attempt that succeeds. If none does, raise the last `Failure`."""
        try:
            return self._paced(attempt)
        except Failure as failure:
            failed = [failure]
        import tenacity  # it is slow to import, and most calls succeed at once

        def next_attempt() -> T:
            if failed:  # tenacity must count the first attempt too
                raise failed.pop()
            return self._paced(attempt)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, Failure) and e.retry),
            wait=self._wait,
            stop=self._gives_up,
            before_sleep=_log,
            sleep=_sleep,
            reraise=True,
        )(next_attempt)

    def _paced(self, attempt: Callable[[], T]) -> T:
        if self._gap or self._paused_until > time.monotonic():
            self._wait_for_turn()
        result = attempt()
        self._has_connected = True
        return result

    def _wait_for_turn(self) -> None:
        """Wait out a pause that the provider asked for, and keep to `requests_per_minute`."""
        # Calls queue up and reserve no time slots, so a cancelled call wastes none.
        me = object()
        with self._lock:
            self._waiting.append(me)
        try:
            while True:
                with self._lock:
                    now, ahead = time.monotonic(), self._waiting.index(me) if self._gap else 0
                    paused, wait = self._paused_until - now, self._next_turn - now
                    if not ahead and paused <= 0 and wait <= 0:
                        self._next_turn = now + self._gap
                        return
                if paused > longest_wait():
                    raise Failure(RateLimitError("The provider has asked for a pause.", 429))
                if paused > 0:  # with jitter, so that the threads do not all resume at once
                    _sleep(paused + _jitter.uniform(0, min(paused, 1) / 4))
                else:
                    _sleep(min(1.0, max(wait, 0) + ahead * self._gap))
        finally:
            with self._lock:
                self._waiting.remove(me)

    def _wait(self, state: Any) -> float:
        """The seconds before the next attempt. After a 429, other threads wait as long."""
        failure: Failure = state.outcome.exception()
        backoff = min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(state.attempt_number - 1, 16))
        wait = _jitter.uniform(backoff / 2, backoff) if failure.wait is None else failure.wait
        holds_others = isinstance(failure.error, RateLimitError) and not failure.is_throttled
        if holds_others and wait <= LONGEST_WAIT:
            with self._lock:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
        return wait

    def _gives_up(self, state: Any) -> bool:
        failure: Failure = state.outcome.exception()
        retries = self._max_retries
        if retries is None:
            likely_wrong_url = not (failure.connected or self._has_connected)
            few = likely_wrong_url or failure.timed_out or CAN_FAIL_OVER.get()
            retries = FEW_RETRIES if few else USUAL_RETRIES
        return bool(state.attempt_number > retries or state.upcoming_sleep > longest_wait())


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's headers ask for."""
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if not math.isnan(seconds):
            return max(0.0, seconds)
    try:
        date = email.utils.parsedate_tz(headers.get("retry-after", ""))
        return date and max(0.0, email.utils.mktime_tz(date) - time.time())
    except (ValueError, OverflowError):
        return None


def _sleep(seconds: float) -> None:
    """Inside a run, its deadline or a cancel cuts the sleep short."""
    if (frame := current_frame()) is None:
        time.sleep(seconds)
    else:
        frame.sleep(seconds)


def longest_wait() -> float:
    """A wait beyond this fails the call. It is short if there is a model to fail over to."""
    if not CAN_FAIL_OVER.get():
        return LONGEST_WAIT
    frame = current_frame()
    left = frame.scope.time_left() if frame else None
    return LONGEST_BACKOFF if left is None else min(LONGEST_BACKOFF, left / 2)


def _log(state: Any) -> None:
    error = state.outcome.exception().error  # its words may quote the prompt or the key
    logger().info(
        "retrying a model call",
        error=type(error).__name__,
        status=error.status,
        attempt=state.attempt_number,
        wait=round(state.upcoming_sleep, 2),
    )
