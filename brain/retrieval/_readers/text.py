"""Reads text formats: plain text, source code, Markdown, reStructuredText, JSON and notebooks."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from brain._files.text import UnreadableError
from brain._values.checks import TooDeepError, check_depth
from brain.retrieval._documents import DEFAULT_SIZE
from brain.retrieval._readers import Outline, tidy

_BLANK_LINES = re.compile(r"\n\s*\n")
_BEFORE_TOP_LEVEL = re.compile(r"(?<!\n)\n\n++(?=[^\s})\]])")


def read_text(text: str, outline: Outline) -> None:
    for paragraph in _BLANK_LINES.split(text):
        outline.paragraph(paragraph)


def read_code(text: str, outline: Outline) -> None:
    """Read source code. A top-level definition stays in one piece if it fits."""
    for definition in _BEFORE_TOP_LEVEL.split(text):
        outline.code(definition)


_HEADING = re.compile(r" {0,3}(#{1,6})\s+(.*)")
_HEADING_END = re.compile(r"[ \t](?:#+|\{ ?#[^{}]*\})$")
_UNDERLINE = re.compile(r" {0,3}(?:={2,}|-{2,})\s*")
_FENCE = re.compile(r"[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}+(?!.*`)|~{3,})")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|:\s]+")
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+) *\n(?!\n+#)"  # but not a horizontal rule above a heading
    r"((?:(?: *#.*)?\n)*+"  # comments and empty lines may come before the first setting
    r"""(?:(?:["']?[\w.-]+["']? ?[:=]|\[[\w.]+\]\n)(?s:.*?)\n)??)"""
    r"(?:\1|\.\.\.) *(?:\n|\Z)"
)
_FRONT_MATTER_TITLE = re.compile(r"^title ?[:=] *([^>|\s].*)", re.MULTILINE)
_EMBEDDED_IMAGE = re.compile(r"data:image/[\w.+-]{1,20};base64,[A-Za-z0-9+/=]+")
_NOT_A_TITLE = re.compile(r"\s*(?:[-*+>|]|\d+[.)])\s| {4}")


def read_markdown_file(text: str, outline: Outline) -> None:
    """Read Markdown that may open with front matter, which can give it a title."""
    if matter := _FRONT_MATTER.match(text):
        if title := _FRONT_MATTER_TITLE.search(matter[2]):
            outline.title = title[1].strip().strip("\"'")
        text, rest = text[matter.end() :], _FRONT_MATTER_TITLE.sub("", matter[2], count=1)
        outline.paragraph(rest if text.strip() else matter[2])
    read_markdown(text, outline)


def read_markdown(text: str, outline: Outline) -> None:
    """Read Markdown's headings, paragraphs, tables and fenced code."""
    block: list[str] = []

    def flush() -> None:
        if len(block) > 1 and _TABLE_RULE.fullmatch(block[1]):
            outline.table(block, header=2)
        elif not (len(block) == 1 and _UNDERLINE.fullmatch(block[0])):
            outline.paragraph("\n".join(block))
        block.clear()

    lines = iter(_EMBEDDED_IMAGE.sub("", text).split("\n"))
    for line in lines:
        if fence := _FENCE.match(line):
            flush()
            code = "\n".join(_fenced(lines, fence[1]))
            if code.strip():
                outline.code(code, f"{line}\n", f"\n{' ' * fence.start(1)}{fence[1]}")
            elif line[fence.end() :].strip():
                outline.paragraph(line)
        elif heading := _HEADING.fullmatch(line):
            flush()
            outline.heading(len(heading[1]), _HEADING_END.sub("", heading[2].rstrip()))
        elif len(block) == 1 and _UNDERLINE.fullmatch(line) and not _NOT_A_TITLE.match(block[0]):
            outline.heading(1 if "=" in line else 2, block.pop())
        elif line.strip():
            block.append(line)
        else:
            flush()
    flush()


def _fenced(lines: Iterator[str], fence: str) -> Iterator[str]:
    """Take lines up to the closing fence."""
    for line in lines:
        if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
            return
        yield line


_RULE = re.compile(r"([!-/:-@\[-`{-~])\1+\s*")
_DIRECTIVE = re.compile(r"\.\. +[\w:.+-]+::")
_NESTED_DIRECTIVE = re.compile(  # such as a method inside a class
    r" +\.\. +(?:\w+:\w+|(?:auto)?(?:class|\w*method|attribute|property|function|data)|option)::"
)
_TERM = re.compile(r"(?![-*+|] |#\. |\d+[.)] |\.\. )\S.*\n +\S")


def read_rst(text: str, outline: Outline) -> None:
    """Read reStructuredText's section titles, paragraphs and definitions."""
    styles: list[tuple[str, bool]] = []  # a title's level is the order in which its style came
    definitions = _Definitions(outline)
    for block in _BLANK_LINES.split(text):
        lines, start = block.strip("\n").split("\n"), 0
        definitions.close(_indent(lines[0]))
        while title := _rst_title(lines[start : start + 3]):
            name, style = title
            if style not in styles:
                styles.append(style)
            outline.heading(styles.index(style) + 1, name)
            start += 3 if style[1] else 2
        del lines[:start]
        if not lines or (len(lines) == 1 and _RULE.fullmatch(lines[0])) or definitions.take(lines):
            continue
        (outline.code if _indent(lines[0]) else outline.paragraph)("\n".join(lines))
    definitions.close(0)


class _Definitions:
    """Keeps a directive or a term together with its indented body.

    If the body is cut, each piece opens with the lines that name what is being defined.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._names: list[str] = []
        self._body: list[str] = []
        self._shown = True  # whether the last name is in the outline yet

    def take(self, lines: list[str]) -> bool:
        """Whether the paragraph opens a definition or belongs to one."""
        first, text = lines[0], "\n".join(lines)
        if _DIRECTIVE.match(first) or _NESTED_DIRECTIVE.match(first) or _TERM.match(text):
            self._flush()
            self._names.append(first)
            self._body, self._shown = ["\n".join(lines[1:])], False
        elif self._names:
            self._body.append(text)
        return bool(self._names)

    def close(self, indent: int) -> None:
        """Ends the definitions that a paragraph with this indent is outside of."""
        while self._names and _indent(self._names[-1]) >= indent:
            self._flush()
            self._names.pop()

    def _flush(self) -> None:
        names, body = "\n".join(self._names[-3:]), "\n\n".join(self._body)
        if body.strip():
            self._outline.code(body, f"{names}\n")
        elif not self._shown:
            self._outline.code(names)
        self._body, self._shown = [], True


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _rst_title(lines: list[str]) -> tuple[str, tuple[str, bool]] | None:
    """The title that these lines open with, and its style: the rule, and if one is above too."""
    if len(lines) > 2 and _RULE.fullmatch(lines[0]) and lines[2].rstrip() == lines[0].rstrip():
        return lines[1], (lines[0][0], True)
    if len(lines) > 1 and _RULE.fullmatch(lines[1]) and not lines[0][:1].isspace():
        long_enough = len(lines[1].rstrip()) >= min(len(lines[0].rstrip()), 4)
        return (lines[0], (lines[1][0], False)) if long_enough else None
    return None


# Numbers stay as they were written, which is how they will be searched for.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, strict=False)
_BETWEEN = re.compile(r"[\s,\x1e]*")


def read_json_lines(text: str, outline: Outline) -> None:
    """Read JSON Lines. A record may also span several lines.

    A comment or a cut-off line among the records is read as text.
    """
    try:
        records = list(_json_values(text))
    except (json.JSONDecodeError, TooDeepError) as error:  # cut-off lines leave brackets open
        records = [_record_or_text(line) for line in text.split("\n")]
        if all(isinstance(record, str) for record in records):
            if isinstance(error, TooDeepError):
                raise
            raise UnreadableError(f"line {error.lineno} is not JSON ({error.msg})") from None
    _read_records(records, outline)


def read_json(text: str, outline: Outline) -> None:
    try:
        _read_records(list(_json_values(text)), outline)
    except json.JSONDecodeError:  # settings files have comments
        read_code(text, outline)


def _read_records(records: list[Any], outline: Outline) -> None:
    """Make each record a passage of `name: value` lines, so that it makes sense alone."""
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    for number, record in enumerate(records, 1):
        outline.place = {"row": number}
        outline.code(tidy("\n".join(_fields(record, ""))))


def _record_or_text(line: str) -> Any:
    check_depth(line)
    try:
        return _DECODER.decode(line.rstrip(","))
    except json.JSONDecodeError:
        return line


def _json_values(text: str) -> Iterator[Any]:
    check_depth(text)
    at = 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        value, at = _DECODER.raw_decode(text, gap.end())
        yield value


def _fields(value: Any, name: str) -> Iterator[str]:
    """A value as `name: value` lines, with dotted names for nested objects."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _fields(each, f"{name}.{key}"[-100:] if name else key[:100])
    elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        for each in value:
            yield from _fields(each, name)
    elif text := ", ".join(map(_scalar, value)) if isinstance(value, list) else _scalar(value):
        yield f"{name}: {text}" if name else text


def _scalar(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


_LONGEST_OUTPUT = 5 * DEFAULT_SIZE  # a training log would drown the notebook


def read_notebook(text: str, outline: Outline) -> None:
    """Read a Jupyter notebook's prose, code and printed results, but not its images."""
    check_depth(text)
    notebook = json.loads(text or "null")
    if not isinstance(notebook, dict) or not notebook.keys() & {"cells", "worksheets"}:
        raise UnreadableError("it has no cells, so it is not a notebook")
    for sheet in notebook.get("worksheets") or [notebook]:  # before format 4
        for cell in sheet.get("cells") or ():
            _read_cell(cell, outline)


def _read_cell(cell: dict[str, Any], outline: Outline) -> None:
    source = _joined(cell.get("source") or cell.get("input"))
    if cell.get("cell_type") == "markdown":
        read_markdown(source, outline)
    elif cell.get("cell_type") == "heading":
        outline.heading(cell.get("level", 1), source)
    else:
        outline.code(source, "```\n", "\n```")
    for output in cell.get("outputs") or ():
        shown = _joined(output.get("text") or (output.get("data") or {}).get("text/plain"))
        if len(shown) > _LONGEST_OUTPUT:
            outline.leave_out(f"the middle of each result of over {_LONGEST_OUTPUT:,} characters")
            shown = f"{shown[: _LONGEST_OUTPUT // 2]}\n[...]\n{shown[-_LONGEST_OUTPUT // 2 :]}"
        outline.code(shown)


def _joined(lines: str | list[str] | None) -> str:
    return tidy("".join(lines or ""))
