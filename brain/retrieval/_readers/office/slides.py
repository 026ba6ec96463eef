"""Puts the boxes of a slide in reading order. A file has them as they are stacked."""

from __future__ import annotations

from typing import Any

import attrs

from brain.retrieval._readers import Outline

_MOST = 300  # a slide with more boxes is a drawing, and too slow to search for headings


@attrs.frozen(eq=False)
class Box:
    """A shape and its place, in centimetres from the slide's top left corner."""

    shape: Any
    left: float
    top: float
    width: float
    height: float
    text: str
    is_title: bool
    is_picture: bool

    @property
    def bottom(self) -> float:
        return self.top + self.height

    def is_level_with(self, other: Box) -> bool:
        tops, middles = (
            self.top - other.top,
            (self.top + self.bottom - other.top - other.bottom) / 2,
        )
        return min(abs(tops), abs(middles)) <= abs(min(self.height, other.height)) / 3

    def is_in_line_with(self, other: Box) -> bool:
        """Whether one is above the other, by more than their edges."""
        shared = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        return shared > min(self.width, other.width) / 4

    def resembles(self, above: Box) -> bool:
        """Whether it is another of the same sort, and not text with `above` as its heading."""
        is_as_high = abs(self.height - above.height) <= above.height / 4
        return is_as_high and len(self.text) <= 2 * len(above.text) + 10


def arrange(boxes: list[Box], parent: Any) -> None:
    """Move the shapes to the end of `parent`: the title, the text, and then the rest."""
    ordered = sorted((box for box in boxes if box.is_title), key=lambda box: box.top)[:1]
    texts = sorted((x for x in boxes if x.text and x not in ordered), key=lambda box: box.top)
    bodies = _bodies(texts) if len(texts) <= _MOST else {}
    rows: list[list[Box]] = []
    blocks = {}  # a box that stands for a heading with its text, and those boxes
    for box in (box for box in texts if box not in bodies.values()):
        parts = [box]
        while parts[-1] in bodies:
            parts.append(bodies[parts[-1]])
        text = "".join(part.text for part in parts)
        blocks[block := attrs.evolve(box, height=parts[-1].bottom - box.top, text=text)] = parts
        if not rows or not block.is_level_with(rows[-1][0]):
            rows.append([])
        rows[-1].append(block)
    rows.reverse()
    while rows:
        heads = sorted(rows.pop(), key=lambda box: box.left)
        ordered += (box for block in _take_columns(heads, rows) for box in blocks[block])
    parent.extend(box.shape for box in dict.fromkeys([*ordered, *boxes]))


def _bodies(boxes: list[Box]) -> dict[Box, Box]:
    """For each box that is a heading, the longer text right below it. `boxes` go from the top."""
    above: dict[Box, Box] = {}
    for at, box in enumerate(boxes):
        near = [
            x
            for x in boxes[:at]
            if x.is_in_line_with(box) and -x.height / 2 < box.top - x.bottom < max(x.height, 1)
        ]
        if near:  # the lowest, or the widest beside it: a heading, and not its number
            above[box] = max(filter(near[-1].is_level_with, near), key=lambda x: x.width)
    in_grid = [box for box, head in above.items() if box.resembles(head)]
    return {
        head: box
        for box, head in above.items()
        if len(head.text) < min(len(box.text), 80)
        and list(above.values()).count(head) == 1
        and not any(map(box.is_level_with, in_grid))
    }


def _take_columns(heads: list[Box], rows: list[list[Box]]) -> list[Box]:
    """A row's boxes, each followed by those that form a column with it, which leave `rows`.

    `rows` has the rest of the slide, from the bottom up.
    """
    columns = {head: [head] for head in heads}
    while rows and len(heads) > 1:
        row, bottom = rows[-1], max(column[-1].bottom for column in columns.values())
        above = [[head for head in heads if box.is_in_line_with(head)] for box in row]
        if any(len(each) != 1 for each in above):
            break
        pairs = [(box, head) for box, (head,) in zip(row, above, strict=True)]
        is_begun = any(len(column) > 1 for column in columns.values())
        if len(row) == 1:  # beside a taller box, or close below a column, and not a footnote
            goes_on = row[0].top < bottom + is_begun * row[0].height
        else:  # not the next row of a grid, nor narrow labels beside their text
            widths = [box.width for box in row]
            is_body = all(box.height > 2 * head.height for box, head in pairs)
            is_even = is_begun or is_body or max(widths) <= 2.1 * min(widths)
            goes_on = is_even and not all(box.resembles(head) for box, head in pairs)
        if not goes_on:
            break
        for box, head in pairs:
            columns[head].append(box)
        rows.pop()
    return [box for column in columns.values() for box in column]


def name_pictures(slides: list[list[Box]], outline: Outline) -> None:
    """Name the slides that show a picture and no text, or a large one and only a title."""
    numbers = []
    for number, boxes in enumerate(slides, 1):
        smallest = 100 if any(box.text for box in boxes) else 0  # in cm²: more than a logo
        if not any(box.text and not box.is_title for box in boxes):
            is_shown = any(box.is_picture and box.width * box.height >= smallest for box in boxes)
            numbers += [str(number)] if is_shown else []
    if numbers:
        which = f"slide{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        outline.leave_out(f"the pictures that fill {which} are not read; they need OCR")
