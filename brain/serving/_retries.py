"""Which run a request is for, so that a retry repeats no effect.

The `openai` client sends a retry with no key of its own, only with a count in a header. So it looks
just like another user's retry of the same words, unless the request says who is asking.
"""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any

import msgspec
from starlette.requests import Request

from brain._runtime.record import Origin, identity_of
from brain._values.plain import digest, to_plain
from brain.serving._http import Refusal
from brain.serving._messages import ChatRequest
from brain.stores import Store

WINDOW = 3600.0  # seconds. By default that client's last try comes within 20 minutes.


def origin_of(request: Request, chat: ChatRequest, context: Any, user: str | None) -> Origin:
    """Who is asking. `user` is what the app's `user` function gave, if it has one."""
    named, is_sure = chat.user or chat.safety_identifier, identity_of(context).is_sure
    client = digest(user, named, user is None and request.headers.get("authorization"))
    return Origin(
        client=client, is_named=bool(user or named), is_personal=bool(user or named) and is_sure
    )


def run_id_for(
    request: Request, chat: ChatRequest, context: Any, user: str | None, store: Store
) -> str:
    key, (identity, is_sure, _) = request.headers.get("idempotency-key"), identity_of(context)
    if key and not is_sure and user is None:
        message = (
            "This server cannot tell whose Idempotency-Key this is. It needs a user= function, "
            "or a context that is plain data."
        )
        raise Refusal(400, "unknown_user", message)
    if user is None:
        sender = [request.headers.get("authorization"), to_plain(context, lambda part: "")]
    else:
        sender = [user]
    named = chat.user or chat.safety_identifier
    basis = json.dumps([sender, named, key]).encode() + msgspec.json.encode(chat.messages)
    start = f"chatcmpl-{hashlib.sha256(basis).hexdigest()[:32]}"
    # One login may serve several tenants. Release 0.2 did not tell them apart, and its runs go on.
    if user is not None and context is not None and not (key and store._is_before_owners(start)):
        start = f"chatcmpl-{digest(start, identity)}"
    if key:
        return start
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    earlier = store._tables.newest_like(start, WINDOW) if is_retry else None
    if earlier is None:
        return start + os.urandom(8).hex()
    if (user or named) and is_sure:
        return earlier
    message = (
        "This is a retry, and an equal request has already begun, so its effects may have "
        "happened. To make retries safe, send an Idempotency-Key header or the field 'user'."
    )
    raise Refusal(409, "unsafe_retry", message)
