"""Compose LLM agent patterns in plain Python. Start at `brain.patterns`."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

__version__ = "0.3.0"


def _lazy(
    package: str, homes: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A subpackage's `__getattr__` and `__dir__`, which import each name when it is first used.

    A name in its `__all__` is in the module that is named after it, as `PlanExecute` is in
    `_plan_execute`. `homes` has any other module, with the names that it holds.
    """
    home_of = {name: module for module, names in homes.items() for name in names.split()}
    namespace = vars(sys.modules[package])

    def __getattr__(name: str) -> Any:
        if name not in namespace.get("__all__", ()):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = home_of.get(name) or "._" + re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        namespace[name] = getattr(importlib.import_module(home, package), name)
        return namespace[name]

    return __getattr__, lambda: sorted({*namespace, *namespace["__all__"]})
