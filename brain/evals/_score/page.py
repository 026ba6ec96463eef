"""A comparison as an HTML page, and its plot of score against cost as SVG.

The page has the verdict, the plot, the table, and the cases on which the patterns disagree. It
needs no script, and all text from patterns or cases is escaped.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable

from brain._runtime.result import PatternResult
from brain._values.plain import count
from brain._views.markup import escape, lettering, line, text_width, view
from brain.evals._cases import attachments_of
from brain.evals._score.report import Report
from brain.evals._score.scorers import right_answers
from brain.evals._score.standings import (
    Standings,
    caveats,
    cost_name,
    cost_text,
    headline,
    headline_reason,
    label,
    row_tag,
    size_text,
    table_heading,
    table_rows,
)

STYLE = """
.bp.bp :where(table, thead, tbody, tr, th, td, b) { all: revert }
.bp.bp :where(div, span, td, th) { unicode-bidi: isolate }
.bp.bp .cmp-verdict { font-size: 20px; font-weight: 600; letter-spacing: -.01em }
.bp.bp :is(.cmp-verdict, .cmp-soft, .cmp-order, .cmp-task) { overflow-wrap: anywhere }
.bp.bp .cmp-verdict span, .bp.bp .cmp-soft { color: var(--bp-soft); font-weight: 400 }
.bp.bp svg { display: block; width: 100%; height: auto; margin: 22px 0 14px }
.bp.bp .cmp-narrow { display: none; max-width: 440px }
.bp.bp .cmp-table { overflow-x: auto }
.bp.bp table { width: 100%; border-collapse: collapse; font: inherit; color: inherit;
  font-variant-numeric: tabular-nums }
.bp.bp :is(th, td) { padding: 7px 10px; text-align: right; white-space: nowrap;
  border-bottom: 1px solid var(--bp-rule) }
.bp.bp th { color: var(--bp-soft); font-weight: 400; font-size: 12px }
.bp.bp :is(th, td):first-child { text-align: left; white-space: normal }
.bp.bp td:is(:first-child, :nth-child(2)) { font-weight: 600 }
.bp.bp :is(th, td):is(:nth-child(3), :nth-child(5)) { text-align: left; color: var(--bp-soft) }
.bp.bp tr.cmp-best { background: color-mix(in srgb, var(--bp-green) 9%, transparent) }
.bp.bp .cmp-tag { margin-left: 8px; padding: 1px 7px; border-radius: 9px; font-size: 11px;
  font-weight: 500; background: color-mix(in srgb, var(--tone) 20%, transparent) }
.bp.bp .cmp-note { margin: 8px 10px 0; color: var(--bp-soft); overflow-wrap: anywhere }
.bp.bp .cmp-title { margin: 30px 0 2px; font-size: 15px; font-weight: 600 }
.bp.bp .cmp-order { margin: 0 36px 4px; text-align: right; font-size: 11px; color: var(--bp-soft) }
.bp.bp details { border-top: 1px solid var(--bp-rule) }
.bp.bp details[open], .bp.bp summary:hover { background: var(--bp-wash) }
.bp.bp summary { display: flex; gap: 14px; align-items: center; padding: 6px 10px; cursor: pointer }
.bp.bp summary::after { content: '+'; color: var(--bp-soft) }
.bp.bp [open] > summary::after { content: '−' }
.bp.bp .cmp-task { flex: 1; min-width: 0; overflow: hidden; white-space: nowrap;
  text-overflow: ellipsis }
.bp.bp [open] .cmp-task { white-space: normal; font-weight: 600 }
.bp.bp .cmp-mark { display: inline-block; width: 22px; margin-right: 3px; border-radius: 4px;
  font-size: 11px; line-height: 20px; text-align: center;
  background: color-mix(in srgb, var(--tone) 22%, transparent) }
.bp.bp .cmp-answers { display: grid; grid-template-columns: fit-content(30%) auto 1fr;
  gap: 6px 14px; padding: 6px 10px 14px; overflow-wrap: anywhere }
