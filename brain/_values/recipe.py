"""How an object was made: the call of its constructor, and what was assigned to it since.

Attributes alone cannot tell, since a constructor may convert an argument, rename it or keep none.
"""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import time
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from brain._values.plain import state_of
from brain.errors import ConfigError

Parameter = inspect.Parameter
next_moment = itertools.count(time.time_ns()).__next__  # orders events, in later processes too
_CONTAINERS = (list, dict, set, deque, defaultdict, Counter, OrderedDict)


class _Lost(enum.Enum):
    LOST = "an argument that a pickle left out"


LOST = _Lost.LOST


class Call(NamedTuple):
    """One call of one class's `__init__`."""

    cls: type
    given: dict[str, Any]  # by name; `*args` is a tuple under its own
    positional: bool  # whether the first was given without its name
    after: dict[str, Any]  # the object's attributes when the call returned
    moment: int

    @property
    def is_ours(self) -> bool:
        return self.cls.__module__.startswith("brain.")

    def argument(self, name: str) -> Any:
        return self.given.get(name, parameters(self.cls)[name].default)

    @property
    def builds_parts(self) -> bool:
        """Whether it made a pattern, a tool, a `Child` or a `Prompt` of its own."""

        def parts(values: Iterable[Any], depth: int = 3) -> Iterator[int]:
            for value in values:
                if isinstance(value, Remembered) or hasattr(type(value), "_as_given"):
                    yield id(value)
                elif depth and type(value) in (list, tuple, dict):
                    yield from parts(value.values() if type(value) is dict else value, depth - 1)

        return bool({*parts(self.after.values())} - {*parts(self.given.values())})

    def alters(self, name: str) -> bool:
        """As `self.wait = wait * 60` does. Passing the attribute back would alter it twice."""
        given, kept = self.argument(name), self.after.get(name)
        is_alike = type(given) is type(kept) and isinstance(kept, str | int | float)
        return is_alike and given != kept and not self.is_ours


