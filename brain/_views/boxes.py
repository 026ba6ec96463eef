"""A diagram as nested HTML boxes, which is how a notebook shows a pattern.

The browser does the layout, so the boxes fit their text in any font. The price is that an arrow
can only join one row of boxes to the next. Any other edge is written as a note, such as
"retry → draft", in the box that it leaves.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import Counter, defaultdict

from brain._values.plain import clip, count
from brain._views.diagram import Diagram, Edge, Group, Node
from brain._views.markup import line, view

Member = Node | Group

# Together, these limits on boxes, notes and a text's characters keep a fragment under 2 MB.
_MOST_BOXES, _MOST_NOTES, _LONGEST = 250, 800, 200
_DEEPEST = 40  # frames within frames; browsers limit how deeply elements nest
_MOST_OPEN = 30  # an inner group of more boxes starts folded

# `&` stands for the view. `line-height` is `normal`, as any fixed one is too short for some font.
_STYLE = """
& .bp-flow { width: fit-content; padding: 2px; font-size: 12px; line-height: normal }
& .bp-level { display: flex; justify-content: center }
& .bp-level:has(> :nth-child(9)) { flex-wrap: wrap; row-gap: 16px }
& .bp-cell { display: flex; flex-direction: column; align-items: center; position: relative }
& .bp-cell:not(:only-child) { padding: 0 6px }
& .bp-box {
  padding: 6px 12px; width: max-content; max-width: 16em; text-align: center; border-radius: 6px;
  border: 1px solid color-mix(in srgb, var(--bp-hue) 70%, transparent);
  background: color-mix(in srgb, var(--bp-hue) 11%, transparent);
}
& .bp-step { --bp-hue: var(--bp-blue) }
& .bp-terminal { --bp-hue: var(--bp-grey); border-radius: 15px }
& .bp-decision { --bp-hue: var(--bp-amber); border-radius: 12px 2px }
& .bp-tool { --bp-hue: var(--bp-teal) }
& .bp-box.bp-tool { border-radius: 1px }
& .bp-person { --bp-hue: var(--bp-green); border-left-width: 4px }
& .bp-frame { border: 1px solid var(--bp-rule); border-radius: 9px; padding: 5px 10px 10px;
  background: color-mix(in srgb, currentColor 2.5%, transparent) }
