"""The routes for reviewers: listing, reading and answering runs, and the page that uses them."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping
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
from brain.serving._http import HEADERS, Access, Json, Refusal, bad_body, json_response, read_json
from brain.serving._run_view import RunView, can_go_on, version_of
from brain.serving._service import Service, call_given
from brain.stores import Store, _inbox, _queries
from brain.stores._database import key
from brain.stores._journal import CONTEXTS
from brain.stores._needs import NEEDS, calls_in_doubt
from brain.stores._references import read_file
from brain.stores._run_tables import Row
from brain.stores._store import Audit, check_status, info_of
from brain.stores._stored_run import StoredRun

_HOW_TO_ANSWER = 'Send {"answers": {"ID": "approve"}}, with an id from the run\'s "pending".'
_DEFAULT_PAGE, _LARGEST_PAGE = 50, 500
_MOST_TAGS = 20
_FIELDS = ("status", "needs", "search", "order", "limit", "before", "after")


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


@contextlib.contextmanager
def errors_shown() -> Iterator[None]:
    """The library's errors keep their text, since a reviewer may read whole runs anyway."""
    try:
        yield
    except UnknownRunError:
        raise Refusal(404, "unknown_run", "There is no run with this id.") from None
    except RunBusyError:
        message = "This run is being worked on. Wait for it to end or to pause."
        raise Refusal(409, "busy", message, retry=True) from None
    except ConfigError as error:
        raise Refusal(400, "bad_request", str(error)) from None
    except BrainError as error:
        raise Refusal(503 if isinstance(error, StoreError) else 500, "error", str(error)) from None


def page(access: Access, request: Request) -> Response:
    """The page holds no data, so it is sent even with a 401. It then asks for the token."""
    html, policy = _page()
    status, headers = 200, {**HEADERS, "content-security-policy": policy}
    try:
        access.admit_reviewer(request)
    except Refusal as refusal:
        if refusal.status_code != 401:
            raise
        status, headers = 401, {**headers, **(refusal.headers or {})}
    return HTMLResponse(html, status, headers)


async def show(service: Service, request: Request) -> Response:
    return await run_in_threadpool(_described, service, request)


async def file(service: Service, request: Request) -> Response:
    """An attachment's bytes, by their SHA-256. They have no type, so no browser runs them."""
    query, name = service.store._tables.db.query, key(request.path_params["sha256"])
    try:
        data = await run_in_threadpool(read_file, query, name)
    except ValueError:
        raise Refusal(404, "unknown_file", "The store has no such file.") from None
    return Response(data, 200, HEADERS, "application/octet-stream")


async def answer(service: Service, request: Request) -> Response:
    """Record decisions, and go on with the run. It goes on even if the reviewer disconnects."""
    body = await read_json(request, _Answers, service.max_body_bytes, _HOW_TO_ANSWER)
    if body.answers is None and not body.retry_failed:
        raise bad_body("it has neither answers nor retry_failed", _HOW_TO_ANSWER)
    run = await run_in_threadpool(service.store._stored_run, request.path_params["id"])
    _refuse_empty(run, body.answers or {})
    is_ours = _is_ours(service, run)
    if not body.answers:
        _refuse_if_changed(run.row, request)
        if not is_ours:
            message = f"This run is one of {run.row.runner!r}. Resume it with that Runner."
            raise Refusal(409, "other_runner", message)
    goes_on = is_ours and (body.retry_failed or not (run.is_over or run.final))
    if goes_on:
        await _find_context(service, run, request)
    await run_in_threadpool(people.apply, run, None, body.answers, body.by)
    if goes_on and "view" in request.query_params:  # the page follows the run by itself
        await service.reviewers.detach(_resuming(service, run, body, 0))
    elif goes_on:
        await service.reviewers.run(_resuming(service, run, body, BUSY_SECONDS))
    return await run_in_threadpool(_described, service, request)


async def dismiss(service: Service, request: Request) -> Response:
    """Take a run off the list. One that is stuck, or has an open question, is cancelled."""
    body = await read_json(request, _Dismissal, service.max_body_bytes)

    def dismiss() -> Response:
        run = (view := RunView(service.store, request.path_params["id"])).run
        _refuse_if_changed(run.row, request)
        if not run.row.needs:
            raise Refusal(409, "not_listed", "This run needs nobody, so it is not dismissed.")
        calls = [call.number for call in calls_in_doubt(run)]
        run.note_action("dismiss", body.by, needs="", text=body.text, calls=calls)
        if view.is_ended_by_dismissal:
            service.store.cancel(run.id)
        return _described(service, request)

    return await run_in_threadpool(dismiss)


def _is_ours(service: Service, run: StoredRun) -> bool:
    """A store may have the runs of other Runners, which are left to their own workers."""
    is_named_so = run.row.runner in ("", key(service.runner._run_name))
    return is_named_so or service.runner._has_pattern_of(run)


async def _find_context(service: Service, run: StoredRun, request: Request) -> None:
    """Unless this process still has the run's context, make it. Then any thread finds it."""
    if run.had_context and CONTEXTS.get(run) is None:
        request.state.run = await run_in_threadpool(service.store._info_of, run)
        context = await call_given(service.context, request)
        await run_in_threadpool(check_remade, service.runner, run, context)
        run.use_context(context)
        run.check_context()
        CONTEXTS.put(run, (run.context, run.has_other_context))


def _resuming(service: Service, run: StoredRun, body: _Answers, patience: float) -> Start:
    """After a decision, a worker may be quicker. Then this waits so long for that."""
    runner = service.runner._runner_of(run)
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