@attrs.define(eq=False, repr=False, getstate_setstate=False)
class Recipe:
    """Never changed, since `copy.copy` shares it.

    Attributes:
        calls: The object's own constructor, then those of its bases that this called.
        assigned: When each attribute was last assigned, after the object was made.
        first: What its own constructor was given at first. None until that has returned.
        for_mixin: The arguments, if the constructor is a mixin's, which is not ours to wrap.
    """

    calls: tuple[Call, ...] = ()
    assigned: dict[str, int] = attrs.Factory(dict)
    first: dict[str, Any] | None = None
    for_mixin: dict[str, Any] = attrs.Factory(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, ()  # it may hold a key, or what the object leaves out of its pickles


class Remembered:
    """A base for classes whose objects keep their `Recipe`."""

    if not TYPE_CHECKING:
        # Not `__init_subclass__`, since attrs and dataclasses write an `__init__` after that.
        def __new__(cls, /, *args, **kwargs):
            if "_prepared_" not in vars(cls):
                for base in cls.__mro__:
                    if issubclass(base, Remembered):
                        base._wrap_methods()
            make = super().__new__
            made = make(cls) if make is object.__new__ else make(cls, *args, **kwargs)
            if (args or kwargs) and not hasattr(cls.__init__, "_as_written"):
                vars(made)["_recipe"] = Recipe(for_mixin=_by_name(cls, args) | kwargs)
            return made

    @classmethod
    def _wrap_methods(cls) -> None:
        cls._prepared_ = True  # type: ignore[attr-defined]
        wrap_method(cls, "__init__", functools.partial(_remembering, cls))


def wrap_method(cls: type, name: str, wrapper_for: Callable[[Any], Any]) -> None:
    method = vars(cls).get(name)
    if inspect.isfunction(method) and not is_wrapped(method):
        wrapper: Any = functools.wraps(method)(wrapper_for(method))
        wrapper._as_written = method
        setattr(cls, name, wrapper)


def is_wrapped(method: object) -> bool:
    """A user's decorator copies the mark, so it must also be what is wrapped."""
    marks = vars(method) if inspect.isfunction(method) else {}
    return marks.get("_as_written", False) is marks.get("__wrapped__")


def _remembering(cls: type, init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        given, now = {**_by_name(cls, args), **kwargs}, state_of(self)
        call = Call(cls, copied(given, now), bool(args), copied(now, given), next_moment())
        so_far = vars(self).get("_recipe") or Recipe()
        inner = (c for c in so_far.calls if c.cls in cls.__mro__[1:])
        first = call.given if type(self).__init__ is __init__ else None
        vars(self)["_recipe"] = Recipe((call, *inner), {}, first, so_far.for_mixin)

    return __init__


def copied(values: dict[str, Any], unless: dict[str, Any]) -> dict[str, Any]:
    """With copies of its containers, so that a later change shows. One that is kept as it was
    given is both argument and attribute, and stays itself."""
    return {
        name: value if unless.get(name) is value else _copy(value) for name, value in values.items()
    }


def _copy(value: Any, depth: int = 2) -> Any:
    if type(value) is dict and depth:
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    return value.copy() if type(value) in _CONTAINERS else value


def _parameters(cls: type) -> dict[str, Parameter]:
    """Those of its constructor, without `self` and `**kwargs`."""
    is_pydantic = "__signature__" in vars(cls)
    init = cls if is_pydantic else types.MethodType(cls.__init__, cls)  # type: ignore[misc]
    listed = inspect.signature(init).parameters
    return {name: each for name, each in listed.items() if each.kind != each.VAR_KEYWORD}


parameters: Callable[[type], dict[str, Parameter]] = functools.lru_cache(1024)(_parameters)


def _by_name(cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for place, each in enumerate(list(parameters(cls).values())[: len(args)]):
        if each.kind == each.VAR_POSITIONAL:
            return {**named, each.name: args[place:]}
        named[each.name] = args[place]
    return named


def spread(cls: type, given: dict[str, Any], positional: bool) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as `args` and `kwargs`. They go by name where they can, except the first."""
    listed, kwargs, args = list(parameters(cls).values()), dict(given), []
    unnamed = (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
    places = [n for n, each in enumerate(listed, 1) if each.kind in unnamed and each.name in given]
    for each in listed[: max(places, default=int(positional))]:
        if each.kind == each.VAR_POSITIONAL:
            args += kwargs.pop(each.name, ())
        else:
            args.append(kwargs.pop(each.name, each.default))
    return args, kwargs


def recipe_of(made: object) -> Recipe:
    """Of an object that has lost its recipe, the attributes named as its parameters stand in."""
    recipe: Recipe = vars(made).get("_recipe") or Recipe()
    if recipe.first is not None:
        return recipe
    now = state_of(made)
    given = {name: as_given(now.get(name, value)) for name, value in recipe.for_mixin.items()}
    given |= {
        name: as_given(now.get(name, now.get(f"_{name}")))
        for name, each in parameters(type(made)).items()
        if now.get(name, now.get(f"_{name}", each.default)) is not each.default
    }
    return Recipe((Call(type(made), given, False, now, 0), *recipe.calls), recipe.assigned, given)


def arguments(made: object, call: Call) -> dict[str, Any]:
    """What the call would be given now. An attribute may have been changed in place."""
    now, given = state_of(made), dict(call.given)
    for name in parameters(call.cls).keys() & now.keys() & call.after.keys():
        is_changed = not same(now[name], call.after[name]) and not call.alters(name)
        if is_changed or isinstance(given.get(name), Iterator):
            given[name] = as_given(now[name])
    return {name: given[name] for name in (*parameters(call.cls), *given) if name in given}


def as_given(value: Any) -> Any:
    """An attribute as an argument: a `Prompt` as its text, a `Child` as what it runs."""
    if type(value) in (list, tuple):
        items = list(map(as_given, value))
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    return value._as_given() if hasattr(type(value), "_as_given") else value


def same(first: Any, second: Any, opaque: bool = False) -> bool:
    """Whether two values would do the same. `opaque` is the answer where that cannot be told."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Remembered):
        first, second = recipe_of(first).first, recipe_of(second).first
    elif hasattr(type(first), "_as_given"):
        return same(first._as_given(), second._as_given(), opaque)
    if isinstance(first, dict):
        first, second = list(first.items()), list(second.items())
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(same(a, b, opaque) for a, b in pairs)
    if type(first).__eq__ is object.__eq__ and not callable(first):  # type: ignore[comparison-overlap]
        return opaque
    try:
        return bool(first == second)
    except (ValueError, TypeError):  # an array compares item by item
        return False


def assign(
    made: object, name: str, value: Any, setter: Callable[[str, Any], None], plainly: bool
) -> None:
    """Set an attribute. If it is a constructor's parameter, that is called again with the value.

    A user's constructor may have side effects, so it is called only if it builds parts of ours.
    What the constructor then makes as before keeps its state, such as a log or a connection.
    """
    recipe = vars(made).get("_recipe") or Recipe()
    calls = (c for c in recipe.calls if name in parameters(c.cls) and not c.alters(name))
    call = next((c for c in calls if c.is_ours or c.builds_parts), None)
    is_property = isinstance(getattr(type(made), name, None), property)  # its setter is in charge
    if call is None or plainly or is_property or _call_again(made, call, name, value, recipe):
        setter(name, value)
    if recipe.first is not None:
        updated = tuple(
            # No attribute shows a later reader what a property or `**kwargs` now stands for.
            c._replace(given=c.given | {name: value})
            if (name not in c.after if name in parameters(c.cls) else name in c.given)
            else c
            for c in vars(made)["_recipe"].calls
        )
        vars(made)["_recipe"] = Recipe(
            updated, {**recipe.assigned, name: next_moment()}, recipe.first
        )


def _call_again(made: Any, call: Call, name: str, value: Any, recipe: Recipe) -> bool:
    """Says whether the attribute is still to be set."""
    given, before = arguments(made, call), state_of(made)
    was = given.get(name, call.argument(name))
    if any(v is LOST or isinstance(v, Iterator) for k, v in given.items() if k != name):
        return True  # the call cannot be repeated
    args, kwargs = spread(call.cls, given | {name: value}, call.positional)
    vars(made)["_recipe"] = Recipe()
    try:
        call.cls.__init__(made, *args, **kwargs)  # type: ignore[misc]
    except Exception as error:
        _restore(made, before, recipe)
        # A constructor may refuse what it converts its argument to, such as a list for a text.
        converted = type(value) is type(before.get(name)) is not type(was)
        if recipe.first is None or (converted and not isinstance(error, ConfigError)):
            return True
        raise
    made_before = {c.cls: c.after for c in recipe.calls}
    new, *inner = (  # each without the attributes that were there already, and are not its own
        c._replace(
            after={
                k: v
                for k, v in c.after.items()
                if k in made_before.get(c.cls, ()) or k not in before
            }
        )
        for c in vars(made)["_recipe"].calls
    )
    opaque = call.after.get(name) is was or call.is_ours
    kept = {
        key: old
        for key, old in before.items()
        if key != name
        and (key in recipe.assigned or same(new.after.get(key), call.after.get(key, old), opaque))
    }
    after = new.after | {key: call.after[key] for key in kept if key in call.after}
    outer = recipe.calls[: recipe.calls.index(call)]
    calls = (*outer, new._replace(after=after, positional=call.positional), *inner)
    _restore(made, kept, attrs.evolve(recipe, calls=calls))
    return name not in after


def _restore(made: object, attributes: dict[str, Any], recipe: Recipe) -> None:
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    vars(made)["_recipe"] = recipe
