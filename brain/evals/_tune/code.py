"""Writes the pick of `tune` as a Python program."""

from __future__ import annotations

import ast
import builtins
import difflib
import importlib
import keyword
import re
import sys
from collections import defaultdict
from typing import Any

from brain._values.secrets import masked_setting
from brain.authoring._showing import code_of, stand_in
from brain.evals._tune.candidates import Candidate, Tree, Variant, differing, unwrapped
from brain.patterns import settings

_WIDTH = 88
# The modules from which a name is imported, if they have it.
_HOMES = (
    *(f"brain.{name}" for name in ("patterns", "models", "evals", "tools", "retrieval", "memory")),
    *("brain.authoring", "brain.stores", "brain.testing", "functools", "typing"),
)
# The arguments of `tune` that a program may need.
_GIVEN = ("yours", "model", "models", "space", "key")
_RESERVED = {*_GIVEN, *dir(builtins), *keyword.kwlist, "pattern", "examples", "replace", "settings"}


class CodeWriter:
    """Writes a candidate as a Python program, with its imports.

    Some objects cannot be written as code, such as a lambda, or closures that share a name. `given`
    has the user's objects under expressions such as `models[0]`, which are written in their place.
    """

    def __init__(self, tree: Tree, given: dict[str, Any], examples: list[Any]) -> None:
        self._tree, self._examples, self._example_ids = tree, examples, [*map(id, examples)]
        self._places: dict[int, str] = {}  # what to write for an object, by its id
        self._seen: dict[str, Any] = {}
        self._ambiguous: set[str] = set()  # the names of several functions or classes
        codes = [(place, value, self._code(value)) for place, value in given.items()]
        for place, value, code in codes:
            if not _parsed(code) or _free_names(code) & self._ambiguous:
                self._places[id(value)] = place

    def program(self, candidate: Candidate, key: Any) -> tuple[str, str]:
        """The program, and the lines in which it differs from that of the user's pattern."""
        before = f"pattern = {self._expression(self._tree.yours.pattern)}"
        values = self._assignments(candidate, key)
        after = "\n".join(f"{name} = {code}" for name, code in values.items())
        diff = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
        if "examples" in _free_names(*values.values()):
            rows = "".join(f"    {self._code(each)},\n" for each in self._examples)
            values = {"examples": f"[\n{rows}]", **values}
        homes = defaultdict(list)
        for name in sorted(_free_names(*values.values()) - values.keys()):
            homes[self._home(name)].append(name)
        own = homes.pop(None, [])
        head = [f"from {home} import {', '.join(homes[home])}" for home in sorted(map(str, homes))]
        if own:
            about = " (`yours` is the pattern that was tuned)" * ("yours" in own)
            head.append(f"# This also needs your own {', '.join(own)}{about}.")
        lines = ["\n".join(head), *(f"{name} = {code}" for name, code in values.items())]
        return "\n\n".join(filter(None, lines)) + "\n", "\n".join(list(diff)[3:])

    def _assignments(self, candidate: Candidate, key: Any) -> dict[str, str]:
        """The code for each variable: `pattern`, and before it the members of a combination."""
        tree, values = self._tree, dict[str, str]()
        if isinstance(candidate, Variant):
            return {"pattern": self._expression(tree.pattern(candidate, key))}
        members = [(voter.label, tree.member(voter)) for voter in candidate.voters]
        whole = tree.pattern(candidate, key, [member for _, member in members])
        taken = {*_free_names(self._code([whole, tree.inner])), *_RESERVED}
        for label, member in ("original", tree.inner), *members:
            name = re.sub(r"^(?=\d|$)", "model_", re.sub(r"(?a)\W+", "_", label[:30]).strip("_"))
            while name in taken or name in values:
                name += "_2"
            self._as_edit(unwrapped(member)[0])
            values[name] = self._expression(member)
            self._places[id(member)] = name
        return values | {"pattern": self._expression(whole)}

    def _as_edit(self, copy: Any) -> None:
        """Have a copy of the user's pattern written as its changes to that, where it can be."""
        inner = self._tree.inner
        if copy is not inner and (old := settings(inner)).keys() == (new := settings(copy)).keys():
            changes = {p: masked_setting(p, v) for p, v in differing(old, new).items()}
            name = self._places[id(inner)]
            self._places[id(copy)] = f"replace({name}, {self._code(changes)})" if changes else name

    def _expression(self, value: Any) -> str:
        text = self._code(value)
        return _wrapped_code(tree.body) if (tree := _parsed(text)) else text

    def _code(self, value: Any) -> str:
        token = stand_in.set(self._note)
        try:
            return code_of(value)
        finally:
            stand_in.reset(token)

    def _note(self, value: Any) -> str | None:
        """Called for each value that is printed. Gives the text to write for it, if any.

        It also remembers the names of classes and functions, so that `_home` can import them.
        """
        if type(value) in (list, tuple) and value and [*map(id, value)] == self._example_ids:
            return "examples"
        for each in (type(value), value):
            if isinstance(name := getattr(each, "__name__", None), str):
                self._ambiguous |= {name} if self._seen.setdefault(name, each) != each else set()
        return self._places.get(id(value))

    def _home(self, name: str) -> str | None:
        """The module to import it from. None if it is in a script, a notebook or a function."""
        if name in _GIVEN:
            return None
        value = self._seen.get(name)
        for home in _HOMES:
            found = getattr(importlib.import_module(home), name, None)
            if found is not None and (value is None or found is value):
                return home
        module = getattr(value, "__module__", "__main__")
        is_there = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
        return module if is_there else None


def _parsed(code: str) -> ast.Expression | None:
    """None if it is not a Python expression, such as `<function f at 0x...>`."""
    try:
        return ast.parse(code, mode="eval")
    except SyntaxError:
        return None


def _free_names(*expressions: str) -> set[str]:
    """The names that the code uses and that are neither built in nor a lambda's parameters."""
    trees = list(map(_parsed, expressions))
    nodes = [node for tree in trees if tree for node in ast.walk(tree)] if all(trees) else []
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return used - {node.arg for node in nodes if isinstance(node, ast.arg)} - set(vars(builtins))


def _wrapped_code(node: ast.expr, indent: str = "", before: str = "") -> str:
    """The expression, with one argument or item to a line wherever it is too long."""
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
    lines = "".join(f"{inner}{_wrapped_code(item, inner, name)},\n" for name, item in items)
    return f"{before}{start}\n{lines}{indent}{end}"
