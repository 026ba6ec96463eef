"""A pattern's settings, and the patterns among them, as one tree."""

from __future__ import annotations

import dataclasses
import inspect
from collections import deque
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import attrs

from brain._runtime.dispatch import Runnable
from brain._values.plain import closure_of, state_of
from brain._values.recipe import Call, Parameter, arguments, as_given, parameters, recipe_of, same
from brain._values.task import Prompt
from brain.authoring._child import Child, Named
from brain.tools._tool import Tool, pattern_in

Path = tuple[Any, ...]


def parts(pattern: Runnable) -> dict[str, Any]:
    """A pattern's settings by name, each in the form in which it was given.

    They are its constructor's parameters, those of a declared base, the attributes that hold other
    patterns or tools, and public attributes that were assigned after it was made.
    """
    found: dict[str, Any] = {}
    recipe, now = recipe_of(pattern), _attributes(pattern)
    for call in recipe.calls:
        defaults = {name: _default(p, now) for name, p in parameters(call.cls).items()}
        found |= {k: v for k, v in (defaults | given_to(pattern, call)).items() if k not in found}
    later = assigned(pattern)
    found |= {name: value for name, value in later.items() if name in found}
    known = {id(each) for value in found.values() for each in runnables(value)}
    ours = [name for call in recipe.calls if call.is_declared for name in call.attributes]
    for name, value in now.items():
        is_free = found.get(name) is None and not (name[0] == "_" and name in ours)
        is_new = name in later and name not in found and name[0] != "_"
        own = (each for each in runnables(value) if id(each) not in known and not _is_inner(each))
        if is_new or (is_free and any(True for _ in own)):
            found[name] = value
    return found


def given_to(pattern: Runnable, call: Call) -> dict[str, Any]:
    """The arguments of one of its constructor calls, with each registered name marked as such."""
    now = state_of(pattern)
    return {
        name: value.template if isinstance(value, Prompt) else _with_names(value, now.get(name))
        for name, value in arguments(pattern, call).items()
    }


def made_by(pattern: Runnable) -> set[str]:
    """The parts that its constructor makes itself, and is not given."""
    given = arguments(pattern, recipe_of(pattern).calls[0]) | assigned(pattern)
    return {
        name
        for name, value in parts(pattern).items()
        if given.get(name) is None and any(map(pattern_of, runnables(value)))
    }


def assigned(pattern: Runnable) -> dict[str, Any]:
    """The attributes that were changed after it was made, and that its arguments do not cover.

    A copy gets them by assignment. Passing one to a user's constructor instead could give another
    value, as with `self.wait = wait * 60`.
    """
    recipe, now = recipe_of(pattern), state_of(pattern)
    own, base = recipe.calls[0], recipe.calls[-1]
    found = {name: now.get(name, value) for name, value in recipe.assigned.items()}
    # A list may be changed in place, and an attrs class may set an attribute without telling.
    settings = parameters(own.cls) | parameters(base.cls)
    for name, value in now.items():
        before = own.attributes.get(name, value)
        if before is not value and not same(value, before):
            is_child = name[0] != "_" and name in own.attributes and any(runnables(value))
            found |= {name: value} if name in settings or is_child else {}
    if own.is_declared:
        return {name: value for name, value in found.items() if name not in settings}
    declared = given_to(pattern, base) if found and base.is_declared else {}
    return {name: declared.get(name, value) for name, value in found.items()}


def pattern_of(value: Any) -> Runnable | None:
    """The pattern that a child is, has the name of, or is the tool or labelled form of."""
    if isinstance(value, Child):
        return pattern_of(value.target)
    if isinstance(value, Named):
        return value.pattern  # type: ignore[no-any-return]
    if is_labelled(value):
        return pattern_of(value[1])
    return pattern_in(value) or (value if isinstance(value, Runnable) else None)


def is_labelled(value: Any) -> bool:
    is_pair = type(value) is tuple and len(value) == 2 and type(value[0]) is str
    return is_pair and isinstance(value[1], Runnable | Named | Child | Tool)


def items(value: Any) -> list[tuple[Any, Any]]:
    """What a container holds, by key or position."""
    if isinstance(value, dict | MappingProxyType):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return list(enumerate(sorted(value, key=repr)))
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else []


def runnables(value: Any) -> Iterator[Any]:
    """The patterns and tools in a value, and the functions that it holds as a `Child`."""
    todo, seen = [value], set[int]()
    while todo:
        value = todo.pop()
        if isinstance(value, Runnable | Named | Child | Tool):
            yield pattern_of(value) or (value.target if isinstance(value, Child) else value)
        elif type(value) not in (str, int, float) and id(value) not in seen:
            seen.add(id(value))
            todo += [item for _, item in reversed(items(value))]


