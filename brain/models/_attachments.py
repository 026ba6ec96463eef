"""What the wire formats share about attachments: their encoding, and who takes which."""

from __future__ import annotations

import base64
import io
import re
import weakref
from collections.abc import Callable, Sequence

from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain.errors import ContextOverflowError, ModelError
from brain.models._wire import Json

# An agent sends each attachment again on every turn.
_ENCODED: weakref.WeakKeyDictionary[Attachment, str] = weakref.WeakKeyDictionary()
_MOST_ENCODED = 64
_MB = 2**20  # the larger reading of a stated limit, so that we refuse nothing that would pass
# In one request: images, MB of attachments in base64, and MB of PDFs.
_LIMITS = {"openai": (1500, 512, 50), "anthropic": (600, 32, 32)}
_MEDIA_WORDS = re.compile(r"image|audio|pdf|document|\bfile|media|vision|modal", re.IGNORECASE)


def kind_of(file: Attachment) -> str:
    """`"image"`, `"audio"` or `"pdf"`."""
    return "pdf" if file.media_type == "application/pdf" else file.media_type.partition("/")[0]


def as_base64(file: Attachment) -> str:
    if (text := _ENCODED.get(file)) is None:
        if len(_ENCODED) >= _MOST_ENCODED:  # a batch may keep thousands of attachments alive
            _ENCODED.clear()
        text = _ENCODED[file] = base64.b64encode(file.data or b"").decode()
    return text


def as_url(file: Attachment) -> str:
    return file.url or f"data:{file.media_type};base64,{as_base64(file)}"


def pdf_name(file: Attachment) -> str:
    """A provider may go by the ending."""
    name = file.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def content_parts(
    text: str, files: Sequence[Attachment], part: Callable[[Attachment], Json], text_type: str
) -> list[Json]:
    """A text and its attachments. Several are each named, so that the text can refer to one."""
    parts = [{"type": text_type, "text": text}] if text.strip() else []
    for file in files:
        if file.name and len(files) > 1:
            parts.append({"type": text_type, "text": f"{file.name}:"})
        parts.append(part(file))
    return parts


def attachments_of(messages: Sequence[Message]) -> list[Attachment]:
    files: list[Attachment] = []
    for message in messages:
        if message.attachments:
            if message.role not in ("user", "tool"):
                raise ModelError(
                    f"A message by the {message.role} cannot have attachments, and one has "
                    f"{message.attachments[0]!r}. Put it in a user's message."
                )
            files += message.attachments
    return files


def cannot_take(who: str, file: Attachment, what: str, fix: str) -> ModelError:
    return ModelError(f"{who} takes no {what}, so {file!r} was not sent. {fix}")


def by_url_refused(who: str, file: Attachment) -> ModelError:
    fix = "Download it, and attach the file."
    return cannot_take(who, file, f"{file.media_type} by URL", fix)


def check_limits(files: Sequence[Attachment], provider: str) -> None:
    """Raise a `ModelError` for what is over a limit that the provider states."""
    if provider not in _LIMITS:
        return
    images = [file for file in files if kind_of(file) == "image"]
    for image in images if provider == "anthropic" else ():
        _check_anthropic_image(image, among_many=len(images) > 20)
    amounts = {
        "images": len(images),
        "MB of attachments in base64": sum(len(file.data or b"") for file in files) * 4 / 3 / _MB,
        "MB of PDFs": sum(len(file.data or b"") for file in files if kind_of(file) == "pdf") / _MB,
    }
    for (what, amount), most in zip(amounts.items(), _LIMITS[provider], strict=True):
        if amount > most:
            raise ContextOverflowError(
                f"{provider} takes {most} {what} in a request, and this one has "
                f"{round(amount, 1):g}, earlier turns included. Send fewer or smaller ones."
            )


def _check_anthropic_image(file: Attachment, *, among_many: bool) -> None:
    from PIL import Image

    if file.data is None:
        return
    side = 2000 if among_many else 8000
    with Image.open(io.BytesIO(file.data)) as image:  # reads only the header
        if len(file.data) > 10 * _MB or max(image.size) > side:
            what = f"image over 10 MB or {side} pixels a side"
            what += " in a request with over 20 images" if among_many else ""
            raise cannot_take("anthropic", file, what, "Scale it down.")


def explain_refusal(error: ModelError, files: Sequence[Attachment]) -> None:
    """Add the likely cause to a provider's own words, which seldom name the file or the fix."""
    if error.status == 413 or (
        error.status in (400, 404, 415, 422, 500) and _MEDIA_WORDS.search(str(error))
    ):
        named = ", ".join(map(repr, files[-3:])) + (" and more" if len(files) > 3 else "")
        advice = "If this model cannot take that, choose one that can, or convert or shrink it."
        error.args = (f"{error} [The request had {named}. {advice}]",)
