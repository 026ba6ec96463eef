"""A pattern's settings as one tree: listing them by path, and making a copy with changes.

The tree is read from each pattern's recipe (see `_values/recipe.py`). Printing, diagrams, batches
and `tune` all walk it, so a subclass needs no code for any of them.

The rule: a copy behaves as the original does, but for the changes. It is made by calling each
constructor with the same arguments, and then repeating whatever was assigned since.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import attrs

from brain._runtime.dispatch import Runnable
from brain._values.checks import closure_of, instance, wrong_type
from brain._values.plain import state_of
from brain._values.recipe import (
    Call,
    Parameter,
    Recipe,
    arguments,
    as_given,
    next_moment,
    parameters,
    recipe_of,
    same,
    snapshot_of,
    spread,
)
from brain._values.secrets import is_secret, masked_setting, without_passwords
from brain._values.task import Prompt
from brain.authoring._child import Child, Named
from brain.errors import ConfigError
from brain.tools._tool import Tool, pattern_in, with_pattern

Path = tuple[Any, ...]
P = TypeVar("P", bound=Runnable)
Changes = dict[Path, Any]


def settings(pattern: Runnable) -> dict[str, Any]:
    """Every setting in a tree, by its path.

    A path joins constructor parameters, list positions and dict keys with dots. A list or dict of
    plain data is one setting.

    >>> from brain.patterns import Agent, Loop
    >>> found = settings(Loop([Agent("Shorten.")]))
    >>> found["max_iterations"], found["body.0.instructions"]
    (5, 'Shorten.')
    """
    found = _Settings()
    listed: Path | None = None
    for path, value in walk(instance("Expected a pattern", pattern, Runnable)):
        if listed and path[: len(listed)] == listed:
            continue
        if (inner := pattern_of(value)) is not None:  # a default child is listed as None too
            made, own = made_by(inner), parameters(recipe_of(inner).calls[0].cls)
            found |= {dotted((*path, name)): None for name in own if name in made}
        elif not _has_steps(value):
            found[dotted(listed := path)] = value.target if isinstance(value, Child) else value
    return found


def replace(pattern: P, changes: Mapping[str, Any]) -> P:
    """A copy of a tree with some settings changed, checked as its constructors check them.

    A path is one of `settings`, or that of a whole child, list or dict, or of an item in one. It
    may start at any `name=` that is unique in the tree. Models, tools and memories are shared.

    >>> from brain.patterns import Agent, Loop
    >>> loop = Loop([Agent("Shorten.", name="editor")])
    >>> print(replace(loop, {"editor.instructions": "Halve it.", "max_iterations": 3}))
    Loop([Agent('Halve it.', name='editor')], max_iterations=3)
    """
    if not isinstance(changes, Mapping) or not all(isinstance(path, str) for path in changes):
        raise wrong_type("changes must be {path: value}", changes)
    places = list(walk(instance("Expected a pattern", pattern, Runnable))) if changes else []
    found = {path: value for text, value in changes.items() for path in _paths(text, places)}
    for path in found:
        if outer := next((path[:n] for n in range(len(path)) if path[:n] in found), None):
            raise ConfigError(
                f"{dotted(path)!r} is inside {dotted(outer)!r}, which is replaced as a whole. "
                "Make the two changes one after the other."
            )
    return _Copier().copy(pattern, found)  # type: ignore[no-any-return]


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
        are_own = (id(each) not in known and not _is_inner(each) for each in runnables(value))
        if is_new or (is_free and any(are_own)):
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
    not_given = {name: part for name, part in parts(pattern).items() if given.get(name) is None}
    return {name for name, part in not_given.items() if _has_pattern(part)}


def assigned(pattern: Runnable) -> dict[str, Any]:
    """The attributes that were changed after it was made, and that its arguments do not cover.

    A copy gets them by assignment. Passing one to a user's constructor instead could give another
    value, as with `self.wait = wait * 60`.
    """
    recipe, now = recipe_of(pattern), state_of(pattern)
    own, base = recipe.calls[0], recipe.calls[-1]
    # One that is not there now was deleted again, unless a property's setter took it.
    taken = {n: v for n, v in recipe.assigned.items() if _is_property(type(pattern), n)}
    found = taken | {name: now[name] for name in recipe.assigned if name in now}
    # A list may be changed in place, and an attrs class may set an attribute without telling.
    settings = parameters(own.cls) | parameters(base.cls)
    for name, value in now.items():
        before = own.attributes.get(name, value)
        if before is not value and not same(value, before):
            is_child = name[0] != "_" and name in own.attributes and has_runnable(value)
            found |= {name: value} if name in settings or is_child else {}
    if own.is_declared:
        return {name: value for name, value in found.items() if name not in settings}
    declared = given_to(pattern, base) if found and base.is_declared else {}
    return {name: declared.get(name, value) for name, value in found.items()}


def _is_property(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    return inspect.isdatadescriptor(member) and not inspect.ismemberdescriptor(member)


def pattern_of(value: Any) -> Runnable | None:
    """The pattern that a child is, has the name of, or is the tool or labelled form of."""
    if isinstance(value, Child):
        return pattern_of(value.target)
    if isinstance(value, Named):
        return value.pattern  # type: ignore[no-any-return]
    if is_labelled(value):
        return pattern_of(value[1])
    return value if isinstance(value, Runnable) else pattern_in(value)


def is_labelled(value: Any) -> bool:
    """Whether it is a pair `(name, child)`."""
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


def has_runnable(value: Any) -> bool:
    return next(runnables(value), None) is not None


def _has_pattern(value: Any) -> bool:
    return any(pattern_of(each) is not None for each in runnables(value))


def patterns_in(child: Any) -> list[Runnable]:
    """Every pattern at or below a child, once."""
    return list(patterns_through(child, lambda pattern: list(parts(pattern).values())))


def patterns_through(child: Any, below: Callable[[Runnable], list[Any]]) -> Iterator[Runnable]:
    """The patterns in a child, and in what `below` gives for each. The nearest come first."""
    found: dict[int, Runnable] = {}
    for value in (todo := [child]):
        for each in runnables(value):
            if isinstance(each, Runnable) and id(each) not in found:
                yield found.setdefault(id(each), each)
                todo.append(below(each))


def walk(root: Runnable) -> Iterator[tuple[Path, Any]]:
    """Every place in the tree with its value, each before those inside it."""
    cyclic: set[int] = set()  # or patterns that all hold each other are met along every path

    def below(value: Any, path: Path, above: set[int]) -> Iterator[tuple[Path, Any]]:
        yield path, value
        pattern = pattern_of(value)
        if (identity := id(value if pattern is None else pattern)) in above:
            cyclic.update(above)
        if identity not in cyclic:
            for key, item in items(value) if pattern is None else parts(pattern).items():
                yield from below(item, (*path, key), above | {identity})

    return below(root, (), set())


def _attributes(pattern: Runnable) -> dict[str, Any]:
    """Its attributes, and the patterns that its classes hold. No property is evaluated."""
    shared = {
        name: value
        for cls in reversed(type(pattern).__mro__)
        if not cls.__module__.startswith("brain.")  # ours hold none, and a chat asks in each turn
        for name, value in vars(cls).items()
        if not name.startswith("__") and has_runnable(value)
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


class _Settings(dict[str, Any]):
    """A dict that holds the real values, and prints without the secret ones."""

    def __repr__(self) -> str:
        return repr(_without_secrets("", self))


def _without_secrets(name: object, value: Any) -> Any:
    value = masked_setting(name, value)
    if type(value) in (dict, _Settings):
        return {key: _without_secrets(key, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_secrets(name, item) for item in value)
    return without_passwords(value) if type(value) is str else value


def edits(pattern: Runnable) -> Changes:
    """What was changed, after it was made, inside the patterns that it made itself."""
    since, made, found = recipe_of(pattern).made_at, made_by(pattern), dict[Path, Any]()
    covered: list[Path] = []
    for path, value in walk(pattern) if made else ():
        is_covered = any(path[: len(each)] == each for each in covered)
        if path and path[0] in made and not is_covered and (inner := pattern_of(value)) is not None:
            times, later = recipe_of(inner).changed_at, assigned(inner)
            for name, part in (parts(inner) | later).items():
                if times.get(name, 0) > since:
                    covered.append((*path, name))
                    found[*path, attribute_key(inner, name) if name in later else name] = part
    return found


def attribute_key(pattern: Runnable, name: str) -> str:
    """How a path names an attribute: as `self.name` if a parameter has the same name."""
    call = recipe_of(pattern).calls[0]
    return f"self.{name}" if name in parameters(call.cls) or name in call.given else name


def _attribute(path: Path) -> str:
    return str(path[0]).removeprefix("self.")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _has_steps(value: Any, depth: int = 3) -> bool:
    """Whether a container holds patterns or functions, and so is no plain data."""
    inside = [item for _, item in items(value)] if depth else []
    return any(callable(v) or has_runnable(v) or _has_steps(v, depth - 1) for v in inside)


def _paths(text: str, places: list[tuple[Path, Any]]) -> list[Path]:
    """The places that a path means: several, if it starts at a pattern that is used twice."""
    by_text = {dotted(path): path for path, _ in places if path}
    if text in by_text:
        return [by_text[text]]
    last = text.rpartition(".")[2]
    named: dict[str, dict[Path, int]] = {}
    for path, value in places:
        if (inner := pattern_of(value)) is not None:
            is_attribute = last in state_of(inner) or hasattr(type(inner), last)
            for key in (last, f"self.{last}") if is_attribute else ():
                if dotted((*path, key)) == text and (key != last or last in state_of(inner)):
                    return [(*path, key)]
            for name in {getattr(inner, "name", None), is_labelled(value) and value[0]}:
                if isinstance(name, str):
                    named.setdefault(name, {})[path] = id(inner)
    options = list(by_text)
    for name, starts in named.items():
        below = [
            (dotted((name, *path[len(start) :])), path)
            for start in starts
            for path in by_text.values()
            if path[: len(start)] == start
        ]
        if found := [path for short, path in below if short == text]:
            if len(set(starts.values())) == 1:
                return found
            raise ConfigError(
                f"{len(starts)} patterns are named {name!r}. Give one of the whole paths: "
                f"{', '.join(repr(dotted(path)) for path in found)}."
            )
        options += dict(below)
    import difflib

    same_end = [each for each in options if each.endswith(f".{text}")]
    nearest = same_end[:3] or difflib.get_close_matches(text, options, 3, cutoff=0)
    raise ConfigError(
        f"There is no setting {text!r}. The nearest are {', '.join(map(repr, nearest))}. "
        "settings(pattern) lists them all."
    )


class _Copier:
    """Copies the patterns in a value, with changes by path. Anything else is shared."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # so that what was shared still is

    def copy(self, value: Any, changes: Changes) -> Any:
        if () in changes:
            return changes[()]
        if not changes and not _has_pattern(value):
            return value
        if isinstance(value, Runnable):
            known = None if changes else self._copies.get(id(value))
            return known[0] if known else self._pattern(value, changes)
        if is_labelled(value):
            return value[0], self.copy(value[1], changes)
        if isinstance(value, Child):
            child = Child((value.name, self.copy(value.target, changes)))
            child.description = value.description
            return child
        if isinstance(value, Tool):
            return with_pattern(value, self.copy(pattern_of(value), changes))
        if isinstance(value, str):  # a registered name
            unchanged = not changes and not is_edited(pattern_of(value))
            return str(value) if unchanged else self.copy(pattern_of(value), changes)
        copies = {key: self.copy(item, _below(changes, key)) for key, item in items(value)}
        if isinstance(value, dict):
            (same_kind := copy.copy(value)).clear()  # a defaultdict keeps its factory
            same_kind.update(copies)
            return same_kind
        if isinstance(value, deque):
            return deque(copies.values(), value.maxlen)
        return getattr(value, "_make", type(value))(copies.values())

    def _pattern(self, old: Runnable, changes: Changes) -> Runnable:
        """Call the constructor, then repeat the assignments, then change the parts that it made."""
        if not changes:
            self._copies[id(old)] = old, old  # for a child that holds its parent
        call, later = recipe_of(old).calls[0], assigned(old)
        given = self._arguments(old, changes, later)
        args, kwargs = spread(call, given)
        new = type(old)(*args, **kwargs)
        if not recipe_of(old).made_at:  # its attributes stood in for arguments: convert none again
            _set(new, {k: given[k] for k in given.keys() & state_of(old) if (k,) not in changes})
        before, self._copies[id(old)] = self._copies.get(id(old)), (new, old)
        later = {name: value for name, value in later.items() if (name,) not in changes}
        done = {*later, *(k for k, value in given.items() if value is not None or (k,) in changes)}
        rest = {path: value for path, value in changes.items() if path[0] not in done}
        later = {name: self.copy(value, _below(changes, name)) for name, value in later.items()}
        _set(new, later | {_attribute(path): v for path, v in rest.items() if len(path) == 1})
        earlier = {p: self.copy(v, {}) for p, v in edits(old).items() if p[:1] not in changes}
        for inside in filter(None, [earlier, rest]):
            for name, value in parts(new).items():  # with other arguments, it may make other parts
                if (below := _below(inside, name)) and () not in below:
                    _change_part(new, name, _Copier().copy(value, below))
        if changes:  # the same pattern in another place is not changed
            self._copies[id(old)] = before
        now = parts(old) if changes else {}
        direct = {_attribute(p) for p in changes if not _enters_pattern(now.get(p[0]), p[1:])}
        times = recipe_of(old).changed_at | dict.fromkeys(direct, next_moment())
        vars(new)["_recipe"] = attrs.evolve(recipe_of(new), changed_at=times)
        new._copied_from(old)  # type: ignore[attr-defined]
        return new

    def _arguments(self, old: Runnable, changes: Changes, later: dict[str, Any]) -> dict[str, Any]:
        """What to give the copy's constructor. `later` has the attributes that are set after it."""
        call = recipe_of(old).calls[0]
        given = given_to(old, call)
        for name in {path[0] for path in changes} & parameters(call.cls).keys() - given.keys():
            if (name,) in changes or name not in {*later, *made_by(old)}:
                given[name] = parts(old)[name]  # it was left at its default
        for name, value in given.items():
            is_passed = (name,) in changes or (name not in later and value is not None)
            given[name] = self.copy(value, _below(changes, name) if is_passed else {})
        if lost := [name for name, value in (later | given).items() if value is LOST]:
            raise ConfigError(
                f"{old!r} has been pickled or copied, which left out its argument {lost[0]!r}. "
                "Give that among the changes too, or use the original."
            )
        return given


