"""The cache of replies behind `Runner(cache=...)`, which all runs and processes on a file share.

A run that repeats a request wants another answer, as in a vote. So the nth equal request of a run
has a reply of its own, called a sample, and the next run gets the same replies in the same order.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import logging
import os
import pickle
import re
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from brain._runtime.dispatch import using_store
from brain._runtime.frame import Frame
from brain._values.checks import closure_of
from brain._values.messages import Model, Reply, Request
from brain._values.plain import digest, fields_of, is_array, state_of, to_text
from brain._values.recipe import Remembered, recipe_of
from brain._values.secrets import is_secret, without_passwords
from brain._values.span import DONE, Span
from brain.models._choice import kept_for, members_of, model_name, stand_in_label
from brain.models._recorded import Recorded, as_data, as_reply, as_sample, reply_settings
from brain.stores import Store
from brain.stores._codec import dumps, loads
from brain.stores._database import Schema, database, reading

SCHEMA = Schema(
    "cache", 1, ("CREATE TABLE brain_replies (sample TEXT PRIMARY KEY, body TEXT NOT NULL)",)
)


class Cache:
    """A table of replies, in a database of its own or beside a store's runs."""

    def __init__(self, place: str | os.PathLike[str] | Store) -> None:
        self._db = place._beside(SCHEMA) if isinstance(place, Store) else database(place, SCHEMA)

    def sample_for(self, frame: Frame, model: Model, request: Request) -> str:
        """The key of this call's reply: the request's hash, and the first number not yet used."""
        repeat = str(frame.scope.repeat)  # each repeat of a batch's row wants its own replies
        asked = as_data(stand_in_label(), identity(model), request)
        key, run = digest(asked, repeat), frame.run
        with run.lock:
            if run.samples is None:
                run.samples = _samples_in(run.record.tree)
            number = next(n for n in range(len(run.samples) + 1) if f"{key} {n}" not in run.samples)
            run.samples.add(sample := f"{key} {number}")
        return sample

    def original(self, sample: str) -> Reply | None:
        """The cached reply, with the usage of the call that made it, or None."""
        with using_store():
            rows = self._db.query("SELECT body FROM brain_replies WHERE sample = ?", sample)
            with reading("A cached reply", self._db.name):
                return as_reply(loads(rows[0][0])) if rows else None

    def note_use(self, frame: Frame, sample: str) -> None:
        frame.run.record.note_use(self._db.location, "reply", sample)

    def put(self, sample: str, reply: Reply) -> None:
        sql = "INSERT INTO brain_replies VALUES (?, ?) ON CONFLICT DO NOTHING"
        with using_store():
            self._db.query(sql, sample, dumps(as_sample("", reply)))

    def drop(self, sample: str) -> None:
        with using_store():
            self._db.query("DELETE FROM brain_replies WHERE sample = ?", sample)

    def answering(self, model: Model) -> contextlib.AbstractContextManager[None]:
        return answering(model)


def _samples_in(span: Span) -> set[Any]:
    """The samples that a resumed run used before it stopped."""
    own = {span._notes.sample} if span._state == DONE and span.ok else set()
    return own.union(*map(_samples_in, span._entries))


# What tells one model's replies from another's, for the keys of the cache.
#
# For this package's models that is their class, name, server and settings. A model of the user's
# own may keep its settings under any name, so all its attributes count, but for its API key and for
# what it changes itself while it answers, such as a counter or a log.


_KEY = re.compile(r"(?i)(api|secret|access|auth).?(key|token)$|^_*(token|secret|authorization)$")
_ADDRESS = re.compile(r" at 0x\w+")
_DEPTH = 2  # of objects: enough for a client's address, and short of its open connections


def identity(model: Any) -> dict[str, Any]:
    """As JSON data. A change to it makes the replies in users' caches unreachable."""
    own = kept_for(model, _Attributes).settings(model)
    return {**_declared(model), **({"attributes": own} if own else {})}


@contextlib.contextmanager
def answering(model: Any) -> Iterator[None]:
    """What changes in the model during this block is its own doing, and no new setting."""
    with contextlib.ExitStack() as stack:
        for each in members_of(model):
            stack.enter_context(kept_for(each, _Attributes).ignoring_changes(each))
        yield


def _declared(model: Any) -> dict[str, Any]:
    settings = {"provider": getattr(model, "provider", None), "url": _url(model)}
    settings |= reply_settings(model)
    plain = (str, int, float, dict, list, tuple)
    return {
        "class": type(model).__qualname__,
        "name": model_name(model),
        "of": [identity(each) for each in members_of(model) if each is not model],
        **{name: value for name, value in settings.items() if isinstance(value, plain)},
    }


def _url(model: Any) -> object:
    """The address that was given or that a variable names. None for the provider's usual one."""
    endpoint: Any = getattr(model, "_endpoint", None)
    if (given := getattr(endpoint, "_base_url", "")) is not None:
        return given or None
    url = endpoint.provider.base_url()
    return None if url == endpoint.provider.url else without_passwords(url)


