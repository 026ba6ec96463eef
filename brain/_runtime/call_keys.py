"""Telling whether a call in one try equals a call in another, by digests that the ledger keeps.

Calls are equal if they have the same name, context and arguments. Two kinds of argument may differ
all the same: a try's own task, to which feedback may be added, and an output, such as a list that
the call itself appends to.
"""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from brain._runtime.deliveries import attachments_at
from brain._runtime.frame import Frame
from brain._runtime.ledger import join, ledger_of, set_of
from brain._runtime.record import identity_of
from brain._values.checks import closure_of
from brain._values.plain import digest, is_array, state_of, to_plain, to_text
from brain._values.task import attachments_beside

Parts = dict[str, Any]  # what a call is given, by name


class CallKeys:
    """The keys of one call.

    Args:
        frame: The call's.
        name: That of its function.
        parts: Gives its arguments, as they are then.
    """

    def __init__(self, frame: Frame, name: str, parts: Callable[[], Parts]) -> None:
        self._frame, self._parts, self._ledger = frame, parts, ledger_of(frame)
        # What a tool with an undo does inside is undone with it, so it is that call's alone.
        around = (above.span._notes for above in frame.parent.upwards())
        owner = next((notes.effect["id"] for notes in around if notes.undo and notes.effect), "")
        files: list[Any] = []  # those that an earlier step has made for the calling step
        if (task := frame.parent.given) is not None and task.attachments:
            above = attachments_at(frame.parent.parent, every=True)
            files = [each for each in attachments_beside(task) if each not in above]
        first_set = set_of(frame.scope.tries[0].id)
        self._name = digest(first_set, owner, name, own_context(frame), *files)
        # Another try's call may be changing one of them now, so take it as that call was given it.
        given, in_use = parts(), self._ledger.in_use
        self._before = {n: in_use.get(id(part)) or [_as_data(part)] for n, part in given.items()}
        self._held = {id(part): part for part in given.values() if id(part) not in in_use}
        in_use |= {id(part): self._before[n] for n, part in given.items() if id(part) in self._held}

    def all(self) -> list[str]:
        """A key without each set of outputs that such a call has had, and one with every part."""
        return [*map(self._key, self._ledger.outputs.get(self._name, ())), self._key(())]

    def as_written(self, arguments: object) -> str:
        """A key for a model's own arguments, since checking them may have made a new id."""
        return digest(self._name, self._for_goal(_as_data(arguments)))

    def after_call(self) -> dict[str, Any]:
        """What to add to the call's entry in the ledger, if it has changed any of its arguments."""
        now = self._parts()
        outputs = [n for n, before in self._before.items() if [_as_data(now.get(n))] != before]
        if not outputs:
            return {}
        keys = [*(self._frame.span._notes.effect or {})["keys"], self._key(outputs)]
        return {"outputs": {self._name: outputs}, "keys": keys}

    def close(self) -> None:
        for held in self._held:
            self._ledger.in_use.pop(held, None)

    def _key(self, outputs: Collection[str]) -> str:
        parts = {name: part for name, part in self._before.items() if name not in outputs}
        return digest(self._name, json.dumps(self._for_goal(parts), sort_keys=True))

    def _for_goal(self, part: Any) -> Any:
        """With the task that all the tries are for, in place of a try's own."""
        if isinstance(part, list):
            return list(map(self._for_goal, part))
        if isinstance(part, dict):
            return {name: self._for_goal(item) for name, item in part.items()}
        for each in reversed(self._frame.scope.tries):
            part = each.goal if part == each.task else part
        return part


def _as_data(value: object) -> Any:
    """A secret counts by its text, of which only a digest is kept."""
    if type(value) in (str, int):  # the usual argument, which must not pay for the rest
        return value
    try:
        return to_plain(
            value, lambda part: to_text(getattr(part, "get_secret_value", lambda: part)())
        )
    except RuntimeError:  # another branch is adding to it, so it is an output
        return type(value).__name__


def own_context(frame: Frame) -> str:
    """A digest of the context that an inner Runner was given. Empty if it is the run's own."""
    context = frame.scope.context
    return "" if context is frame.run.record.context else identity_of(context).digest


def idempotency_key(frame: Frame) -> str:
    """The same for all the calls that stand for one effect, and after a resume."""
    span = frame.span
    if frame.scope.tries and frame.count("idempotency_key") == 0:
        if span.kind == "pattern":
            keys = CallKeys(frame, span.name, lambda: {"task": span.task})
            join(frame, keys.all(), source_of(frame.function or frame.pattern))
            keys.close()
        frame.write(commit=True)  # before the key is used, so that a resume gives the same
    entry = span._notes.effect
    return digest(frame.run.id, frame.place if entry is None else entry["id"])


# Telling whether two calls are of the same function, where both have one name.
#
# `paypal.charge` and `stripe.charge` are different tools, and so are two functions that one factory
# made. But a function that each try makes anew is the same. So a function is known by where it was
# written, and by the texts and numbers that it holds.