@container bp (width < 620px) {
  .bp.bp .cmp-wide { display: none }
  .bp.bp .cmp-narrow { display: block }
  .bp.bp tr { display: grid; grid-template-columns: 20% 27% 16% 1fr; gap: 0 5px; padding: 6px;
    font-size: 12px; border-bottom: 1px solid var(--bp-rule) }
  .bp.bp :is(th, td) { padding: 0; border: 0; text-align: left; white-space: normal }
  .bp.bp :is(th, td):first-child { grid-column: 1 / -1; overflow-wrap: anywhere }
  .bp.bp summary > :last-child { max-width: 50% }
  .bp.bp .cmp-answers { column-gap: 8px }
}
"""


def comparison_html(table: Standings, most: int) -> str:
    """A fragment for a notebook or a file, which lists at most `most` cases."""
    size = f"{count(len(table.reports), 'pattern')} on {size_text(table)}"
    if table.best is not None and table._best_word != "cheapest":
        verdict = f"<span>Best:</span> {line(table.best, 60)}"
        about = f"{headline_reason(table)} {size}."
    else:
        verdict, about = headline(table), headline_reason(table)
    return view(
        f'<div class="cmp-verdict">{verdict}</div>'
        f'<div class="cmp-soft">{escape(about)}</div>'
        + plot_html(table)
        + table_html(table)
        + "".join(f'<div class="cmp-note">{escape(note)}</div>' for note in caveats(table))
        + _disagreements(table, most),
        STYLE,
    )


def table_html(table: Standings) -> str:
    rows = []
    for name, cells in table_rows(table).items():
        is_best = name == table.best
        word = row_tag(table, name)
        tone = "green" if is_best else "amber" if name in table._unscored else "blue"
        tag = f'<span class="cmp-tag" style="--tone: var(--bp-{tone})">{word}</span>'
        first = line(name, 60) + tag * bool(word)
        row = "".join(f"<td>{cell}</td>" for cell in [first, *cells])
        rows.append(f'<tr class="cmp-best">{row}</tr>' if is_best else f"<tr>{row}</tr>")
    head = "".join(f"<th>{escape(name)}</th>" for name in table_heading(table))
    content = f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody>"
    return f'<div class="cmp-table"><table>{content}</table></div>'


def _disagreements(table: Standings, most: int) -> str:
    if len(table.reports) < 2 or table.best is None:
        return ""
    by_case = list(zip(*(report.case_scores for report in table.reports.values()), strict=True))
    split = [at for at in table._shared if max(by_case[at]) - min(by_case[at]) > 1e-9]
    size = len(table._shared)
    if not split:
        which = " that was scored" * (size < len(by_case))
        return f'<div class="cmp-title">They score alike on every case{which}</div>'
    # The widest gaps first, and of those, the ones that the best pattern loses.
    best = list(table.reports).index(table.best)
    split.sort(key=lambda at: (min(by_case[at]) - max(by_case[at]), by_case[at][best]))
    outcomes = {name: report._outcomes() for name, report in table.reports.items()}
    rest = f"{count(len(split) - most, 'more case')}: save(path) writes them all."
    return (
        f'<div class="cmp-title">They disagree on {len(split):,} of {size:,} cases</div>'
        + f'<div class="cmp-order">{line(" · ".join(table.reports), 200)}</div>'
        + "".join(_case_html(table, at, outcomes) for at in split[:most])
        + f'<div class="cmp-note">{rest}</div>' * (len(split) > most)
    )


def _case_html(table: Standings, at: int, outcomes: dict[str, list[PatternResult]]) -> str:
    """One case, which unfolds to show each pattern's answers."""
    case = next(iter(table.reports.values())).cases[at]
    marks, answers = [], []
    files = [f"[{file.name or file.media_type}]" for file in attachments_of(case.task)]
    task = " ".join([*files, case.task])
    if rights := right_answers(case.expected):
        right = line(" | ".join(rights), 600)
        answers.append(f'<div class="cmp-soft">expected</div><div></div><div>{right}</div>')
    for name, report in table.reports.items():
        marks.append(mark := _score_badge(name, report.case_scores[at]))
        runs = outcomes[name][at * report.repeats : (at + 1) * report.repeats]
        said = "".join(f"<div>{text}</div>" for text in dict.fromkeys(map(_answer_html, runs[:5])))
        answers.append(f'<div class="cmp-soft">{line(name, 60)}</div><div>{mark}</div>')
        answers.append(f"<div>{said}{_verdicts_html(report, at)}</div>")
    return (
        f'<details><summary><span class="cmp-task">{line(task, 600)}</span>'
        f"<span>{''.join(marks)}</span></summary>"
        f'<div class="cmp-answers">{"".join(answers)}</div></details>'
    )


def _verdicts_html(report: Report, at: int) -> str:
    """A case's score by each of several scorers, and any judge's reasons."""
    found = []
    for name, each in (report.by_scorer or {"": report}).items():
        reasons = each.reasons[at * each.repeats : (at + 1) * each.repeats][:5]
        score = "unscored" if math.isnan(each.case_scores[at]) else f"{each.case_scores[at]:.2f}"
        parts = [name and f"{name} {score}", " ".join(dict.fromkeys(reasons))]
        if text := ": ".join(part for part in parts if part.strip()):
            found.append(f'<div class="cmp-soft">{line(text, 600)}</div>')
    return "".join(found)


def _answer_html(result: PatternResult) -> str:
    """A run's answer or error. A long one keeps its end too, where its conclusion is."""
    text = str(result)
    return line(text, 600) if len(text) <= 600 else f"{line(text, 350)} {line(text[-240:], 240)}"


