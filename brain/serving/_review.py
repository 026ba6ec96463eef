"""The routes for reviewers: listing, reading and answering runs, and the page that uses them."""

from __future__ import annotations

import base64
import functools
import hashlib
import time
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import attrs
import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from brain._runtime import people
from brain._runtime.dispatch import Resumption
from brain._runtime.events import Start
from brain._runtime.frame import Scope
from brain._runtime.threads import POLL
from brain._values.plain import to_plain
from brain._work.worker import check_remade
from brain.authoring import PatternResult
from brain.errors import BrainError, ConfigError, RunBusyError, StoreError, UnknownRunError
from brain.serving._asking import BUSY_SECONDS
from brain.serving._http import HEADERS, Refusal, bad_body, json_response, read_json
from brain.serving._listing import Listing
from brain.serving._run_view import RunView, can_go_on, version_of
from brain.serving._service import Service, call_given
from brain.stores._database import key
from brain.stores._journal import CONTEXTS
from brain.stores._needs import calls_in_doubt
from brain.stores._references import read_file
from brain.stores._run_tables import Row
from brain.stores._stored_run import StoredRun

_HOW_TO_ANSWER = 'Send {"answers": {"ID": "approve"}}, with an id from the run\'s "pending".'

Handler = Callable[["Review", Request], Awaitable[Response]]


