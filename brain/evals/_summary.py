"""A comparison in words and figures, for the terminal and the page alike."""

from __future__ import annotations

import math

from rich.cells import cell_len

from brain._values.plain import clip, count, visible
from brain._values.usage import NOTHING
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
    first, *others = map(label, next(iter(table.reports.values())).by_scorer or ["score"])
    return ["pattern", first, "95%", "vs first", "95%", costs, "seconds", "failed", *others]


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
            *(f"{other.mean:.2f}" for other in report._others().values()),
        ]
    return found


def size(table: Standings) -> str:
    report = next(iter(table.reports.values()))
    repeats = f", {report.repeats} runs each" if report.repeats > 1 else ""
    return count(len(report.cases), "case") + repeats


def best_word(table: Standings) -> str:
    """What `best` may be called."""
    return "best" if table.conclusive or len(table.reports) == 1 else "cheapest"


def mark(table: Standings, name: str) -> str:
    return best_word(table) if name == table.best else "frontier" * (name in table.frontier)


def headline(table: Standings) -> str:
    if table.best is None:
        return "No winner."
    if best_word(table) == "best":
        return f"Best on {size(table)}: {label(table.best)}."
    return "The cases cannot tell these apart."


def reason(table: Standings) -> str:
    """What the headline rests on."""
    if table.best is None:
        return "No run has a score."
    if best_word(table) != "best":
        answering = " with a score" * (len(table._scored) < len(table.reports))
        return (
            f"No difference is significant on {size(table)}. "
            f"None{answering} is cheaper than {label(table.best)}."
        )
    if table.best != table._top:
        top = label(table._top)
        return f"It is the cheapest that is not significantly worse than {top}, the top scorer."
    if table.costs[table.best] > min(table.costs.values()):
        return "It has the top score, and every cheaper one is significantly worse."
    return "It has the top score, and none is cheaper."


def notes(table: Standings) -> list[str]:
    """What a reader must know before trusting the figures."""
    reports = table.reports.items()
    found = [f"{label(name)}: {text}" for name, report in reports for text in report._problems()]
    if (saved := sum((report.saved for _, report in reports), NOTHING)).model_calls:
        found.append(f"From a cache, so counted in the costs but not in the seconds: {saved}.")
    judged = sum((report.judge_usage for report in table.reports.values()), NOTHING)
    return found + [f"The judge, not counted above: {judged}."] * bool(judged.model_calls)


def label(text: str, limit: int = 60) -> str:
    return visible(clip(text, limit))


def as_text(table: Standings) -> str:
    lines = [[*heading(table), ""]]
    for name, cells in rows(table).items():
        lines.append([label(name), *cells, mark(table, name)])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = []
    for line in lines:
        gaps = [" " * (room - cell_len(cell)) for cell, room in zip(line, widths, strict=True)]
        middle = [gap + cell for gap, cell in zip(gaps[1:-1], line[1:-1], strict=True)]
        text.append("  ".join([line[0] + gaps[0], *middle, line[-1]]).rstrip())
    verdict = f"{headline(table)} {reason(table)}"
    return "\n".join([*text, "", verdict, *notes(table)])