_PLAIN = (str, int, float, type(None))
_DEPTH, _MOST_PARTS = 4, 50
# Names of values that are new each time that an object is made, and so say nothing of what it is.
_PASSING = (
    r"(?i)(^|_| )((session|conn(ection)?)(_?id)?|(request|trace|thread|native)_?id|token|nonce"
    r"|serial|pid|ident|timestamp|(created|started|opened|updated|expires)(_at)?)$"
)
# What each live object held when it was first seen, by its id and how deep it was read. A call may
# change what it holds.
_FIRST_SEEN: dict[tuple[int, int], Any] = {}


def source_of(function: object) -> str:
    """A digest of a function, with all that it holds."""
    return digest(repr(_held_by(function, _DEPTH)))


def taken_apart(function: Any, has_arguments: bool) -> tuple[str, dict[str, Any]]:
    """As `source_of`, for a function that is called once, and the values that stand for arguments.

    Those are what a partial has fixed, the variables that an inner function uses, and the
    attributes that a method reads, if it is given nothing else.
    """
    if isinstance(function, functools.partial):
        source, values = taken_apart(function.func, True)
        fixed = (*enumerate(function.args), *function.keywords.items())
        return source, values | {f"fixed {name}": value for name, value in fixed}
    if isinstance(function, types.MethodType) and not has_arguments:
        read, held = _names_read(function), state_of(function.__self__).items()
        values = {k: v for k, v in held if k in read and not re.search(_PASSING, k)}
        source = digest(source_of(function.__func__), type(function.__self__).__qualname__)
    elif isinstance(function, types.FunctionType) and "<" in function.__qualname__:
        used = function.__globals__.keys() & function.__code__.co_names
        source = digest(_where_written(function))
        values = {name: function.__globals__[name] for name in used} | _variables(function)
    else:
        return source_of(function), {}
    # An object that is no data, such as a client, counts as the one that it is.
    return source, {name: v if _is_data(v) else source_of(v) for name, v in values.items()}


def values_held(function: Any) -> dict[Any, Any]:
    """By name, the fixed arguments, defaults, closure and attributes that a function uses now."""
    if isinstance(function, functools.partial):
        return values_held(function.func) | dict(enumerate(function.args)) | function.keywords
    if isinstance(function, types.FunctionType):
        held = _variables(function) | (function.__kwdefaults__ or {})
        lasting = {name: value for name, value in held.items() if not re.search(_PASSING, name)}
        return lasting | {"def": _where_written(function)}
    method = function if isinstance(function, types.MethodType) else function.__call__
    is_method = isinstance(method, types.MethodType)
    read = values_held(method.__func__) | taken_apart(method, False)[1] if is_method else {}
    return read | {"def": source_of(function)}


def _names_read(method: types.MethodType) -> set[str]:
    """The names in a method's code, and in that of the methods of its class that it names."""
    cls, names = type(method.__self__), set[str]()
    todo: list[Any] = [method.__func__]
    for function in todo:
        new = set(getattr(getattr(function, "__code__", None), "co_names", ())) - names
        names |= new
        todo += (getattr(found := getattr(cls, name, None), "fget", found) for name in new)
    return names


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | set) or is_array(value):
        return True
    return hasattr(value, "get_secret_value") or to_plain(value, lambda _: _PASSING) is not _PASSING


def _held_by(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, type | types.ModuleType) or depth == 0:
        return getattr(value, "__name__", "")
    if hasattr(type(value), "_told_apart_by"):
        return value._told_apart_by()
    if isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
        return [_held_by(part, depth) for part in parts]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__qualname__, _held_by(value.__self__, depth - 1)]
    if (key := (id(value), depth)) not in _FIRST_SEEN:
        try:
            weakref.finalize(value, _FIRST_SEEN.pop, key, None).atexit = False
        except TypeError:  # it cannot be remembered, so leave out its numbers, which may be counts
            return _read(value, depth - 1, int | float)
        _FIRST_SEEN[key] = _read(value, depth - 1, ())
    return _FIRST_SEEN[key]


def _read(value: Any, depth: int, left_out: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        kind, named = _where_written(value), _variables(value)
    else:
        kind, named = [type(value).__qualname__], state_of(value)
        for name, settings in list(named.items()):
            # At one go, since a thread may change it.
            texts = list(islice(settings.items(), _MOST_PARTS)) if type(settings) is dict else ()
            named |= {f"{name} {key}": text for key, text in texts if isinstance(text, str)}
    lasting = (part for name, part in named.items() if not re.search(_PASSING, name))
    parts = (part for part in islice(lasting, _MOST_PARTS) if not isinstance(part, left_out))
    return [kind, *(_held_by(part, depth) for part in parts)]


def _where_written(function: types.FunctionType) -> list[Any]:
    code, module = function.__code__, function.__module__ or ""
    if module in ("__main__", "__mp_main__"):  # another process may import that script by its name
        module = os.path.basename(getattr(sys.modules[module], "__file__", "")).removesuffix(".py")
    constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
    body = [code.co_names, code.co_freevars, constants] if code.co_name == "<lambda>" else []
    return [module.rpartition(".")[2], function.__qualname__, body]


def _variables(function: types.FunctionType) -> dict[str, Any]:
    defaults = {f"default {n}": value for n, value in enumerate(function.__defaults__ or ())}
    return {name: value for name, (_, value) in closure_of(function).items()} | defaults
