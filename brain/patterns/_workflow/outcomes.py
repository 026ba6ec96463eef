"""All that a function can return, read from its code without running it.

Every path through the code is followed. Whatever is not understood becomes `UNKNOWN`, so an
instruction of a newer Python costs precision, and does not hide an outcome.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import attrs

UNKNOWN: Final = object()
_NULL: Final = object()  # what the interpreter keeps beside a function that it is about to call
_MAX_INSTRUCTIONS: Final = 5000
_MAX_DEPTH: Final = 3
_IDLE: Final = ("NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
_GOTO: Final = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")

Stack = tuple[Any, ...]
Scope = Mapping[str, Any]


@attrs.frozen
class _Table:
    """A dict, or its `get` method."""

    values: tuple[Any, ...]


@attrs.frozen
class _Variable:
    """The unknown value of a local variable, which a test with `in` may yet pin down."""

    name: str


@attrs.frozen
class _Test:
    """The result of a test with `in`. No other value rules out a path, as a setting may change."""

    passed: bool


@attrs.frozen
class _Result:
    """What a helper gives. Its code is read only if this is returned."""

    function: Callable[..., Any]


def outcomes(function: Callable[..., Any], given: Scope, depth: int = 0) -> list[Any]:
    """What `function` can return when it is `given` some arguments.

    An f-string comes as a regular expression.
    """
    found = []
    helpers: dict[Callable[..., Any], None] = {}  # each once, in order
    for value in _returned(function, given) if depth <= _MAX_DEPTH else [UNKNOWN]:
        if isinstance(value, _Result):
            helpers[value.function] = None
        else:
            found.append(value)
    return found + [value for helper in helpers for value in outcomes(helper, {}, depth + 1)]


def _returned(function: Callable[..., Any], given: Scope) -> list[Any]:
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        return [UNKNOWN]
    code = dis.Bytecode(function)
    ops = list(code)
    index = {op.offset: i for i, op in enumerate(ops)}
    outer = _outer(function, ops)
    # A handler and a loop's next lap are each followed once, with nothing known.
    afresh = {entry.target for entry in getattr(code, "exception_entries", ())}
    afresh |= {op.argval for op in ops if op.opcode in dis.hasjrel and op.argval <= op.offset}
    paths: list[tuple[int, Stack, Scope]] = [(index[at], (), {}) for at in sorted(afresh)]
    paths.append((0, (), given))
    found = [UNKNOWN] if inspect.isgeneratorfunction(function) else []
    for _ in range(_MAX_INSTRUCTIONS):
        if not paths:
            return found
        at, stack, scope = paths.pop()
        op = ops[at]
        if op.opname in ("RETURN_VALUE", "RETURN_CONST"):
            found.append(op.argval if op.opname == "RETURN_CONST" else _split(stack, 1)[1][0])
        elif op.opcode in dis.hasjrel:
            for jump in _ways(op, stack):
                if not jump or op.argval > op.offset:
                    to = index[op.argval] if jump else at + 1
                    paths.append((to, _blurred(op, stack, jump), scope))
        elif op.opname not in ("RAISE_VARARGS", "RERAISE"):
            paths += [(at + 1, *state) for state in _step(op, stack, scope, outer)]
    return [*found, UNKNOWN]


def _outer(function: Any, ops: list[dis.Instruction]) -> Scope:
    """The globals and closed-over variables that the function does not assign."""
    code = function.__code__
    outer = {**function.__globals__, **dict.fromkeys(code.co_freevars + code.co_cellvars, UNKNOWN)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            outer[name] = cell.cell_contents
    return outer | {
        op.argval: UNKNOWN for op in ops if op.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }


def _ways(op: dis.Instruction, stack: Stack) -> list[bool]:
    """Whether a jump is taken: yes, no, or either."""
    if op.opname in _GOTO:
        return [True]
    top = _split(stack, 1)[1][0]
    if isinstance(top, _Test) and op.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return [top.passed == op.opname.endswith("IF_TRUE")]
    return [True, False]


def _step(
    op: dis.Instruction, stack: Stack, scope: Scope, outer: Scope
) -> Iterator[tuple[Stack, Scope]]:
    """Each state that an instruction may leave."""
    name, count = op.opname, op.arg or 0

    def loaded(rest: Stack, value: Any) -> Stack:
        nulls = len(stack) + dis.stack_effect(op.opcode, op.arg) - len(rest) - 1
        return (*rest, *[_NULL] * nulls, value)

    rest, (below, top) = _split(stack, 2)
    if name in _IDLE:
        yield stack, scope
    elif name in ("LOAD_CONST", "PUSH_NULL"):
        yield (*stack, op.argval if name == "LOAD_CONST" else _NULL), scope
    elif name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        yield loaded(stack, _constant(outer.get(op.argval, UNKNOWN))), scope
    elif name in ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"):
        yield (*stack, scope.get(op.argval, _Variable(op.argval))), scope
    elif name == "STORE_FAST":  # once it has a name, a list or a dict can be changed
        kept = top if isinstance(top, str | enum.Enum | re.Pattern) else UNKNOWN
        yield (), {**scope, op.argval: kept}
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield loaded(stack[:-1], _attribute(top, op.argval)), scope
    elif name in ("BUILD_LIST", "BUILD_TUPLE"):
        rest, items = _split(stack, count)
        yield (*rest, list(items)), scope
    elif name == "LIST_EXTEND" and count == 1 and (type(below), type(top)) == (list, tuple):
        yield (*rest, [*below, *top]), scope
    elif name == "BUILD_STRING":
        rest, items = _split(stack, count)
        parts = [re.escape(item) if isinstance(item, str) else ".*" for item in items]
        yield (*rest, UNKNOWN if set(parts) == {".*"} else re.compile("".join(parts))), scope
    elif name == "BUILD_MAP" and count:
        rest, items = _split(stack, 2 * count)
        yield (*rest, _Table(items[1::2])), scope
    elif name == "BUILD_CONST_KEY_MAP":
        rest, items = _split(stack, count + 1)
        yield (*rest, _Table(items[:-1])), scope
    elif isinstance(below, _Table) and (
        name == "BINARY_SUBSCR" or (name, op.argrepr) == ("BINARY_OP", "[]")
    ):
        yield from (((*rest, value), scope) for value in below.values)
    elif name == "CONTAINS_OP" and isinstance(below, _Variable) and type(top) in (tuple, frozenset):
        for item in sorted(top, key=repr):
            yield (*rest, _Test(not count)), {**scope, below.name: item}
        yield (*rest, _Test(bool(count))), scope
    elif name == "CALL":
        rest, (first, second, *arguments) = _split(stack, count + 2)
        called = second if first is _NULL else first
        yield from (((*rest, value), scope) for value in _results(called, arguments))
    elif name == "COPY" and count == 1:
        yield (*stack, top), scope
    else:
        yield _blurred(op, stack, False), {} if "STORE_FAST" in name else scope


def _blurred(op: dis.Instruction, stack: Stack, jump: bool) -> Stack:
    """The stack after any other instruction, without the values that it may have written."""
    effect = dis.stack_effect(op.opcode, op.arg, jump=jump)
    if op.opname.startswith(("POP_JUMP", "POP_TOP", "JUMP")):
        return _split(stack, -effect)[0]
    if op.opname.startswith(("SWAP", "UNPACK")) or op.opname.endswith(("APPEND", "ADD")):
        return ()
    return (*_split(stack, max(1, 1 - effect))[0], *[UNKNOWN] * max(1, 1 + effect))


def _split(stack: Stack, count: int) -> tuple[Stack, Stack]:
    """The stack without its top `count` values, and those values."""
    stack = (UNKNOWN,) * (count - len(stack)) + stack
    return stack[: len(stack) - count], stack[len(stack) - count :]


def _constant(value: Any) -> Any:
    """A list, a set, an empty dict or None is no constant: it may be filled as runs go by."""
    if type(value) is dict and value:
        return _Table(tuple(tuple(v) if type(v) is list else v for v in value.values()))
    return UNKNOWN if value is None or isinstance(value, list | set) else value


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, _Table):
        return owner if name == "get" else UNKNOWN
    if isinstance(owner, enum.EnumType):
        return owner.__members__.get(name, UNKNOWN)
    if isinstance(owner, enum.Enum):
        return owner.value if name == "value" else UNKNOWN
    if inspect.ismodule(owner) or inspect.isclass(owner):
        return _constant(vars(owner).get(name, UNKNOWN))
    return UNKNOWN


def _results(called: Any, arguments: list[Any]) -> list[Any]:
    if isinstance(called, _Table):
        return [*called.values, arguments[1] if len(arguments) > 1 else None]
    if isinstance(called, enum.EnumType):
        return list(called.__members__.values())
    return [_Result(called) if inspect.isfunction(called) else UNKNOWN]
