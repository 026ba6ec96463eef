"""Where the boxes and arrows of a diagram go.

Each group is laid out by itself, in layers, and is then one box to the group around it. An arrow
has a slot of its own in each layer that it passes, so it never runs through a box. Nothing here
knows left from down: a place is `along` the flow and `across` it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Protocol

import attrs

from brain._views.diagram import Diagram, Edge, Group, Node

Point = tuple[float, float]  # along, across
Port = tuple[str, bool]  # the node that an arrow is for, and whether it runs against the flow

GAP, LANE, STEP = 14.0, 11.0, 13.0  # between boxes, beside an arrow, between layers


class Sizes(Protocol):
    def node(self, node: Node) -> Point: ...
    def label(self, text: str) -> Point: ...
    def frame(self, group: Group, content: Point, entry: float) -> tuple[Point, Point]:
        """A group's size, and where its content starts. `entry` is where the first arrow enters."""


@attrs.define(eq=False)
class Box:
    """A node, a group, a label or an arrow's slot. Its place is its middle, within its parent."""

    size: Point = (0.0, 0.0)
    shows: Node | Group | str = ""
    layer: int = 0
    along: float = 0.0
    across: float = 0.0
    reach: float = 0.0  # half the thickness of its layer
    parent: Box | None = None
    members: list[Box] = attrs.Factory(list)
    follows: list[tuple[Box, float]] = attrs.Factory(list)  # what it lines up with, how far off
    ways_in: dict[Port, list[Box]] = attrs.Factory(dict)
    ways_out: dict[Port, list[Box]] = attrs.Factory(dict)
    weight: float = 1.0  # how firmly it holds the place that it wants
    outer: int = 0  # an arrow that returns goes around all with a lower number

    @property
    def middle(self) -> Point:
        along, across, box = self.along, self.across, self
        while (parent := box.parent) is not None:
            along, across, box = along + parent.along, across + parent.across, parent
        return along, across


@attrs.frozen
class Route:
    """The boxes of an arrow, from node to node along the flow, which is backwards if `back`."""

    edge: Edge
    boxes: list[Box]
    back: bool


def place(diagram: Diagram, sizes: Sizes) -> tuple[Box, list[Route]]:
    """An edge from a node to itself gets no route."""
    routes: list[Route] = []
    return _Layout(diagram.root, sizes, routes).box(diagram.edges, [], []), routes


