"""How an object was made: its constructor's arguments, and what was assigned to it since.

`settings`, `replace` and `str` need the arguments as the user wrote them. Attributes cannot tell
those, since a constructor may convert an argument, rename it or keep none.

The rule: this module only takes notes. It never calls a constructor or changes an attribute.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from brain._values.plain import snapshot, state_of

Parameter = inspect.Parameter
next_moment = itertools.count(time.time_ns()).__next__  # orders events, in later processes too


class Call(NamedTuple):
    """One call of one class's `__init__`.

    Attributes:
        cls: The class.
        given: The arguments by name. `*args` is a tuple under its own name.
        positional: How many of them to pass without their names.
        attributes: The object's attributes when the call returned, to tell what has changed since.
    """

    cls: type
    given: dict[str, Any]
    positional: int
    attributes: dict[str, Any]

    @property
    def is_declared(self) -> bool:
        """Whether each parameter is known to be kept in the attribute of the same name.

        That holds for this package's constructors, and for those that `@declared` writes. Any
        other may compute what it likes, as `self.wait = wait * 60` does.
        """
        return self.cls.__module__.startswith("brain.") or "_declared" in vars(self.cls)


@attrs.define(eq=False, repr=False, getstate_setstate=False)
class Recipe:
    """An object's notes. They are replaced and never changed, since `copy.copy` shares them.

    Attributes:
        calls: The call of the object's own constructor. If that is a user's, the call that it made
            of a declared base's constructor follows.
        made_at: The moment that its own constructor returned. 0 until then.
        assigned: What was assigned since, by the attribute's name.
        changed_at: The moment that each setting was last assigned, or changed by `replace`.
    """

    calls: tuple[Call, ...] = ()
    made_at: int = 0
    assigned: dict[str, Any] = attrs.Factory(dict)
    changed_at: dict[str, int] = attrs.Factory(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, ()  # it may hold a key, or what the object leaves out of its pickles

    def concerns(self, names: Iterable[str]) -> bool:
        """Whether to note an assignment. A constructor's own count only for its base's settings."""
        return bool(self.made_at or any(parameters(c.cls).keys() & names for c in self.calls))

    def with_assignments(self, values: dict[str, Any], attributes: dict[str, Any]) -> Recipe:
        """The notes after `values` were assigned, which gave these new values to `attributes`."""
        updated, given = self.with_attributes(attributes), snapshot_of(values, unless=attributes)
        if (call := updated.calls[-1]).is_declared:
            passed = {name: given[name] for name in given if name in parameters(call.cls)}
            updated.calls = (*updated.calls[:-1], call._replace(given=call.given | passed))
        if self.made_at:
            updated.assigned = self.assigned | values
            updated.changed_at = self.changed_at | dict.fromkeys(values, next_moment())
        return updated

    def with_attributes(self, attributes: dict[str, Any]) -> Recipe:
        """The notes as if the constructor had set these attributes to these values."""
        now = snapshot_of(attributes)
        calls = tuple(
            call._replace(attributes={k: now.get(k, v) for k, v in call.attributes.items()})
            for call in self.calls
        )
        return attrs.evolve(self, calls=calls)


class Remembered:
    """A base for classes whose objects keep their `Recipe`, as `_recipe`."""

    if not TYPE_CHECKING:
        # Not `__init_subclass__`, since attrs and dataclasses write an `__init__` after that.
        def __new__(cls, /, *args, **kwargs):
            if "_is_wrapped_" not in vars(cls):
                for base in reversed(cls.__mro__):
                    if issubclass(base, Remembered):
                        base._wrap_methods()
            make = super().__new__
            return make(cls) if make is object.__new__ else make(cls, *args, **kwargs)

    @classmethod
    def _wrap_methods(cls) -> None:
        cls._is_wrapped_ = True  # type: ignore[attr-defined]
        wrap_method(cls, "__init__", functools.partial(_noting_call, cls))
        inherited = cls.__init__
        if inspect.isfunction(inherited) and not is_wrapped(inherited) and not _is_pydantic(cls):
            # It is a mixin's, which other classes use too, so this class gets one that calls it.
            @functools.wraps(inherited)
            def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            __init__._is_added = True  # type: ignore[attr-defined]
            cls.__init__ = __init__  # type: ignore[method-assign, assignment]
            cls._wrap_methods()


def wrap_method(cls: type, name: str, wrapper_for: Callable[[Any], Any]) -> None:
    """Put a wrapper around a method that this class defines itself, unless it has one."""
    method = vars(cls).get(name)
    if inspect.isfunction(method) and not is_wrapped(method):
        wrapper: Any = functools.wraps(method)(wrapper_for(method))
        wrapper._as_written = method
        setattr(cls, name, wrapper)


def is_wrapped(method: object) -> bool:
    """Whether `wrap_method` made it. A decorator around such a wrapper copies its attributes."""
    marks = vars(method) if inspect.isfunction(method) else {}
    return marks.get("_as_written", False) is marks.get("__wrapped__")


def _noting_call(cls: type, init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        given, now = _by_name(cls, args) | kwargs, state_of(self)
        positional = len(args) if len(args) > 1 and _only_forwards(cls) else min(len(args), 1)
        call = Call(cls, snapshot_of(given, now), positional, snapshot_of(now, given))
        earlier = vars(self).get("_recipe", Recipe()).calls
        base = [] if call.is_declared else [each for each in earlier if each.is_declared]
        made_at = next_moment() if type(self).__init__ is __init__ else 0
        vars(self)["_recipe"] = Recipe((call, *base), made_at)

    return __init__


def snapshot_of(values: dict[str, Any], unless: dict[str, Any] | None = None) -> dict[str, Any]:
    """The values with copies of their containers, so that a later change in place shows.

    One that is also in `unless` is both the argument and the attribute, and so stays itself.
    """
    return {
        name: value if unless and unless.get(name) is value else snapshot(value, depth=2)
        for name, value in values.items()
    }


def _is_pydantic(cls: type) -> bool:
    """Such a class keeps each argument as a field, so it needs no recipe."""
    return "__signature__" in vars(cls)


def _signature(cls: type) -> list[Parameter]:
    init = cls if _is_pydantic(cls) else types.MethodType(cls.__init__, cls)  # type: ignore[misc]
    return list(inspect.signature(init).parameters.values())


def _only_forwards(cls: type) -> bool:
    """Whether its constructor takes just `*args, **kwargs`, for a base that has room for those."""
    own = _signature(cls)
    if [each.kind for each in own] != [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:
        return False
    inherited = parameters(cls.__mro__[1]).values() if own[0].name == "args" else ()
    return any(each.kind is each.POSITIONAL_OR_KEYWORD for each in inherited)


def _parameters(cls: type) -> dict[str, Parameter]:
    """Those of its constructor, without `self` and `**kwargs`."""
    if _only_forwards(cls):
        return parameters(cls.__mro__[1])
    return {each.name: each for each in _signature(cls) if each.kind != each.VAR_KEYWORD}


parameters: Callable[[type], dict[str, Parameter]] = functools.lru_cache(1024)(_parameters)


def _by_name(cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for place, each in enumerate(list(parameters(cls).values())[: len(args)]):
        if each.kind == each.VAR_POSITIONAL:
            return {**named, each.name: args[place:]}
        named[each.name] = args[place]
    return named


def spread(call: Call, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments for the same constructor, as `args` and `kwargs`. Where they can, they go by name.

    The first goes without its name if it did in `call`, so that it reads as it was written.
    """
    listed, kwargs, args = list(parameters(call.cls).values()), dict(given), []
    unnamed = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    places = [n for n, each in enumerate(listed, 1) if each.kind in unnamed and each.name in given]
    for each in listed[: max(places, default=call.positional)]:
        if each.kind == each.VAR_POSITIONAL:
            args += kwargs.pop(each.name, ())
        else:
            args.append(kwargs.pop(each.name, each.default))
    return args, kwargs