def _score_badge(name: str, score: float) -> str:
    """A tick for 1, a cross for 0, and otherwise the score."""
    tone, sign = {1.0: ("green", "✓"), 0.0: ("red", "✕")}.get(score, ("amber", ""))
    sign = sign or (f"{score:.2f}"[1:] if 0 < score < 0.995 else f"{score:.3g}")
    return (
        f'<span class="cmp-mark" style="--tone: var(--bp-{tone})" '
        f'title="{line(name, 60)}: {score:.3g}">{sign}</span>'
    )


Box = tuple[float, float, float, float]  # left, top, right, bottom
Mark = tuple[float, float, float, float]  # a dot's x and y, and its error bar's top and bottom
Axis = tuple[Callable[[float], float], list[float]]  # from a value to its place, and the ticks

_WIDE, _NARROW, _HEIGHT = 860, 340, 380
_LEFT, _TOP, _BOTTOM = 46, 34, 330
_GREEN, _BLUE, _GREY = "#1fa463", "#4285f4", "#8a909c"
_FONT, _NAME_FONT = 12, 13  # sizes


def plot_html(table: Standings) -> str:
    """The plot in two widths, of which `STYLE` shows one. A shrunken plot would be illegible."""
    wide, narrow = plot(table), plot(table, width=_NARROW)
    return f'<div class="cmp-wide">{wide}</div><div class="cmp-narrow">{narrow}</div>'


