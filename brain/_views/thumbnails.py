"""The attachments of a view: a thumbnail for an image, and a labelled chip for the rest."""

from __future__ import annotations

import base64
from collections.abc import Iterable

from brain._values.attachment import Attachment, thumbnail
from brain._views.markup import line
from brain._views.passages import Passage, Piece

ROOM = 500_000  # bytes, for all the thumbnails of a view
MOST = 60  # images to decode, which takes time
_PIXELS = (288, 192)  # twice the size that is shown, for sharp screens


class Thumbnails:
    """Each picture is a rule of a stylesheet, so it is embedded once however often it is shown."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}

    def drawn(self, pieces: Iterable[Piece]) -> list[str | Passage]:
        """The pieces with markup in place of each attachment."""
        done = [self._markup(each) if isinstance(each, Attachment) else each for each in pieces]
        rules = "".join(self._rules.values())
        return [f"<style>{rules}</style>", *done] if rules else done

    def _markup(self, file: Attachment) -> str:
        key = f"bp-{file._digest[:16]}"
        if file.data and file.media_type.startswith("image/") and key not in self._rules:
            self._add(key, file.data)
        picture = f'<span class="bp-picture {key}"></span>' if self._rules.get(key) else ""
        kind = file.media_type.rpartition("/")[2].upper().replace("MPEG", "MP3")
        size = "by URL" if file.data is None else f"{max(1, round(len(file.data) / 1000)):,} kB"
        return (
            f'<span class="bp-file">{picture}<span class="bp-caption">{line(file.name or "", 60)}'
            f'</span> <span class="bp-note">{line(kind, 20)}, {size}</span></span>'
        )

    def _add(self, key: str, data: bytes) -> None:
        if len(self._rules) < MOST:
            text = base64.b64encode(thumbnail(data, _PIXELS, "webp") or b"").decode()
            rule = f".bp.bp.bp .{key} {{ background-image: url(data:image/webp;base64,{text}) }}"
            fits = len(rule) + sum(map(len, self._rules.values())) <= ROOM
            self._rules[key] = rule if text and fits else ""
