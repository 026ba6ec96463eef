"""Tasks that are more than text, and the templates that make tasks.

A task is always a `str`, so that any function can take it. A typed value, attachments or the fields
of a template travel on a subclass of `str`.
"""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from brain._values import checks
from brain._values.attachment import Attachment
from brain._values.plain import ATOMS, fields_of, to_text
from brain.errors import ConfigError

HASH_KEY = '"sha256": "'  # in a value's JSON, this begins the hash of each attachment


class Task(str):
    """A task's text on its way to a child, which is given the plain text.

    Attributes:
        value: What the text is the JSON of, if anything.
        attachments: Those that come with it.
        alone: Whether those of the tasks above it are left behind.
        delivery: In a chat, the turn and the place at which a step was given just this text.
        tags: If it was read from a store, those of the run that had it. A batch gives them to the
            runs that it makes of the task, so that erasing a user removes those too.
    """

    value: Any = None
    attachments: tuple[Attachment, ...] = ()
    alone = False
    delivery: tuple[str, str] | None = None
    tags: Mapping[str, str] | None = None

    def carrying(self, **attributes: Any) -> Task:
        """Set some of those attributes on a task that has just been made, and give it back."""
        vars(self).update(attributes)
        return self


@attrs.frozen
class Handover:
    """What one step passes to the next beside the task: the question behind it, and its sources.

    In a chain, the task is then a draft answer to `question`, drawn from `sources`. Where
    `sources` is None, the task is a longer brief and `question` is what to look up for it.
    """

    question: str
    sources: list[dict[str, Any]] | None = None


def as_task(given: Any, attachments: Iterable[Attachment] | None = None) -> str:
    """Any value as a task. A child that takes text sees its JSON, and one with a hint the value.

    Any attachments inside the value go with it. With `attachments`, the child has just those, and
    not the ones that its parent has.
    """
    if attachments is None and (type(given) is str or (type(given) is Task and given.delivery)):
        return given
    task = Task(given if isinstance(given, str) else to_text(given))
    value = given.value if type(given) is Task else None if isinstance(given, str) else given
    files = attachments_in(given, task) if attachments is None else tuple(attachments)
    return task.carrying(value=value, attachments=files, alone=attachments is not None)


def tags_of(task: str) -> Mapping[str, str] | None:
    """The tags of the stored run that a task was read from. None if it came from elsewhere."""
    return task.tags if isinstance(task, Task) else None


def with_tags(task: str, tags: Mapping[str, str] | None) -> str:
    """A copy of a task that carries these tags. With None, the task itself."""
    if tags is None:
        return task
    return Task(task).carrying(**(vars(task) if isinstance(task, Task) else {}) | {"tags": tags})


def read_task(given: Any) -> str | None:
    """What `run` was given, as text or a `Task`. None if it is no task."""
    if isinstance(given, str):
        return given
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if parts and all(map(_is_record, parts)):
        return as_task(given)
    allowed = (str, Attachment, os.PathLike) if isinstance(given, list | tuple) else Attachment
    if not parts or not all(isinstance(part, allowed) or _is_record(part) for part in parts):
        return None
    files = [p if isinstance(p, Attachment) else Attachment(p) for p in parts if _is_file(p)]
    rest = [part for part in parts if not _is_file(part)]
    value = rest[0] if len(rest) == 1 and _is_record(rest[0]) else None
    return _joined(rest, files).carrying(value=value)


def with_attachments(value: Any) -> Task | None:
    """What a tool or a step gave, as a text with its attachments. None if it has none.

    Data with attachments inside keeps its JSON, which names each in its place.
    """
    if isinstance(value, Task):
        return value if value.attachments else None
    parts = value if isinstance(value, list | tuple) else [value]
    if files := [part for part in parts if isinstance(part, Attachment)]:
        rest = [part for part in parts if not isinstance(part, Attachment)]
        return _joined(rest or [f"[{file.name or file.media_type}]" for file in files], files)
    if not (holders := _holders_in(value)):  # the usual case, which must not pay for the text
        return None
    named = _named_in(text := to_text(value), holders)
    return Task(text).carrying(attachments=named) if named else None


def _joined(parts: list[Any], files: list[Attachment]) -> Task:
    """The parts as paragraphs, with the attachments inside them and then `files`."""
    task = Task("\n\n".join(map(to_text, parts)))
    inside = (file for file in attachments_in(parts, task) if file not in files)
    return task.carrying(attachments=(*inside, *files))


