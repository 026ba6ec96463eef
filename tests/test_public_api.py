"""The exported names and signatures, pinned so that a change to one is seen and meant."""

import functools
import importlib
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import attrs

from brain.patterns import current_run
from tests.names_page import PAGE, exports, names_page
from tests.parts import Do

ROOT = Path(__file__).resolve().parents[1]
PINNED = ROOT / "tests" / "public_api.txt"
MODULES = [
    *("display", "errors", "evals", "memory", "models", "parsing", "patterns", "patterns.compose"),
    *("retrieval", "stores", "testing", "tools", "authoring", "authoring.checks", "serving"),
]


def parameters(function):
    """Names, kinds and whether there is a default. Hints and the wording of prompts may change."""
    plain = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or is_brief(each.default) else ...,
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def is_brief(value):
    return type(value) in (int, float, bool, str, type(None)) and len(repr(value)) < 24


def members(cls):
    fields = [field.name for field in attrs.fields(cls)] if attrs.has(cls) else []
    fields += [*getattr(cls, "_fields", ()), *getattr(cls, "__dataclass_fields__", ())]
    unexported = [base for base in cls.__mro__[1:] if base.__module__.startswith("brain.evals.")]
    for name in sorted(
        {*vars(cls), *fields, *(name for base in unexported for name in vars(base))}
    ):
        member = inspect.getattr_static(cls, name, None)
        if name.startswith("_"):
            continue
        if name in fields or isinstance(member, property | functools.cached_property):
            yield name
        elif inspect.isroutine(member) and getattr(cls, name).__doc__:
            yield name + parameters(getattr(cls, name))


def described(path, value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:-1]]
        if issubclass(value, Exception):
            yield f"{path} < {', '.join(bases[:-2] + bases[-2:-1])}"
        elif value.__name__ not in ("Span", "Model", "CurrentRun"):
            yield path + parameters(value)
        yield from (f"{path}.{member}" for member in members(value))
    else:
        yield path + (parameters(value) if inspect.isfunction(value) else "")


def public_api():
    lines, seen = [], {}
    for name in MODULES:
        module = importlib.import_module(f"brain.{name}")
        for export in sorted(exports(name)):
            value, path = getattr(module, export), f"{name}.{export}"
            first = seen.setdefault(id(value), path)
            lines += described(path, value) if first == path else [f"{path} = {first}"]
    Do(lambda task: lines.extend(described("current_run()", type(current_run())))).run("")
    return lines


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text("utf-8").splitlines()


def test_the_site_describes_every_public_name_once():
    filled = runpy.run_path(ROOT / "scripts" / "fill_names.py")["filled"](PAGE.read_text("utf-8"))
    paths = re.findall(r"^::: (\S+)$", filled, re.M)
    shown = [pkgutil.resolve_name(path) for path in paths]
    for module in MODULES:
        for name in exports(module):
            value = pkgutil.resolve_name(f"brain.{module}.{name}")
            assert sum(each is value for each in shown) == 1, f"{module}.{name}"


def test_the_page_of_names_is_up_to_date():
    assert PAGE.read_text("utf-8") == names_page(MODULES), "Run python -m tests.test_public_api."


def test_a_users_file_passes_strict_type_checks():
    command = [sys.executable, "-m", "mypy", "--strict", "examples/typed.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


if __name__ == "__main__":
    PINNED.write_text("\n".join([*public_api(), ""]), "utf-8")
    PAGE.write_text(names_page(MODULES), "utf-8")
