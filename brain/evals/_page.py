"""A comparison as HTML: the verdict, the plot, the table, and where the patterns disagree."""

from __future__ import annotations

from brain._runtime.result import PatternResult
from brain._values.plain import count, to_text
from brain._views.markup import escape, line, page, view
from brain.evals import _plot, _summary
from brain.evals._case import attachments_of
from brain.evals._report import Report
from brain.evals._scorers import right_answers
from brain.evals._standings import Standings

_IN_NOTEBOOK, _IN_FILE = 20, 500  # cases
_RULES = {
    ":where(table, thead, tbody, tr, th, td, b)": "all: revert",
    ":where(div, span, td, th)": "unicode-bidi: isolate",
    ".cmp-verdict": "font-size: 20px; font-weight: 600; letter-spacing: -.01em",
    ".cmp-verdict span, .cmp-soft": "color: var(--bp-soft); font-weight: 400",
    "svg": "display: block; width: 100%; min-width: 620px; height: auto; margin: 22px 0 14px",
    "table": "width: 100%; border-collapse: collapse; font: inherit; color: inherit; "
    "font-variant-numeric: tabular-nums",
    ":is(th, td)": "padding: 7px 10px; text-align: right; white-space: nowrap; "
    "border-bottom: 1px solid var(--bp-rule)",
    "th": "color: var(--bp-soft); font-weight: 400; font-size: 12px",
    ":is(th, td):first-child": "text-align: left; white-space: normal",
    "td:is(:first-child, :nth-child(2))": "font-weight: 600",
    ":is(th, td):is(:nth-child(3), :nth-child(5))": "text-align: left; color: var(--bp-soft)",
    "tr.cmp-best": "background: color-mix(in srgb, var(--bp-green) 9%, transparent)",
    ".cmp-tag": "margin-left: 8px; padding: 1px 7px; border-radius: 9px; font-size: 11px; "
    "font-weight: 500; background: color-mix(in srgb, var(--tone) 20%, transparent)",
    ".cmp-note": "margin: 8px 10px 0; color: var(--bp-soft); overflow-wrap: anywhere",
    ".cmp-title": "margin: 30px 0 2px; font-size: 15px; font-weight: 600",
    ".cmp-order": "margin: 0 36px 4px; text-align: right; font-size: 11px; color: var(--bp-soft)",
    "details": "border-top: 1px solid var(--bp-rule)",
    "details[open], summary:hover": "background: var(--bp-wash)",
    "summary": "display: flex; gap: 14px; align-items: center; padding: 6px 10px; cursor: pointer",
    "summary::after": "content: '+'; color: var(--bp-soft)",
    "[open] > summary::after": "content: '−'",
    ".cmp-task": "flex: 1; min-width: 0; overflow: hidden; white-space: nowrap; "
    "text-overflow: ellipsis",
    "[open] .cmp-task": "white-space: normal; font-weight: 600",
    ".cmp-mark": "display: inline-block; width: 22px; margin-right: 3px; border-radius: 4px; "
    "font-size: 11px; line-height: 20px; text-align: center; "
    "background: color-mix(in srgb, var(--tone) 22%, transparent)",
    ".cmp-answers": "display: grid; grid-template-columns: fit-content(30%) auto 1fr; "
    "gap: 6px 14px; padding: 6px 10px 14px; overflow-wrap: anywhere",
}
_STYLE = "".join(
    f".bp.bp {selector.replace(', .', ', .bp.bp .').replace(', summary', ', .bp.bp summary')}"
    f" {{ {rule} }}"
    for selector, rule in _RULES.items()
)


def whole(table: Standings) -> str:
    return page(f"Comparison of {', '.join(table.reports)}", fragment(table, _IN_FILE))


def fragment(table: Standings, most: int = _IN_NOTEBOOK) -> str:
    size = f"{count(len(table.reports), 'pattern')} on {_summary.size(table)}"
    if table.best is not None and _summary.best_word(table) == "best":
        verdict = f"<span>Best:</span> {line(table.best, 60)}"
        about = f"{_summary.reason(table)} {size}."
    else:
        verdict, about = _summary.headline(table), _summary.reason(table)
    return view(
        f'<div class="cmp-verdict">{verdict}</div>'
        f'<div class="cmp-soft">{escape(about)}</div>'
        + _plot.plot(table)
        + _figures(table)
        + "".join(f'<div class="cmp-note">{escape(note)}</div>' for note in _summary.notes(table))
        + _disagreements(table, most),
        _STYLE,
    )