def recipe_of(made: object) -> Recipe:
    """An object's recipe. If a pickle has dropped it, the attributes stand in for the arguments."""
    recipe: Recipe = vars(made).get("_recipe") or Recipe()
    if recipe.made_at:
        return recipe
    now = state_of(made)
    given = {
        name: as_given(now.get(name, now.get(f"_{name}")))
        for name, each in parameters(type(made)).items()
        if now.get(name, now.get(f"_{name}", each.default)) is not each.default
    }
    return attrs.evolve(recipe, calls=(Call(type(made), given, 0, now), *recipe.calls))


def arguments(made: object, call: Call) -> dict[str, Any]:
    """The arguments with which to repeat a call, in the order of its parameters.

    A declared setting that was changed in place, as by `chain.patterns.append(step)`, is given as
    it is now. So is a generator, which the first call has used up.
    """
    now, given, is_declared = state_of(made), dict(call.given), call.is_declared
    for name in parameters(call.cls).keys() & now.keys() & call.attributes.keys():
        is_changed = is_declared and not same(now[name], call.attributes[name])
        if is_changed or isinstance(given.get(name), Iterator):
            given[name] = as_given(now[name])
    return {name: given[name] for name in (*parameters(call.cls), *given) if name in given}


def as_given(value: Any) -> Any:
    """An attribute as an argument: a `Prompt` as its text, a `Child` as what it runs."""
    if type(value) in (list, tuple):
        items = list(map(as_given, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    return value._as_given() if hasattr(type(value), "_as_given") else value


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal and of the same types throughout. It never raises."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        first, second = list(first.items()), list(second.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    try:
        return bool(first == second)
    except (ValueError, TypeError):  # an array compares item by item
        return False
