"""The long texts of a view, which share whatever room its markup leaves."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from brain.display._markup import count, escape, size

LONGEST = 200_000  # characters, for a weight of 1
SHORTEST = 120


@attrs.frozen
class Passage:
    """A text that may lose its middle. One with twice the weight keeps twice as much."""

    text: str
    weight: int = 1

    def markup(self, share: int) -> str:
        keep = share * self.weight
        text = escape(self.text) if self.fits(share) else self._cut(keep * 2 // 3, keep // 3)
        return f"<pre>\n{text}</pre>"  # a parser drops the first newline, so it must be ours

    def fits(self, share: int) -> bool:
        return len(self.text) <= share * self.weight + SHORTEST

    def _cut(self, head: int, tail: int) -> str:
        note = f"{count(len(self.text) - head - tail, 'character')} left out"
        start, end = escape(self.text[:head]), escape(self.text[-tail:])
        return f'{start}<span class="bp-cut">… {note} …</span>{end}'


Piece = str | Passage


def fitted(pieces: Sequence[Piece], room: int) -> tuple[str, int] | None:
    """The markup in `room` bytes, and how many texts were cut for it. None if it cannot be."""
    passages = [piece for piece in pieces if isinstance(piece, Passage)]
    room -= sum(size(piece) for piece in pieces if isinstance(piece, str))
    share = LONGEST
    while share >= SHORTEST:
        # Counting characters first spares escaping what could never fit.
        if sum(min(len(p.text), share * p.weight) for p in passages) <= room:
            texts = [passage.markup(share) for passage in passages]
            if sum(map(size, texts)) <= room:
                each = iter(texts)
                markup = "".join(p if isinstance(p, str) else next(each) for p in pieces)
                return markup, sum(not passage.fits(share) for passage in passages)
        share = share * 2 // 3
    return None
