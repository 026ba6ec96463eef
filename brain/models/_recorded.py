"""`Recorded`, a model that replays its replies from a file, and the format of that file.

The file is meant to be committed and reviewed. So it is indented JSON in a fixed order, with long
texts as lists of lines, and does not depend on the order in which threads made their calls.

A request may have several replies, called samples. The cache keeps its requests and replies in
the same form, so `as_data` and `as_sample` decide the keys and contents of both.
"""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import threading
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from brain._runtime.frame import current_frame
from brain._runtime.record import Record
from brain._values.checks import check_depth, check_model, instance
from brain._values.messages import (
    Message,
    ModelLike,
    Reply,
    Request,
    ToolCall,
    optional_parts,
    parts_in,
)
from brain._values.plain import digest, to_plain
from brain._values.recipe import Remembered
from brain._values.usage import Usage
from brain._views import notebook_shell
from brain.errors import (
    ConfigError,
    ContextOverflowError,
    RefusalError,
    ReplayError,
)
from brain.models._choice import as_model, model_name, usd_for, with_price
from brain.stores._entries import check_reply, check_usage, expect

_FORMAT = "brain-patterns recording"
_VERSION = 1
_LOCK = threading.RLock()  # over every recording, since several objects may share a file
# Errors that the same request would get again, so they are recorded. Others are temporary.
_PERMANENT_ERRORS = (ContextOverflowError, RefusalError)
_DIFF_LINES = 60

Sample = dict[str, Any]

_MODES = ("auto", "replay", "record")
_SETTINGS = ("temperature", "max_tokens", "seed", "extra", "logprobs", "web_search", "reasoning")
_USED_BY_RUN: weakref.WeakKeyDictionary[Record, dict[tuple[Path, str], set[str]]] = (
    weakref.WeakKeyDictionary()
)