class _Layout:
    def __init__(self, group: Group, sizes: Sizes, routes: list[Route]) -> None:
        self._group, self._sizes, self._routes = group, sizes, routes
        self._owner = {
            node.id: number
            for number, member in enumerate(group.members)
            for node in (member.nodes() if isinstance(member, Group) else [member])
        }
        self._boxes: list[Box] = []
        self._lanes: list[tuple[list[Box], list[tuple[Box, float]]]] = []  # with what each follows
        self._hops: list[
            tuple[Box, Box, Box, float]
        ] = []  # from, the one slot, to, and how far off
        self._crowd = Counter[int]()  # the members in each layer
        self._returns = 0  # arrows that run against the flow

    def box(self, edges: list[Edge], ins: list[Port], outs: list[Port]) -> Box:
        owner = self._owner
        own = [edge for edge in edges if owner[edge.source] != owner[edge.target]]
        links = [(owner[edge.source], owner[edge.target]) for edge in own]
        entries = [owner[node] for node, back in ins if not back]
        ranks = _ranks(len(self._group.members), links, entries)
        arrows = []
        for edge, (source, target) in zip(own, links, strict=True):
            back = ranks[source] > ranks[target]
            first, last = (edge.target, edge.source) if back else (edge.source, edge.target)
            arrows.append((edge, (first, back), (last, back)))
        members = self._members(edges, ins + [a[2] for a in arrows], outs + [a[1] for a in arrows])
        for member, rank in zip(members, ranks, strict=True):
            member.layer = 2 * rank + 1  # the layers between are for labels
        self._boxes += members
        self._crowd.update(member.layer for member in members)
        self._returns = sum(back for _, back in [*ins, *outs, *(a[1] for a in arrows)])
        whole, end = Box(shows=self._group), 2 * max(ranks, default=0) + 2

        def at(port: Port) -> tuple[Box, Port]:
            return members[owner[port[0]]], port

        for port in sorted(ins, key=lambda port: port[1]):
            whole.ways_in[port] = self._way((Box(layer=-1), port), at(port))[1:]
        for edge, first_port, last_port in arrows:
            boxes = self._way(at(first_port), at(last_port), edge.label)
            self._routes.append(Route(edge, boxes, first_port[1]))
        for port in outs:
            whole.ways_out[port] = self._way(at(port), (Box(layer=end + 1), port))[:-1]
        self._arrange(whole, end)
        return whole

    def _members(self, edges: list[Edge], ins: list[Port], outs: list[Port]) -> list[Box]:
        owner, boxes = self._owner, []
        for number, member in enumerate(self._group.members):
            if isinstance(member, Node):
                boxes.append(Box(self._sizes.node(member), member))
                continue
            inner = [e for e in edges if owner[e.source] == owner[e.target] == number]
            ports = [[p for p in dict.fromkeys(s) if owner[p[0]] == number] for s in (ins, outs)]
            boxes.append(_Layout(member, self._sizes, self._routes).box(inner, *ports))
        return boxes

    def _way(self, start: tuple[Box, Port], end: tuple[Box, Port], label: str = "") -> list[Box]:
        """Slots from one member to another, joined to the ways inside those that are groups."""
        (first, out), (last, into) = start, end
        back, layers = out[1], range(first.layer + 1, last.layer)
        around = back and self._crowd[first.layer] <= 1 and self._crowd[last.layer] <= 1
        if around:  # it leaves and meets a node at its side
            from_side, to_side = (isinstance(box.shows, Node) for box in (first, last))
            layers = range(layers.start - from_side, layers.stop + to_side)
        slots = [Box(layer=layer, weight=1.0 if len(layers) == 1 else 0.01) for layer in layers]
        if label:
            between = [slot for slot in slots if first.layer < slot.layer < last.layer]
            if self._returns > 1:  # beside a node, another would run through the label
                between = between[::2]
            labelled = between[len(between) // 2 if around else 0]
            labelled.size, labelled.shows = self._sizes.label(label), label
        before, after = first.ways_out.get(out, [first]), last.ways_in.get(into, [last])
        leaves = before[-1].across if first.members else 0.0
        enters = after[0].across if last.members else 0.0
        self._boxes += slots
        if around:
            ends = (first, leaves), (last, enters)
            self._lanes.append((slots, [end for end in ends if end[0].members]))
            for slot in slots:
                slot.outer = len(slots) * 1000 + len(self._lanes)
        else:
            if first.shows:
                slots[0].follows.append((first, leaves))
            for previous, slot in itertools.pairwise(slots):
                slot.follows.append((previous, 0.0))
            if not back:
                last.follows.append((slots[-1], -enters))
            if first.shows and len(slots) > 1:
                self._hops.append((first, slots[0], slots[1], 0.0))
            elif first.shows and last.shows:
                self._hops.append((first, slots[0], last, enters))
        return [*before, *slots, *after]

    def _line_up(self, layers: list[list[Box]]) -> None:
        for layer in layers:
            _spread(layer)
        # Arrows that fan out bend at once, so that each label is in line with its branch.
        fans = Counter(first for first, *_ in self._hops)
        for first, slot, following, offset in self._hops:
            if fans[first] > 1 and len(following.follows) == 1:
                slot.across = following.across + offset
        for layer in layers[2::2]:
            _part([box for box in layer if not box.outer])
        for lane, groups in sorted(self._lanes, key=lambda lane: lane[0][0].outer):
            _go_around(lane, groups, layers)

    def _arrange(self, whole: Box, end: int) -> None:
        layers: list[list[Box]] = [[] for _ in range(end + 1)]
        for box in self._boxes:
            layers[box.layer].append(box)
        self._line_up(layers)
        _space_out(layers)
        low = min((box.across - box.size[1] / 2 for box in self._boxes), default=0.0)
        high = max((box.across + box.size[1] / 2 for box in self._boxes), default=0.0)
        entry = min((box.across - low for box in layers[0]), default=float("inf"))
        length = max((box.along + box.reach for box in layers[-2]), default=0.0) + STEP
        for way_out in layers[-1]:
            way_out.along = length
        whole.size, start = self._sizes.frame(self._group, (length, high - low), entry)
        for box in self._boxes:
            box.along += start[0] - whole.size[0] / 2
            box.across += start[1] - low - whole.size[1] / 2
            box.parent = whole
        whole.members = self._boxes


def _space_out(layers: list[list[Box]]) -> None:
    """Set the layers along the flow, further apart where an arrow has further to bend."""
    along = -STEP - 3
    for layer in layers:
        bends = [abs(to.across + off - box.across) for box in layer for to, off in box.follows]
        along += STEP + (layer is not layers[1]) * (3 + min(max(bends, default=0.0) * 0.45, 44))
        reach = max((box.size[0] for box in layer), default=0.0) / 2
        for box in layer:
            box.along, box.reach = along + reach, reach
        along += 2 * reach


def _ranks(count: int, links: list[tuple[int, int]], entries: list[int]) -> list[int]:
    """How far along the flow each member is. A link that closes a cycle does not count."""
    targets = defaultdict(list)
    for source, target in links:
        targets[source].append(target)
    reached = {target for _, target in links}
    starts = [*entries, *(n for n in range(count) if n not in reached), *range(count)]
    seen, finished = set(), []
    stack: list[tuple[int, Iterator[int]]] = [(-1, iter(starts))]
    while stack:
        following = next((n for n in stack[-1][1] if n not in seen), None)
        if following is None:
            finished.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(targets[following])))
    order = {member: number for number, member in enumerate(reversed(finished[:-1]))}
    ranks = [0] * count
    for source in order:
        for target in targets[source]:
            if order[target] > order[source]:
                ranks[target] = max(ranks[target], ranks[source] + 1)
    return ranks


