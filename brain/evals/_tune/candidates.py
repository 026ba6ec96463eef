"""The patterns that `tune` may pick, and how they are made from the user's.

A `Variant` has other settings, and must be run to know how it does. A `Combination` is a vote
or a cascade of variants, and its outcome on a case can be predicted from theirs. So thousands of
them are tried without another model call.
"""

from __future__ import annotations

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from brain._runtime.dispatch import Runnable
from brain._values.plain import clip
from brain._values.secrets import masked_setting
from brain.authoring import Child
from brain.authoring._settings import dotted, parts, pattern_of, patterns_in, walk
from brain.authoring._showing import code_of
from brain.errors import ConfigError
from brain.memory import Conversation
from brain.models._choice import model_name
from brain.patterns import (
    HITL,
    Chat,
    Fallback,
    Guard,
    PatternResult,
    Runner,
    Vote,
    replace,
    settings,
)
from brain.patterns.compose import _Classifier

_LONGEST_NAME = 50


class Outcome(NamedTuple):
    """How a candidate did on one case. The cost includes replies that came from the cache."""

    score: float  # -inf if the run failed, NaN if the scorer did, and inf if yours had an outage
    ok: bool
    choice: Hashable  # what a `Vote` would count the answer as, or None if it would not
    confidence: float
    usd: float  # NaN if the price is unknown
    tokens: float
    model_calls: int


NO_ANSWER = Outcome(-math.inf, False, None, 0.0, 0.0, 0.0, 0)


@attrs.frozen(eq=False)
class Variant:
    """The user's pattern with some settings changed."""

    label: str
    pattern: Any
    changes: dict[str, Any] = attrs.Factory(dict)  # the new values, by their paths
    swaps_model: bool = False


@attrs.frozen
class Combination:
    """A vote of three variants, or with `agree` a cascade, in which yours answers if too few agree.

    Attributes:
        agree: 1 for a cascade of one voter, which hands on if it fails or is not sure enough.
        n: How often the one voter is asked. That cannot be predicted, so it must be run.
        confidence: With one voter that is asked once, how sure it must be.
    """

    voters: tuple[Variant, ...]
    agree: int | None = None
    n: int | None = None
    confidence: float = 0.0

    @property
    def label(self) -> str:
        voters = ", ".join(voter.label for voter in self.voters)
        return self.described(f"{self.n} × {voters}" if self.n else voters)

    def described(self, voters: str) -> str:
        if self.agree == 1:
            return voters + f" if {self.confidence:g} sure" * bool(self.confidence) + ", else yours"
        return f"{self.agree} agree of {voters}, else yours" if self.agree else f"vote of {voters}"

    def predict(self, yours: Outcome, *votes: Outcome) -> tuple[Outcome, tuple[Outcome, ...]]:
        """Whose answer it gives on one case, and all that it asks for that."""
        first, second, third = (*votes, NO_ANSWER, NO_ANSWER)[:3]
        if self.agree == 1:
            if first.ok and first.confidence >= self.confidence:
                return first, votes
        elif first.choice is not None and first.choice == second.choice:
            if self.agree != 3 or first.choice == third.choice:
                return first, votes[: self.agree or 2]
        elif self.agree != 3 and third.choice in {first.choice, second.choice} - {None}:
            return third, votes
        elif not self.agree:  # a tie goes to the first, unless a vote was lost
            return NO_ANSWER if any(each.choice is None for each in votes) else first, votes
        return yours, (*votes, yours)


Candidate = Variant | Combination


def voters_of(candidate: Candidate) -> tuple[Variant, ...]:
    return candidate.voters if isinstance(candidate, Combination) else (candidate,)


def was_handed_on(candidate: Candidate, result: PatternResult) -> bool:
    """Whether it is a cascade, and this answer came from the user's pattern at its end."""
    is_cascade = isinstance(candidate, Combination) and bool(candidate.agree)
    return is_cascade and result.ok and len(result.metadata.get("fallback_steps", ())) == 2


def short_names(candidates: Iterable[Candidate]) -> dict[Candidate, str]:
    """Each one's label, with a long list of voters as their number. A repeat gets a number too."""
    names, seen = {}, Counter[str]()
    for each in dict.fromkeys(candidates):
        name = each.label
        if len(name) > _LONGEST_NAME and isinstance(each, Combination) and each.agree != 1:
            name = each.described(f"{each.n or len(each.voters)} voters")
        seen[name := clip(name, _LONGEST_NAME)] += 1
        names[each] = name + f" #{seen[name]}" * (seen[name] > 1)
    return names


