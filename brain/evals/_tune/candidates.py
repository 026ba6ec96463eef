"""What can be picked, and how a vote or a cascade would do, given how its parts did."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import attrs

from brain.patterns import Fallback, Guard, PatternResult, Vote


class Outcome(NamedTuple):
    """One run on one case. Its cost is what it would be with no calls shared."""

    score: float
    ok: bool
    mark: Hashable  # what a vote would count, or None
    confidence: float
    usd: float  # NaN if the price is unknown
    tokens: float

    def plus_cost_of(self, other: Outcome) -> Outcome:
        score, ok, mark, confidence, usd, tokens = self
        return Outcome(score, ok, mark, confidence, usd + other.usd, tokens + other.tokens)


@attrs.frozen(eq=False)
class Variant:
    """The user's pattern with some settings changed."""

    label: str
    pattern: Any
    changes: dict[str, Any] = attrs.Factory(dict)
    swaps_model: bool = False


@attrs.frozen
class Ballot:
    """A vote of two or three variants, or of one that is asked `n` times."""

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
        """The third is asked only if the first two differ. A tie goes to the earliest."""
        if first.mark is not None and first.mark == second.mark:
            return first.plus_cost_of(second)
        third = third or _NO_ANSWER
        counted = [vote for vote in (first, second) if vote.mark is not None]
        winners = [vote for vote in counted if vote.mark == third.mark]
        if not self.agree:
            winners += counted + [third] * (third.mark is not None)
        usd, tokens = (
            first.usd + second.usd + third.usd,
            first.tokens + second.tokens + third.tokens,
        )
        return Outcome(*(winners[0] if winners else _NO_ANSWER)[:4], usd, tokens)


@attrs.frozen
class Cascade:
    """`last` answers where `first` fails, or is less sure than `confidence`."""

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
    """What it is worked out from. Nothing, if it has to be run."""
    if isinstance(candidate, Cascade):
        return candidate.first, candidate.last
    return candidate.voters if isinstance(candidate, Ballot) and not candidate.n else ()


def members_of(candidate: Candidate) -> list[Candidate]:
    """What must be run to know how it does."""
    return [each for part in parts_of(candidate) for each in members_of(part)] or [candidate]


@attrs.frozen(repr=False)
class _Sure:
    """A check that can be pickled, and prints as the lambda that does the same."""

    least: float

    def __call__(self, result: PatternResult) -> bool:
        return bool((result.metadata.get("confidence") or 0) >= self.least)

    def __repr__(self) -> str:
        return f"lambda result: (result.metadata.get('confidence') or 0) >= {self.least}"