def _spread(layer: list[Box]) -> None:
    """Put each box in line with what leads to it, and part those that then overlap."""
    boxes = [box for box in layer if not box.outer]
    for box in boxes:
        pulls = [(to.across + offset, to.weight) for to, offset in box.follows]
        if pulls:
            box.across = sum(at * weight for at, weight in pulls) / sum(w for _, w in pulls)
    _part(boxes)


def _part(boxes: list[Box]) -> None:
    """Move them as little as keeps them apart."""
    boxes.sort(key=lambda box: round(box.across, 3))
    offsets = [0.0, *itertools.accumulate(itertools.starmap(_apart, itertools.pairwise(boxes)))]
    blocks: list[tuple[float, float, int]] = []  # boxes that touch: their shift, weight and number
    for box, offset in zip(boxes, offsets, strict=False):
        shift, weight, number = box.across - offset, box.weight, 1
        while blocks and blocks[-1][0] > shift:
            other, more, others = blocks.pop()
            shift = (shift * weight + other * more) / (weight + more)
            weight, number = weight + more, number + others
        blocks.append((shift, weight, number))
    shifts = [shift for shift, _, number in blocks for _ in range(number)]
    for box, offset, shift in zip(boxes, offsets, shifts, strict=False):
        box.across = offset + shift


def _apart(one: Box, other: Box) -> float:
    return (one.size[1] + other.size[1]) / 2 + (GAP if one.size[1] and other.size[1] else LANE)


def _go_around(lane: list[Box], groups: list[tuple[Box, float]], layers: list[list[Box]]) -> None:
    """Keep a returning arrow straight: clear of all it passes, in line with its way on."""
    passed = [(b, slot) for slot in lane for b in layers[slot.layer] if b.outer < slot.outer]
    limits = [box.across + _apart(box, slot) + 7 for box, slot in passed]
    clear = max(limits + [group.across + offset for group, offset in groups], default=0.0)
    for slot in lane:
        slot.across = clear