def _set(pattern: Any, values: dict[str, Any]) -> None:
    """Assign attributes of a copy, even if its class is frozen."""
    for name, value in values.items():
        if isinstance(state_of(pattern).get(name), Child) and not _is_declared(pattern, name):
            values[name] = value if isinstance(value, Child) else Child(value)
    if values:
        pattern._assign_and_note(values, object.__setattr__.__get__(pattern))


def _change_part(pattern: Runnable, name: str, value: Any) -> None:
    """Put in the changed copy of a part. It still counts as made by the pattern's constructor."""
    if _is_declared(pattern, name) and not isinstance(value, Child):
        _set(pattern, {name: value})  # a subclass gave it to its base, which must convert it
    else:
        object.__setattr__(pattern, name, value)
        vars(pattern)["_recipe"] = recipe_of(pattern).with_attributes({name: value})


def _is_declared(pattern: Runnable, name: str) -> bool:
    return name in getattr(type(pattern), "_declared", ())


def _below(changes: Changes, key: Any) -> Changes:
    """The changes whose paths begin with `key`, without that step."""
    return {path[1:]: value for path, value in changes.items() if path[:1] == (key,)}


def _enters_pattern(value: Any, path: Path) -> bool:
    """Whether the path goes on to a setting of some pattern inside `value`."""
    if not path or pattern_of(value) is not None:
        return bool(path)
    return _enters_pattern(dict(items(value))[path[0]], path[1:])