def _figures(table: Standings) -> str:
    rows = []
    for name, cells in _summary.rows(table).items():
        is_best = name == table.best
        word, tone = _summary.mark(table, name), "green" if is_best else "blue"
        tag = f'<span class="cmp-tag" style="--tone: var(--bp-{tone})">{word}</span>'
        first = line(name, 60) + tag * bool(word)
        row = "".join(f"<td>{cell}</td>" for cell in [first, *cells])
        rows.append(f'<tr class="cmp-best">{row}</tr>' if is_best else f"<tr>{row}</tr>")
    head = "".join(f"<th>{escape(name)}</th>" for name in _summary.heading(table))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _disagreements(table: Standings, most: int) -> str:
    if len(table.reports) < 2 or table.best is None:
        return ""
    by_case = list(zip(*(report.case_scores for report in table.reports.values()), strict=True))
    split = [at for at, scores in enumerate(by_case) if max(scores) - min(scores) > 1e-9]
    if not split:
        return '<div class="cmp-title">They score alike on every case</div>'
    # The widest gaps first, and of those, the ones that the best pattern loses.
    best = list(table.reports).index(table.best)
    split.sort(key=lambda at: (min(by_case[at]) - max(by_case[at]), by_case[at][best]))
    outcomes = {name: report._outcomes() for name, report in table.reports.items()}
    rest = f"{count(len(split) - most, 'more case')}: to_csv(path) writes them all."
    return (
        f'<div class="cmp-title">They disagree on {len(split):,} of {len(by_case):,} cases</div>'
        + f'<div class="cmp-order">{line(" · ".join(table.reports), 200)}</div>'
        + "".join(_case(table, at, outcomes) for at in split[:most])
        + f'<div class="cmp-note">{rest}</div>' * (len(split) > most)
    )


def _case(table: Standings, at: int, outcomes: dict[str, list[PatternResult]]) -> str:
    case = next(iter(table.reports.values())).cases[at]
    marks, answers = [], []
    task = " ".join(
        [*(f"[{f.name or f.media_type}]" for f in attachments_of(case.task)), case.task]
    )
    if rights := right_answers(case.expected):
        right = line(" | ".join(map(to_text, rights)), 600)
        answers.append(f'<div class="cmp-soft">expected</div><div></div><div>{right}</div>')
    for name, report in table.reports.items():
        marks.append(mark := _mark(name, report.case_scores[at]))
        runs = outcomes[name][at * report.repeats : (at + 1) * report.repeats]
        said = "".join(f"<div>{text}</div>" for text in dict.fromkeys(map(_said, runs[:5])))
        answers.append(f'<div class="cmp-soft">{line(name, 60)}</div><div>{mark}</div>')
        answers.append(f"<div>{said}{_verdicts(report, at)}</div>")
    return (
        f'<details><summary><span class="cmp-task">{line(task, 600)}</span>'
        f"<span>{''.join(marks)}</span></summary>"
        f'<div class="cmp-answers">{"".join(answers)}</div></details>'
    )


def _verdicts(report: Report, at: int) -> str:
    """A case's score by each of several scorers, and any judge's reasons."""
    found = []
    for name, each in (report.by_scorer or {"": report}).items():
        reasons = each.reasons[at * each.repeats : (at + 1) * each.repeats][:5]
        parts = [name and f"{name} {each.case_scores[at]:.2f}", " ".join(dict.fromkeys(reasons))]
        if text := ": ".join(part for part in parts if part.strip()):
            found.append(f'<div class="cmp-soft">{line(text, 600)}</div>')
    return "".join(found)


def _said(result: PatternResult) -> str:
    """A long answer keeps its end too, where its conclusion is."""
    text = str(result)
    return line(text, 600) if len(text) <= 600 else f"{line(text, 350)} {line(text[-240:], 240)}"


def _mark(name: str, score: float) -> str:
    tone, sign = {1.0: ("green", "✓"), 0.0: ("red", "✕")}.get(score, ("amber", ""))
    sign = sign or (f"{score:.2f}"[1:] if 0 < score < 0.995 else f"{score:.3g}")
    return (
        f'<span class="cmp-mark" style="--tone: var(--bp-{tone})" '
        f'title="{line(name, 60)}: {score:.3g}">{sign}</span>'
    )
