"""`skills`: folders of instructions in the Agent Skills format, which a model reads as it needs.

As the format's guide for clients advises, a skill is loaded if it can be, and any fault is logged.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import yaml

from brain._runtime.events import warn
from brain._values.attachment import Attachment
from brain.errors import ToolError
from brain.tools._folder import Folder, Text
from brain.tools._tool import Tool, kit

_MAIN = "SKILL.md"
_DEEPEST = 4  # levels of folders above a skill
_MOST_LISTED = 100  # files of one skill
_LONGEST = {"name": 64, "description": 1024, "compatibility": 500}
_ABOUT = """\
Read a skill, which has instructions for one kind of task, or one of its files. When a skill fits \
your task, read it before you begin. The skills are:"""

_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_UNQUOTED = re.compile(r"""^([\w-]+:[ \t]++)([^"'>|\n].*(?:\n[ \t]+\S.*)*)""", re.MULTILINE)


def skills(folder: str | os.PathLike[str], *others: str | os.PathLike[str]) -> list[Tool[..., Any]]:
    """The tool `read_skill`, for the skills in these folders. Each is a folder with a `SKILL.md`.

    The model is shown their names and descriptions, and reads a skill, or one of its files, when it
    needs to. Files are read as by `files`, within that skill's folder. Skills are looked for four
    levels down, and through links. Their names and descriptions are read now, and the rest later.

    A skill with no readable front matter, name or description, or with the name of an earlier one,
    is left out with a warning. One whose name or lengths break the format is loaded with a warning.
    One with `disable-model-invocation: true` is left out.

    A skill's scripts run only if the agent has a tool that runs them, and its `allowed-tools`
    approves nothing.
    """
    found, shown, lines = dict[str, Path](), dict[str, Path](), [_ABOUT]
    for main in (main for each in (folder, *others) for main in _mains(Folder(each).root)):
        try:
            fields = _fields(main)
            if found.get(name := fields["name"], main).resolve() != main.resolve():
                raise ToolError(f"{found[name]} has the name {name!r} too.")
        except ToolError as error:
            warn("A skill is left out", file=str(main), reason=str(error))
            continue
        if faults := list(_faults(fields, main.parent.name)):
            warn("A skill breaks the format", file=str(main), reason="; ".join(faults))
        is_hidden = str(fields.get("disable-model-invocation")).lower() in ("true", "yes", "on")
        if found.setdefault(name, main) is main and not is_hidden:
            shown[name] = main
            lines.append(f"- {name}: {' '.join(fields['description'].split())}")
    if not shown:
        warn("There is no skill to read", folder=os.fspath(folder))
        return []
    read = Tool(_Read(shown), name="read_skill", description="\n".join(lines), idempotent=True)
    return kit(f"skills({', '.join(repr(os.fspath(each)) for each in (folder, *others))})", [read])


@attrs.frozen(eq=False)
class _Read:
    mains: dict[str, Path]  # each skill's `SKILL.md`

    def __call__(
        self, name: str, path: str = _MAIN, line: int = 1, column: int = 1
    ) -> str | list[str | Attachment]:
        """
        Args:
            path: One of the skill's files, relative to its folder.
            line: The line to begin at.
            column: The character of that line to begin at.
        """
        if (main := self.mains.get(name)) is None or not main.parent.is_dir():
            raise ToolError(f"There is no skill {name!r}. The skills are {list(self.mains)}.")
        folder = Folder(main.parent)
        if path != _MAIN:
            is_folder = os.path.isdir(folder.inside(path))
            return folder.list_files(path) if is_folder else folder.read_file(path, line, column)
        paths = (each for each, note in folder.walk(".") if not note and each != main.name)
        listed = ", ".join(islice(paths, _MOST_LISTED)) if line == column == 1 else ""
        text = folder.read_file(main.name, line, column)
        return f"{text}\n\n[Its other files include: {listed}]" if listed else text


def _mains(folder: Path, depth: int = 0) -> Iterator[Path]:
    """The `SKILL.md` of each skill at or below a folder. Links to skills are followed."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        return warn("A folder of skills is left out", folder=str(folder), reason=error.strerror)
    if main := next((each for each in entries if each.name.lower() == _MAIN.lower()), None):
        yield main
        return None
    for each in entries if depth < _DEEPEST else ():
        if each.is_symlink() and not os.path.exists(each):
            warn("A skill is left out", file=str(each), reason="It is a link that leads nowhere.")
        elif each.is_dir() and each.name not in (".git", "node_modules"):
            yield from _mains(each, depth + 1)
    return None


def _fields(main: Path) -> dict[str, Any]:
    """A skill's front matter, with every value as text. A `ToolError` says why it is of no use."""
    data = Folder(main.parent).bytes_of(main.name) or b""
    if (front := _FRONT.match(Text.of(data, main.name).shown)) is None:
        raise ToolError("It must begin with YAML between two lines of ---.")
    try:
        fields = yaml.load(_UNQUOTED.sub(_as_yaml, front[1]), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ToolError(f"Its YAML cannot be read: {getattr(error, 'problem', error)}.") from None
    for key in "name", "description":
        given = fields.get(key) if isinstance(fields, dict) else None
        if not (isinstance(given, str) and given.strip()):
            raise ToolError(f"It needs a {key}, as text.")
    return {**fields, "name": fields["name"].strip()}


def _as_yaml(field: re.Match[str]) -> str:
    """Many skills lack the quotes that YAML needs, as around a text with a colon. Add them."""
    try:
        yaml.compose(field[0], yaml.BaseLoader)
    except yaml.YAMLError:
        return field[1] + json.dumps(field[2], ensure_ascii=False)
    return field[0]


def _faults(fields: dict[str, Any], folder_name: str) -> Iterator[str]:
    """How a skill that can still be used differs from the format."""
    name = fields["name"]
    if not re.fullmatch(r"[^\W_]+(-[^\W_]+)*", name) or name != name.lower():
        yield "its name must be lower-case letters and digits, with single hyphens between them"
    if name != folder_name:
        yield f"its name must be that of its folder, {folder_name!r}"
    for key, most in _LONGEST.items():
        if len(fields.get(key, "")) > most:
            yield f"its {key} is over {most} characters"