def is_edited(pattern: Any) -> bool:
    """Whether any setting at or below it was changed after it was made."""
    found = (pattern_of(value) for _, value in walk(pattern))
    return any(recipe_of(each).changed_at for each in found if each is not None)


class _Lost(enum.Enum):
    LOST = "an argument that a pickle left out"


LOST = _Lost.LOST
_PICKLES = (str, int, float, bytes, type(None), type, enum.Enum, Runnable)


class _PortableRecipe(Recipe):
    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.calls, self.made_at, self.assigned, self.changed_at)


def portable_recipe(pattern: Runnable) -> Recipe:
    """The recipe that goes into a pattern's pickle.

    An argument that a user's class did not keep is left out, if it is secret or may not pickle.
    """
    recipe, now = recipe_of(pattern), state_of(pattern)
    held = {id(value) for value in now.values()}

    def is_safe(name: str, value: Any) -> bool:
        if id(value) in held or (isinstance(value, _PICKLES) and not is_secret(name, value)):
            return True
        if type(value) is dict:
            return all(is_safe(str(key), item) for key, item in value.items())
        return type(value) in (list, tuple) and all(is_safe(name, item) for item in value)

    def safe(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value if is_safe(name, value) else LOST for name, value in values.items()}

    calls = []
    for call in recipe.calls:
        given = arguments(pattern, call) if call.is_declared else safe(arguments(pattern, call))
        attributes = snapshot_of({k: now[k] for k in call.attributes if k in now}, unless=given)
        calls.append(call._replace(given=given, attributes=attributes))
    later = safe({name: now.get(name, value) for name, value in assigned(pattern).items()})
    return _PortableRecipe(tuple(calls), recipe.made_at, later, recipe.changed_at)


