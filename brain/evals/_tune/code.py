"""A pattern as a program: its imports, and one argument to a line where a call is long."""

from __future__ import annotations

import ast
import builtins
import importlib
import sys
from collections import defaultdict
from typing import Any

from brain.authoring._printing import code_of, stand_in

_WIDTH = 88
_HOMES = (
    *(f"brain.{name}" for name in ("patterns", "models", "evals", "tools", "retrieval", "memory")),
    *("brain.authoring", "brain.stores", "brain.testing", "functools", "typing"),
)


class Writer:
    """`given` has the user's objects, by an expression that finds each among `tune`'s arguments.

    That expression is written for one that has no Python of its own, such as a lambda.
    """

    def __init__(self, given: dict[str, Any], examples: list[Any]) -> None:
        self._places = {id(v): place for place, v in given.items() if not _parses(code_of(v))}
        self._examples, self._example_ids = examples, [*map(id, examples)]
        self._seen: dict[str, Any] = {}

    def expression(self, value: Any) -> str:
        token = stand_in.set(self._note)
        try:
            text = code_of(value)
        finally:
            stand_in.reset(token)
        return _laid_out(ast.parse(text, mode="eval").body) if _parses(text) else text

    def program(self, pattern: Any) -> str:
        lines = [f"pattern = {self.expression(pattern)}"]
        if "examples" in _names(lines[0]):
            rows = "".join(f"    {self._row(each)},\n" for each in self._examples)
            lines.insert(0, f"examples = [\n{rows}]")
        homes = defaultdict(list)
        for name in sorted(_names("\n".join(lines)) - {"pattern", "examples"}):
            homes[self._home(name)].append(name)
        own = homes.pop(None, [])
        head = [f"from {home} import {', '.join(homes[home])}" for home in sorted(map(str, homes))]
        if own:
            about = " (`yours` is the pattern that was tuned)" * ("yours" in own)
            head.append(f"# This also needs your own {', '.join(own)}{about}.")
        return "\n\n".join(filter(None, ["\n".join(head), *lines])) + "\n"

    def _row(self, example: Any) -> str:
        self.expression(example)  # so that the classes in it are imported
        return code_of(example)

    def _note(self, value: Any) -> str | None:
        if type(value) in (list, tuple) and value and [*map(id, value)] == self._example_ids:
            return "examples"
        for each in (type(value), value):
            if isinstance(name := getattr(each, "__name__", None), str):
                self._seen.setdefault(name, each)
        return self._places.get(id(value))

    def _home(self, name: str) -> str | None:
        """The module to import it from. None if it is in a script, a notebook or a function."""
        if name in ("yours", "models", "space", "key"):
            return None
        value = self._seen.get(name)
        for home in _HOMES:
            found = getattr(importlib.import_module(home), name, None)
            if found is not None and (value is None or found is value):
                return home
        module = getattr(value, "__module__", "__main__")
        is_there = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
        return module if is_there else None


def _parses(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def _names(source: str) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return used - {node.arg for node in nodes if isinstance(node, ast.arg)} - set(vars(builtins))


def _laid_out(node: ast.expr, indent: str = "", before: str = "") -> str:
    flat, inner = ast.unparse(node), f"{indent}    "
    items: list[tuple[str, ast.expr]]
    if len(indent + before + flat) <= _WIDTH - len("pattern = "):
        return before + flat
    if isinstance(node, ast.Call):
        start, end = f"{ast.unparse(node.func)}(", ")"
        items = [("", a) for a in node.args] + [(f"{k.arg}=", k.value) for k in node.keywords]
    elif isinstance(node, ast.List):
        start, end, items = "[", "]", [("", item) for item in node.elts]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        start, end, items = "{", "}", [(f"{ast.unparse(k)}: ", v) for k, v in pairs if k]
    else:
        return before + flat
    lines = "".join(f"{inner}{_laid_out(item, inner, name)},\n" for name, item in items)
    return f"{before}{start}\n{lines}{indent}{end}"