def patterns_in(child: Any) -> list[Runnable]:
    """Every pattern at or below a child, once."""
    found: dict[int, Runnable] = {}
    for value in (todo := [child]):
        for each in runnables(value):
            if isinstance(each, Runnable) and id(each) not in found:
                todo.append(list(parts(found.setdefault(id(each), each)).values()))
    return list(found.values())


def walk(root: Runnable) -> Iterator[tuple[Path, Any]]:
    """Every place in the tree with its value, each before those inside it."""
    cyclic: set[int] = set()  # patterns that all know each other would else be met on every path

    def below(value: Any, path: Path, above: set[int]) -> Iterator[tuple[Path, Any]]:
        yield path, value
        pattern = pattern_of(value)
        if (identity := id(value if pattern is None else pattern)) in above:
            cyclic.update(above)
        if identity not in cyclic:
            for key, item in items(value) if pattern is None else parts(pattern).items():
                yield from below(item, (*path, key), above | {identity})

    return below(root, (), set())


def places_in(pattern: Runnable, at_any_depth: bool) -> dict[int, str]:
    """Where each child and model is in a pattern, by its `id`. It is the same in every process.

    What the pattern's own methods and functions refer to counts too, under its name there.
    """
    found: dict[int, str] = {}
    todo = deque[tuple[str, Any]](_parts_and_methods(pattern))
    while todo:
        place, value = todo.popleft()
        value = value[1] if is_labelled(value) else value
        value = value.target if isinstance(value, Child) else value
        value = value.pattern if isinstance(value, Named) else value
        if isinstance(value, str | int | float | None) or id(value) in found:
            continue
        found[id(value)] = place
        inside = _names_in(value) if inspect.isfunction(value) else items(value)
        if at_any_depth and (child := pattern_of(value)) is not None:
            inside = _parts_and_methods(child)
        todo += ((f"{place}.{key}", item) for key, item in inside)
    return found


def _parts_and_methods(pattern: Runnable) -> list[tuple[str, Any]]:
    own = (cls for cls in type(pattern).__mro__ if not cls.__module__.startswith("brain."))
    methods = [pair for cls in own for pair in vars(cls).items() if inspect.isfunction(pair[1])]
    return [*parts(pattern).items(), ("run", type(pattern).run), *methods]


def _names_in(function: Any) -> list[tuple[str, Any]]:
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or str(function.__module__).startswith("brain."):
        return []
    code, known = function.__code__, function.__globals__
    names = [(name, known[name]) for name in code.co_names if name in known]
    names += [(name, value) for name, (_, value) in closure_of(function).items()]
    # Only one level down, since more could lead through all the program's data.
    small = [(k, v) for k, v in names if isinstance(v, dict | list | tuple) and len(v) <= 100]
    names += [(f"{name}.{key}", item) for name, many in small for key, item in items(many)]
    helpers = [(k, v) for k, v in names if inspect.isfunction(v) and v.__globals__ is known]
    found = [(k, v) for k, v in names if isinstance(v, Runnable) or hasattr(type(v), "complete")]
    return [*found, *helpers]


def _attributes(pattern: Runnable) -> dict[str, Any]:
    """Its own, and the patterns that its classes hold. No property is evaluated."""
    shared = {
        name: value
        for cls in reversed(type(pattern).__mro__)
        if not cls.__module__.startswith("brain.")  # ours hold none, and a chat asks in each turn
        for name, value in vars(cls).items()
        if not name.startswith("__") and any(True for _ in runnables(value))
    }
    return shared | state_of(pattern)


def _is_inner(value: Any) -> bool:
    """A private class of a built-in pattern, whose arguments are no settings."""
    cls = type(value)
    return cls.__name__.startswith("_") and cls.__module__.startswith("brain.")


def _default(parameter: Parameter, attributes: dict[str, Any]) -> Any:
    default = parameter.default
    from_factory = default is attrs.NOTHING or type(default).__module__ == dataclasses.__name__
    if default is parameter.empty or from_factory:
        return as_given(attributes.get(parameter.name, ()))
    return default


def _with_names(value: Any, attribute: Any) -> Any:
    """The argument, with each text that the constructor took as a pattern's name marked so."""
    held = (attribute, *(item for _, item in items(attribute)))
    forms = [each._as_given() if isinstance(each, Child) else each for each in held]
    forms = [each[1] if is_labelled(each) else each for each in forms]
    named = {str(each): each for each in forms if isinstance(each, Named)}

    def marked(value: Any) -> Any:
        is_pair = type(value) is tuple and len(value) == 2 and not is_whole
        if is_pair and (type(value[1]) is not str or value[1] in named):  # a label and a child
            return value[0], marked(value[1])
        if type(value) in (list, tuple):
            return type(value)(map(marked, value))
        if type(value) is dict:
            return {key: marked(item) for key, item in value.items()}
        return named.get(value, value) if type(value) is str else value

    is_whole = type(value) is tuple and all(type(v) is str and v in named for v in value)
    return marked(value) if named else value
