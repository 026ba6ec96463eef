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

    It also runs a worker, for the runs that are answered, woken, or left by a dead server. A run
    that it cannot go on with is set aside for a reviewer. Apps that share a store must give their
    Runners different names, which keep their runs apart.

    **Clients** have `POST /v1/chat/completions`, `POST /v1/responses`, `GET /v1/responses/{id}`,
    `POST /v1/responses/{id}/cancel`, `GET /v1/models`, `GET /v1/models/{id}` and `POST /ag-ui`.
    Any model name will do. The tests use the `openai` SDK, Pydantic AI, OpenAI Agents, LangChain
    and our own `openai:`, each at its defaults. Of a request:

    - Text and images are used, but not an image's `detail` or a message's `name`. An image is a
      base64 data URL, or an address that is handed to the provider and never fetched.
    - `instructions`, and `system` or `developer` messages, are sent as the user's, so they cannot
      replace the tree's instructions. One that follows the user's message is moved to the start.
      Such a message has passed no step of the tree, so an agent behind a step that changes the
      text, such as a redactor, is not shown it.
    - `tools`, and another model's tool calls, results and reasoning, are left out. The reply's
      header `X-Ignored-Fields` names them.
    - These have no effect, and are named likewise: `temperature`, `top_p`, `seed`, the penalties,
      the limits on tokens and calls, reasoning, verbosity, `service_tier`, `store`, `metadata`,
      `include`, `truncation`, the prompt cache's settings and `parallel_tool_calls`; and over
      AG-UI, `tools`, `state`, `context` and `forwardedProps`.
    - OpenAI's routes refuse any other field with 400, such as a `tool_choice` that forces a call,
      `n` over 1, `stop`, a JSON format, `logprobs`, audio or files.

    **A request's sender** is its context, with what `user` gives or else its `Authorization`
    header. Retries, histories and responses are found by it, so `context` and `user` must give the
    same each time, also for a request with no body. Of a context that is no plain data, only the
    texts and the numbers that say who is meant are compared. A sender is *named* if `user` or the
    request's field `user` names the user, and any context is plain data. With no `user` function,
    an `Idempotency-Key` of your own needs a context that is plain data.

    **Reviewers** have the page at `/`, which takes its token from a link that ends in
    `#token=...` or asks for it, and these routes:

    - `GET /runs` gives `{"runs": [...], "counts": {...}}`. Each run is its `RunInfo`, with `needs`
      and `decisions`. The counts follow the tags, and stop at 10,000. It takes:
        - `needs`, which is `question`, `outcome`, `failure` or `any`;
        - `status` and `tag.NAME`, as `store.runs` does;
        - `search`, whose words must all be in the id, task, tags or open questions. This reads
          each run that the other fields match;
        - `order=newest` with the id `before` for the next page, or `order=oldest` with `after`;
        - `limit`, which is 50 by default and at most 500.
    - `GET /runs/{id}` gives its `RunInfo` and `result.to_dict()` in one object, with `needs`,
      `audit` and `conversation`.
    - `POST /runs/{id}/answers` resumes it with the body's `answers` (by question id), `by` and
      `retry_failed`, and gives the same. With `{"answers": {}}` a stopped or crashed run goes on.
      A decision names its question, so it can land on no other.
    - `POST /runs/{id}/dismiss` dismisses it with the body's `by` and `text`, and gives the same.
    - `GET /files/{sha256}` gives an attachment's bytes.

    Args:
        pattern: What answers. Give a `Runner` with a store, or runs last only as long as the app.
        token: The bearer token of chat clients. Without one, only loopback may chat.
        reviewer_token: The bearer token of reviewers. Without one, their routes answer 403.
        context: Makes a run's context from Starlette's request. It may be async, and may raise
            `HTTPException`. When a reviewer or the worker goes on with a run whose context this
            process does not have, `request.state.run` is its `RunInfo`; for a chat it is None.
            Make the context from that run's tags, since the request is then the reviewer's, or
            for the worker one with no headers. A context that differs from the first is refused,
            unless the Runner's `tags=` makes the same tags of it.
        user: A function of the request, like `context`, that returns the name of who is chatting.
            With it, a retried request finds its run, and a response is that user's alone.
        client_may_answer: `f(question)` says whether an AG-UI client may see and answer it. By
            default only reviewers may. The interrupt then has the question as its `message`, and
            its `draft` and `choices` in `metadata`. The client's `payload` is a decision as for
            `resume`, or `{"approved": true}`, and `cancelled` rejects. It can only approve or
            reject a tool's call, since an edit or "always" would allow what `f` never saw. It is
            never asked whether an effect happened. For example: `lambda question:
            question.get("tool") == "refund" and question["arguments"]["amount"] <= 20`.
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
