"""A tree as plain data, how a random one grows, and how it is built into patterns.

`KINDS` has a row for each kind of node. `leaves.py` and `combinators.py` fill it.
"""

import itertools
from collections.abc import Callable

import attrs

from brain.patterns import Child

KINDS = {}


@attrs.frozen
class Kind:
    """One kind of node.

    Attributes:
        build: `f(site)` makes its pattern.
        expect: `f(oracle, node, place)` says what it must do. See `oracle.py`.
        weight: How often it is picked. With 0, only another kind's `grow` makes it.
        grow: `f(grower)` gives a node of this kind, with all below it.
        options: For each of its options, the chance that a node has it.
    """

    build: Callable
    expect: Callable
    weight: float
    grow: Callable
    options: dict
    is_leaf: bool


def kind(expect, weight, children=0, grow=None, **options):
    """Add the decorated builder to `KINDS`, under its name."""

    def add(build):
        def plain(grower):
            return grower.node(build.__name__, *(grower.any() for _ in range(children)))

        is_leaf = not children and not grow
        KINDS[build.__name__] = Kind(build, expect, weight, grow or plain, options, is_leaf)
        return build

    return add


@attrs.frozen
class Node:
    """Its name is its pattern's too. A node that is in several tries makes equal calls in each."""

    kind: str
    name: str
    options: tuple[str, ...]
    children: tuple["Node", ...]

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def has(self, *kinds):
        return any(node.kind in kinds for node in self.walk())

    def __str__(self):
        below = (f"\n  {line}" for child in self.children for line in str(child).splitlines())
        return " ".join([self.name, self.kind, *self.options]) + "".join(below)


@attrs.frozen
class Grower:
    """Makes the nodes of one random tree, with at most `levels` more levels of combinators."""

    rng: object
    levels: int
    barred: tuple[str, ...] = ()
    numbers: object = attrs.Factory(lambda: itertools.count(1))

    def any(self, without=()):
        """A random subtree, with none of the kinds in `without`."""
        below = attrs.evolve(self, levels=self.levels - 1, barred=(*self.barred, *without))
        is_leaf = self.levels <= 0 or self.chance(0.9 - 0.3 * self.levels)
        kinds = [k for n, k in KINDS.items() if k.is_leaf == is_leaf and n not in below.barred]
        return self.rng.choices(kinds, [each.weight for each in kinds])[0].grow(below)

    def node(self, kind, *children, **fixed):
        chances = KINDS[kind].options | fixed
        options = tuple(name for name, chance in chances.items() if self.chance(chance))
        return Node(kind, f"n{next(self.numbers)}", options, children)

    def chain(self, *children):
        return children[0] if len(children) == 1 else self.node("chain", *children)

    def maybe_saga(self, child, chance=0.35):
        return self.node("saga", child) if self.chance(chance) else child

    def chance(self, share):
        return self.rng.random() < share


@attrs.frozen
class Site:
    """Where a node is built. Copies that run side by side have different lanes.

    A lane that has `LOSER` in it may be cut short at any point.
    """

    trial: object
    node: Node
    lane: str = ""
    tools: dict = attrs.Factory(dict)  # by name, since all copies of a node have one tool

    LOSER = "_loser"

    @property
    def name(self):
        return self.node.name

    @property
    def key(self):
        """A name that no other copy of this node has."""
        return self.name + self.lane

    def has(self, option):
        return option in self.node.options

    def flags(self, *options):
        """Those of these options that it has, as keywords."""
        return {option: True for option in options if self.has(option)}

    def build(self):
        return Child((self.name, KINDS[self.node.kind].build(self)))

    def child(self, index=0, lane=""):
        return attrs.evolve(self, node=self.node.children[index], lane=self.lane + lane).build()

    def children(self):
        """Each in a lane of its own."""
        return [self.child(index, f"_{index}") for index in range(len(self.node.children))]