def attachments_in(value: Any, text: str) -> tuple[Attachment, ...]:
    """Those at any depth of a value that its `text` names, in order. A hidden field stays so."""
    return _named_in(text, _holders_in(value))


def _named_in(text: str, holders: list[Task | Attachment]) -> tuple[Attachment, ...]:
    found: list[Attachment] = []
    for each in holders:
        if isinstance(each, Attachment):
            found += [each] if is_named(each, text) else []
        elif each in text or to_text([each])[1:-1] in text:  # as it is, or quoted in JSON
            found += each.attachments
    return tuple(dict.fromkeys(found))


def _holders_in(value: Any) -> list[Task | Attachment]:
    """The attachments, and the texts that carry any, at any depth of a value."""
    found: list[Task | Attachment] = []
    seen: dict[int, object] = {}
    waiting = [(value, False)]  # each part, and whether it is inside an object that is not data
    while waiting:
        part, in_object = waiting.pop()
        if id(part) in seen or hasattr(type(part), "_is_shared"):
            continue
        seen[id(part)] = part
        items: Iterable[Any] = ()
        if isinstance(part, Task | Attachment):
            found += [part] if isinstance(part, Attachment) or part.attachments else []
        elif isinstance(part, list | tuple | deque):
            items = part
        elif isinstance(part, set | frozenset):
            items = sorted(part, key=repr)
        elif (fields := part if isinstance(part, Mapping) else fields_of(part)) is not None:
            items = fields.values()
        elif not in_object:  # one is entered, but not all that it can reach
            items, in_object = getattr(part, "__dict__", {}).values(), True
        waiting += [(item, in_object) for item in list(items)[::-1] if type(item) not in ATOMS]
    return found


def is_named(file: Attachment, text: str) -> bool:
    """Whether a text has the file's hash, as JSON does, or its `repr`, as other objects' do."""
    return file._digest in text or repr(file) in text


def attachments_for(task: str, text: str) -> list[Attachment]:
    """Those of a task that go on with another text.

    One that the task names came inside a value, and goes only with a text that still names it.
    """
    files = getattr(task, "attachments", ())
    return [file for file in files if is_named(file, text) or not is_named(file, task)]


def attachments_beside(task: str) -> tuple[Attachment, ...]:
    """Those of a task that its text does not name by hash. With the text, they identify it."""
    return tuple(file for file in getattr(task, "attachments", ()) if file._digest not in task)


def _is_file(part: object) -> bool:
    return isinstance(part, Attachment | os.PathLike)


def _is_record(value: object) -> bool:
    return not hasattr(type(value), "_is_shared") and fields_of(value) is not None


_FIELD = re.compile(r"\{([A-Za-z_]\w*)\}")


class Filled(str):
    """A filled template. A resume compares its `fields`, so that the wording may be edited."""

    fields: dict[str, str]
    template: str


class Prompt:
    """A template with `{name}` fields, checked when it is made.

    Braces around anything but a name, as in a JSON example, need no escaping. A child that was
    given a filled prompt as its task is still recognised on resume after the template is edited.

    >>> Prompt('Reply as {"text": ...} to: {task}', "task").fill(task="{task} 100%s")
    'Reply as {"text": ...} to: {task} 100%s'
    """

    def __init__(self, template: str | Prompt, *fields: str) -> None:
        template = template.template if isinstance(template, Prompt) else template
        checks.text("A prompt", template)
        if unknown := [name for name in _FIELD.findall(template) if name not in fields]:
            known = ", ".join(f"{{{name}}}" for name in fields)
            raise ConfigError(f"This prompt has no field {{{unknown[0]}}}. It may use: {known}.")
        self.template: str = template

    def fill(self, wording: Mapping[str, str] | None = None, /, **fields: str) -> str:
        """The template with its fields replaced, in one pass.

        Fields given in `wording` count as part of the template, so a resume lets them change.
        """
        values = {**wording, **fields} if wording else fields
        filled = Filled(_FIELD.sub(lambda match: values[match[1]], self.template))
        filled.fields, filled.template = fields, self.template
        return filled

    if TYPE_CHECKING:  # so that a setting which is declared as a `Prompt` can be given as text

        def __get__(self, pattern: object, cls: object = None) -> Prompt: ...
        def __set__(self, pattern: object, value: str | Prompt) -> None: ...

    def _as_given(self) -> str:
        return self.template

    def __repr__(self) -> str:
        return f"Prompt({self.template!r})"
