"""What a search gives, and how it is shown."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import attrs

from brain._values.plain import visible
from brain._values.usage import Usage, as_dict
from brain._views.markup import escape, line, page, view
from brain.evals import _page, _plot, _summary
from brain.evals._comparison import Comparison

FORMAT = 1  # of `Tuned.to_dict()`
_STYLE = """
.bp.bp .tune-code { margin: 6px 0; padding: 8px 0; border-radius: 6px; background: var(--bp-wash);
  font: 12px/1.6 ui-monospace, Menlo, Consolas, monospace; max-height: 420px; overflow: auto }
.bp.bp .tune-code div { padding: 0 12px; min-height: 1.6em; white-space: pre-wrap;
  overflow-wrap: anywhere;
  background: color-mix(in srgb, var(--tone, transparent) 16%, transparent) }
"""
_TONES = {"+": ' style="--tone: var(--bp-green)"', "-": ' style="--tone: var(--bp-red)"'}


@attrs.frozen(repr=False, eq=False)
class Tuned:
    """What `tune` gives. It prints as a summary, and a notebook shows it with a plot.

    Attributes:
        pattern: The pick. It is the very pattern that was given, if nothing else could be trusted.
        name: The pick in a few words, as in `comparison`. `"yours"` is the pattern that was given.
        reason: Why it was picked.
        code: Python that builds it, as `pattern`.
        diff: The lines in which that differs from yours.
        comparison: Yours, the pick and the front, on the held-out cases. None if none were held
            out, or if `total` ran out.
        usage: What the search and the comparison cost, with what a store had of them.
        cases_needed: If you got your own pattern back, about how many cases would tell, if any.
        notes: What else to know: the unit of cost, failures, or that `total` ran out.
    """

    pattern: Any
    name: str
    reason: str
    code: str
    diff: str
    comparison: Comparison | None
    usage: Usage
    cases_needed: int | None
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """JSON data, with a format `version`: all but `pattern`."""
        plain = ("name", "reason", "code", "diff", "cases_needed", "notes")
        return {
            "version": FORMAT,
            **{name: getattr(self, name) for name in plain},
            "usage": as_dict(self.usage),
            "comparison": self.comparison and self.comparison.to_dict(),
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write what a notebook shows as one file."""
        Path(path).write_text(page(f"Tuned: {self.name}", self._repr_html_()), encoding="utf-8")

    def _notes(self) -> list[str]:
        failures = _summary.notes(self.comparison) if self.comparison else []
        return [*self.notes, *failures, f"Spent: {self.usage}."]

    def _marked(self) -> Comparison | None:
        """The comparison with the pick as its best. Held-out cases must not change the choice."""
        if self.comparison is None:
            return None
        table = attrs.evolve(self.comparison)
        vars(table).update(best=self.name, conclusive=True)
        return table

    def __repr__(self) -> str:
        parts = [f"Pick: {self.name}. {self.reason}"]
        if table := self._marked():
            rows = _summary.as_text(table).partition("\n\n")[0].splitlines()
            rows = [f"{row[:-4]}pick" if row.endswith(" best") else row for row in rows]
            parts.append("\n".join([f"On {_summary.size(table)} held out:", *rows]))
        return visible("\n\n".join(filter(None, [*parts, self.diff, "\n".join(self._notes())])))

    def _repr_html_(self) -> str:
        parts = [
            f'<div class="cmp-verdict"><span>Pick:</span> {line(self.name, 120)}</div>',
            f'<div class="cmp-soft">{escape(self.reason)}</div>',
        ]
        if table := self._marked():
            figures = _plot.plot(table) + _page._figures(table)
            parts += [_title(f"On {_summary.size(table)} held out"), _as_pick(figures)]
        parts += [f'<div class="cmp-note">{escape(note)}</div>' for note in self._notes()]
        if self.diff:
            parts += [_title("What changed"), _block(self.diff, _TONES)]
        parts += [_title("Code"), _block(self.code, {})]
        return view("".join(parts), _page._STYLE + _STYLE)


def _as_pick(markup: str) -> str:
    return markup.replace(">best<", ">pick<")


def _title(text: str) -> str:
    return f'<div class="cmp-title">{escape(text)}</div>'


def _block(text: str, tones: dict[str, str]) -> str:
    rows = (f"<div{tones.get(row[:1], '')}>{escape(row)}</div>" for row in text.splitlines())
    return f'<div class="tune-code">{"".join(rows)}</div>'
