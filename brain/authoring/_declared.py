"""Patterns that declare their settings, as the built-in ones do.

Each setting is written once, with its type, its default and its check. attrs makes the constructor
from that. The rule: assigning a setting is checked, and has the same effect, as passing it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, dataclass_transform

import attrs

from brain._values import checks
from brain._values.messages import ModelLike
from brain.authoring._pattern import BasePattern, checked_model

Given = TypeVar("Given")
Kept = TypeVar("Kept")
C = TypeVar("C", bound=type)


class Converted(Generic[Given, Kept]):
    """The hint of a setting that is given as one type and kept as another.

    `Converted[str, Prompt]` tells a type checker that the constructor takes text, and that the
    attribute is a `Prompt`.
    """

    if TYPE_CHECKING:

        def __get__(self, pattern: object, cls: object = None) -> Kept: ...
        def __set__(self, pattern: object, value: Given) -> None: ...


def setting(
    check: Callable[..., Any], *more: Any, default: Any = attrs.NOTHING, optional: bool = False
) -> Any:
    """Declare a setting with a check, in a `@declared` class.

    Args:
        check: `check(value, *more)` gives what is kept, or raises. If its first parameter is called
            `name`, as in `checks`, it gets the setting's name before those.
        *more: More arguments for `check`.
        default: Without one the setting must be given. It goes through `check` too.
        optional: Whether None is kept as it is, with no check.
    """
    takes_name = getattr(getattr(check, "__code__", None), "co_varnames", ())[:1] == ("name",)

    def convert(name: str, value: Any) -> Any:
        if optional and value is None:
            return None
        return check(name, value, *more) if takes_name else check(value, *more)

    return attrs.field(default=default, metadata={"convert": convert})


@dataclass_transform(eq_default=False, field_specifiers=(setting, attrs.field))
def declared(cls: C) -> C:
    """Make the constructor of a `DeclaredPattern` from its annotated attributes.

    Those after a line `_: KW_ONLY` are given by name only, as in a dataclass.
    """
    cls._is_declared = True  # type: ignore[attr-defined]
    attrs.define(
        cls,
        slots=False,
        eq=False,
        repr=False,
        match_args=False,
        on_setattr=attrs.setters.NO_OP,  # `DeclaredPattern._assign` does that
        field_transformer=_settings_of,
    )
    # For `help`. attrs would show the hint of each converter's parameter, which is `Any`.
    vars(cls)["__init__"].__annotations__ = {field.name: field.type for field in attrs.fields(cls)}
    return cls


def _settings_of(cls: type, fields: list[Any]) -> list[Any]:
    """The fields in the order of the signature: by position, by name, and then name and model."""
    found, by_name_only = [], False
    for field in fields:
        by_name_only |= field.name == "_"
        if not field.inherited and (convert := field.metadata.get("convert")):
            field = field.evolve(converter=functools.partial(convert, field.name))
        if field.name != "_":
            found.append(field.evolve(kw_only=True) if by_name_only else field)
    last = ("name", "model")
    return sorted(found, key=lambda field: (field.kw_only, field.inherited and field.name in last))


@declared
class DeclaredPattern(BasePattern):
    """A pattern whose settings are checked when they are given, and when they are assigned.

    >>> from dataclasses import KW_ONLY
    >>> from brain.authoring import PatternResult
    >>> @declared
    ... class Repeat(DeclaredPattern):
    ...     _: KW_ONLY
    ...     times: int = setting(checks.whole_number, default=2)
    ...
    ...     def run(self, task, **kwargs):
    ...         return PatternResult(task * self.times)
    >>> Repeat().times = 0
    Traceback (most recent call last):
    brain.errors.ConfigError: times must be at least 1, got 0.
    """

    _: KW_ONLY
    name: str | None = setting(checks.text, default=None, optional=True)
    model: ModelLike | None = setting(checked_model, default=None)

    if TYPE_CHECKING:
        __attrs_attrs__: ClassVar[Any]
    _is_set_up = False  # while it is False, attributes are set as they come

    def settings_changed(self, names: Collection[str]) -> None:
        """Override it to check settings against each other, or to make what depends on them.

        Args:
            names: All the settings when the pattern is made, and later the one that is assigned.
                If this method raises, the assignment is undone.
        """

    def __attrs_pre_init__(self) -> None:
        super().__init__()
        del vars(self)["_recipe"]  # the constructor that called this one makes its own

    def __attrs_post_init__(self) -> None:
        self.settings_changed(attrs.fields_dict(type(self)).keys())
        vars(self)["_is_set_up"] = True

    def _assign(self, values: dict[str, Any], setter: Callable[[str, Any], None]) -> None:
        fields: dict[str, Any] = attrs.fields_dict(type(self)) if self._is_set_up else {}
        if not (names := values.keys() & fields.keys()):
            return super()._assign(values, setter)
        before = dict(vars(self))
        try:
            vars(self)["_is_set_up"] = False
            for name, value in values.items():
                is_checked = name in names and "convert" in fields[name].metadata
                setter(name, fields[name].converter(value) if is_checked else value)
            self.settings_changed(names)
            vars(self)["_is_set_up"] = True
        except BaseException:
            object.__setattr__(self, "__dict__", before)
            raise

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            # A subclass may have its name or model on the class, and the default must not hide it.
            if self._is_set_up or value is not None or name not in ("name", "model"):
                super().__setattr__(name, value)
