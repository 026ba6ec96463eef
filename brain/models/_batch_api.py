"""OpenAI's Batch API and Anthropic's Message Batches, behind one interface.

How a request ended is given in one form for both, which a store keeps: `{"status": ..., "body":
...}`, as if it had been sent alone. The status is None where the provider gives none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

from brain.errors import ConfigError, ModelError
from brain.models._choice import model_name
from brain.models._endpoint import Endpoint, lines_in
from brain.models._wire import Json, decode, encode
from brain.stores._requests import Submitted

MOST_REQUESTS, MOST_BYTES = 50_000, 100_000_000  # in one batch. Both providers take that many
_CLOCKS_DIFFER = 86_400  # seconds, at most, between a store's clock and a provider's

Keep = Callable[[Iterator[tuple[str, Json]]], Any]  # takes outcomes, each with its custom id


def _never_run(why: str, *, retry: bool) -> Json:
    message = f"The provider's batch {why} before this request was run."
    return {"status": None, "body": {"error": {"message": message, "should_retry": retry}}}


_MISSING = _never_run("ended", retry=False)
_EXPIRED, _CANCELLED = _never_run("expired", retry=True), _never_run("was cancelled", retry=False)
# By the providers' words for a batch or a request that ended early.
_NEVER_RUN = {"expired": _EXPIRED, "cancelled": _CANCELLED, "canceled": _CANCELLED}
_NEVER_RUN |= {"batch_expired": _EXPIRED, "batch_cancelled": _CANCELLED}


class Standing(NamedTuple):
    """What a provider says of a batch.

    Attributes:
        stage: `"checking"`, `"running"`, `"ended"`, or `"refused"` if none of it was run.
        errors: Why it was refused. Each has a `message`, and may have a `code` and a `line`.
        results: The paths of its results.
        leftovers: The paths of all that the provider keeps of it.
        if_missing: The outcome of a request that is not among the results.
    """

    stage: str
    errors: list[Json]
    results: list[str]
    leftovers: list[str]
    if_missing: Json = _MISSING


class BatchApi:
    """The batch API of one account, for one model."""

    _batches: ClassVar[str]  # the path
    _after: ClassVar[str]  # the parameter that turns a list's page

    def __init__(self, endpoint: Endpoint, path: str, model: str) -> None:
        self._endpoint, self._path, self._model = endpoint, path, model

    def destination(self) -> object:
        """Requests may share a batch only if this is equal."""
        return self._endpoint.account(), self._path, self._model

    def line(self, custom_id: str, body: bytes) -> bytes:
        raise NotImplementedError

    def prepare(self, name: str, lines: list[bytes]) -> tuple[bytes, list[str]]:
        """The body that creates a batch, and the paths of what was uploaded for it."""
        raise NotImplementedError

    def create(self, body: bytes) -> str:
        """Create a batch, and give its id. Neither provider can tell a retry from a new batch."""
        return str(self._json("POST", self._batches, body, is_repeatable=False)["id"])

    def standing(self, remote: str) -> Standing:
        return self._standing(self._json("GET", f"{self._batches}/{quote(remote, safe='')}"))

    def cancel(self, remote: str) -> None:
        self._json("POST", f"{self._batches}/{quote(remote, safe='')}/cancel", b"{}")

    def read(self, standing: Standing, keep: Keep) -> list[Any]:
        """Pass each file's outcomes to `keep`, again if a download fails, and list its results."""

        def read_file(chunks: Iterator[bytes]) -> Any:
            results = (decode(line) for line in lines_in(chunks) if line.strip())
            return keep((str(each["custom_id"]), self._outcome(each)) for each in results)

        return [self._endpoint.request("GET", path, read_file) for path in standing.results]

    def find(self, lost: Submitted) -> str | None:
        """The id of a batch whose creation got no reply. None if there is none, "" if unsure."""
        is_unsure, after = False, ""
        while True:
            page = self._json("GET", self._batches, query=f"limit=100{after}")
            for batch in (batches := page["data"]):
                if is_ours := self._is(batch, lost):
                    return str(batch["id"])
                is_unsure |= is_ours is None
            is_last = not (batches and page.get("has_more"))
            if is_last or _unix_time(batches[-1]["created_at"]) < lost.created - _CLOCKS_DIFFER:
                return "" if is_unsure else None
            after = f"&{self._after}={quote(batches[-1]['id'], safe='')}"

    def delete(self, paths: Iterable[str]) -> None:
        """Delete a batch's prompts and replies, which the provider would keep for a month."""
        for path in paths:
            try:
                self._endpoint.request("DELETE", path, b"".join, is_repeatable=False)
            except ModelError:
                continue  # the key may lack the right, and the provider deletes it in the end

    def _json(self, method: str, path: str, body: bytes = b"", **options: Any) -> Json:
        def read(chunks: Iterator[bytes]) -> Json:
            reply: Json = decode(b"".join(chunks))
            if not {"id", "data"} & reply.keys():
                raise ValueError("it has no id")
            return reply

        return self._endpoint.request(method, path, read, body, **options)

    def _standing(self, batch: Json) -> Standing:
        raise NotImplementedError

    def _outcome(self, result: Json) -> Json:
        raise NotImplementedError

    def _is(self, batch: Json, lost: Submitted) -> bool | None:
        """Whether a listed batch is the lost one. None if that cannot be told yet."""
        raise NotImplementedError


