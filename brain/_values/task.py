"""A task that is more than text: a typed value, or text with attachments."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from brain._values.attachment import Attachment
from brain._values.plain import fields_of, to_text


class Task(str):
    """A task's text on its way to a child, which is given the plain text.

    Attributes:
        value: What the text is the JSON of, if anything.
        attachments: Those that come with it.
        alone: Whether those of the tasks above it are left behind.
        delivery: In a chat, the turn and the place at which a step was given just this text.
    """

    value: Any = None
    attachments: tuple[Attachment, ...] = ()
    alone = False
    delivery: tuple[str, str] | None = None


def as_task(given: Any, attachments: Iterable[Attachment] | None = None) -> str:
    """Any value as a task. A child that takes text sees its JSON, and one with a hint the value.

    With `attachments`, the child has just those, and not the ones that its parent has.
    """
    if attachments is None and (type(given) is str or (type(given) is Task and given.delivery)):
        return given
    task = Task(given if isinstance(given, str) else to_text(given))
    task.value = getattr(given, "value", None) if type(given) is Task else None
    if not isinstance(given, str):
        task.value = given
    task.attachments, task.alone = tuple(attachments or ()), attachments is not None
    return task


def read_task(given: Any) -> str | None:
    """What `run` was given, as text or a `Task`. None if it is no task."""
    if isinstance(given, str):
        return given
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if parts and all(map(_is_record, parts)):
        return as_task(given)
    allowed = (str, Attachment, os.PathLike) if isinstance(given, list | tuple) else Attachment
    if not all(isinstance(part, allowed) or _is_record(part) for part in parts):
        return None
    files = [p if isinstance(p, Attachment) else Attachment(p) for p in parts if _is_file(p)]
    rest = [part for part in parts if not _is_file(part)]
    if not parts:
        return None
    task = Task("\n\n".join(map(to_text, rest)))
    task.attachments = tuple(files)
    task.value = rest[0] if len(rest) == 1 and _is_record(rest[0]) else None
    return task


def with_attachments(value: Any) -> Task | None:
    """What a tool or a step gave, if that is an attachment, or a list of texts and attachments."""
    if isinstance(value, Task):
        return value if value.attachments else None
    parts = value if isinstance(value, list | tuple) else [value]
    if not (files := tuple(part for part in parts if isinstance(part, Attachment))):
        return None
    texts = [to_text(part) for part in parts if not isinstance(part, Attachment)]
    task = Task("\n\n".join(texts or [f"[{file.name or file.media_type}]" for file in files]))
    task.attachments = files
    return task


def _is_file(part: object) -> bool:
    return isinstance(part, Attachment | os.PathLike)


def _is_record(value: object) -> bool:
    return not hasattr(type(value), "_is_shared") and fields_of(value) is not None