class _Attributes:
    """Watches one model's attributes, to tell what its user sets from what it changes itself."""

    def __init__(self) -> None:
        self._settings: dict[str, str] = {}  # by name, a hash of the value that the user left there
        self._last_seen: dict[str, str] = {}
        self._hashes: dict[str, tuple[int | None, str]] = {}  # each after its `_quick_hash`
        self._logs: dict[str, int] = {}  # the ids of the lists and dicts that it changes itself
        self._calls = 0  # in flight
        self._lock = threading.RLock()

    def settings(self, model: Any) -> dict[str, str]:
        with self._lock:
            if not self._calls:
                changes = self._look(model, is_own_doing=False)
                self._settings = {k: v for k, v in (self._settings | changes).items() if v}
            return self._settings

    @contextlib.contextmanager
    def ignoring_changes(self, model: Any) -> Iterator[None]:
        with self._lock:
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._look(model, is_own_doing=True)

    def _look(self, model: Any, *, is_own_doing: bool) -> dict[str, str]:
        """The hash of each attribute that has changed since the last look, or "" if it is gone."""
        named = dict(_without_keys(_own_attributes(model)))
        changes = {name: "" for name, seen in self._last_seen.items() if seen and name not in named}
        for name, part in named.items():
            if self._logs.get(name) == id(part):  # reading it each time would take ever longer
                continue
            if (now := self._hash(model, name, part)) != self._last_seen.get(name):
                changes[name] = now
                self._logs[name] = id(part) if is_own_doing and isinstance(part, list | dict) else 0
        self._last_seen |= changes
        return changes

    def _hash(self, model: Any, name: str, part: object) -> str:
        """An attribute's hash. That of plain data is made again only if the data has changed."""
        quick = _quick_hash(part)
        if quick is None or name not in self._hashes or self._hashes[name][0] != quick:
            self._hashes[name] = (
                quick,
                digest(_described(part, _DEPTH, {id(model): ("...", model)})),
            )
        return self._hashes[name][1]


class _PlainPickler(pickle.Pickler):
    """Takes only the built-in values and containers, and so runs none of the user's code."""

    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError


def _quick_hash(value: object) -> int | None:
    """A hash of plain data that holds only within this process. None for anything else."""
    try:
        _PlainPickler(pickled := io.BytesIO()).dump(value)
    except (pickle.PicklingError, RuntimeError):  # or it is too deep, or a thread has changed it
        return None
    return hash(pickled.getvalue())


def _own_attributes(model: Any) -> dict[str, Any]:
    """The attributes that no class of this package has set."""
    if isinstance(model, Recorded):
        return {} if isinstance(model.model, str | None) else {"model": model.model}
    if type(model).__module__.startswith("brain."):
        return {}
    state = _state(model)
    for call in reversed(recipe_of(model).calls) if isinstance(model, Remembered) else ():
        if call.is_declared:
            state = {name: part for name, part in state.items() if name not in call.attributes}
        else:
            state |= call.given
    return {name: part for name, part in state.items() if name not in ("name", "_recipe")}


def _state(value: object) -> dict[str, Any]:
    """Its attributes, or those that its `__getstate__` chooses."""
    if isinstance(type(value).__getstate__, types.FunctionType):
        with contextlib.suppress(Exception):  # it may refuse to be pickled
            if isinstance(chosen := value.__getstate__(), dict):
                return {**chosen}
    return state_of(value)


def _without_keys(named: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, part in list(named.items()):
        if not (_KEY.search(str(name)) or (name in ("key", "_key") and is_secret("key", part))):
            yield str(name), part


def _described(value: Any, depth: int, seen: dict[int, Any]) -> object:
    """A value as data that is the same in every process.

    `seen` has each object that was met before, by its id. One that many others hold is read once.
    """
    if isinstance(value, str | int | float | None):
        return value
    if id(value) not in seen:
        seen[id(value)] = "...", value  # the value too, so that its id is not used again
        seen[id(value)] = digest(_parts(value, depth, seen)), value
    return seen[id(value)][0]


def _parts(value: Any, depth: int, seen: dict[int, Any]) -> object:
    def inner(part: object, deeper: int = 0) -> object:
        return _described(part, depth - deeper, seen)

    if isinstance(value, Mapping):
        return {name: inner(part) for name, part in _without_keys(value)}
    if isinstance(value, list | tuple):
        return [*map(inner, value)]
    if isinstance(value, set | frozenset):
        return sorted(digest(inner(part)) for part in list(value))
    if isinstance(value, bytes | type | os.PathLike | types.ModuleType | logging.Logger):
        return repr(value)
    if isinstance(value, types.CodeType):
        return inner([value.co_code, value.co_names, value.co_consts])
    if isinstance(value, types.FunctionType):
        cells = {name: part for name, (_, part) in closure_of(value).items()}
        return inner([value.__qualname__, value.__code__, value.__defaults__, cells])
    if isinstance(value, types.MethodType):
        return inner([value.__name__, value.__self__])
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if is_array(value):  # its repr and its attributes leave out most of its data
        is_flat = hasattr(value, "tobytes") and not value.dtype.hasobject
        data = value.tobytes() if is_flat else to_text(value).encode(errors="replace")
        return [value.shape, str(getattr(value, "dtype", "")), hashlib.sha256(data).hexdigest()]
    if hasattr(type(value), "complete"):  # a model inside a model
        return inner([_declared(value), _own_attributes(value)])
    if (fields := fields_of(value)) is not None:
        return [type(value).__name__, inner(fields)]
    state = _state(value) if depth else None
    return [type(value).__name__, inner(state, 1)] if state else _ADDRESS.sub("", repr(value))
