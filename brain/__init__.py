"""Compose LLM agent patterns in plain Python. Start at `brain.patterns`."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

__version__ = "0.2.0"


def _lazy(
    package: str, homes: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A subpackage's `__getattr__` and `__dir__`, which import each name when it is first used.

    `homes` has the names that each module holds.
    """
    home_of = {name: module for module, names in homes.items() for name in names.split()}
    namespace = vars(sys.modules[package])

    def __getattr__(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(home_of[name], package), name)
        return namespace[name]

    return __getattr__, lambda: sorted({*namespace, *home_of})