def unwrapped(pattern: Any) -> tuple[Any, str]:
    """What is inside any outer `Runner` and `Chat`, and the prefix of its paths.

    Combinations are made of that, so that a run keeps one store, budget and conversation.
    """
    prefix = ""
    while isinstance(pattern, Runner | Chat) and "pattern" in parts(pattern):
        pattern, prefix = Child(pattern.pattern).target, f"{prefix}pattern."
    return pattern, prefix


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

    Attributes:
        inner: The pattern without any outer `Runner` and `Chat`.
        can_combine: Whether several copies of that can answer one task. They cannot if each would
            write a conversation's turn, keep the run in a store, or ask a reviewer.
        default_model: The option `model=`, which a candidate must bring along.
    """

    def __init__(self, given: Any, default_model: Any = None) -> None:
        self.default_model = default_model
        self.root: Any = given if isinstance(given, Runnable) else Runner(given)
        self.yours = Variant("yours", given)
        self.settings = settings(self.root)
        self.inner, self._prefix = unwrapped(given)
        held = [*self.settings.values(), *patterns_in(self.inner)]
        self.can_combine = not any(
            isinstance(each, Conversation | Chat | HITL)
            or (isinstance(each, Runner) and each.store)
            for each in held
        )
        self._has_guard = any(isinstance(each, Guard) for each in held)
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

    def member(self, variant: Variant) -> Any:
        """The variant as a member of a combination."""
        inner, model = unwrapped(variant.pattern)[0], variant.changes.get("model")
        is_set = model is None or getattr(inner, "model", None) is model
        return inner if is_set else Runner(inner, model=model)

    def pattern(self, candidate: Candidate, key: Any, members: Any = None) -> Any:
        """Build a candidate. `key` is for a vote, and `members` are its voters, if built."""
        if isinstance(candidate, Variant):
            built = candidate.pattern
        else:
            built = self._combined(candidate, key, members or [*map(self.member, candidate.voters)])
        has_model = getattr(built, "model", None) is not None
        if candidate is self.yours or has_model or self.default_model is None:
            return built
        if isinstance(built, Runner) and "model" in parts(built):
            return replace(built, {"model": self.default_model})
        return Runner(built, model=self.default_model)

    def _combined(self, candidate: Combination, key: Any, voters: list[Any]) -> Any:
        given: Any = {"n": candidate.n, "agree": candidate.agree, "key": key}
        built: Any = voters[0]
        if candidate.agree != 1:
            built = Vote(built if candidate.n else voters, **{k: v for k, v in given.items() if v})
        elif candidate.confidence:  # on the outer Fallback, `accept` would judge yours too
            built = Fallback([built], accept=_Sure(candidate.confidence))
        built = Fallback([built, self.inner]) if candidate.agree else built
        return replace(self.root, {self._prefix[:-1]: built}) if self._prefix else built

    def learn_from(self, yours: PatternResult) -> None:
        """Make no combinations if this run shows a chat in which a step changes the message.

        Behind such a step, or inside a check of its own, one member does not see another's answers.
        """
        for span in yours.trace.walk():
            if any(self._has_guard or "source" not in d for d in span._notes.delivered.values()):
                self.can_combine = False

    def with_models(self, models: Sequence[Any]) -> Iterator[Variant]:
        """Each model for the whole tree, and for each agent in it."""
        own, agents, names = self.models(), self._agents(), [*map(_short_name, models)]
        for n, (model, name) in enumerate(zip(models, names, strict=True), 1):
            name += f" #{names[:n].count(name)}" * (name in names[: n - 1])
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
            changes = differing(self.settings, {path: space[path][at] for path, at in place})
            name = str([each for each in place if each[0] in changes] or "")
            if name not in seen:
                seen.add(name)
                shown = {p: clip(code_of(masked_setting(p, v)), 30) for p, v in changes.items()}
                label = ", ".join(f"{path}={text}" for path, text in shown.items())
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

    def merged(self, given: Sequence[Variant]) -> Variant | None:
        """A variant with all their changes. None if those overlap or do not go together."""
        changes = {path: value for each in given for path, value in each.changes.items()}
        if len(changes) < sum(len(each.changes) for each in given):
            return None
        label = " + ".join(each.label for each in given)
        try:
            return self.variant(label, changes, any(each.swaps_model for each in given))
        except ConfigError:
            return None

    def _agents(self) -> dict[str, str]:
        """The name of each part that calls a model itself, by the path of its model."""
        found = {f"{path}.model": path for path in self._classifiers}
        for path, value in walk(self.root):
            own = parts(each) if (each := pattern_of(value)) else {}
            is_leaf = own and len(patterns_in(each)) == 1
            classifies = any(other.startswith(dotted((*path, ""))) for other in self._classifiers)
            if "instructions" in own or (is_leaf and not classifies):
                found[dotted((*path, "model"))] = own.get("name") or dotted(path) or "the root"
        return {path: name for path, name in found.items() if path in self.settings}


def _short_name(model: Any) -> str:
    """A model's name without its provider, its maker or its date."""
    name = model.split(":", 1)[-1] if isinstance(model, str) else model_name(model)
    return re.sub(r"^[\w./-]*/|-20\d\d-?\d\d-?\d\d$", "", name) or name


def differing(current: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the given settings that are not what they are now."""
    pairs = ((path, new, current.get(path, ...)) for path, new in given.items())
    return {p: a for p, a, b in pairs if not (a is b or (type(a) is type(b) and a == b))}
