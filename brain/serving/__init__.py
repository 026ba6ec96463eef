"""A pattern as a web service: a model for chat clients, and an inbox for reviewers.

`app` puts the routes together. Those for clients are in `_completions`, `_responses` and `_ag_ui`,
which each read one format and leave the run to `_asking`. Those for reviewers are in `_review`.
"""

# ruff: noqa: E402

from __future__ import annotations

import functools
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
from brain.serving import _ag_ui, _completions, _responses, _review
from brain.serving._http import Access, catch_errors, error_response
from brain.serving._service import Service, Working, runner_to_serve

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
    access = Access(token, reviewer_token, hosts)
    service = Service(
        runner_to_serve(pattern),
        checks.text("name", name),
        checks.function("context", context, "request"),
        checks.function("user", user, "request"),
        checks.function("client_may_answer", client_may_answer, "question"),
        checks.whole_number("max_runs", max_runs),
        checks.whole_number("max_body_bytes", max_body_bytes),
    )

    def for_clients(method: str, path: str, handle: Callable[[Service, Request], Any]) -> Route:
        async def endpoint(request: Request) -> Any:
            access.admit_client(request)
            return await handle(service, request)

        return Route(path, endpoint, methods=[method], name=handle.__name__)

    def for_reviewers(method: str, path: str, handle: Callable[[Service, Request], Any]) -> Route:
        async def endpoint(request: Request) -> Any:
            access.admit_reviewer(request)
            with _review.errors_shown():
                return await handle(service, request)

        return Route(path, endpoint, methods=[method], name=handle.__name__)

    routes = [
        for_clients("POST", "/v1/chat/completions", _completions.create),
        for_clients("POST", "/v1/responses", _responses.create),
        for_clients("GET", "/v1/responses/{id}", _responses.retrieve),
        for_clients("POST", "/v1/responses/{id}/cancel", _responses.cancel),
        for_clients("GET", "/v1/models", _completions.models),
        for_clients("GET", "/v1/models/{id:path}", _completions.models),
        for_clients("POST", "/ag-ui", _ag_ui.run),
        for_reviewers("GET", "/runs", _review.Listing(service.store).runs),
        for_reviewers("POST", "/runs/{id:path}/answers", _review.answer),
        for_reviewers("POST", "/runs/{id:path}/dismiss", _review.dismiss),
        for_reviewers("GET", "/runs/{id:path}", _review.show),
        for_reviewers("GET", "/files/{sha256}", _review.file),
        Route("/", functools.partial(_review.page, access), name="page"),
    ]
    working = Working(service)
    return Starlette(
        routes=routes,
        middleware=[Middleware(catch_errors), Middleware(working.middleware)],
        exception_handlers={HTTPException: error_response},
        lifespan=working.lifespan,
    )
