"""A comparison in words and figures, for the terminal and the page alike."""

from __future__ import annotations

import math
from collections import Counter

from rich.cells import cell_len

from brain._values.plain import clip, count
from brain._values.usage import NOTHING
from brain._values.visible import visible
from brain.evals._standings import Standings


def cost_text(cost: float, unit: str) -> str:
    if unit == "tokens":
        return f"{cost:,.0f}" if cost >= 10 else f"{cost:.2g}"
    places = max(2, 1 - math.floor(math.log10(cost))) if cost else 0
    return f"${cost:,.{places}f}"


def cost_name(table: Standings) -> str:
    return "tokens" if table.cost_unit == "tokens" else "cost"


def heading(table: Standings) -> list[str]:
    costs = f"{cost_name(table)}/run"
    return ["pattern", "score", "95%", "vs first", "95%", costs, "seconds", "failed"]


def rows(table: Standings) -> dict[str, list[str]]:
    """The cells after each name."""
    found = {}
    for at, (name, report) in enumerate(table.reports.items()):
        gap, (low, high) = table.differences[name]
        found[name] = [
            f"{report.mean:.2f}",
            "{:.2f} to {:.2f}".format(*report.interval),
            f"{gap:+z.2f}" if at else "",
            f"{low:+z.2f} to {high:+z.2f}" if at else "",
            cost_text(table.costs[name], table.cost_unit),
            f"{report.median_seconds:.1f}",
            f"{len(report.failures):,}",
        ]
    return found


def size(table: Standings) -> str:
    report = next(iter(table.reports.values()))
    repeats = f", {report.repeats} runs each" if report.repeats > 1 else ""
    return count(len(report.cases), "case") + repeats


def reason(table: Standings) -> str:
    """Why the best is the best."""
    if table.best != table._top:
        top = label(table._top)
        return f"It is the cheapest that is not significantly worse than {top}, the top scorer."
    if table.costs[table.best] > min(table.costs.values()):
        return "It has the top score, and every cheaper one is significantly worse."
    return "It has the top score, and none is cheaper."


def notes(table: Standings) -> list[str]:
    """What a reader must know before trusting the figures."""
    found = []
    for name, report in table.reports.items():
        if failures := report.failures:
            reasons = Counter(result.stop_reason for result in failures).most_common()
            first = next(result for result in failures if result.stop_reason == reasons[0][0])
            kinds = ", ".join(f"{n:,} {why}" for why, n in reasons)
            found.append(f"{label(name)}: {kinds}, scored 0. {label(first.error or '', 160)}")
    judged = sum((report.judge_usage for report in table.reports.values()), NOTHING)
    return found + [f"The judge, not counted above: {judged}."] * bool(judged.model_calls)


def label(text: str, limit: int = 60) -> str:
    return visible(clip(text, limit))


def as_text(table: Standings) -> str:
    lines = [[*heading(table), ""]]
    for name, cells in rows(table).items():
        mark = "best" if name == table.best else "frontier" if name in table.frontier else ""
        lines.append([label(name), *cells, mark])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = []
    for line in lines:
        gaps = [" " * (room - cell_len(cell)) for cell, room in zip(line, widths, strict=True)]
        middle = [gap + cell for gap, cell in zip(gaps[1:-1], line[1:-1], strict=True)]
        text.append("  ".join([line[0] + gaps[0], *middle, line[-1]]).rstrip())
    verdict = f"Best on {size(table)}: {label(table.best)}. {reason(table)}"
    return "\n".join([*text, "", verdict, *notes(table)])
