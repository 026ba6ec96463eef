"""The patterns that `tune` may pick, and how they are made from the user's.

A `Variant` has other settings, and must be run to know how it does. A `Ballot` or a `Cascade`
combines variants, and its outcome on a case can be predicted from theirs. So hundreds of
combinations are tried without another model call.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from brain._runtime.dispatch import Runnable
from brain._values.plain import clip
from brain._values.secrets import masked_setting
from brain.authoring._settings import dotted, parts, pattern_of, patterns_in, walk
from brain.authoring._showing import code_of
from brain.errors import ConfigError
from brain.models._choice import model_name
from brain.patterns import Fallback, Guard, PatternResult, Runner, Vote, replace, settings
from brain.patterns.compose import _Classifier


class Outcome(NamedTuple):
    """How a candidate did on one case. The cost includes replies that came from the cache."""

    score: float
    ok: bool
    choice: Hashable  # what a `Vote` would count the answer as, or None if it would not
    confidence: float
    usd: float  # NaN if the price is unknown
    tokens: float

    def plus_cost_of(self, other: Outcome) -> Outcome:
        return Outcome(*self[:4], self.usd + other.usd, self.tokens + other.tokens)


@attrs.frozen(eq=False)
class Variant:
    """The user's pattern with some settings changed."""

    label: str
    pattern: Any
    changes: dict[str, Any] = attrs.Factory(dict)  # the new values, by their paths
    swaps_model: bool = False


@attrs.frozen
class Ballot:
    """A `Vote` of two or three variants, or of one variant that is asked `n` times.

    With `agree`, it fails unless that many give the same answer.
    """

    voters: tuple[Variant, ...]
    key: Callable[[str], Hashable] | None
    agree: int | None = None
    n: int | None = None

    @property
    def label(self) -> str:
        names = f"{self.n} × " * bool(self.n) + ", ".join(voter.label for voter in self.voters)
        return f"{self.agree} agree of {names}" if self.agree else f"vote of {names}"

    @property
    def pattern(self) -> Any:
        voters = [voter.pattern for voter in self.voters]
        given: Any = {"n": self.n, "agree": self.agree, "key": self.key}
        return Vote(voters[0] if self.n else voters, **{k: v for k, v in given.items() if v})

    def outcome(self, first: Outcome, second: Outcome, third: Outcome | None = None) -> Outcome:
        """Predict the vote's outcome from its voters'.

        The third is asked only if the first two differ. A tie goes to the earliest.
        """
        if first.choice is not None and first.choice == second.choice:
            return first.plus_cost_of(second)
        third = third or _NO_ANSWER
        counted = [vote for vote in (first, second) if vote.choice is not None]
        winners = [vote for vote in counted if vote.choice == third.choice]
        if not self.agree:
            winners += counted + [third] * (third.choice is not None)
        paid = first.plus_cost_of(second).plus_cost_of(third)
        return Outcome(*(winners[0] if winners else _NO_ANSWER)[:4], paid.usd, paid.tokens)


@attrs.frozen
class Cascade:
    """A `Fallback`, in which `last` answers if `first` fails or is less sure than `confidence`."""

    first: Variant | Ballot
    last: Variant
    confidence: float = 0.0

    @property
    def label(self) -> str:
        sure = f" if {self.confidence:g} sure" if self.confidence else ""
        return f"{self.first.label}{sure}, else {self.last.label}"

    @property
    def pattern(self) -> Any:
        first = self.first.pattern
        if self.confidence:  # Fallback's own `accept` would judge the last one too
            first = Guard(first, after=_Sure(self.confidence))
        return Fallback([first, self.last.pattern])

    def outcome(self, first: Outcome, last: Outcome) -> Outcome:
        is_accepted = first.ok and first.confidence >= self.confidence
        return first if is_accepted else last.plus_cost_of(first)


Candidate = Variant | Ballot | Cascade
_NO_ANSWER = Outcome(0.0, False, None, 0.0, 0.0, 0.0)


