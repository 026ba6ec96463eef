"""The routes for reviewers: listing, reading and answering runs, and the page that uses them."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from brain._runtime.dispatch import Resumption
from brain._runtime.frame import Scope
from brain._runtime.record import NoContextError
from brain._values.plain import to_plain
from brain.authoring import PatternResult
from brain.errors import BrainError, ConfigError, RunBusyError, StoreError, UnknownRunError
from brain.serving._http import HEADERS, Refusal, json_response, read_json
from brain.serving._service import Service, Slots, call_on_request
from brain.stores import RunInfo
from brain.stores._stored_run import StoredRun

_DEFAULT_PAGE, _LARGEST_PAGE = 50, 500
_HOW_TO_ANSWER = 'Send {"answers": {"ID": "approve"}}, with an id from the run\'s "pending".'


class _Answers(msgspec.Struct, forbid_unknown_fields=True):
    answers: dict[str, Any]
    by: str | None = None


class Review:
    """The handlers of `/` and `/runs`. Every one that gives data needs the reviewer token."""

    def __init__(self, service: Service) -> None:
        self._service, self._store = service, service.runners.store
        # Reviewers have their own slots, so that busy clients cannot lock them out.
        self._slots = Slots(service.max_runs)
        self._page, self._policy = _page()

    def page(self, request: Request) -> Response:
        """The page holds no data, so it is sent even with a 401. It then asks for the token."""
        status, headers = 200, {**HEADERS, "content-security-policy": self._policy}
        try:
            self._service.access.admit_reviewer(request)
        except Refusal as refusal:
            if refusal.status_code != 401:
                raise
            status, headers = 401, {**headers, **(refusal.headers or {})}
        return HTMLResponse(self._page, status, headers)

    def runs(self, request: Request) -> Response:
        self._service.access.admit_reviewer(request)
        query = dict(request.query_params)
        status, before = query.pop("status", None), query.pop("before", None)
        limit = query.pop("limit", str(_DEFAULT_PAGE))
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= _LARGEST_PAGE):
            raise Refusal(400, "bad_request", f"limit must be from 1 to {_LARGEST_PAGE}.")
        if not all(name.startswith("tag.") for name in query):
            raise Refusal(400, "bad_request", "A query takes status, limit, before and tag.NAME.")
        tags = {name.removeprefix("tag."): value for name, value in query.items()}
        try:
            found = self._store.runs(status, tags=tags, limit=int(limit), before=before)
        except ConfigError as error:
            raise _refusal(error) from None
        return json_response({"runs": [to_plain(run) for run in reversed(found)]})

    def run(self, request: Request) -> Response:
        self._service.access.admit_reviewer(request)
        return self._described(request)

    async def answer(self, request: Request) -> Response:
        """Resume a run with a reviewer's decisions. It goes on even if the reviewer disconnects."""
        service, runners = self._service, self._service.runners
        service.access.admit_reviewer(request)
        body = await read_json(request, _Answers, service.max_body_bytes, _HOW_TO_ANSWER)
        record, _, request.state.run = await run_in_threadpool(self._read, request)
        # A run that another program began was not wrapped in this server's `Chat`.
        runner = runners.chatting if "history" in record.kwargs else runners.as_given

        said = Resumption(answers=body.answers, by=body.by)

        async def resume(context: Any) -> None:
            def start(scope: Scope) -> PatternResult:
                return runner._resume(record.id, said, context, scope)

            async for _ in self._slots.run(start, events=False):
                pass

        try:
            try:
                await resume(None)  # this process may still have the client's context
            except NoContextError:
                await resume(await call_on_request(service.context, request))
        except BrainError as error:
            raise _refusal(error) from None
        return await run_in_threadpool(self._described, request)

    def _read(self, request: Request) -> tuple[StoredRun, PatternResult, RunInfo]:
        try:
            record = StoredRun(self._store._tables, request.path_params["id"]).read()
        except BrainError as error:
            raise _refusal(error) from None
        return record, record.result(), self._store._info_of(record)

    def _described(self, request: Request) -> Response:
        """The run as JSON: its whole result, or with `?view` only what the page shows."""
        record, result, info = self._read(request)
        if "view" not in request.query_params:
            return json_response(result.to_dict() | to_plain(info))
        # Drafts go as text, since JavaScript would round a long number in what is to be approved.
        drafts = {each["id"]: _as_text(each["draft"]) for each in result.pending}
        can_go_on = not (record.is_over or record.is_cancelled or drafts)
        view = {"html": result._repr_html_(), "drafts": drafts, "can_go_on": can_go_on}
        return json_response(to_plain(info) | view)


def _as_text(draft: Any) -> str:
    if draft is None or isinstance(draft, str):
        return draft or ""
    return json.dumps(to_plain(draft), indent=2, ensure_ascii=False)


def _refusal(error: BrainError) -> Refusal:
    """An error with its real message. That is safe, since a reviewer can read whole runs anyway."""
    if isinstance(error, UnknownRunError):
        return Refusal(404, "unknown_run", "There is no run with this id.")
    if isinstance(error, RunBusyError):
        return Refusal(409, "busy", str(error), retry=True)
    if isinstance(error, ConfigError):
        return Refusal(400, "bad_request", str(error))
    return Refusal(503 if isinstance(error, StoreError) else 500, "error", str(error))


def _page() -> tuple[str, str]:
    """The page, and a Content-Security-Policy that lets it run its own script and no other."""
    html, script = (
        resources.files("brain.serving").joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html.replace("<script></script>", f"<script>{script}</script>"), policy
