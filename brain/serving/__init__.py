"""A pattern as a web service: an OpenAI model for clients, and a page for reviewers.

`app` puts the routes together. Those for chat clients are in `_completions`, and those for
reviewers in `_review`.
"""

# ruff: noqa: E402

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from brain._values.checks import import_extra

import_extra("starlette", "serve")  # first, so that a missing extra is reported with its remedy

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.routing import Route

from brain.authoring import ChildLike, checks
from brain.serving._completions import Completions
from brain.serving._http import Access, catch_errors, error_response
from brain.serving._review import Review
from brain.serving._service import Runners, Service

__all__ = ["app"]


def app(
    pattern: ChildLike,
    *,
    token: str | None = None,
    reviewer_token: str | None = None,
    context: Callable[[Request], Any] | None = None,
    user: Callable[[Request], Any] | None = None,
    hosts: Iterable[str] = (),
    name: str = "brain",
    max_runs: int = 256,
    max_body_bytes: int = 20_000_000,
) -> Starlette:
    """An ASGI app that serves a pattern as an OpenAI model, with a page for reviewers.

    Args:
        pattern: What answers. Give a `Runner` with a store, or runs last only as long as the app.
        token: The bearer token of chat clients. Without one, only loopback may chat.
        reviewer_token: The bearer token of reviewers. Without one, nobody may read or answer runs.
        context: Makes a run's context from Starlette's request. It may be async, and may raise
            `HTTPException`. When a reviewer resumes a run whose context this process does not
            have, `request.state.run` is its `RunInfo`; for a chat it is None.
        user: A function of the request, like `context`, that returns the name of who is chatting.
            With it, a retried request finds its run.
        hosts: The host names that the server is reached by, besides `localhost` and loopback.
        name: The model's name in replies.
        max_runs: The most runs at once for clients, and as many for reviewers, in each process.
        max_body_bytes: The largest request.
    """
    service = Service(
        Access(token, reviewer_token, hosts),
        Runners(pattern),
        checks.text("name", name),
        checks.function("context", context, "request"),
        checks.function("user", user, "request"),
        checks.whole_number("max_runs", max_runs),
        checks.whole_number("max_body_bytes", max_body_bytes),
    )
    completions, review = Completions(service), Review(service)
    routes = [
        Route("/v1/chat/completions", completions.create, methods=["POST"]),
        Route("/v1/models", completions.models),
        Route("/runs", review.runs),
        Route("/runs/{id:path}/answers", review.answer, methods=["POST"]),
        Route("/runs/{id:path}", review.run),
        Route("/", review.page),
    ]
    handlers, middleware = {HTTPException: error_response}, [Middleware(catch_errors)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
