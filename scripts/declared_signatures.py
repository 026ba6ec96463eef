"""A Griffe extension for the reference: gives each `@declared` class its constructor's signature.

attrs writes that constructor when the module is imported, so it is not in the source.
"""

import importlib
import inspect

import griffe


class DeclaredSignatures(griffe.Extension):
    def on_class_members(self, *, cls, **kwargs):
        if not any(str(each.value) == "declared" for each in cls.decorators):
            return
        real = getattr(importlib.import_module(cls.module.path), cls.name)
        listed = inspect.signature(real).parameters.values()
        for name in {"_", *(each.name for each in listed)} & cls.members.keys():
            del cls.members[name]  # the docstring's `Args` describes it
        parameters = griffe.Parameters(griffe.Parameter("self"), *map(parameter, listed))
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def parameter(given):
    shown = None if given.default is given.empty else repr(given.default)
    if shown and len(shown) > 30:  # a prompt or a function
        shown = getattr(given.default, "__name__", "...")
    kind = griffe.ParameterKind[given.kind.name.lower()]
    return griffe.Parameter(given.name, annotation=given.annotation, kind=kind, default=shown)
