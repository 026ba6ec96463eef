"""Score against cost, as SVG."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable

from brain._views.markup import escape, lettering, text_width
from brain.evals import _summary
from brain.evals._standings import Standings

Box = tuple[float, float, float, float]  # left, top, right, bottom
Axis = tuple[Callable[[float], float], list[float]]  # from a value to its place, and the ticks

_WIDTH, _HEIGHT = 860, 380
_LEFT, _TOP, _RIGHT, _BOTTOM = 46, 34, 846, 330
_MARGIN = 50  # between an edge and the first or last point
_GREEN, _BLUE, _GREY = "#1fa463", "#4285f4", "#8a909c"
_POINTS, _NAME_POINTS = 12, 13


def plot(table: Standings, *, alone: bool = False) -> str:
    """It has the colour of the text around it, or `alone`, a grey that shows on any ground."""
    reports = table.reports
    ends = [v for r in reports.values() for v in (r.mean, *r.interval) if math.isfinite(v)]
    y, y_ticks = _linear(min(0, *ends), max(ends) if max(ends) > 0 else 1, _BOTTOM, _TOP)
    costs = list(table.costs.values())
    is_log = 0 < 20 * min(costs) < max(costs)
    x, x_ticks = (
        _log(costs) if is_log else _linear(0, max(costs) * 1.05 or 1, _LEFT + 14, _RIGHT - 30)
    )
    parts = []
    for tick in y_ticks:
        parts.append(
            _path(f"M{_LEFT} {y(tick):.1f}H{_RIGHT}", f'opacity="{0.1 if tick else 0.35}"')
        )
        parts.append(_text(_LEFT - 10, y(tick) + 4, f"{tick:g}", "end"))
    for tick in x_ticks:
        parts.append(_path(f"M{x(tick):.1f} {_BOTTOM}v5", 'opacity=".35"'))
        cost = _summary.cost_text(tick, table.cost_unit)
        parts.append(_text(x(tick), _BOTTOM + 20, re.sub(r"(\.\d\d+?)0+$", r"\1", cost)))
    across = f"{_summary.cost_name(table)} per run{', log scale' if is_log else ''}"
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, across))
    parts.append(_text(_LEFT - 30, 14, "score, with its 95% interval", "start"))
    parts.append(_legend(_summary.best_word(table)))
    points = {name: (x(table.costs[name]), y(report.mean)) for name, report in reports.items()}
    edge = "L".join("{:.1f} {:.1f}".format(*points[name]) for name in table.frontier)
    if edge:
        parts.append(_path(f"M{edge}", 'stroke-dasharray="2 5" stroke-width="1.5"', _BLUE))
    bars = {
        name: (max(_TOP, y(report.interval[1])), min(_BOTTOM, y(report.interval[0])))
        for name, report in reports.items()
    }
    taken = [(px - 7, bars[n][0], px + 7, bars[n][1]) for n, (px, _) in points.items()]
    for (x1, y1), (x2, y2) in itertools.pairwise(points[name] for name in table.frontier):
        dots = ((x1 + (x2 - x1) * n / 40, y1 + (y2 - y1) * n / 40) for n in range(41))
        taken += [(px - 1, py - 1, px + 1, py + 1) for px, py in dots]
    for name in sorted(points, key=lambda name: (name == table.best, name in table.frontier)):
        parts.append(_point(table, name, points[name], bars[name], taken))
    about = escape(f"Score against cost. {_summary.headline(table)}")
    own = ' xmlns="http://www.w3.org/2000/svg" color="#767c88"' if alone else ""
    return (
        f'<svg{own} viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{about}" '
        f'font-family="Inter, system-ui, sans-serif" font-size="{_POINTS}" fill="currentColor">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _point(
    table: Standings,
    name: str,
    at: tuple[float, float],
    bar: tuple[float, float],
    taken: list[Box],
) -> str:
    (x, y), (top, bottom) = at, bar
    colour = _GREEN if name == table.best else _BLUE if name in table.frontier else _GREY
    shown = _summary.label(name, 32)
    left, upper, right, _ = box = _free_place(x, y, bar, text_width(shown, _NAME_POINTS), taken)
    taken.append(box)
    anchor, start = ("start", left) if left > x else ("end", right)
    if left <= x <= right:
        anchor, start = "middle", x
    weight = 650 if name == table.best else 500
    look = f'text-anchor="{anchor}" font-size="{_NAME_POINTS}" font-weight="{weight}"'
    score, interval, _, _, cost, *_ = _summary.rows(table)[name]
    tip = f"{_summary.label(name)}: {score} ({interval}), {_summary.cost_name(table)} {cost}"
    halo = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="10" fill="{colour}" opacity=".2"/>'
    whisker = f"M{x - 4:.1f} {top:.1f}h8m-4 0V{bottom:.1f}m-4 0h8"
    return (
        f"<g><title>{escape(tip)}</title>"
        + _path(whisker, 'stroke-width="1.5" opacity=".7"', colour)
        + halo * (name == table.best)
        + f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"/>'
        + lettering(shown, start, upper + 12, _NAME_POINTS, look)
        + "</g>"
    )


def _free_place(x: float, y: float, bar: tuple[float, float], wide: float, taken: list[Box]) -> Box:
    """The nearest place for a label that covers least of the bars and the other labels."""
    beside = [(left, y - 8 + dy) for dy in (0, 9, -9, 18, -18) for left in (x + 14, x - 14 - wide)]
    ends = [
        (x - wide / 2, top)
        for n in (0, 1, 2)
        for top in (bar[0] - 20 - 17 * n, bar[1] + 4 + 17 * n)
    ]
    further = [(left, y - 8 + dy) for dy in (32, -32, 48, -48) for left in (x + 14, x - 14 - wide)]
    boxes = [(left, top, left + wide, top + 16) for left, top in beside + ends + further]

    def clash(box: Box) -> float:
        outside = wide * 16 - _overlap(box, (_LEFT, _TOP - 12, _WIDTH, _BOTTOM - 1))
        return round(3 * outside + sum(_overlap(box, other) for other in taken))

    return min(boxes, key=clash)


def _overlap(a: Box, b: Box) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def _linear(low: float, high: float, start: float, end: float) -> Axis:
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(n * power for n in (1, 2, 5, 10, 20) if (high - low) / (n * power) <= 6.5)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    ticks = [round(n * step, 14) for n in range(first, last + 1)]
    return lambda value: start + (end - start) * (value / step - first) / (last - first), ticks


def _log(costs: list[float]) -> Axis:
    low, high = math.log10(min(costs)), math.log10(max(costs))

    def place(cost: float) -> float:
        room = _RIGHT - _LEFT - 3 * _MARGIN
        return _LEFT + _MARGIN + room * (math.log10(cost) - low) / (high - low)

    steps = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [n * 10.0**p for p in range(math.floor(low), math.ceil(high) + 1) for n in steps]
    return place, [tick for tick in ticks if _LEFT <= place(tick) <= _RIGHT - 15]


def _legend(best: str) -> str:
    kinds = ((_GREEN, best, 668 - 7 * len(best)), (_BLUE, "frontier", 702), (_GREY, "beaten", 784))
    return "".join(
        f'<circle cx="{x}" cy="10" r="4" fill="{colour}"/>' + _text(x + 10, 14, word, "start")
        for colour, word, x in kinds
    )


def _path(shape: str, look: str, colour: str = "currentColor") -> str:
    return f'<path d="{shape}" fill="none" stroke="{colour}" stroke-linecap="round" {look}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return lettering(text, x, y, _POINTS, f'text-anchor="{anchor}" opacity=".75"')
