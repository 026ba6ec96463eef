"""Giving stored values their types back, without importing or running anything.

A store may have been edited, so a class that it names is only looked for among those already
loaded, must be of a kind that holds data, and gets its fields set directly: no `__init__`,
validator or other hook is called.
"""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Iterator
from typing import Any

import attrs

from brain._values.plain import is_subclass, slots_of

_MAIN = ("__main__", "__mp_main__")


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = vars(found).get(part) if isinstance(found, type | types.ModuleType) else None
    if isinstance(found, type):
        return found
    # It was defined in a function, or in a script that is now imported, or the other way round.
    # Or it is one of ours, and has moved to another module.
    for cls in _all_classes():
        if cls.__qualname__ == qualname and (
            cls.__module__ == module
            or module in _MAIN
            or cls.__module__ in _MAIN
            or (module.startswith("brain.") and cls.__module__.startswith("brain."))
        ):
            return cls
    return None


def _all_classes() -> Iterator[type]:
    """Among the subclasses of one class, the newest comes first."""
    seen: set[int] = set()
    stack: list[type] = [object]
    while stack:
        if id(cls := stack.pop()) not in seen:
            seen.add(id(cls))
            yield cls
            stack.extend(type.__subclasses__(cls))


def holds_data(cls: type) -> bool:
    declared = attrs.has(cls) or dataclasses.is_dataclass(cls)
    modelled = is_subclass(cls, "msgspec", "Struct") or is_subclass(cls, "pydantic", "BaseModel")
    return (declared or modelled) and not hasattr(cls, "__del__")


def rebuilt(cls: type | None, state: dict[str, Any]) -> Any:
    """An object of `cls` with this state; a dict if the class is gone or no longer fits."""
    if cls is not None and holds_data(cls):
        defaults = _defaults(cls)
        full = {name: _fresh(default) for name, default in defaults.items()} | state
        if not any(item is _REQUIRED for item in full.values()):
            try:
                return _filled(cls, full)
            except (TypeError, AttributeError):
                pass
    fields = {name: item for name, item in state.items() if not name.startswith("__pydantic")}
    return fields | (state.get("__pydantic_extra__") or {})


def _filled(cls: type, state: dict[str, Any]) -> Any:
    value = _blank(cls)
    slots = slots_of(cls)
    for name, item in state.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif hasattr(value, "__dict__"):
            vars(value)[name] = item
    if "_attrs_cached_hash" in slots:
        slots["_attrs_cached_hash"].__set__(value, None)
    return value


def _blank(cls: Any) -> Any:
    if not is_subclass(cls, "msgspec", "Struct"):
        return object.__new__(cls)
    # A Struct is made only by calling its class, so a subclass skips its `__post_init__`.
    maker = cls
    if hasattr(cls, "__post_init__"):
        maker = type(cls)("_Blank", (cls,), {"__post_init__": lambda self: None})
    value = maker(**dict.fromkeys(cls.__struct_fields__))
    vars(object)["__class__"].__set__(value, cls)
    return value


_REQUIRED: Any = object()


def _fresh(default: Any) -> Any:
    return type(default)(default) if type(default) in (list, dict, set) else default


def _defaults(cls: Any) -> dict[str, Any]:
    """Each field's default, for one that the class has gained since the value was stored."""

    def pick(default: Any, factory: Any, *missing: Any) -> Any:
        if any(factory is kind for kind in (list, dict, set, tuple)):
            return factory()
        return _REQUIRED if callable(factory) or any(default is m for m in missing) else default

    if attrs.has(cls):
        return {
            f.name: pick(f.default, getattr(f.default, "factory", None), attrs.NOTHING)
            for f in attrs.fields(cls)
            if f.init
        }
    if dataclasses.is_dataclass(cls):
        fields = [f for f in dataclasses.fields(cls) if f.init]
        return {f.name: pick(f.default, f.default_factory, dataclasses.MISSING) for f in fields}
    if is_subclass(cls, "msgspec", "Struct"):
        msgspec = sys.modules["msgspec"]
        names, given = cls.__struct_fields__, cls.__struct_defaults__
        padded = [msgspec.NODEFAULT] * (len(names) - len(given)) + list(given)
        return {
            name: pick(default, getattr(default, "factory", None), msgspec.NODEFAULT)
            for name, default in zip(names, padded, strict=True)
        }
    return {
        name: _REQUIRED if f.is_required() else pick(f.default, f.default_factory)
        for name, f in cls.model_fields.items()
    }