def parts_of(candidate: Candidate) -> tuple[Candidate, ...]:
    """The candidates from whose outcomes this one's is predicted. Empty if it has to be run."""
    if isinstance(candidate, Cascade):
        return candidate.first, candidate.last
    return candidate.voters if isinstance(candidate, Ballot) and not candidate.n else ()


def parts_to_run(candidate: Candidate) -> list[Candidate]:
    """The candidates that must really be run to know how this one does."""
    return [each for part in parts_of(candidate) for each in parts_to_run(part)] or [candidate]


@attrs.frozen(repr=False)
class _Sure:
    """A check of confidence that can be pickled, and prints as the lambda that does the same."""

    least: float

    def __call__(self, result: PatternResult) -> bool:
        return bool((result.metadata.get("confidence") or 0) >= self.least)

    def __repr__(self) -> str:
        return f"lambda result: (result.metadata.get('confidence') or 0) >= {self.least}"


_CLASSIFIER_SETTINGS = ("model", "examples", "shots")
_MOST_MIXES = 24  # combinations of the values in `space=`, besides each value alone


class Tree:
    """The settings of the user's pattern and all below it, from which variants are made.

    A `classify()` is a function and not a pattern, so its own settings are added as `path.name`.
    """

    def __init__(self, given: Any) -> None:
        self.root: Any = given if isinstance(given, Runnable) else Runner(given)
        self.yours = Variant("yours", given)
        self.settings = settings(self.root)
        self._classifiers = {p: v for p, v in self.settings.items() if isinstance(v, _Classifier)}
        for path, classifier in self._classifiers.items():
            self.settings |= {f"{path}.{n}": getattr(classifier, n) for n in _CLASSIFIER_SETTINGS}

    def paths(self, name: str) -> list[str]:
        """The paths of all the settings that have this name."""
        return [path for path in self.settings if path.rpartition(".")[2] == name]

    def instructions(self) -> dict[str, str]:
        """The agents' instructions by their paths, except those that are functions."""
        found = {path: self.settings[path] for path in self.paths("instructions")}
        return {path: text for path, text in found.items() if isinstance(text, str)}

    def models(self) -> dict[str, Any]:
        """The models that the pattern names, under `model` or any other setting."""
        named = self.paths("model")
        return {
            path: value
            for path, value in self.settings.items()
            if (path in named and value is not None) or hasattr(value, "complete")
        }

    def places(self) -> dict[str, Any]:
        """Its values, each under a Python expression that finds it in a pattern called `yours`."""
        is_wrapped = self.root is not self.yours.pattern
        found = {}
        for path, value in settings(self.root).items():
            place = "yours" if is_wrapped else f"settings(yours)[{path!r}]"
            if path in self._classifiers:
                found[f"{place}.model"] = value.model
            elif value is not None:
                found[place] = value
        return found

    def variant(self, label: str, changes: dict[str, Any], swaps_model: bool = False) -> Variant:
        """A copy of the pattern with these settings changed."""
        direct: dict[str, Any] = {}
        for path, value in changes.items():
            owner, _, name = path.rpartition(".")
            if owner in self._classifiers and name in _CLASSIFIER_SETTINGS:
                old = direct.get(owner, self._classifiers[owner])
                direct[owner] = attrs.evolve(old, **{name: value})
            else:
                direct[path] = value
        # A subclass that has no `model` setting gets its model from a Runner around it.
        model = None if "model" in self.settings else direct.pop("model", None)
        pattern = replace(self.root, direct)
        pattern = pattern if model is None else Runner(pattern, model=model)
        return Variant(label, pattern, changes, swaps_model)

    def with_models(self, models: Sequence[Any]) -> Iterator[Variant]:
        """Each model for the whole tree, and for each agent in it."""
        own, agents, seen = self.models(), self._agents(), Counter[str]()
        for model in models:
            seen[name := model_name(model)] += 1
            name += f" #{seen[name]}" * (seen[name] > 1)
            whole = dict.fromkeys([*own, "model"], model)
            if not own or any(each != model for each in own.values()) or len(agents) > len(own):
                yield self.variant(name, whole, swaps_model=True)
            for path, agent in agents.items() if len(agents) > 1 else ():
                if self.settings[path] != model:
                    yield self.variant(f"{agent} on {name}", {path: model}, swaps_model=True)

    def with_settings(self, space: Mapping[str, Sequence[Any]], seed: int) -> Iterator[Variant]:
        """Each value alone, then all combinations of them, or a sample if there are many."""
        choices = [range(len(values)) for values in space.values()]
        mixes = list(itertools.islice(itertools.product(*choices), _MOST_MIXES + 1))
        if len(mixes) > _MOST_MIXES:
            choose = random.Random(seed).choice
            mixes = [tuple(map(choose, choices)) for _ in range(_MOST_MIXES)]
        places = [[(path, at)] for path, values in space.items() for at in range(len(values))]
        places += [list(zip(space, mix, strict=True)) for mix in mixes]
        seen = {""}
        for place in places:
            changes = {path: space[path][at] for path, at in place}
            changes = {p: v for p, v in changes.items() if not _is_equal(self.settings, p, v)}
            name = str([each for each in place if each[0] in changes] or "")
            if name not in seen:
                seen.add(name)
                label = ", ".join(
                    f"{p}={clip(code_of(masked_setting(p, v)), 30)}" for p, v in changes.items()
                )
                yield self.variant(label, changes)

    def with_shots(self, shots: Sequence[int], examples: list[Any]) -> list[Variant]:
        """Each number of examples, for each agent that can show them.

        A `classify()` refuses examples whose answers are not among its labels.
        """
        found, paths = [], self.paths("shots")
        refusal = ConfigError("shots= needs an Agent or a classify(), and this pattern has none.")
        for path in paths:
            owner = path.removesuffix("shots")
            where = f" in {owner[:-1]}" * (len(paths) > 1)
            for number in shots:
                changes = {path: number} | ({f"{owner}examples": examples} if number else {})
                try:
                    if number or self.settings.get(f"{owner}examples"):
                        found.append(self.variant(f"{number} shots{where}", changes))
                except ConfigError as error:
                    refusal = ConfigError(f"The cases cannot serve as examples. {error}")
        if any(shots) and not any(len(each.changes) > 1 for each in found):
            raise refusal
        return found

    def with_smaller_votes(self) -> Iterator[Variant]:
        """For each `Vote` of one voter: fewer samples, or stopping once enough agree."""
        for path, value in walk(self.root):
            if isinstance(vote := pattern_of(value), Vote) and len(vote._distinct_voters()) == 1:
                most = vote._most_votes()
                changes = [("n", n) for n in range(vote.agree or 1, most, 2)]
                if not vote.score:  # the first answer to get this many votes wins
                    changes += [("agree", n) for n in range(2, vote.agree or (most + 1) // 2)]
                for name, n in changes:
                    where = dotted((*path, name))
                    yield self.variant(f"{where}={n}", {where: n})

    def merged(self, first: Variant, second: Variant) -> Variant | None:
        """A variant with the changes of both. None if they overlap or do not go together."""
        if first.changes.keys() & second.changes.keys():
            return None
        label, swaps = f"{first.label} + {second.label}", first.swaps_model or second.swaps_model
        try:
            return self.variant(label, first.changes | second.changes, swaps)
        except ConfigError:
            return None

    def _agents(self) -> dict[str, str]:
        """The name of each part that calls a model itself, by the path of its model."""
        found = {f"{path}.model": path for path in self._classifiers}
        for path, value in walk(self.root):
            own = parts(each) if (each := pattern_of(value)) else {}
            if "instructions" in own or (own and len(patterns_in(each)) == 1):
                found[dotted((*path, "model"))] = own.get("name") or dotted(path) or "the root"
        return {path: name for path, name in found.items() if path in self.settings}


def _is_equal(current: Mapping[str, Any], path: str, value: Any) -> bool:
    return path in current and type(current[path]) is type(value) and current[path] == value
