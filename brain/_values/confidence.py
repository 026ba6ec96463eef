"""How sure a model was of its answer, from the probabilities of its tokens."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

# A JSON string, with its colon if it is a key, or else a number, true, false or null.
_JSON_PART = r'"(?:[^"\\]|\\.)*"(?P<key>\s*:)?|[-\w][\w.+-]*'


class Logprob(NamedTuple):
    """A token that a model wrote, and the natural logarithm of its probability."""

    token: str
    logprob: float


def confidence_in(answer: str, logprobs: Sequence[Logprob]) -> float | None:
    """The probability of the answer's first token. In JSON, that of the least sure value's first.

    Later tokens mostly follow from the first. Keys and punctuation are left out because a schema
    forces them, and a server reports how likely they were without it.
    """
    written, answer = "".join(token for token, _ in logprobs), answer.strip()
    if not answer or not written.strip():
        return None
    start = written.rfind(answer)  # reasoning may come before it
    if start < 0:
        start = len(written) - len(written.rpartition("</think>")[2].lstrip())
    places = [start]
    if answer[0] + answer[-1] in ("{}", "[]"):
        values = (
            part for part in re.compile(_JSON_PART).finditer(written, start) if not part["key"]
        )
        places = [value.start() + value[0].startswith('"') for value in values]
    ends = list(itertools.accumulate(len(token) for token, _ in logprobs))
    firsts = [logprobs[bisect.bisect(ends, place)].logprob for place in places if place < ends[-1]]
    return math.exp(min(0.0, *firsts)) if firsts else None