& .bp-heading { font-weight: 600; margin-bottom: 5px; max-width: 24em; cursor: pointer }
& .bp-heading, & .bp-label, & .bp-jump, & .bp-omitted { color: var(--bp-soft); font-size: 11px }
& .bp-text, & .bp-label, & .bp-jump { overflow-wrap: anywhere; unicode-bidi: isolate }
& .bp-label { width: max-content; max-width: 14em; text-align: center }
& .bp-jump { margin-top: 2px }
& .bp-optional { font-style: italic }
& .bp-arrow { display: flex; flex-direction: column; align-items: center; --bp-line: solid }
& .bp-arrow.bp-optional { --bp-line: dashed }
& .bp-arrow::before, & .bp-join > .bp-cell::after, & .bp-stem {
  content: ""; width: 0; min-height: 11px; margin: 0 auto;
  border-left: 1px var(--bp-line, solid) var(--bp-grey);
}
& .bp-arrow::after {
  content: ""; border: 4px solid transparent; border-top: 6px solid var(--bp-grey); border-bottom: 0
}
& .bp-join > .bp-cell::after { flex: 1 }
& :is(.bp-fork, .bp-join) > .bp-cell::before {
  content: ""; position: absolute; inset: 0; border: 0 solid var(--bp-grey); pointer-events: none
}
& .bp-fork > .bp-cell::before { border-top-width: 1px !important }
& .bp-join > .bp-cell::before { border-bottom-width: 1px !important }
& .bp-level > .bp-cell:first-child::before { left: 50% }
& .bp-level > .bp-cell:last-child::before { right: 50% }
@container bp (width < 560px) {
  & .bp-box, & .bp-label { width: auto }
  & .bp-text, & .bp-label, & .bp-jump { overflow-wrap: break-word }
  & .bp-box { padding: 5px 6px }
  & .bp-frame { padding: 4px 4px 6px }
  & .bp-cell:not(:only-child) { padding: 0 2px }
}
""".replace("&", ".bp.bp")


def to_html(diagram: Diagram) -> str:
    """The diagram as an HTML fragment of under 2 MB. A note says how much was left out, if any."""
    drawing = _Drawing(diagram)
    body = f'<div class="bp-flow" role="figure" aria-label="Diagram of {line(diagram.root.label)}">'
    body += f"{drawing.inside(drawing.root)}</div>"
    amounts = (len(drawing.stand_ins), "part"), (drawing.arrows_left_out, "arrow")
    if omitted := " and ".join(count(number, noun) for number, noun in amounts if number):
        body += f'<div class="bp-omitted">{omitted} left out. to_mermaid() has everything.</div>'
    return view(body, _STYLE)


def note_html(note: str) -> str:
    """A message to show in place of a diagram that cannot be drawn."""
    return view(f'<div class="bp-omitted">{line(note, 1_000)}</div>', _STYLE)


class _Drawing:
    """A diagram that is cut down to size and arranged in rows. `inside` gives a group's HTML."""

    def __init__(self, diagram: Diagram) -> None:
        self.stand_ins: dict[str, str] = {}  # for each node left out, the box shown in its place
        self.root = self._shortened(diagram.root, _MOST_BOXES, 0)
        self._paths: dict[str, list[Member]] = {}  # from the outermost frame down to each member
        self._find_paths(self.root, [])
        # An edge may cross frames. It is filed by source and target under the two siblings that
        # contain its ends, since those are what must be placed one above the other.
        self._links: dict[str, dict[str, list[Edge]]] = defaultdict(lambda: defaultdict(list))
        self._entered: set[str] = set()  # members that an arrow reaches from outside their group
        for edge in self._edges_shown(diagram.edges):
            starts, ends = self._paths[edge.source], self._paths[edge.target]
            depth = min(sum(a is b for a, b in zip(starts, ends, strict=False)), len(ends) - 1)
            self._links[starts[depth].id][ends[depth].id].append(edge)
            self._entered.update(member.id for member in ends[depth + 1 :])
        self._rows: dict[str, list[list[Member]]] = {}
        self._arrows: dict[str, tuple[Edge, list[Member]]] = {}  # by target, with their sources
        self._notes: list[tuple[Edge, Member]] = []  # each with the member that it names
        self._arrange(self.root)
        self.arrows_left_out = len(self._notes[_MOST_NOTES:])
        del self._notes[_MOST_NOTES:]
        self._names = self._distinct_names()

    def _shortened(self, group: Group, room: int, depth: int) -> Group:
        """A copy of the group with at most `room` boxes and frames.

        Too many members lose their middle. The last is kept, since branches usually join there.
        Inner groups share the spare room by size, and one that gets too little becomes one box.
        """
        members = group.members
        if len(members) > room:
            first = max(room // 8, 1)
            middle = Group(members[first].id, "", members[first:-1])
            more = self._collapsed(middle, f"… {len(middle.members):,} more")
            members = [*members[:first], more, members[-1]]
        spare, wanted = room - len(members), sum(map(_size, members))
        kept: list[Member] = []
        for member in members:
            if isinstance(member, Node):
                kept.append(member)
            elif depth < _DEEPEST and (
                (share := spare * _size(member) // max(wanted, 1)) >= min(_size(member), 3)
            ):
                kept.append(self._shortened(member, share, depth + 1))
            else:
                kept.append(self._collapsed(member, f"{member.label} …"))
        return Group(group.id, group.label, kept)

    def _collapsed(self, group: Group, label: str) -> Node:
        """One box that stands in for all the nodes of a group."""
        self.stand_ins.update((node.id, group.id) for node in group.nodes())
        return Node(group.id, label)

    def _edges_shown(self, edges: list[Edge]) -> list[Edge]:
        """The edges, with each end that was left out moved to the box that stands in for it."""
        shown = []
        for edge in edges:
            source, target = (self.stand_ins.get(end, end) for end in (edge.source, edge.target))
            if edge.source not in self.stand_ins and edge.target not in self.stand_ins:
                shown.append(edge)
            elif source != target:
                shown.append(Edge(source, target, dashed=edge.dashed))
        return list(dict.fromkeys(shown))

    def _find_paths(self, group: Group, above: list[Member]) -> None:
        for member in group.members:
            self._paths[member.id] = [*above, member]
            if isinstance(member, Group):
                self._find_paths(member, self._paths[member.id])

    def _in_rows(self, group: Group) -> list[list[Member]]:
        """Put each member in a row below all those that lead to it. Edges that loop are ignored."""
        sources: dict[str, set[str]] = {}

        def visit(id: str, path: set[str]) -> None:
            if id not in sources:
                sources[id] = set()
                for target in self._links[id]:
                    if target not in path:
                        visit(target, path | {target})
                        sources[target].add(id)

        reached = {target for member in group.members for target in self._links[member.id]}
        ids = [member.id for member in group.members]
        # Start where the group is entered, so that the edges that are ignored point upwards.
        for id in sorted(ids, key=lambda id: (id not in self._entered, id in reached)):
            visit(id, {id})
        order, rows = graphlib.TopologicalSorter(sources), []
        order.prepare()
        while ready := order.get_ready():
            rows.append([member for member in group.members if member.id in ready])
            order.done(*ready)
        return rows

    def _arrange(self, group: Group) -> None:
        """Put the members in rows, and make each edge between them an arrow, a note or both."""
        for member in group.members:
            if isinstance(member, Group):
                self._arrange(member)
        rows = self._rows[group.id] = self._in_rows(group)
        for row, below in zip(rows, [*rows[1:], []], strict=False):
            for source in row:
                for id, edges in self._links[source.id].items():
                    target = self._paths[id][-1]
                    for edge in edges:
                        enters = self._is_at(edge.target, target, 0)
                        drawn = target in below and self._add_arrow(edge, source, target)
                        # An arrow to or from a frame may not show which box inside it is meant.
                        if not (drawn and enters and self._is_at(edge.source, source, -1)):
                            named = target if enters else self._paths[edge.target][-1]
                            self._notes.append((edge, named))

    def _add_arrow(self, edge: Edge, source: Member, target: Member) -> bool:
        """Draw an edge as the arrow above `target`, and return whether that was possible.

        A member has only one arrow. Edges can share it if they have the same label and style.
        """
        first, sources = self._arrows.setdefault(target.id, (edge, []))
        alike = (first.label, first.dashed) == (edge.label, edge.dashed)
        if alike and source not in sources:
            sources.append(source)
        return alike

    def _is_at(self, id: str, member: Member, row: int) -> bool:
        """Whether node `id` is the member itself, or is alone in its first (0) or last (-1) row."""
        if isinstance(member, Node):
            return member.id == id
        rows = self._rows[member.id]
        return bool(rows) and len(rows[row]) == 1 and self._is_at(id, rows[row][0], row)

    def _distinct_names(self) -> dict[str, str]:
        """Each member's label, numbered if a note or an arrow refers to it and it is ambiguous."""
        names = {id: clip(path[-1].label, _LONGEST) for id, path in self._paths.items()}
        named = {member.id for _, member in self._notes}
        for rows in self._rows.values():
            for above, row in itertools.pairwise(rows):
                named.update(each.id for member in row for each in self._named_from(member, above))
        uses, numbers = Counter(names.values()), Counter[str]()
        for id, name in names.items():
            if id in named and uses[name] > 1:
                numbers[name] += 1
                names[id] = f"{clip(name, 60)} #{numbers[name]}"
        return names

    def _named_from(self, member: Member, above: list[Member]) -> list[Member]:
        """The sources that the arrow to a member must name: none, if it is the whole row above."""
        sources = self._arrows[member.id][1]
        return sources if len(sources) < len(above) else []

    def inside(self, group: Group) -> str:
        """The HTML of a group's rows, with a bar where branches fork or join."""
        rows, html = self._rows[group.id], ""
        for above, row, below in zip([[], *rows], rows, [*rows[1:], []], strict=False):
            fork = len(row) > 1 and above and not any(self._named_from(m, above) for m in row)
            join = len(row) > 1 and below and not any(self._named_from(m, row) for m in below)
            cells = "".join(self._cell(member, above) for member in row)
            html += '<div class="bp-stem"></div>' if fork else ""
            html += f'<div class="bp-level{" bp-fork" * bool(fork)}{" bp-join" * bool(join)}">'
            html += f"{cells}</div>"
        return html

    def _cell(self, member: Member, above: list[Member]) -> str:
        """The HTML of a member's box or frame, under the arrow that leads to it."""
        arrow = ""
        if above:
            edge = self._arrows[member.id][0]
            sources = ", ".join(self._names[each.id] for each in self._named_from(member, above))
            label = " ".join(filter(None, (edge.label, sources and f"(from {sources})")))
            label = label and f'<div class="bp-label">{line(label, _LONGEST)}</div>'
            arrow = f'<div class="bp-arrow{" bp-optional" * edge.dashed}">{label}</div>'
        name = f'<span class="bp-text">{line(self._names[member.id], _LONGEST)}</span>'
        if isinstance(member, Group):
            opened = len(self._paths[member.id]) == 1 or _size(member) <= _MOST_OPEN
            box = f'<details class="bp-frame"{" open" * opened}>'
            box += f'<summary class="bp-heading">{name}</summary>{self.inside(member)}</details>'
        else:
            own = (note for note in self._notes if note[0].source == member.id)
            notes = "".join(self._note(*note) for note in own)
            box = f'<div class="bp-box bp-{member.shape}">{name}{notes}</div>'
        return f'<div class="bp-cell">{arrow}{box}</div>'

    def _note(self, edge: Edge, target: Member) -> str:
        way = "↻" if edge.source == edge.target else f"→ {self._names[target.id]}"
        text = line(f"{clip(edge.label, 60)} {way}", _LONGEST)
        return f'<div class="bp-jump{" bp-optional" * edge.dashed}">{text}</div>'


def _size(member: Member) -> int:
    """How many boxes and frames are inside it."""
    return sum(1 + _size(each) for each in member.members) if isinstance(member, Group) else 0