class _OpenAI(BatchApi):
    _batches, _after = "/batches", "after"

    def line(self, custom_id: str, body: bytes) -> bytes:
        head = {"custom_id": custom_id, "method": "POST", "url": f"/v1{self._path}"}
        return b'%s,"body":%s}' % (encode(head)[:-1], body)

    def prepare(self, name: str, lines: list[bytes]) -> tuple[bytes, list[str]]:
        from urllib3 import encode_multipart_formdata

        file = f"brain-{name}.jsonl", b"\n".join([*lines, b""]), "application/jsonl"
        form, kind = encode_multipart_formdata({"purpose": "batch", "file": file})
        uploaded = self._json("POST", "/files", form, content_type=kind)["id"]
        fields = {"endpoint": f"/v1{self._path}", "completion_window": "24h"}
        body = {"input_file_id": uploaded, **fields, "metadata": {"brain": name}}
        return encode(body), [_file_path(uploaded)]

    def _standing(self, batch: Json) -> Standing:
        stages = {"validating": "checking", "failed": "refused"}
        stages |= dict.fromkeys(("completed", "expired", "cancelled"), "ended")

        def paths(*fields: str) -> list[str]:
            return [_file_path(batch[field]) for field in fields if batch.get(field)]

        results = paths("output_file_id", "error_file_id")
        return Standing(
            stages.get(batch["status"], "running"),
            (batch.get("errors") or {}).get("data") or [],
            [f"{path}/content" for path in results],
            results + paths("input_file_id"),
            _NEVER_RUN.get(batch["status"], _MISSING),
        )

    def _outcome(self, result: Json) -> Json:
        if response := result.get("response"):
            return {"status": response["status_code"], "body": response["body"]}
        error = result.get("error") or {}
        return _NEVER_RUN.get(error.get("code", ""), {"status": None, "body": {"error": error}})

    def _is(self, batch: Json, lost: Submitted) -> bool | None:
        return bool((batch.get("metadata") or {}).get("brain") == lost.name)


def _file_path(id: str) -> str:
    return f"/files/{quote(id, safe='')}"


class _Anthropic(BatchApi):
    _batches, _after = "/messages/batches", "after_id"

    def line(self, custom_id: str, body: bytes) -> bytes:
        return b'{"custom_id":%s,"params":%s}' % (encode(custom_id), body)

    def prepare(self, name: str, lines: list[bytes]) -> tuple[bytes, list[str]]:
        return b'{"requests":[%s]}' % b",".join(lines), []

    def _standing(self, batch: Json) -> Standing:
        # Not its `results_url`, so that the key goes to no other server.
        path = f"{self._batches}/{quote(batch['id'], safe='')}"
        stage = "ended" if batch["processing_status"] == "ended" else "running"
        return Standing(stage, [], [f"{path}/results"], [path])

    def _outcome(self, result: Json) -> Json:
        kind = (result := result["result"])["type"]
        if kind == "succeeded":
            return {"status": 200, "body": result["message"]}
        return _NEVER_RUN.get(kind, {"status": None, "body": result.get("error")})

    def _is(self, batch: Json, lost: Submitted) -> bool | None:
        """A batch has no name, and shows the ids of its requests only once it has ended."""
        if sum(batch["request_counts"].values()) != lost.size or batch.get("archived_at"):
            return False
        if (standing := self._standing(batch)).stage != "ended":
            return None
        [(first, _)] = self.read(standing, lambda outcomes: next(outcomes, ("", {})))
        return bool(first.startswith(lost.name))


def _unix_time(stated: float | str) -> float:
    return datetime.fromisoformat(stated).timestamp() if isinstance(stated, str) else stated


_APIS = {
    ("openai", "/responses"): _OpenAI,
    ("openai", "/chat/completions"): _OpenAI,
    ("anthropic", "/messages"): _Anthropic,
}


def batch_api(model: Any, path: str = "") -> BatchApi:
    """For requests to this path, by default the model's usual one. Refuses a model with none."""
    path = path or getattr(model, "_path", "")
    api = _APIS.get((getattr(model, "provider", ""), path))
    # A resume could not tell apart the requests of a `complete` of the user's own.
    if api is None or not type(model).complete.__module__.startswith("brain."):
        raise ConfigError(
            f"provider_batch=True needs models of OpenAI or Anthropic, but {model_name(model)!r} "
            "is not one, or has a complete() of its own. Name another model, or leave "
            "provider_batch= out."
        )
    return api(model._endpoint, path, model.name)
