"""Several answers and a count (Wang et al., 2022, "Self-Consistency")."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import KW_ONLY
from typing import Any

from brain.authoring import (
    Child,
    ChildLike,
    ChildrenLike,
    Converted,
    DeclaredPattern,
    Part,
    PatternResult,
    Pen,
    StepLog,
    checks,
    declared,
    setting,
)
from brain.errors import ConfigError
from brain.patterns._children import present
from brain.patterns._debate import conclusion, countable
from brain.patterns._fallback import NOTHING_TO_TRY

Ballots = list[tuple[Any, PatternResult]]  # each voter's key or score, or None, with its result


def _one_or_a_list(given: Any) -> Child | list[Child]:
    return Child.each(given) if isinstance(given, list | tuple | Mapping) else Child(given)


@declared
class Vote(DeclaredPattern):
    """Ask several times, and return the commonest answer or the one with the best score.

    A tie goes to the earliest voter. One that fails, or whose answer has no key, has no vote, and
    the result is then ok only if over half of all the voters gave the winning answer.
    `metadata["votes"]` counts each key. Voters run in waves, each no larger than could settle the
    count, so none is asked once the winner is certain. Of two voters only the first is asked, since
    it wins a tie.

    With `score` all are asked, and `metadata["scores"]` lists theirs. The result is ok if over half
    of them answered, and did not make `score` raise.

    Args:
        voters: One child, which is asked `n` times, or a list.
        n: How often the one child is asked. By default 3.
        agree: The result is ok exactly if this many give one answer, whatever the others did. No
            more are asked once they have, or no longer can.
            `Fallback([Vote([a, b], agree=2), large])` is a cascade.
        key: `f(answer)` gives what is counted. If it gives None or raises, there is no vote. By
            default it reads the last `Answer:` line, or else the whole text, ignoring case.
        score: `f(answer)` gives a number, and the highest wins.
        max_workers: How many voters run at once. By default a whole wave.
        repeat_tools: Whether each voter makes its own tool calls, though another has made the same.

    >>> result = Vote([lambda task: "4", lambda task: "5", lambda task: "5"]).run("2 + 3?")
    >>> result.answer, result.metadata["votes"]
    ('5', {'4': 1, '5': 2})
    """

    voters: Converted[ChildLike | ChildrenLike, Child | list[Child]] = setting(_one_or_a_list)
    _: KW_ONLY
    n: int | None = setting(checks.optional_cap, default=None)
    agree: int | None = setting(checks.optional_cap, default=None)
    key: Callable[[Any], Hashable] | None = setting(checks.function, "answer", default=None)
    score: Callable[[Any], Any] | None = setting(checks.function, "answer", default=None)
    max_workers: int | None = setting(checks.optional_cap, default=None)
    repeat_tools: bool = False

    def settings_changed(self, names: Collection[str]) -> None:
        count = checks.at_least_one("Vote", "voter", self._distinct_voters())
        if count not in (1, n := self._most_votes()):
            raise ConfigError(f"n={n} repeats one child, but there are {count}. Leave n out.")
        if self.key is not None and self.score is not None:
            raise ConfigError("Vote counts by key= or ranks by score=. Give only one of them.")
        if self.agree and self.score is not None:
            raise ConfigError("agree= counts equal answers, and score= ranks them. Give only one.")
        if self.agree and self.agree > n:
            raise ConfigError(f"agree={self.agree} needs as many voters, but there are {n}.")

    def run(self, task: str | Any, **kwargs: Any) -> PatternResult:
        steps = StepLog("vote_steps", **kwargs)
        voters = self._distinct_voters()
        steps.as_tries(*voters, repeat_tools=self.repeat_tools)
        waiting = list(present(voters)) * (self._most_votes() // len(voters))
        if (total := len(waiting)) < (self.agree or 1):  # a `Changed` voter may be no step
            few = f"Vote: {self.agree} must agree, but this run has only {total} of the voters."
            return steps.failed(few if total else NOTHING_TO_TRY)
        ballots: Ballots = []
        problems: list[tuple[Exception, str]] = []  # what `key` or `score` raised, and on what
        while size := self._wave_size(ballots, total):
            wave, waiting = waiting[:size], waiting[size:]
            jobs = [(voter, task) for voter in wave]
            for result in steps.need_all(jobs, at_least=0, max_workers=self.max_workers):
                mark, error = self._mark(steps, result)
                ballots.append((mark, result))
                if error:
                    problems.append((error, result.answer))
        steps.choose(None)  # until one has won
        if problems and all(mark is None for mark, _ in ballots):
            error, answer = problems[0]
            why = f"Vote: {'score' if self.score else 'key'} raised {type(error).__name__}: {error}"
            return steps.failed(error, why, answer=answer)
        return self._decide(steps, ballots, total, len(problems))

    def draw_flow(self, pen: Pen) -> Part:
        n, distinct = self._most_votes(), self._distinct_voters()
        start = pen.start().saying(f"{n} times" if n > len(distinct) else "")
        voters = list(map(pen.child, distinct))
        rule = "best score" if self.score else f"{self.agree} agree" if self.agree else "majority"
        return pen.fan(start, voters, pen.node(rule))

    def _distinct_voters(self) -> list[Child]:
        return self.voters if isinstance(self.voters, list) else [self.voters]

    def _most_votes(self) -> int:
        return self.n or (len(self.voters) if isinstance(self.voters, list) else 3)

    def _wave_size(self, ballots: Ballots, total: int) -> int:
        """How many more to ask now: 0 once the outcome is certain."""
        left = total - len(ballots)
        if self.score:
            return left
        if not self.agree and (size := _next_wave(_count(ballots), left)):
            return size
        missing = self._needed(ballots, total) - max(_count(ballots).values(), default=0)
        return missing if 0 < missing <= left else 0

    def _needed(self, ballots: Ballots, total: int) -> int:
        """How many votes the winner must have. Only a majority is sure to outweigh lost votes."""
        is_any_lost = any(mark is None for mark, _ in ballots)
        return self.agree or (total // 2 + 1 if is_any_lost else 1)

    def _mark(self, steps: StepLog, result: PatternResult) -> tuple[Any, Exception | None]:
        """An answer's score or key, or why it has none."""
        if result.ok and self.score:
            read = functools.partial(checks.score, "score")
            return steps.try_call(self.score, result.answer, role="score", read=read)
        if result.ok and self.key:
            return steps.try_call(self.key, result.answer, role="key", read=countable)
        return (result.ok and conclusion(result.answer)) or None, None

    def _decide(self, steps: StepLog, ballots: Ballots, total: int, raised: int) -> PatternResult:
        valid = [(mark, result) for mark, result in ballots if mark is not None]
        failure = steps.worst(steps.results)
        cause = "" if failure is None else f" {steps.describe(failure)}"
        if not valid:
            why = f"Vote: no answer could be counted.{cause}"
            if failure is None:
                return steps.failed(why, answer=ballots[0][1].answer, votes={})
            return steps.failed(failure, why, votes={})
        if self.score:
            _, winner = max(valid, key=lambda ballot: ballot[0])
            scores = [score for score, _ in ballots]
            if 2 * (judged := sum(result.ok for _, result in ballots) - raised) > total:
                steps.choose(winner)
                return steps.finish(winner, scores=scores)
            why = f"Vote: only {judged} of {total} voters could be scored.{cause}"
            return steps.unfinished(winner, "done", why, scores=scores)
        votes, first = _count(valid), dict(reversed(valid))
        shown = {k if self.key else _as_written(k, first[k].answer): n for k, n in votes.items()}
        leader, lead = votes.most_common(1)[0]
        if self.agree and lead < self.agree:
            why = f"Vote: {self.agree} must agree, but no answer had more than {lead} of the votes."
            return steps.failed(why + cause, answer=first[leader].answer, votes=shown)
        if lead < self._needed(ballots, total):
            why = f"Vote: some voters gave no vote, and only {lead} of {total} agree.{cause}"
            return steps.unfinished(first[leader], "done", why, votes=shown)
        steps.choose(first[leader])
        return steps.finish(first[leader], votes=shown)


def _count(ballots: Ballots) -> Counter[Any]:
    return Counter(key for key, _ in ballots if key is not None)


def _next_wave(votes: Counter[Any], left: int) -> int:
    """The fewest more votes that could make the leader certain: 0 if it is, or none are left."""
    if not votes:
        return (left + 1) // 2
    counts = list(votes.values())  # in the order of their first votes, which breaks ties
    place = counts.index(lead := max(counts))
    to_match = max([0, *(n + 1 for n in counts[:place]), *counts[place + 1 :]])
    # Each vote for the leader is also one fewer that its rival can get.
    return max(0, math.ceil((to_match + left - lead) / 2))


def _as_written(key: str, answer: str) -> str:
    """The default key, in the case that its first voter wrote it in."""
    start = answer.lower().rfind(key)
    written = answer[start : start + len(key)]
    return written if written.lower() == key else key
