"""What a tree must do, worked out from the rules in the manual, without running it.

An effect has a slot: its node's name, and its place. The place counts the rounds of a loop, the
parts of a map, and the tries of a pattern with `repeat_tools`. Other tries share their slots. So
the rule is that a call has its effect only if none stands in its slot.

Each function below is the `expect` of some kinds of node. It gives an `Outcome`.
"""

from collections import Counter

import attrs

from tests.simulation.trees import KINDS

OK, FAILED, REJECTED = "ok", "failed", "rejected"  # from best to worst
STANDS, GONE, EITHER = "stands", "gone", "either"  # the last depends on the timing of threads


@attrs.frozen
class Outcome:
    """How a node ends, and its slots.

    Attributes:
        reached: Those that it may come to.
        sure: Those that it comes to whatever the timing.
        kept: Those that it does not abandon.
        in_sagas: Those that a finished Saga in it has kept.
    """

    end: str = OK
    reached: frozenset = frozenset()
    sure: frozenset = frozenset()
    kept: frozenset = frozenset()
    in_sagas: frozenset = frozenset()

    def __add__(self, other):
        end = max(self.end, other.end, key=[OK, FAILED, REJECTED].index)
        names = "reached", "sure", "kept", "in_sagas"
        return Outcome(end, *(getattr(self, name) | getattr(other, name) for name in names))


class Oracle:
    """All that is expected of one tree.

    Attributes:
        slots: The state of each, with the newest effect last.
        history: `("made", name)` and `("undone", name)`, in order.
        unordered: The names whose order among others depends on timing.
        loose: The names whose own history may vary, though its end may not.
        in_use: The slots of the earlier tries that were ok, in the patterns still in progress.
            No Saga in a later try undoes those.
        has_failures: Whether any node fails, if only in one try.
        may_borrow: Whether a call whose slot was undone comes before an equal one whose slot
            stands. The library gives it that effect, which slots cannot describe.
    """

    def __init__(self, tree):
        self.slots, self.history, self.turns = {}, [], Counter()
        self.undoable, self.unordered, self.loose = set(), set(), set()
        self.in_use, self.has_failures = frozenset(), False
        self.may_borrow = False
        self.end = self.run(tree, ()).end

    def run(self, node, place):
        outcome = KINDS[node.kind].expect(self, node, place)
        self.has_failures |= outcome.end != OK
        return outcome

    def count(self, *states):
        """For each name, how many of its slots end in one of these states."""
        return Counter(name for (name, _), state in self.slots.items() if state in states)


def passes(oracle, node, place):
    return Outcome()


def fails(oracle, node, place):
    return Outcome(FAILED)


def is_rejected(oracle, node, place):
    return Outcome(REJECTED)


def fails_every_other_time(oracle, node, place):
    oracle.turns[node.name] += 1
    return Outcome(FAILED if oracle.turns[node.name] % 2 else OK)


def has_effect(oracle, node, place):
    slot = node.name, place
    if oracle.slots.get(slot) != STANDS:
        if oracle.slots.pop(slot, None):
            oracle.may_borrow |= any(
                name == node.name and state != GONE and (other > place or name in oracle.unordered)
                for (name, other), state in oracle.slots.items()
            )
        oracle.slots[slot] = STANDS
        oracle.history.append(("made", node.name))
    if "undo" in node.options:
        oracle.undoable.add(node.name)
    return Outcome(OK, *[frozenset([slot])] * 3)


def _until_failure(outcomes):
    total = Outcome()
    for outcome in outcomes:
        if (total := total + outcome).end != OK:
            break
    return total


def in_order(oracle, node, place):
    return _until_failure(oracle.run(child, place) for child in node.children)


def two_rounds(oracle, node, place):
    return _until_failure(in_order(oracle, node, (*place, n)) for n in range(2))


def survives_failure(oracle, node, place):
    outcome = in_order(oracle, node, place)
    return attrs.evolve(outcome, end=OK) if outcome.end == FAILED else outcome


def _together(oracle, outcomes):
    total = sum(outcomes, Outcome())
    oracle.unordered |= {name for name, _ in total.reached}
    return total


def side_by_side(oracle, node, place):
    return _together(oracle, [oracle.run(child, place) for child in node.children])


def two_parts(oracle, node, place):
    total = _together(oracle, [in_order(oracle, node, (*place, n)) for n in range(2)])
    oracle.loose |= {name for name, _ in total.reached}  # equal calls, in either order
    return total


def _try(oracle, node, place, index):
    child = node.children[index % len(node.children)]
    return oracle.run(child, (*place, index) if "repeat_tools" in node.options else place)


def revised(oracle, node, place):
    """Two rounds, both of which stand."""
    total, outer = _try(oracle, node, place, 0), oracle.in_use
    if total.end == OK:
        oracle.in_use |= total.kept
        total += _try(oracle, node, place, 1)
    oracle.in_use = outer
    return total


