"""The long texts of a view, which share whatever room its markup leaves."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from brain._values.attachment import Attachment
from brain._values.plain import count
from brain._views.markup import escape, size

LONGEST = 200_000  # characters
SHORTEST = 120


@attrs.frozen
class Passage:
    """A text that may lose its middle. One with twice the weight keeps twice as much."""

    text: str
    weight: int = 1

    def markup(self, share: int) -> str:
        keep = self.keeps(share)
        text = escape(self.text) if self.fits(share) else self._cut(keep * 2 // 3, keep // 3)
        return f"<pre>\n{text}</pre>"  # HTML drops a newline here, which must not be the text's

    def fits(self, share: int) -> bool:
        return len(self.text) <= self.keeps(share) + SHORTEST  # a shorter cut would save nothing

    def keeps(self, share: int) -> int:
        return min(len(self.text), share * self.weight, LONGEST)

    def _cut(self, head: int, tail: int) -> str:
        note = f"{count(len(self.text) - head - tail, 'character')} left out"
        start, end = escape(self.text[:head]), escape(self.text[-tail:])
        return f'{start}<span class="bp-cut">… {note} …</span>{end}'


Piece = str | Passage | Attachment


def fitted(pieces: Sequence[str | Passage], room: int) -> tuple[str, int] | None:
    """The markup in `room` bytes, and how many texts were cut for it. None if it cannot be."""
    passages = [piece for piece in pieces if isinstance(piece, Passage)]
    room -= sum(size(piece) for piece in pieces if isinstance(piece, str))
    share, texts = SHORTEST, [passage.markup(SHORTEST) for passage in passages]
    if sum(map(size, texts)) > room:
        return None
    trial, characters = LONGEST, float(room)
    while trial > SHORTEST:
        # Counting characters first spares escaping what could never fit.
        if (kept := sum(passage.keeps(trial) for passage in passages)) <= characters:
            longer = [passage.markup(trial) for passage in passages]
            if (used := sum(map(size, longer))) <= room:
                share, texts = trial, longer
                break
            characters = kept * room / used
        trial = trial * 3 // 4
    each = iter(texts)
    markup = "".join(piece if isinstance(piece, str) else next(each) for piece in pieces)
    return markup, sum(not passage.fits(share) for passage in passages)
