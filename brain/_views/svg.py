"""A diagram as SVG: left to right if that fits a notebook's width, and else top down."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator

from brain._values.plain import clip, count
from brain._values.visible import visible
from brain._views.abridgement import abridged
from brain._views.diagram import Diagram, Edge, Group, Node
from brain._views.lettering import lettering, text_width
from brain._views.markup import line, size, view
from brain._views.placement import Box, Point, Route, place

MOST_BOXES = 200
ROOM = 1_700_000  # bytes
WIDTH = 1_000
_LINE, _PAD, _TITLE = 15, 12, 20
_NODE_POINTS, _LABEL_POINTS, _HEADING_POINTS = 12, 11, 11.5  # a heading is 11, but bold

_STYLE = """
& svg { display: block; max-width: none; height: auto; margin: 0; font: inherit; font-size: 12px }
& svg * { fill: none; stroke: none }
& svg text { fill: currentColor; text-anchor: middle; unicode-bidi: isolate }
& svg .bp-label text, & svg .bp-heading { fill: var(--bp-soft); font-size: 11px }
& svg .bp-heading { text-anchor: start; font-weight: 600 }
& svg .bp-frame { stroke: var(--bp-rule); fill: currentColor; fill-opacity: .025 }
& svg .bp-box { stroke: var(--bp-hue); stroke-opacity: .7; fill: var(--bp-hue); fill-opacity: .11 }
& svg .bp-step { --bp-hue: var(--bp-blue) }
& svg .bp-terminal { --bp-hue: var(--bp-grey) }
& svg .bp-decision { --bp-hue: var(--bp-amber) }
& svg .bp-tool { --bp-hue: var(--bp-teal) }
& svg .bp-person { --bp-hue: var(--bp-green) }
& svg .bp-arrow { stroke: var(--bp-grey); stroke-width: 1.2 }
& svg .bp-dashed { stroke-dasharray: 4 3 }
& svg .bp-tip { fill: var(--bp-grey) }
& .bp-omitted { color: var(--bp-soft); font-size: 12px }
""".replace("&", ".bp.bp")


def to_html(diagram: Diagram) -> str:
    """The diagram's picture, as a fragment of under 2 MB."""
    most = MOST_BOXES
    while True:
        shown, boxes, arrows = abridged(diagram, most)
        if size(picture := _picture(shown)) <= ROOM:
            break
        most //= 2
    if boxes or arrows:
        omitted = [count(n, noun) for n, noun in ((boxes, "part"), (arrows, "arrow")) if n]
        note = f"{' and '.join(omitted)} left out. to_mermaid() has everything."
        picture += f'<div class="bp-omitted">{note}</div>'
    return view(picture, _STYLE)


def note_html(note: str) -> str:
    """What stands in for a picture that cannot be drawn."""
    return view(f'<div class="bp-omitted">{line(note, 1_000)}</div>', _STYLE)


def _picture(diagram: Diagram) -> str:
    canvas = _Canvas(diagram, down=False)
    if canvas.width > WIDTH:
        canvas = min(canvas, _Canvas(diagram, down=True), key=lambda each: each.width)
    return canvas.svg()


def _paired(edges: list[Edge]) -> tuple[list[Edge], set[Edge]]:
    """The edges to draw, and those of them that stand for their plain opposite too."""
    plain: dict[tuple[str, str], Edge] = {}
    kept, both_ways = [], set()
    for edge in edges:
        if not edge.label and (opposite := plain.get((edge.target, edge.source))):
            both_ways.add(opposite)
            continue
        kept.append(edge)
        if not edge.label:
            plain[edge.source, edge.target] = edge
    return kept, both_ways


def _lines(label: str, width: int = 24) -> list[str]:
    lines = textwrap.wrap(visible(clip(label, 200)), width) or [""]
    return lines if len(lines) <= 3 else [*lines[:2], lines[2] + "…"]


def _heading(group: Group) -> str:
    return visible(clip(group.label, 48))