def plot(table: Standings, *, alone: bool = False, width: int = _WIDE) -> str:
    """Score against cost, as SVG.

    Inside a page it takes the colour of the text around it. If it stands `alone`, it is a grey that
    shows on both light and dark backgrounds.
    """
    reports = {name: table.reports[name] for name in table._scored}
    right, is_wide = width - 14, width == _WIDE
    ends = [v for r in reports.values() for v in (r.mean, *r.interval) if math.isfinite(v)]
    y, y_ticks = _linear_axis(min([0, *ends]), max([0, *ends]) or 1, _BOTTOM, _TOP)
    costs = list(table.costs.values())
    is_log = 0 < 20 * min(costs) < max(costs)
    if is_log:
        x, x_ticks = _log_axis(costs, right)
    else:
        x, x_ticks = _linear_axis(0, max(costs) * 1.05 or 1, _LEFT + 14, right - 30)
    parts = []
    for tick in y_ticks:
        parts.append(_path(f"M{_LEFT} {y(tick):.1f}H{right}", f'opacity="{0.1 if tick else 0.35}"'))
        parts.append(_text(_LEFT - 10, y(tick) + 4, f"{tick:g}", "end"))
    for tick in x_ticks[:: 1 if is_wide else math.ceil(len(x_ticks) / 4) or 1]:
        parts.append(_path(f"M{x(tick):.1f} {_BOTTOM}v5", 'opacity=".35"'))
        cost = cost_text(tick, table.cost_unit)
        parts.append(_text(x(tick), _BOTTOM + 20, re.sub(r"(\.\d\d+?)0+$", r"\1", cost)))
    across = f"{cost_name(table)} per run{', log scale' if is_log else ''}"
    parts.append(_text((_LEFT + right) / 2, _HEIGHT - 6, across))
    top = 0 if is_wide else -22  # a narrow plot has its legend on a line of its own
    parts.append(_text(_LEFT - 30, 14, "score, with its 95% interval", "start"))
    parts.append(_legend(table._best_word if table.best is not None else "", width, top))
    if table._unscored:
        missing = f"Unscored, so not shown: {', '.join(table._unscored)}"
        parts.append(_text(_LEFT, _TOP - 5, label(missing, 60 if is_wide else 40), "start"))
    points = {name: (x(table.costs[name]), y(report.mean)) for name, report in reports.items()}
    edge = "L".join("{:.1f} {:.1f}".format(*points[name]) for name in table.frontier)
    if edge:
        parts.append(_path(f"M{edge}", 'stroke-dasharray="2 5" stroke-width="1.5"', _BLUE))
    marks: dict[str, Mark] = {
        name: (*points[name], max(_TOP, y(each.interval[1])), min(_BOTTOM, y(each.interval[0])))
        for name, each in reports.items()
    }
    # The areas that labels should keep off: the error bars, and the frontier's line.
    taken = [(px - 7, upper, px + 7, lower) for px, _, upper, lower in marks.values()]
    for (x1, y1), (x2, y2) in itertools.pairwise(points[name] for name in table.frontier):
        dots = ((x1 + (x2 - x1) * n / 40, y1 + (y2 - y1) * n / 40) for n in range(41))
        taken += [(px - 1, py - 1, px + 1, py + 1) for px, py in dots]
    for name in sorted(points, key=lambda name: (name == table.best, name in table.frontier)):
        parts.append(_point(table, name, marks[name], taken, width))
    about = escape(f"Score against cost. {headline(table)}")
    own = ' xmlns="http://www.w3.org/2000/svg" color="#767c88"' if alone else ""
    return (
        f'<svg{own} viewBox="0 {top} {width} {_HEIGHT - top}" role="img" aria-label="{about}" '
        f'font-family="Inter, system-ui, sans-serif" font-size="{_FONT}" fill="currentColor">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _point(table: Standings, name: str, mark: Mark, taken: list[Box], width: int) -> str:
    """One pattern's dot, error bar and label. The label's box is added to `taken`."""
    x, y, top, bottom = mark
    colour = _GREEN if name == table.best else _BLUE if name in table.frontier else _GREY
    shown = label(name, 32 if width == _WIDE else 18)
    left, upper, right, _ = box = _label_box(mark, text_width(shown, _NAME_FONT), taken, width)
    taken.append(box)
    anchor, start = ("start", left) if left > x else ("end", right)
    if left <= x <= right:
        anchor, start = "middle", (left + right) / 2
    weight = 650 if name == table.best else 500
    look = f'text-anchor="{anchor}" font-size="{_NAME_FONT}" font-weight="{weight}"'
    score, interval, _, _, cost, *_ = table_rows(table)[name]
    tip = f"{label(name)}: {score} ({interval}), {cost_name(table)} {cost}"
    halo = f'<circle cx="{x:.1f}" cy="{y:.1f}" r="10" fill="{colour}" opacity=".2"/>'
    whisker = f"M{x - 4:.1f} {top:.1f}h8m-4 0V{bottom:.1f}m-4 0h8"
    return (
        f"<g><title>{escape(tip)}</title>"
        + _path(whisker, 'stroke-width="1.5" opacity=".7"', colour)
        + halo * (name == table.best)
        + f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"/>'
        + lettering(shown, start, upper + 12, _NAME_FONT, look)
        + "</g>"
    )


def _label_box(mark: Mark, wide: float, taken: list[Box], width: int) -> Box:
    """The nearest place for a label that covers least of the bars and the other labels."""
    x, y, *bar = mark
    beside = [(left, y - 8 + dy) for dy in (0, 9, -9, 18, -18) for left in (x + 14, x - 14 - wide)]
    ends = [
        (max(4, min(x - wide / 2, width - wide - 4)), top)
        for n in (0, 1, 2)
        for top in (bar[0] - 20 - 17 * n, bar[1] + 4 + 17 * n)
    ]
    further = [(left, y - 8 + dy) for dy in (32, -32, 48, -48) for left in (x + 14, x - 14 - wide)]
    boxes = [(left, top, left + wide, top + 16) for left, top in beside + ends + further]

    def clash(box: Box) -> float:
        outside = wide * 16 - _overlap(box, (_LEFT, _TOP - 12, width, _BOTTOM - 1))
        return round(3 * outside + sum(_overlap(box, other) for other in taken))

    return min(boxes, key=clash)


def _overlap(a: Box, b: Box) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def _linear_axis(low: float, high: float, start: float, end: float) -> Axis:
    """An axis from pixel `start` to `end`, widened to the round ticks around `low` and `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(n * power for n in (1, 2, 5, 10, 20) if (high - low) / (n * power) <= 6.5)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    ticks = [round(n * step, 14) for n in range(first, last + 1)]
    return lambda value: start + (end - start) * (value / step - first) / (last - first), ticks


def _log_axis(costs: list[float], right: float) -> Axis:
    margin = (right - _LEFT) / 16  # between an edge and the first or last point
    low, high = math.log10(min(costs)), math.log10(max(costs))

    def place(cost: float) -> float:
        room = right - _LEFT - 3 * margin
        return _LEFT + margin + room * (math.log10(cost) - low) / (high - low)

    steps = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [n * 10.0**p for p in range(math.floor(low), math.ceil(high) + 1) for n in steps]
    return place, [tick for tick in ticks if _LEFT <= place(tick) <= right - 15]


def _legend(best: str, width: int, top: int) -> str:
    kinds = ((_GREEN, best, 192 + 7 * len(best)), (_BLUE, "frontier", 158), (_GREY, "beaten", 76))
    return "".join(
        f'<circle cx="{width - inset}" cy="{top + 10}" r="4" fill="{colour}"/>'
        + _text(width - inset + 10, top + 14, word, "start")
        for colour, word, inset in kinds
        if word
    )


def _path(shape: str, look: str, colour: str = "currentColor") -> str:
    return f'<path d="{shape}" fill="none" stroke="{colour}" stroke-linecap="round" {look}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return lettering(text, x, y, _FONT, f'text-anchor="{anchor}" opacity=".75"')