class _Signed(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    by: str | None = None

    def __post_init__(self) -> None:
        if self.by is not None and not self.by.strip():
            raise ValueError("by is empty, and must say who decides")


class _Answers(_Signed):
    answers: dict[str, Any] | None = None
    retry_failed: bool = False


class _Dismissal(_Signed):
    text: str = ""


def _for_reviewers(handle: Handler) -> Handler:
    """It needs the reviewer token. Errors keep their text, since a reviewer reads whole runs."""

    @functools.wraps(handle)
    async def checked(self: Review, request: Request) -> Response:
        self.service.access.admit_reviewer(request)
        try:
            return await handle(self, request)
        except UnknownRunError:
            raise Refusal(404, "unknown_run", "There is no run with this id.") from None
        except RunBusyError:
            message = "This run is being worked on. Wait for it to end or to pause."
            raise Refusal(409, "busy", message, retry=True) from None
        except ConfigError as error:
            raise Refusal(400, "bad_request", str(error)) from None
        except BrainError as error:
            status = 503 if isinstance(error, StoreError) else 500
            raise Refusal(status, "error", str(error)) from None

    return checked


class Review:
    """The handlers of `/`, `/runs` and `/files`."""

    def __init__(self, service: Service) -> None:
        self.service, self._store = service, service.runners.store
        self._listing = Listing(self._store)
        self._page, self._policy = _page()

    def page(self, request: Request) -> Response:
        """The page holds no data, so it is sent even with a 401. It then asks for the token."""
        status, headers = 200, {**HEADERS, "content-security-policy": self._policy}
        try:
            self.service.access.admit_reviewer(request)
        except Refusal as refusal:
            if refusal.status_code != 401:
                raise
            status, headers = 401, {**headers, **(refusal.headers or {})}
        return HTMLResponse(self._page, status, headers)

    @_for_reviewers
    async def runs(self, request: Request) -> Response:
        return json_response(await run_in_threadpool(self._listing.page, request.query_params))

    @_for_reviewers
    async def run(self, request: Request) -> Response:
        return await run_in_threadpool(self._described, request)

    @_for_reviewers
    async def file(self, request: Request) -> Response:
        """An attachment's bytes, by their SHA-256. They have no type, so no browser runs them."""
        query, name = self._store._tables.db.query, key(request.path_params["sha256"])
        try:
            data = await run_in_threadpool(read_file, query, name)
        except ValueError:
            raise Refusal(404, "unknown_file", "The store has no such file.") from None
        return Response(data, 200, HEADERS, "application/octet-stream")

    @_for_reviewers
    async def answer(self, request: Request) -> Response:
        """Record decisions, and go on with the run. It goes on even if the reviewer disconnects."""
        service = self.service
        body = await read_json(request, _Answers, service.max_body_bytes, _HOW_TO_ANSWER)
        if body.answers is None and not body.retry_failed:
            raise bad_body("it has neither answers nor retry_failed", _HOW_TO_ANSWER)
        run = await run_in_threadpool(self._store._stored_run, request.path_params["id"])
        _refuse_empty(run, body.answers or {})
        is_ours = self._is_ours(run)
        if not body.answers:
            _refuse_if_changed(run.row, request)
            if not is_ours:
                message = f"This run is one of {run.row.runner!r}. Resume it with that Runner."
                raise Refusal(409, "other_runner", message)
        goes_on = is_ours and (body.retry_failed or not (run.is_over or run.final))
        if goes_on:
            await self._find_context(run, request)
        await run_in_threadpool(people.apply, run, None, body.answers, body.by)
        if goes_on and "view" in request.query_params:  # the page follows the run by itself
            await service.reviewers.detach(self._resuming(run, body, 0))
        elif goes_on:
            await service.reviewers.run(self._resuming(run, body, BUSY_SECONDS))
        return await run_in_threadpool(self._described, request)

    @_for_reviewers
    async def dismiss(self, request: Request) -> Response:
        """Take a run off the list. One that is stuck, or has an open question, is cancelled."""
        body = await read_json(request, _Dismissal, self.service.max_body_bytes)

        def dismiss() -> Response:
            run = (view := RunView(self._store, request.path_params["id"])).run
            _refuse_if_changed(run.row, request)
            if not run.row.needs:
                raise Refusal(409, "not_listed", "This run needs nobody, so it is not dismissed.")
            calls = [call.number for call in calls_in_doubt(run)]
            run.note_action("dismiss", body.by, needs="", text=body.text, calls=calls)
            if view.is_ended_by_dismissal:
                self._store.cancel(run.id)
            return self._described(request)

        return await run_in_threadpool(dismiss)

    def _is_ours(self, run: StoredRun) -> bool:
        """A store may have the runs of other Runners, which are left to their own workers."""
        runner = self.service.runners.as_given
        return run.row.runner in ("", key(runner._run_name)) or runner._has_pattern_of(run)

    async def _find_context(self, run: StoredRun, request: Request) -> None:
        """Unless this process still has the run's context, make it. Then any thread finds it."""
        if run.had_context and CONTEXTS.get(run) is None:
            request.state.run = await run_in_threadpool(self._store._info_of, run)
            context = await call_given(self.service.context, request)
            await run_in_threadpool(check_remade, self.service.runners.as_given, run, context)
            run.use_context(context)
            run.check_context()
            CONTEXTS.put(run, (run.context, run.has_other_context))

    def _resuming(self, run: StoredRun, body: _Answers, patience: float) -> Start:
        """After a decision, a worker may be quicker. Then this waits so long for that."""
        runner = self.service.runners.as_given._runner_of(run)
        said, end = Resumption(retry_failed=body.retry_failed), time.monotonic() + patience

        def start(scope: Scope) -> PatternResult:
            def on_open(record: Any) -> None:
                if not (body.answers or run.pending()) and can_go_on(run):
                    record.note_action("retry", body.by, needs="")
                if scope.on_open is not None:
                    scope.on_open(record)

            while True:
                try:
                    return runner._resume(run.id, said, None, attrs.evolve(scope, on_open=on_open))
                except RunBusyError:
                    if not body.answers:
                        raise
                    if time.monotonic() > end:
                        return run.result()
                    time.sleep(POLL)

        return start

    def _described(self, request: Request) -> Response:
        """The run as JSON: its whole result, or with `?view` what the page shows.

        The page says which version it has, and gets nothing while the run rests at that.
        """
        id, known = request.path_params["id"], request.query_params.get("view")
        if known and not (row := self._store._row(id)).owner and known == version_of(row):
            return Response(None, 204, HEADERS)
        view = RunView(self._store, id)
        if known is not None:
            return json_response(view.for_page(self._is_ours(view.run)))
        audit = [] if view.damage and request.method == "POST" else self._store.audit(id)
        about = {"needs": view.run.row.needs, "audit": audit, "conversation": view.conversation()}
        info = to_plain(self._store._info_of(view.run))
        return json_response(view.run.result().to_dict() | info | about)


def _refuse_if_changed(row: Row, request: Request) -> None:
    """A decision names its question. For any other action, the page names what it has shown."""
    if request.query_params.get("view") not in (None, "", version_of(row)):
        raise Refusal(409, "changed", "This run has changed meanwhile. Look at it again.")


def _refuse_empty(run: StoredRun, answers: dict[str, Any]) -> None:
    """A decision is final, so one that lacks its text is taken for a slip."""
    for question in run.pending():
        text = answers.get(question["id"])
        if isinstance(text, dict) and "choices" in question:
            needed = question["choices"].get(choice := str(text.get("decision")))
            text = text.get(needed) if choice != "done" else None  # an effect may give nothing
        if isinstance(text, str) and not text.strip():
            raise bad_body("the answer is empty")


def _page() -> tuple[str, str]:
    """The page, and a Content-Security-Policy that lets it run its own script and no other."""
    html, style, *scripts = (
        resources.files("brain.serving").joinpath("page", name).read_text("utf-8")
        for name in ("page.html", "page.css", "elements.js", "questions.js", "run.js", "inbox.js")
    )
    script = '"use strict";\n' + "\n".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    return html.replace("<script></script>", f"<script>{script}</script>"), policy