class Recorded(Remembered):
    """Record each reply once, and replay it for free.

    A request is known by its model's name and sampling settings, and its messages, tools and output
    schema. Asking the same thing twice, of one `Recorded` or within one run, gives two samples. In
    a notebook it starts over with each cell that is run. Parallel branches and a batch's repeats
    get their own samples back, whatever the order of the threads. A replayed reply has the usage
    that was recorded.

    The file is indented JSON in a fixed order, made to be committed and diffed. It holds prompts
    and replies, and no key. Record into it from one process at a time.

    Args:
        model: The model to record, or None for the default one. A replay does not touch it.
        path: The JSON file. Several models may share one.
        mode: `"auto"` calls the model for what is not in the file. `"replay"` never does, and
            raises `ReplayError` with a diff. `"record"` drops this model's replies and starts anew.
            In `"replay"`, if the file has only one model, it stands in for any other.

    >>> import tempfile
    >>> from brain.patterns import Agent
    >>> from brain.testing import ScriptedModel
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for model in (ScriptedModel(["Paris"]), ScriptedModel([])):
    ...         print(Agent(model=Recorded(model, f"{folder}/replies.json")).run("Capital?"))
    Paris
    Paris
    """

    def __init__(
        self, model: ModelLike | None, path: str | os.PathLike[str], mode: str = "auto"
    ) -> None:
        if mode not in _MODES:
            raise ConfigError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}.")
        instance("path must be text or a Path", path, str | os.PathLike)
        self.model = check_model(model)
        self.path = Path(path).expanduser().resolve()
        self.mode = mode
        self.name = model_name(model)
        self._file = Recording(self.path)
        self._progress = _Progress(must_drop=mode == "record")
        with _LOCK:
            self._file.refresh()  # a file that is no recording is refused now

    @property
    def priced(self) -> bool:
        if self.mode == "replay" or self.model is None or isinstance(self.model, str):
            return True  # a name is not looked up until it is needed; the reply's price then tells
        return bool(getattr(as_model(self.model), "priced", True))

    def usd_for(self, usage: Usage) -> float | None:
        with contextlib.suppress(ConfigError):  # what is recorded is replayed without a key
            return None if self.mode == "replay" else usd_for(as_model(self.model), usage)
        return None

    def complete(self, request: Request) -> Reply:
        """The recorded reply, or else a new one."""
        settings = {k: v for k, v in reply_settings(self.model).items() if _is_in_use(k, v)}
        asked, place = as_data(self.name, settings, request), _place()
        with _LOCK:
            if self.mode == "replay":
                asked = self._file.as_recorded(asked)
            key = digest(asked)
            sample = self._take(key, place)
            if sample is None and self.mode == "replay":
                raise ReplayError(self._file.why_missing(key, asked))
        if sample is not None:
            return as_reply(sample)
        model = as_model(self.model)
        try:
            reply = model.complete(request)
        except _PERMANENT_ERRORS as error:
            self._keep(key, asked, as_sample(place, error))
            raise
        if isinstance(reply, Reply):
            reply = attrs.evolve(reply, usage=with_price(model, reply.usage))
            self._keep(key, asked, as_sample(place, reply))
        return reply

    def _take(self, key: str, place: str) -> Sample | None:
        """A sample that has not been replayed yet, or None.

        One from the same place in the run comes first, so that each parallel branch gets its own
        reply, whichever thread is quicker.
        """
        self._file.refresh()
        used = self._progress.used(key) | _used_in_run(self.path, key)
        free = [s for s in self._file.samples(key) if s["id"] not in used]
        if self._progress.must_drop or not free:
            return None
        sample = next((s for s in free if s["place"] == place), free[0])
        self._mark_used(key, sample["id"])
        if sample["place"] != place and self.mode != "replay":
            sample["place"] = place
            self._file.save(key)
        return sample

    def _keep(self, key: str, asked: dict[str, Any], sample: Sample) -> None:
        with _LOCK:
            self._file.refresh()
            # Drop the old recording only after a reply, in case the model is down.
            if self._progress.must_drop:
                self._file.drop(self.name)
                self._progress.must_drop = False
            self._mark_used(key, self._file.add(key, asked, sample))

    def _mark_used(self, key: str, sample_id: str) -> None:
        self._progress.used(key).add(sample_id)
        _used_in_run(self.path, key).add(sample_id)

    def _around(self, model: ModelLike | None) -> Recorded:
        """A copy that records another model object of this name, and shares this one's progress."""
        other = Recorded.__new__(Recorded)
        vars(other).update(vars(self), model=model)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy in another process must not drop what this one has recorded.
        return Recorded, (self.model, self.path, "auto" if self.mode == "record" else self.mode)

    def __repr__(self) -> str:
        return f"Recorded({self.name!r}, {str(self.path)!r}, mode={self.mode!r})"


class _Progress:
    """Which samples a `Recorded` has used, and whether it has yet to drop the old recording."""

    def __init__(self, *, must_drop: bool) -> None:
        self.must_drop = must_drop
        self._used: dict[str, set[str]] = {}
        self._cell = _cell()

    def used(self, key: str) -> set[str]:
        """The ids of a request's samples that were handed out, in this notebook cell."""
        if (cell := _cell()) != self._cell:
            self._cell, self._used = cell, {}
        return self._used.setdefault(key, set())


def _place() -> str:
    """A hash of where in the run this call is made, which is the same each time it is run."""
    if (frame := current_frame()) is None:
        return ""
    row, repeat = frame.scope.row_number, frame.scope.repeat  # a batch may have one task twice
    task = (f"{row}.{repeat} " if row or repeat else "") + frame.run.record.task
    return digest(task, frame.parent.place, frame.span._occurrence)[:8]


def _used_in_run(path: Path, key: str) -> set[str]:
    """The ids of a request's samples that this run has used, through any `Recorded` on the file."""
    if (frame := current_frame()) is None:
        return set()
    return _USED_BY_RUN.setdefault(frame.run.record, {}).setdefault((path, key), set())


def _cell() -> int | None:
    """The number of the notebook cell that is running, if one is."""
    return getattr(notebook_shell(), "execution_count", None)