class _Canvas:
    def __init__(self, diagram: Diagram, *, down: bool) -> None:
        self._diagram, self._down = diagram, down
        self._loops = {e.source: e.label or "again" for e in diagram.edges if e.source == e.target}
        edges, self._both_ways = _paired(diagram.edges)
        self._root, self._routes = place(Diagram(diagram.root, edges), self)
        self._root.along, self._root.across = (side / 2 for side in self._root.size)
        self.width, self.height = self._turned(self._root.size)

    def _turned(self, point: Point) -> Point:
        """From along and across to x and y, or back."""
        return (point[1], point[0]) if self._down else point

    def _text(self, node: Node) -> list[str]:
        """A node that leads to itself says so, in place of an arrow."""
        loop = self._loops.get(node.id)
        return _lines(node.label) + (_lines(f"↻ {loop}") if loop else [])

    def node(self, node: Node) -> Point:
        lines = self._text(node)
        padding = 36 if node.shape in ("decision", "person") else 26
        width = max(text_width(each, _NODE_POINTS) for each in lines)
        return self._turned((width + padding, len(lines) * _LINE + 15))

    def label(self, text: str) -> Point:
        lines = _lines(text, 18)
        width = max(text_width(each, _LABEL_POINTS) for each in lines)
        return self._turned((width + 10, len(lines) * _LINE + 2))

    def frame(self, group: Group, content: Point, entry: float) -> tuple[Point, Point]:
        length, breadth = content
        if group is self._diagram.root:
            return (length - 20, breadth + 6), (-10, 3)
        heading = text_width(_heading(group), _HEADING_POINTS) + 2 * _PAD
        if not self._down:
            whole = max(length + 4, heading)
            return (whole, breadth + 2 * _PAD + _TITLE - 4), (
                (whole - length) / 2,
                _PAD + _TITLE - 4,
            )
        left = max(_PAD, heading - entry)  # an arrow that enters must miss the heading
        whole = max(left + breadth + _PAD, heading)
        return (length + _TITLE, whole), (_TITLE, (left + whole - breadth - _PAD) / 2)

    def svg(self) -> str:
        parts = [*self._boxes(self._root), *map(self._arrow, self._routes)]
        width, height = math.ceil(self.width), math.ceil(self.height)
        # It may shrink a little to fit. Beyond that it scrolls, and stays legible.
        fit = f"width:clamp({width * 0.8:.0f}px,100%,{width}px)"
        return (
            f'<svg role="img" aria-label="Diagram of {line(self._diagram.root.label)}" '
            f'viewBox="0 0 {width} {height}" width="{width}" height="{height}" style="{fit}">'
            f"{''.join(parts)}</svg>"
        )

    def _boxes(self, parent: Box) -> Iterator[str]:
        for box in parent.members:
            if not (shows := box.shows):
                continue
            (x, y), (width, height) = self._turned(box.middle), self._turned(box.size)
            left, top = x - width / 2, y - height / 2
            if isinstance(shows, Group):
                yield f'<rect class="bp-frame" {_bounds(left, top, width, height)} rx="9"/>'
                heading = _heading(shows)
                yield lettering(
                    heading, left + _PAD, top + 18, _HEADING_POINTS, 'class="bp-heading"'
                )
                yield from self._boxes(box)
            elif isinstance(shows, Node):
                yield f"<g><title>{line(shows.label, 400)}</title>"
                yield _shape(shows, left, top, width, height)
                yield f"{_centred(self._text(shows), x, y, _NODE_POINTS)}</g>"
            else:
                yield f'<g class="bp-label">{_centred(_lines(shows, 18), x, y, _LABEL_POINTS)}</g>'

    def _arrow(self, route: Route) -> str:
        first, *slots, last = route.boxes
        start, end = _meeting(first, slots[0], +1, route), _meeting(last, slots[-1], -1, route)
        strokes = [start]  # a label breaks the line
        for slot in slots:
            along, across = slot.middle
            if slot.outer and slot.reach and any(_beside(slot, node) for node in (first, last)):
                continue
            strokes[-1].append((along - slot.reach, across))
            if slot.shows:
                strokes[-1].append((along - slot.size[0] / 2, across))
                strokes.append([(along + slot.size[0] / 2, across)])
            strokes[-1].append((along + slot.reach, across))
        strokes[-1] += end[::-1]
        if route.back:
            strokes = [stroke[::-1] for stroke in reversed(strokes)]
        pointed = [start, end] if route.edge in self._both_ways else [start if route.back else end]
        tips = "".join(self._tip(*points[:2]) for points in pointed)
        dashed = " bp-dashed" * route.edge.dashed
        path = "".join(map(self._path, strokes))
        return f'<path class="bp-arrow{dashed}" d="{path}"/>{tips}'

    def _path(self, points: list[Point]) -> str:
        kept = points[:1]
        for point, following in itertools.pairwise(points[1:]):
            if max(abs(kept[-1][1] - point[1]), abs(point[1] - following[1])) > 0.05:
                kept.append(point)
        kept.append(points[-1])
        path = f"M{self._at(kept[0])}"
        for number, (a, b) in enumerate(itertools.pairwise(kept)):
            if abs(a[1] - b[1]) <= 0.05 or a[0] == b[0]:
                path += f"L{self._at(b)}"
            elif number and kept[number - 1][0] == a[0]:  # a corner, after a stretch across
                path += f"Q{self._at((a[0], b[1]))} {self._at(b)}"
            elif number + 2 < len(kept) and kept[number + 2][0] == b[0]:
                path += f"Q{self._at((b[0], a[1]))} {self._at(b)}"
            else:
                half = (a[0] + b[0]) / 2
                path += f"C{self._at((half, a[1]))} {self._at((half, b[1]))} {self._at(b)}"
        return path

    def _tip(self, point: Point, before: Point) -> str:
        distance = math.dist(point, before)
        u, v = ((b - p) / distance for p, b in zip(point, before, strict=True))
        wings = [(point[0] + 6 * u + s * v, point[1] + 6 * v - s * u) for s in (-3.2, 3.2)]
        return f'<path class="bp-tip" d="M{"L".join(map(self._at, [point, *wings]))}z"/>'

    def _at(self, point: Point) -> str:
        return "{:.1f},{:.1f}".format(*self._turned(point))


