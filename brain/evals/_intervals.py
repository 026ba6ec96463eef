"""95% intervals for a mean score, and for the mean of paired differences."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence

Interval = tuple[float, float]
_Z = statistics.NormalDist().inv_cdf(0.975)
# With 1 to 3 successes, Wilson's lower bound is too high, so Poisson's 5% bound is used.
_FEW = {1: 0.0513, 2: 0.3554, 3: 0.8177}


def mean_interval(scores: Sequence[float]) -> Interval:
    """Wilson's interval, with the spread that these scores have in place of a coin's.

    A t interval is far too narrow near 0 and 1, where a small sample often misses the rare
    scores altogether. It serves only for scores on another scale.
    """
    if not _are_shares(scores):
        return _t_interval(scores)
    count, mean = len(scores), statistics.fmean(scores)
    if len(set(scores)) == 1:  # all alike, but a small share of other scores may have been missed
        unseen = _Z**2 / (count + _Z**2)
        return mean * (1 - unseen), min(1.0, mean + (1 - mean) * unseen)
    doubt = _lumpiness(scores) / 4  # at most the variance of one coin toss
    squares = sum((score - mean) ** 2 for score in scores)
    spread = min(1.0, (squares + doubt) / (count * mean * (1 - mean) + doubt))  # 1 for a coin
    k = (spread * _Z**2 + (1 - spread) * _t(count - 1) ** 2 * count / (count - 1)) * spread / count
    middle, half = mean + k / 2, math.sqrt(k * mean * (1 - mean) + k * k / 4)
    low, high = (middle - half) / (1 + k), (middle + half) / (1 + k)
    if set(scores) == {0, 1}:
        low = min(low, _FEW.get(scores.count(1), count) / count)
        high = max(high, 1 - _FEW.get(scores.count(0), count) / count)
    return max(0.0, low), min(1.0, high)


def difference_interval(scores: Sequence[float], baseline: Sequence[float]) -> Interval:
    """A t interval, after adding up to half a win and half a loss, as Agresti and Min do."""
    gaps = [score - base for score, base in zip(scores, baseline, strict=True)]
    if not _are_shares([*scores, *baseline]):
        return _t_interval(gaps)
    if len(gaps) == 1:
        return -1.0, 1.0
    seen = statistics.fmean(gaps)
    extra = _lumpiness(gaps) / 2
    count = len(gaps) + 2 * extra
    mean = sum(gaps) / count
    squares = sum((gap - mean) ** 2 for gap in gaps) + 2 * extra * (1 + mean**2)
    half = _t(count - 1) * math.sqrt(squares / (count - 1) / count)
    return max(-1.0, min(seen, mean - half)), min(1.0, max(seen, mean + half))


def _are_shares(scores: Sequence[float]) -> bool:
    return all(0 <= score <= 1 for score in scores)


def _lumpiness(values: Sequence[float]) -> float:
    """The share of values that are tied. Where scores come in lumps, a rare one may be missing."""
    counts = Counter(round(value, 9) for value in values)
    return sum(n for n in counts.values() if n > 1) / len(values)


def _t_interval(values: Sequence[float]) -> Interval:
    if len(values) == 1:
        return -math.inf, math.inf
    mean = statistics.fmean(values)
    half = _t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean - half, mean + half


def _t(freedom: float) -> float:
    """Student's 97.5% quantile, by Fisher's expansion, which is good to 0.2% from 3 degrees on."""
    if freedom < 3:
        return 12.706 if freedom < 2 else 4.303
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