def reply_settings(model: Any) -> dict[str, Any]:
    """The model's settings that change its replies, with None for those that it lacks.

    The keys of recordings and of the cache are both made from these, so a change here can make
    stored replies unreachable.
    """
    return {name: getattr(model, name, None) for name in _SETTINGS}


def _is_in_use(setting: str, value: object) -> bool:
    """A recording leaves out a setting that is off, so that a new setting changes no old key."""
    if setting in ("logprobs", "web_search"):
        return value is True
    return isinstance(value, str) if setting == "reasoning" else value not in (None, {})


def as_data(model: str, settings: dict[str, Any], request: Request) -> dict[str, Any]:
    """A request as JSON data, whose hash is its key. Call ids and echoes vary, so are left out."""
    asked = {
        "model": model,
        "settings": settings,
        "messages": [_message_data(message) for message in request.messages],
        "tools": request.tools,
        "output": request.output,
        "must_answer": request.must_answer,
    }
    return {name: to_plain(part) for name, part in asked.items() if part}


def _message_data(message: Message) -> dict[str, Any]:
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    # The hash stands for a URL too, which may hold a secret.
    files = [
        {"name": file.name, "media_type": file.media_type, "sha256": file._digest}
        for file in message.attachments
    ]
    more = {name: part for name, part in (("tool_calls", calls), ("attachments", files)) if part}
    return {message.role: _lines(message.text), **more}


def _lines(text: str) -> str | list[str]:
    return text.split("\n") if "\n" in text else text


def as_sample(place: str, outcome: Reply | Exception) -> Sample:
    """A reply, or a permanent error, as JSON data."""
    if isinstance(outcome, Exception):
        kind = next(cls for cls in _PERMANENT_ERRORS if isinstance(outcome, cls))
        return {"place": place, "error": kind.__name__, "text": _lines(str(outcome))}
    calls = {"tool_calls": outcome.tool_calls} if outcome.tool_calls else {}
    usage = {name: n for name, n in attrs.asdict(outcome.usage).items() if n != 0}
    extra = to_plain(calls | optional_parts(outcome))
    return {"place": place, "text": _lines(outcome.text), **extra, "usage": usage}


def as_reply(sample: Sample) -> Reply:
    """The reply that a sample holds. If it holds an error, that is raised."""
    text = sample["text"] if isinstance(sample["text"], str) else "\n".join(sample["text"])
    for kind in _PERMANENT_ERRORS:
        if sample.get("error") == kind.__name__:
            raise kind(text)
    calls = [ToolCall(**call) for call in to_plain(sample.get("tool_calls", []))]
    usage = Usage(**{"usd": 0.0, **sample.get("usage", {})})  # `as_sample` leaves out each 0
    return Reply(text, calls, usage=usage, **parts_in(sample))


