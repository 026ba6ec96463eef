"""Puts the boxes of a slide in reading order. A file has them as they are stacked."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import attrs

from brain.retrieval._readers import Outline

_MOST = 300  # a slide with more boxes is a drawing, and too slow to compare in pairs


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
        tops = self.top - other.top
        middles = (self.top + self.bottom - other.top - other.bottom) / 2
        return min(abs(tops), abs(middles)) <= abs(min(self.height, other.height)) / 3

    def is_in_line_with(self, other: Box) -> bool:
        """Whether one is above the other, by more than their edges."""
        shared = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        return shared > min(self.width, other.width) / 4

    def must_precede(self, other: Box) -> bool:
        """Whether it is read first both by rows and by columns."""
        if self.is_in_line_with(other):
            return self.top < other.top and not self.is_level_with(other)
        return self.left < other.left and (self.top < other.top or self.is_level_with(other))


def arrange(boxes: list[Box], parent: Any) -> None:
    """Move the shapes to the end of `parent`: the title, the text, and then the rest.

    The text keeps the file's order if that runs by rows or by columns, as its author meant it to.
    """
    title = sorted((box for box in boxes if box.is_title), key=lambda box: box.top)[:1]
    texts = [box for box in boxes if box.text and box not in title]
    if len(texts) > _MOST or any(b.must_precede(a) for a, b in combinations(texts, 2)):
        texts = _by_position(sorted(texts, key=lambda box: box.top))
    parent.extend(box.shape for box in dict.fromkeys([*title, *texts, *boxes]))


def _by_position(boxes: list[Box]) -> list[Box]:
    """The boxes row by row, where a column of them counts as one. `boxes` go from the top."""
    columns: dict[Box, list[Box]] = {}  # by their lowest box
    for at, box in enumerate(boxes):
        above = _continued_by(box, boxes[:at], boxes) if len(boxes) <= _MOST else None
        columns[box] = [*(columns.pop(above, []) if above else []), box]
    rows: list[list[tuple[Box, list[Box]]]] = []
    for column in sorted(columns.values(), key=lambda column: column[0].top):
        whole = attrs.evolve(column[0], height=column[-1].bottom - column[0].top)
        if not rows or not whole.is_level_with(rows[-1][0][0]):
            rows.append([])
        rows[-1].append((whole, column))
    return [box for row in rows for _, each in sorted(row, key=lambda x: x[0].left) for box in each]


def _continued_by(box: Box, higher: list[Box], boxes: list[Box]) -> Box | None:
    """The box right above this one, if the two form a column and are not in rows of a grid."""
    if not (over := [each for each in higher if each.is_in_line_with(box)]):
        return None
    # The widest of the lowest: a heading, and not its number.
    above, *others = sorted(filter(over[-1].is_level_with, over), key=lambda x: -x.width)
    if any(2 * each.width > above.width for each in others):
        return None  # it is below several columns
    beside = [each for each in boxes if not each.is_in_line_with(box)]
    under = [x for x in beside if x.is_level_with(box) and x.is_in_line_with(above)]
    if any(x.left < box.left for x in under):
        return None  # a box on its left is below the same one
    if any(x.top < above.bottom and x.bottom > box.top + box.height / 2 for x in beside):
        return above  # both are beside one tall box
    gap, widths = box.top - above.bottom, [x.width for x in (box, *beside) if x.is_level_with(box)]
    is_body = box.height > 2 * above.height
    is_caption = above.height <= 2.5 and (gap <= 0.6 or len(box.text) > 2 * len(above.text) + 10)
    is_figure = above.height > 2 * box.height and len(above.text) < len(box.text)  # a large "42%"
    is_caption |= is_figure and gap <= 0.6
    is_even = max(widths) <= 2.1 * min(widths)  # and not narrow labels beside their text
    is_near = gap <= max(above.height, 1.5)
    return above if is_near and (is_body or (is_caption and is_even)) else None


def name_pictures(slides: list[list[Box]], outline: Outline) -> None:
    """Name the slides that show a picture and no text, or a large one and only a title."""
    numbers = []
    for number, boxes in enumerate(slides, 1):
        smallest = 100 if any(box.text for box in boxes) else 0  # in cm²: more than a logo
        is_shown = any(box.is_picture and box.width * box.height >= smallest for box in boxes)
        if is_shown and not any(box.text and not box.is_title for box in boxes):
            numbers.append(str(number))
    if numbers:
        which = f"slide{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        outline.leave_out(f"the pictures that fill {which} are not read; they need OCR")
