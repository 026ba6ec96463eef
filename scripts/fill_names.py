"""An MkDocs hook that fills out the page of public names with signatures and whole docstrings.

In a clone, that page has one line for each name. Here each line becomes a directive of
mkdocstrings, whose anchor is the name's path, as in `names.md#brain.patterns.Event`.
"""

import inspect
import logging
import pkgutil
import re
import typing
from pathlib import Path

PAGE = "reference/names.md"
PINNED = Path(__file__).resolve().parents[1] / "tests" / "public_api.txt"
ENTRY = re.compile(r"- \[?`(?P<name>\w+)`(?:\]\((?P<place>\S+)\))?")

log = logging.getLogger("mkdocs.hooks.fill_names")


def on_page_markdown(markdown, *, page, **_):
    return filled(markdown) if page.file.src_uri == PAGE else markdown


def on_page_content(html, *, page, **_):
    """Warn of a pinned method that the page does not show, which fails a strict build."""
    if page.file.src_uri != PAGE:
        return
    shown = set(re.findall(r'id="brain\.[\w.]*?(\w+\.\w+)"', html))
    for owner, method in re.findall(r"(\w+)(?:\(\))?\.(\w+)\(", PINNED.read_text("utf-8")):
        owner = owner.replace("current_run", "CurrentRun")
        if owner[0].isupper() and f"{owner}.{method}" not in shown:
            log.warning("%s does not show %s.%s", PAGE, owner, method)


def filled(markdown):
    lines = list(with_modules(markdown))
    paths = {
        entry["name"]: f"{module}.{entry['name']}"
        for module, line in lines
        if (entry := ENTRY.match(line))
    }
    exported = [pkgutil.resolve_name(path) for path in paths.values()]
    page = []
    for module, line in lines:
        if entry := ENTRY.match(line):
            page += described(paths[entry["name"]], entry["place"], exported)
        elif line.startswith("Also exports "):
            names = re.findall(r"`(\w+)`", line)
            links = [f'<a id="{module}.{name}"></a>[`{name}`](#{paths[name]})' for name in names]
            page.append(f"Also exports {', '.join(links)}.")
        else:
            page.append(line)
    return "\n".join(page)


def with_modules(markdown):
    """Each line, with the module under whose heading it stands, and a line for each name."""
    module = None
    for line in markdown.splitlines():
        module = line.removeprefix("## ") if line.startswith("## ") else module
        if line.startswith("It has "):
            yield from ((module, f"- {name}") for name in line.removeprefix("It has ").split())
        else:
            yield module, line


def described(path, place, exported):
    value = pkgutil.resolve_name(path)
    if inspect.ismodule(value):  # its members have a section of their own
        return directive(path, "members: false")
    lines = directive(path, f"inherited_members: [{', '.join(inherited(value, exported))}]")
    if place:
        lines += [f"[More on `{path.rpartition('.')[2]}`]({place})", ""]
    if path == "brain.patterns.current_run":  # it gives a class that is not exported
        run = typing.get_type_hints(value)["return"]
        lines += directive(f"{run.__module__}.{run.__name__}", "merge_init_into_class: false")
    return lines


def directive(path, option):
    return [f"::: {path}", "    options:", f"      {option}", ""]


def inherited(value, exported):
    """What a class gets from those of our classes that the page does not describe."""
    names = set()
    for base in getattr(value, "__mro__", ())[1:]:
        if base in exported:
            break
        if base.__module__.startswith("brain."):
            names.update(name for name in vars(base) if name == "__init__" or name[0] != "_")
    return sorted(names)
