"""Random nestings of the combinators, for the property tests."""

import random

from brain.patterns import (
    HITL,
    BasePattern,
    Blackboard,
    Critique,
    Debate,
    Fallback,
    Guard,
    Loop,
    Map,
    Parallel,
    PatternChain,
    PatternResult,
    PatternRouter,
    Retry,
    Runner,
    Swarm,
    Vote,
    parallel_map,
)


class Twice(BasePattern):
    """A user's own combinator."""

    def __init__(self, child):
        self.child = child

    def run(self, task, **kwargs):
        results = parallel_map(self.child.run, [task, task + "'"])
        return PatternResult("+".join(result.raise_for_error().answer for result in results))


COMBINATORS = [
    lambda child: PatternChain([child(), child()]),
    lambda child: Parallel([child(), child(), child()]),
    lambda child: Parallel([child(), child()], child(), max_workers=1),
    lambda child: Loop([child()], max_iterations=2),
    lambda child: Debate([child(), child()], child(), rounds=1),
    lambda child: PatternRouter({"only": child()}, lambda task: "only"),
    lambda child: HITL(child(), reviewer=lambda question: "approve"),
    lambda child: Runner(child()),
    lambda child: Twice(child()),
    lambda child: Critique(child(), [child(), child()], max_rounds=1, best_effort=True),
    lambda child: Vote(child(), n=2),
    lambda child: Map(child(), lambda task: [task, task + "'"], child()),
    lambda child: Fallback([child()]),
    lambda child: Retry(child(), attempts=2, backoff=0),
    lambda child: Guard(child(), before=lambda task: True, after=lambda result: True),
    lambda child: Swarm([child(), lambda task: "unused"], start=child()),
    lambda child: Blackboard([child()], child(), max_rounds=1, best_effort=True),
]


def nesting(seed, leaf, depth=3):
    """The same tree for the same seed, and its leaves' names. `leaf(name)` makes each leaf."""
    rng, names = random.Random(seed), []

    def build(levels):
        if levels == 0 or (levels < depth and rng.random() < 0.25):
            names.append(f"leaf{len(names)}x")
            return leaf(names[-1])
        return rng.choice(COMBINATORS)(lambda: build(levels - 1))

    return build(depth), names