def tried_in_order(oracle, node, place):
    """Only the last try can be accepted. One child is tried twice."""
    before, outer, tries = dict(oracle.slots), oracle.in_use, []
    while len(tries) < max(2, len(node.children)) and sum(tries, Outcome()).end != REJECTED:
        tries.append(last := _try(oracle, node, place, len(tries)))
        oracle.in_use |= last.kept if last.end == OK else frozenset()
    oracle.in_use = outer
    return _choose(oracle, before, tries, len(tries) - 1 if last.end == OK else None)


def _choose(oracle, before, tries, won):
    """Only the try at `won` counts, if any does. The Sagas in a try that has lost are undone.

    A try that failed has lost only if another has won.
    """
    total, lost = sum(tries, Outcome()), Outcome()
    end = REJECTED if total.end == REJECTED else FAILED if won is None else OK
    kept = tries[won].kept if end == OK else frozenset()
    for each in tries:
        sagas = each.in_sagas if OK in (end, each.end) else frozenset()
        lost += Outcome(OK, sagas, each.sure & sagas)
        # A Saga that was cut short may never have come to what another try left.
        before = before | dict.fromkeys(each.reached - sagas, EITHER)
    _undo(oracle, before, lost, kept)
    # Equal calls that run side by side reuse effects in any order. So one that a lost Saga made may
    # go to a call that the winner abandons, and is then undone.
    shared = {name for name, _ in lost.reached & kept} & oracle.unordered & oracle.undoable
    for slot in total.reached - kept:
        if slot[0] in shared and oracle.slots.get(slot) == STANDS:
            oracle.slots[slot] = EITHER
    in_sagas = tries[won].in_sagas if end == OK else total.in_sagas - lost.reached
    return attrs.evolve(total, end=end, kept=kept, in_sagas=in_sagas)


def _tried_side_by_side(oracle, node, place):
    """Each try's outcome, and the slots as it alone would leave them. One child is tried twice."""
    before, ends, tries = oracle.slots, [], []
    for index in range(max(2, len(node.children))):
        oracle.slots = dict(before)
        tries.append(_try(oracle, node, place, index))
        ends.append(oracle.slots)
    oracle.slots = before
    return tries, ends


def _merge(oracle, tries, ends, won):
    """Where parallel tries leave a slot differently, timing decides, unless the winner needs it."""
    before = dict(oracle.slots)
    kept = () if won is None else tries[won].kept
    for slot in _together(oracle, tries).reached:
        states = {left[slot] for left, t in zip(ends, tries, strict=True) if slot in t.reached}
        is_safe = slot[0] not in oracle.undoable or (slot in kept and ends[won][slot] == STANDS)
        if is_safe and STANDS in states:
            states = {STANDS}
        oracle.slots[slot] = states.pop() if len(states) == 1 else EITHER
        oracle.loose.add(slot[0])
    return _choose(oracle, before, tries, won)


def raced(oracle, node, place):
    """Only one child can be accepted. If it is, the others may have got anywhere."""
    (tries, ends), won = _tried_side_by_side(oracle, node, place), winner_of(node)
    if tries[won].end != OK:
        return _merge(oracle, tries, ends, None)
    for lost in set(range(len(tries))) - {won}:
        ends[lost] = dict.fromkeys(tries[lost].reached, EITHER)
        tries[lost] = attrs.evolve(tries[lost], sure=frozenset())
    return _merge(oracle, tries, ends, won)


def voted(oracle, node, place):
    """If most voters are ok, the favourite wins, or else the first that is ok."""
    tries, ends = _tried_side_by_side(oracle, node, place)
    good = [index for index, each in enumerate(tries) if each.end == OK]
    won = min(good, key=lambda index: index != winner_of(node), default=None)
    return _merge(oracle, tries, ends, won if 2 * len(good) > len(tries) else None)


def winner_of(node):
    return len(node.children) - 1 if "last_wins" in node.options else 0


def undoes(oracle, node, place):
    """A Saga undoes what was abandoned, which after a failure is everything."""
    before = dict(oracle.slots)
    outcome = in_order(oracle, node, place)
    kept = outcome.kept if outcome.end == OK else frozenset()
    _undo(oracle, before, outcome, kept)
    return attrs.evolve(outcome, kept=kept, in_sagas=kept)


def _undo(oracle, before, work, kept):
    """Take back the effects of `work`, newest first. `before` has the slots as it found them."""
    abandoned = work.reached - kept - oracle.in_use
    for slot, state in reversed(oracle.slots.items()):
        if slot in abandoned and slot[0] in oracle.undoable and state != GONE:
            is_certain = slot in work.sure or before.get(slot, GONE) == GONE
            oracle.slots[slot] = GONE if is_certain else EITHER
            oracle.history.append(("undone", slot[0]))