class Recording:
    """The file's calls, by the digest of their request. Use it while holding `_LOCK`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._calls: dict[str, dict[str, Any]] = {}
        self._written: dict[str, str] = {}  # each call's text, so that a save encodes only one
        self._signature: object = None

    def refresh(self) -> None:
        """Read the file, if anything else has changed it."""
        if (signature := self._read_signature()) != self._signature:
            self._calls, self._written = self._read() if signature else {}, {}
            self._signature = signature

    def _read_signature(self) -> object:
        try:
            stat = self._path.stat()
        except FileNotFoundError:
            return None
        return stat.st_size and (stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def _read(self) -> dict[str, dict[str, Any]]:
        try:
            check_depth(source := self._path.read_bytes())
            data = json.loads(source)
            if data["format"] != _FORMAT:
                raise ValueError(data["format"])
            if data["version"] <= _VERSION:
                return {digest(call["request"]): _checked(call) for call in data["calls"]}
        except Exception as error:  # a damaged file raises all kinds
            raise ConfigError(
                f"{self._path} is not a recording, or is damaged ({error!r:.100}), and was left as "
                "it is. Give another path, or delete the file to record again."
            ) from error
        raise ConfigError(
            f"The recording {self._path} has format version {data['version']}, and this version "
            f"of brain-patterns reads up to {_VERSION}. Upgrade brain-patterns."
        )

    def as_recorded(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The request under the recorded model's name, if the file has only one model.

        So a test can replay with another model, or with none set.
        """
        self.refresh()
        requests = [call["request"] for call in self._calls.values()]
        if len({each["model"] for each in requests}) != 1 or requests[0]["model"] == asked["model"]:
            return asked
        about_model = ("model", "settings")
        recorded = {name: requests[0][name] for name in about_model if name in requests[0]}
        return recorded | {name: part for name, part in asked.items() if name not in about_model}

    def samples(self, key: str) -> list[Sample]:
        return self._calls[key]["replies"] if key in self._calls else []

    def add(self, key: str, asked: dict[str, Any], sample: Sample) -> str:
        """Keep a sample, and give its id."""
        call = self._calls.setdefault(key, {"request": asked, "replies": []})
        call["replies"] = _with_ids([*call["replies"], sample])
        self.save(key)
        return str(call["replies"][-1]["id"])

    def drop(self, model: str) -> None:
        """Forget all the calls of this model."""
        self._calls = {
            k: call for k, call in self._calls.items() if call["request"]["model"] != model
        }

    def save(self, changed: str) -> None:
        """Write the whole file, atomically. `changed` is the key of the call that has changed."""
        self._written.pop(changed, None)
        for key in self._calls.keys() - self._written.keys():
            # Sorted and without their ids, the replies show nothing of thread order.
            replies = sorted(self.samples(key), key=lambda sample: sample["place"])
            shown = [{name: s[name] for name in s if name != "id"} for s in replies]
            self._written[key] = _text({**self._calls[key], "replies": shown})
        calls = ",\n".join(self._written[key] for key in sorted(self._calls))
        whole = f'{{"format": "{_FORMAT}", "version": {_VERSION}, "calls": [\n{calls}\n]}}\n'
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        draft.touch(0o600)  # it holds prompts and replies
        draft.write_bytes(whole.encode("utf-8", "backslashreplace"))
        if self._path.exists():
            draft.chmod(self._path.stat().st_mode)
        draft.replace(self._path)
        self._signature = self._read_signature()

    def why_missing(self, key: str, asked: dict[str, Any]) -> str:
        """Why a request cannot be replayed, with a diff against the nearest one."""
        fix = 'Record it with mode="auto", or with `pytest --brain-record`.'
        if not self._calls:
            return f"Nothing is recorded in {self._path}. {fix}"
        if count := len(self.samples(key)):
            return f"This request is made more often than the {count} in {self._path}. {fix}"
        now = _text(asked).splitlines()
        words = set(" ".join(now).split())
        texts = (_text(call["request"]) for call in self._calls.values())
        nearest = min(texts, key=lambda text: len(words ^ set(text.split())))
        diff = list(difflib.unified_diff(nearest.splitlines(), now, "recorded", "now", lineterm=""))
        shown = "\n".join(line[:2000] for line in diff[:_DIFF_LINES])
        return f"This request is not in {self._path}. {fix} The nearest one differs so:\n{shown}"


def _checked(call: dict[str, Any]) -> dict[str, Any]:
    """A call from the file, which a person may have edited, with an id for each of its samples."""
    for sample in call["replies"]:
        expect(str, sample.get("place", ""))
        check_reply(reply := as_reply({**sample, "error": None}))
        check_usage(reply.usage)
    return {"request": {"model": "", **call["request"]}, "replies": _with_ids(call["replies"])}


def _with_ids(samples: list[Sample]) -> list[Sample]:
    """Each sample with an id that is made from its content, so that it survives a re-read."""
    numbered = []
    seen: Counter[str] = Counter()
    for sample in samples:
        content = digest(sample["text"], sample.get("tool_calls"))
        numbered.append({"place": "", **sample, "id": f"{content}{seen[content]}"})
        seen[content] += 1
    return numbered


def _text(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, indent=1)