# Where each child and model is in a pattern. A chat tells its readers apart by this.
#
# The rule: a place is the same in every process. What a pattern's own methods and functions refer
# to has one too, under its name there.


# What was last found in each pattern that still exists, by the pattern's id and the depth.
_KNOWN: dict[tuple[int, bool], dict[int, tuple[str, weakref.ref[Any]]]] = {}


class Places:
    """Call it with a child or a model, for its place in the pattern or else None.

    To look through a tree takes longer than a turn of a chat, so that is done again only for a
    thing that was not there last time.
    """

    def __init__(self, pattern: Runnable, at_any_depth: bool) -> None:
        self._pattern, self._key = pattern, (id(pattern), at_any_depth)
        self._found: dict[int, tuple[str, Any]] | None = None

    def __call__(self, thing: object) -> str | None:
        if self._found is None:
            place, known = _KNOWN.get(self._key, {}).get(id(thing), (None, None))
            if known is not None and known() is thing:
                return place
            self._found = _places_in(self._pattern, self._key[1])
            self._remember(self._found)
        return self._found.get(id(thing), (None,))[0]

    def _remember(self, found: dict[int, tuple[str, Any]]) -> None:
        held = ((id, *each) for id, each in found.items() if type(each[1]).__weakrefoffset__)
        with contextlib.suppress(TypeError):  # a pattern with slots may allow no weak reference
            if self._key not in _KNOWN:
                weakref.finalize(self._pattern, _KNOWN.pop, self._key, None)
            _KNOWN[self._key] = {id: (place, weakref.ref(thing)) for id, place, thing in held}


def _places_in(pattern: Runnable, at_any_depth: bool) -> dict[int, tuple[str, Any]]:
    """Each thing in a pattern with its place, by its `id`."""
    found: dict[int, tuple[str, Any]] = {}
    todo = deque[tuple[str, Any]](_parts_and_methods(pattern))
    while todo:
        place, value = todo.popleft()
        value = value[1] if is_labelled(value) else value
        value = value.target if isinstance(value, Child) else value
        value = value.pattern if isinstance(value, Named) else value
        if isinstance(value, str | int | float | None) or id(value) in found:
            continue
        found[id(value)] = place, value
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
    """The patterns, models and helpers that a user's function refers to, by their names there."""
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