def _beside(slot: Box, node: Box) -> bool:
    return slot.parent is node.parent and slot.layer == node.layer


def _meeting(node: Box, slot: Box, side: int, route: Route) -> list[Point]:
    """An arrow's points from the edge of a node outwards: from its back, or -1 for its front."""
    along, across = node.middle
    if _beside(slot, node):
        lane = slot.middle[1]
        along += 5 * side  # apart from an arrow that returns on the other side
        edge = across + node.size[1] / 2
        return [(along, edge), (along, lane - 8), (along + 8 * side, lane)]
    if route.back:
        across += math.copysign(node.size[1] / 4, slot.middle[1] - across)
    edge = along + side * node.size[0] / 2
    return [(edge, across), (along + side * (node.reach + 5), across)]


def _bounds(left: float, top: float, width: float, height: float) -> str:
    return f'x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}"'


def _shape(node: Node, left: float, top: float, width: float, height: float) -> str:
    classes = f'class="bp-box bp-{node.shape}"'
    right, bottom, middle = left + width, top + height, top + height / 2
    if node.shape == "decision":
        xs = left, left + 10, right - 10, right, right - 10, left + 10
        corners = list(zip(xs, (middle, top, top, middle, bottom, bottom), strict=True))
    elif node.shape == "person":
        corners = [(left + 4, top), (right + 3, top), (right - 4, bottom), (left - 3, bottom)]
    else:
        radius = {"terminal": 15, "tool": 1}.get(node.shape, 6)
        return f'<rect {classes} {_bounds(left, top, width, height)} rx="{radius}"/>'
    return f'<polygon {classes} points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in corners)}"/>'


def _centred(lines: list[str], x: float, y: float, points: float) -> str:
    top = y - (len(lines) - 1) * _LINE / 2 + 4
    return "".join(lettering(text, x, top + n * _LINE, points) for n, text in enumerate(lines))
