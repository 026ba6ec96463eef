"""A pattern as a web service: a model for chat clients, and an inbox for reviewers.

`app` puts the routes together. Those for clients are in `_completions`, `_responses` and `_ag_ui`,
which each read one format and leave the run to `_asking`. Those for reviewers are in `_review`.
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
from brain.serving._ag_ui import AgUi
from brain.serving._completions import Completions
from brain.serving._http import Access, catch_errors, error_response
from brain.serving._responses import Responses
from brain.serving._review import Review
from brain.serving._service import Runners, Service
from brain.serving._working import Working

__all__ = ["app"]


def app(
    pattern: ChildLike,
    *,
    token: str | None = None,
    reviewer_token: str | None = None,
    context: Callable[[Request], Any] | None = None,
    user: Callable[[Request], Any] | None = None,
    client_may_answer: Callable[[dict[str, Any]], Any] | None = None,
    hosts: Iterable[str] = (),
    name: str = "brain",
    max_runs: int = 256,
    max_body_bytes: int = 20_000_000,
) -> Starlette:
    """An ASGI app that serves a pattern as an OpenAI model and over AG-UI, with a reviewers' page.

    It also runs a worker, for the runs that are answered, woken, or left by a dead server.

    Args:
        pattern: What answers. Give a `Runner` with a store, or runs last only as long as the app.
        token: The bearer token of chat clients. Without one, only loopback may chat.
        reviewer_token: The bearer token of reviewers. Without one, nobody may read or answer runs.
        context: Makes a run's context from Starlette's request. It may be async, and may raise
            `HTTPException`. When a reviewer or the worker goes on with a run whose context this
            process does not have, `request.state.run` is its `RunInfo`; for a chat it is None.
        user: A function of the request, like `context`, that returns the name of who is chatting.
            With it, a retried request finds its run, and a response is that user's alone.
        client_may_answer: `f(question)` says whether an AG-UI client may see and answer it. By
            default only reviewers may.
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
        checks.function("client_may_answer", client_may_answer, "question"),
        checks.whole_number("max_runs", max_runs),
        checks.whole_number("max_body_bytes", max_body_bytes),
    )
    completions, responses, review = Completions(service), Responses(service), Review(service)
    routes = [
        Route("/v1/chat/completions", completions.create, methods=["POST"]),
        Route("/v1/responses", responses.create, methods=["POST"]),
        Route("/v1/responses/{id}", responses.retrieve),
        Route("/v1/responses/{id}/cancel", responses.cancel, methods=["POST"]),
        Route("/v1/models", completions.models),
        Route("/v1/models/{id:path}", completions.model),
        Route("/ag-ui", AgUi(service).run, methods=["POST"]),
        Route("/runs", review.runs),
        Route("/runs/{id:path}/answers", review.answer, methods=["POST"]),
        Route("/runs/{id:path}/dismiss", review.dismiss, methods=["POST"]),
        Route("/runs/{id:path}", review.run),
        Route("/files/{sha256}", review.file),
        Route("/", review.page),
    ]
    working = Working(service)
    return Starlette(
        routes=routes,
        middleware=[Middleware(catch_errors), Middleware(working.middleware)],
        exception_handlers={HTTPException: error_response},
        lifespan=working.lifespan,
    )
