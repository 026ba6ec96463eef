"""A diagram cut down to a size that can be read."""

from __future__ import annotations

from collections import deque

import attrs

from brain._views.diagram import Diagram, Edge, Group, Node


def abridged(diagram: Diagram, most: int) -> tuple[Diagram, int, int]:
    """About `most` boxes of it, the outer ones first, and how many boxes and arrows that omits."""
    root = Group(diagram.root.id, diagram.root.label)
    stand_ins: dict[str, str] = {}
    queue, room = deque([(diagram.root, root)]), most
    while queue:
        group, copy = queue.popleft()
        members, share = group.members, max(room - len(queue), 0)
        # The last member is where a pattern's arrows come together, so it stays.
        middle = members[max(share // 8, 1) : -1] if len(members) > max(share, 3) else []
        omitted = {member.id for member in middle}
        room -= len(members) - len(middle)
        for member in members:
            if member.id in omitted:
                if member is middle[0]:
                    copy.members.append(Node(member.id, f"… {len(middle):,} more"))
                stand_ins |= dict.fromkeys(_nodes(member), middle[0].id)
            elif isinstance(member, Node):
                copy.members.append(member)
            elif room - 3 * len(queue) > 0:
                copy.members.append(inner := Group(member.id, member.label))
                queue.append((member, inner))
            else:
                copy.members.append(Node(member.id, f"{member.label} …"))
                stand_ins |= dict.fromkeys(_nodes(member), member.id)
    edges: dict[object, Edge] = {}
    for edge in diagram.edges:
        source, target = (stand_ins.get(end, end) for end in (edge.source, edge.target))
        if (source, target) == (edge.source, edge.target) and source not in stand_ins:
            edges[edge] = edge
        elif source != target:
            merged = attrs.evolve(edge, source=source, target=target)
            edges[source, target] = (
                attrs.evolve(merged, label="") if (source, target) in edges else merged
            )
    kept = list(edges.values())[: 3 * most]
    return Diagram(root, kept), len(stand_ins), len(edges) - len(kept)


def _nodes(member: Node | Group) -> list[str]:
    return [node.id for node in member.nodes()] if isinstance(member, Group) else [member.id]
