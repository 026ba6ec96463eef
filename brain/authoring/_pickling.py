"""The part of a pattern's recipe that goes with it into a pickle."""

from __future__ import annotations

import enum
from typing import Any

from brain._runtime.dispatch import Runnable
from brain._values.plain import state_of
from brain._values.recipe import LOST, Recipe, arguments, copied, parameters, recipe_of
from brain._values.secrets import is_secret
from brain.authoring._tree import assigned

_PLAIN = (str, int, float, bytes, type(None), type, enum.Enum, Runnable)


class _Portable(Recipe):
    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.calls, self.assigned, self.first)


def portable(pattern: Runnable) -> Recipe:
    """Without the arguments that a subclass did not keep, if they are secret or may not pickle."""
    recipe, now = recipe_of(pattern), state_of(pattern)
    held = {id(value) for value in now.values()}

    def travels(name: str, value: Any) -> bool:
        if id(value) in held or (isinstance(value, _PLAIN) and not is_secret(name, value)):
            return True
        if type(value) is dict:
            return all(travels(str(key), item) for key, item in value.items())
        return type(value) in (list, tuple) and all(travels(name, item) for item in value)

    calls = []
    for call in recipe.calls:
        given = arguments(pattern, call)
        given = {k: v if call.is_ours or travels(k, v) else LOST for k, v in given.items()}
        after = copied({name: now[name] for name in call.after if name in now}, unless=given)
        after |= {n: call.after[n] for n in parameters(call.cls) if call.alters(n)}
        calls.append(call._replace(given=given, after=after))
    changed = dict.fromkeys(assigned(pattern), recipe.calls[0].moment)
    return _Portable(tuple(calls), changed | recipe.assigned, calls[0].given)
