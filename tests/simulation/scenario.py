"""All that one seed stands for."""

import random

import attrs

from tests.simulation import combinators, leaves  # noqa: F401  they fill `KINDS`
from tests.simulation.interrupts import INTERRUPTS
from tests.simulation.oracle import Oracle
from tests.simulation.trees import Grower, Node

MOST_NODES = 24


@attrs.frozen
class Scenario:
    """A tree, and what befalls its run.

    Attributes:
        interrupts: Each has its name, and its point as a share of the run.
        stored: Whether the run has a store.
        rebuilds: Each resume is on new objects, as in another process.
        one_by_one: The person answers one question at a time.
        picture: The task has an attachment.
        shares_cache: Any cache has the replies of the calm run.
        outage: The models are down until the run has failed. It is then tried again.
        retry_failed: Each resume after an interrupt asks for that.
        queued: The run is begun by `start`, so that a long sleep pauses it.
        fork: Where the finished run is forked, as a share of its steps.
    """

    seed: int
    tree: Node = attrs.field(repr=False)
    interrupts: tuple[tuple[str, float], ...]
    stored: bool
    rebuilds: bool
    one_by_one: bool
    picture: bool
    shares_cache: bool
    outage: bool
    retry_failed: bool
    fork: float | None
    queued: bool


def scenario_for(seed):
    rng, tree = random.Random(seed), None
    # Where a call borrows, a later one may have its effect anew, and both then stand.
    while tree is None or len(list(tree.walk())) > MOST_NODES or Oracle(tree).may_borrow:
        grower = Grower(rng, rng.choice([1, 2, 2, 3, 3]))
        tree = grower.maybe_saga(grower.any())
    stored = grower.chance(0.88)
    usable = {n: each.weight for n, each in INTERRUPTS.items() if stored or not each.needs_store}
    names = rng.choices(list(usable), list(usable.values()), k=rng.choice([1, 1, 2, 3]))
    return Scenario(
        seed,
        tree,
        tuple((name, round(rng.random() / len(names), 3)) for name in names),
        stored,
        rebuilds=grower.chance(0.6),
        one_by_one=grower.chance(0.3),
        picture=grower.chance(0.2),
        shares_cache=grower.chance(0.5),
        # A try that fails early would get past a rejection that ends the calm run.
        outage=grower.chance(0.12) and not tree.has("rejected_tool"),
        # To try a scripted failure again would change the run's course.
        retry_failed=grower.chance(0.5) and not Oracle(tree).has_failures,
        fork=round(rng.random(), 3) if stored and grower.chance(0.2) else None,
        queued=grower.chance(0.4),
    )
