"""Refusing the attachments that the embedded model cannot take, and preparing the rest."""

from __future__ import annotations

import io
from collections.abc import Sequence

import attrs

from brain._values.attachment import Attachment
from brain._values.messages import Message
from brain.models._attachments import by_url_refused, cannot_take, kind_of
from brain.models._local import engine
from brain.models._local.weights import VISION


def readable(messages: Sequence[Message], setup: engine.Setup) -> list[Message]:
    """The messages, with each attachment in a form that the engine reads rightly."""
    return [
        attrs.evolve(message, attachments=[_readable(each, setup) for each in message.attachments])
        if message.attachments
        else message
        for message in messages
    ]


def _readable(attachment: Attachment, setup: engine.Setup) -> Attachment:
    who, kind = "The embedded model", kind_of(attachment)
    if kind == "pdf":
        fix = "Attach its pages as images, or put its text in the task."
        raise cannot_take(who, attachment, "PDF", fix)
    if attachment.data is None:  # the engine would fetch it
        raise by_url_refused(who, attachment)
    abilities = engine.abilities(setup, with_projector=True)
    if kind == "audio" and not abilities.audio:
        fix = "Name a GGUF model that has one (mmproj*.gguf), or put a transcript in the task."
        raise cannot_take(who, attachment, "audio without a projector for it", fix)
    if kind == "image" and not abilities.images:
        fix = f'Use a model that sees, such as "local:{VISION}", '
        fix += "or put this model's mmproj*.gguf file beside it."
        raise cannot_take(who, attachment, "image without a projector", fix)
    return _as_displayed(attachment, attachment.data) if kind == "image" else attachment


def _as_displayed(attachment: Attachment, data: bytes) -> Attachment:
    """The engine reads no WebP, and ignores transparency and the way that a camera was held."""
    from PIL import ExifTags, Image, ImageOps

    with Image.open(io.BytesIO(data)) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if image.format in ("PNG", "JPEG") and is_upright and not image.has_transparency_data:
            return attachment
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    on_white.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
    return Attachment._stored(file.getvalue(), "image/png", attachment.name)
