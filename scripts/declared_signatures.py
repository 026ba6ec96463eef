"""A Griffe extension for the reference: gives each `@declared` or attrs class its signature.

attrs writes the constructor when the module is imported, so it is not in the source.
"""

import importlib
import inspect

import griffe


class DeclaredSignatures(griffe.Extension):
    def on_class_members(self, *, cls, **kwargs):
        is_ours = any(str(each.value) == "declared" for each in cls.decorators)
        is_attrs = any(each.callable_path.startswith("attrs.") for each in cls.decorators)
        if not (is_ours or is_attrs) or "__init__" in cls.members or not cls.parent.is_module:
            return
        if cls.name == "Span":  # only the runtime makes one
            return
        real = getattr(importlib.import_module(cls.module.path), cls.name)
        listed = inspect.signature(real).parameters.values()
        if is_ours:
            for name in {"_", *(each.name for each in listed)} & cls.members.keys():
                del cls.members[name]  # the docstring's `Args` describes it
        parameters = griffe.Parameters(griffe.Parameter("self"), *map(parameter, listed))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def parameter(given):
    shown = None if given.default is given.empty else repr(given.default)
    if shown and (len(shown) > 30 or shown == "NOTHING"):  # a prompt, a function or a factory
        shown = getattr(given.default, "__name__", "...")
    hint = None if given.annotation is given.empty else given.annotation
    if not isinstance(hint, str | None):
        hint = inspect.formatannotation(hint)
    kind = griffe.ParameterKind[given.kind.name.lower()]
    return griffe.Parameter(given.name, annotation=hint, kind=kind, default=shown)