def _described(service: Service, request: Request) -> Response:
    """The run as JSON: its whole result, or with `?view` what the page shows.

    The page says which version it has, and gets nothing while the run rests at that.
    """
    id, known = request.path_params["id"], request.query_params.get("view")
    if known and not (row := service.store._row(id)).owner and known == version_of(row):
        return Response(None, 204, HEADERS)
    if known is not None:
        view = RunView(service.store, id)
        return json_response(view.for_page(_is_ours(service, view.run)))
    view = RunView(service.store, id, audit := Audit())
    if view.damage and request.method != "POST":
        raise StoreError(view.damage)
    events = [] if view.damage else audit.events
    about = {"needs": view.run.row.needs, "audit": events, "conversation": view.conversation()}
    info = to_plain(service.store._info_of(view.run))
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


@functools.cache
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


class Listing:
    """`GET /runs`: a page of the runs that match a query, and how many need a person."""

    def __init__(self, store: Store) -> None:
        self._store, self._tables = store, store._tables
        # Each open page asks every few seconds, and a waiting run's whole journal must be read.
        # Its row can be the key, since that changes with all that is sent to the run.
        self._waiting: dict[Row, Json] = {}
        self._most_waiting = _LARGEST_PAGE

    async def runs(self, _service: Service, request: Request) -> Response:
        return json_response(await run_in_threadpool(self._page, request.query_params))

    def _page(self, query: Mapping[str, str]) -> Json:
        limit, tags = _checked(query)
        words = query.get("search", "").casefold().split()
        _queries.sort_out(self._tables)
        runs = self._runs(query, tags, max(limit, _DEFAULT_PAGE) if words else limit)
        found = (run for run in runs if not words or _has_all(run, words))
        counts = _queries.counts(self._tables, tags)
        return {"runs": list(itertools.islice(found, limit)), "counts": counts}

    def _runs(self, query: Mapping[str, str], tags: dict[str, str], page: int) -> Iterator[Json]:
        """They are read in pages, so that a long search holds up no run."""
        last = query.get("before", query.get("after"))
        beyond = None if last is None else self._store._row(last)
        options: Any = {"needs": query.get("needs"), "oldest_first": query.get("order") == "oldest"}
        while listed := self._tables.listed(query.get("status"), tags, page, beyond, **options):
            their_tags = self._tables.tags([row for row, _ in listed])
            for row, first_entry in listed:
                is_waiting = row.status == "suspended" and not row.owner
                try:
                    run = self._of_waiting(row) if is_waiting else self._described(row, first_entry)
                except UnknownRunError:
                    continue  # it was deleted meanwhile
                except StoreError:  # one that is damaged must not hide the rest
                    info = info_of(row, "(This run cannot be read.)", PatternResult(ok=False), {})
                    run = to_plain(info) | {"decisions": []}
                yield run | {"tags": their_tags[row.key], "needs": row.needs}
            if len(listed) < page:
                return
            beyond = listed[-1][0]

    def _of_waiting(self, row: Row) -> Json:
        """Only runs that no longer wait leave the cache, since a search reads all the others."""
        if (run := self._waiting.get(row)) is None:
            if len(self._waiting) > self._most_waiting:
                known = self._waiting
                self._waiting = {r: known[r] for r in self._tables.suspended() if r in known}
                self._most_waiting = 2 * len(self._waiting) + _LARGEST_PAGE
            run = self._waiting[row] = self._described(row)
        return run

    def _described(self, row: Row, first_entry: str = "") -> Json:
        """Its decisions are those in its inbox, so that no journal is read for them."""
        sent = _inbox.letters(self._tables, row, 0) if row.mail else []
        decisions = [_decision(letter.read()) for letter in sent if letter.kind != "event"]
        info = self._store._info(row, first_entry, {})
        return {**to_plain(info), "decisions": [each for each in decisions if each]}


def _checked(query: Mapping[str, str]) -> tuple[int, dict[str, str]]:
    """The limit and the tags of a query."""
    if not all(name in _FIELDS or name.startswith("tag.") for name in query):
        raise ConfigError(f"A query takes {', '.join(_FIELDS)} and tag.NAME.")
    limit, order = query.get("limit", str(_DEFAULT_PAGE)), query.get("order", "newest")
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= _LARGEST_PAGE):
        raise ConfigError(f"limit must be from 1 to {_LARGEST_PAGE}.")
    if order not in ("newest", "oldest") or ("before" if order == "oldest" else "after") in query:
        raise ConfigError("order is newest, which goes with before, or oldest, with after.")
    if query.get("needs", "any") not in ("any", *NEEDS):
        raise ConfigError(f"needs must be one of {', '.join(NEEDS)} and any.")
    check_status(query.get("status"))
    tags = {name[4:]: value for name, value in query.items() if name.startswith("tag.")}
    if len(tags) > _MOST_TAGS:
        raise ConfigError(f"A query takes at most {_MOST_TAGS} tags.")
    return int(limit), tags


def _decision(letter: Json) -> Json | None:
    if letter.get("expired"):
        return {"decision": "expired", "by": None}
    answer = letter.get("answer")
    choice = answer.get("decision") if isinstance(answer, dict) else letter.get("action")
    if choice == "undelivered":
        return None
    return {"decision": str(choice or "answer"), "by": letter["by"]}


def _has_all(run: Json, words: list[str]) -> bool:
    """Whether each word is in its id, its task, its tags or its open questions."""
    texts = [run["id"], run["task"], *map("=".join, run["tags"].items())]
    for question in run["pending"]:
        texts += question["question"], json.dumps(question["draft"], ensure_ascii=False)
    text = "\n".join(texts).casefold()
    return all(word in text for word in words)
