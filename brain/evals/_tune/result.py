"""`Tuned`, the result of `tune`: the pick, the reason for it, and code that builds it."""

from __future__ import annotations

import ast
import builtins
import importlib
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs

from brain._values.plain import clip, count, visible
from brain._values.usage import Usage, as_dict
from brain._views.markup import escape, line, page, view
from brain.authoring._showing import code_of, stand_in
from brain.evals._score.evaluate import Comparison
from brain.evals._score.page import STYLE, plot_html, table_html
from brain.evals._score.standings import caveats, size_text, table_text
from brain.evals._tune.candidates import Candidate
from brain.evals._tune.search import Search, Standing, Trials

_FORMAT = 1  # of `Tuned.to_dict()`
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
            "version": _FORMAT,
            **{name: getattr(self, name) for name in plain},
            "usage": as_dict(self.usage),
            "comparison": self.comparison and self.comparison.to_dict(),
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write what a notebook shows as one file."""
        Path(path).write_text(page(f"Tuned: {self.name}", self._repr_html_()), encoding="utf-8")

    def _notes(self) -> list[str]:
        failures = caveats(self.comparison) if self.comparison else []
        return [*self.notes, *failures, f"Spent: {self.usage}."]

    def _pick_as_best(self) -> Comparison | None:
        """The comparison, showing the pick as its best.

        The held-out cases may favour another candidate, but they must not change the choice.
        """
        if self.comparison is None:
            return None
        table = attrs.evolve(self.comparison)
        vars(table).update(best=self.name, _best_word="pick")  # fills in its cached properties
        return table

    def __repr__(self) -> str:
        parts = [f"Pick: {self.name}. {self.reason}"]
        if table := self._pick_as_best():
            parts.append(f"On {size_text(table)} held out:\n{table_text(table)}")
        return visible("\n\n".join(filter(None, [*parts, self.diff, "\n".join(self._notes())])))

    def _repr_html_(self) -> str:
        parts = [
            f'<div class="cmp-verdict"><span>Pick:</span> {line(self.name, 120)}</div>',
            f'<div class="cmp-soft">{escape(self.reason)}</div>',
        ]
        if table := self._pick_as_best():
            parts += [
                _title(f"On {size_text(table)} held out"),
                plot_html(table),
                table_html(table),
            ]
        parts += [f'<div class="cmp-note">{escape(note)}</div>' for note in self._notes()]
        if self.diff:
            parts += [_title("What changed"), _block(self.diff, _TONES)]
        parts += [_title("Code"), _block(self.code, {})]
        return view("".join(parts), STYLE + _STYLE)


def _title(text: str) -> str:
    return f'<div class="cmp-title">{escape(text)}</div>'


def _block(text: str, tones: dict[str, str]) -> str:
    """Lines of code as HTML. `tones` colours a line by its first character."""
    rows = (f"<div{tones.get(row[:1], '')}>{escape(row)}</div>" for row in text.splitlines())
    return f'<div class="tune-code">{"".join(rows)}</div>'


_FRONT = 3  # the most candidates that are compared besides the user's pattern and the pick


def front(standings: list[Standing]) -> list[Candidate]:
    """Of the candidates that nothing beats on both score and cost: both ends, and one between."""
    unbeaten: list[Standing] = []
    for each in sorted(standings, key=lambda each: (each.cost, -each.gain)):
        is_beaten_by_yours = each.cost >= 1 and each.gain <= 0
        if not is_beaten_by_yours and (not unbeaten or each.gain > unbeaten[-1].gain):
            unbeaten.append(each)
    places = (round(n * (len(unbeaten) - 1) / (_FRONT - 1)) for n in range(_FRONT))
    return [unbeaten[place].candidate for place in places if unbeaten]


def reason_for(search: Search, pick: Standing | None, needed: int | None) -> str:
    """Why this candidate was picked, or why none was."""
    rule = search.rule
    if not search.tried:
        return "The search ended before anything could be told."
    among = f"{count(len(search.tried), 'candidate')} on {count(search.reached, 'training case')}"
    if pick is None and rule.max_cost and rule.max_cost < 1:
        return f"Of {among}, none costs at most {rule.max_cost:g} times what yours does."
    if pick is None:
        more = f"About {needed:,} cases in all would tell." if needed else "None came close."
        more = more if search.reached == search.count else ""
        return f"Of {among}, none is clearly better, or cheaper and surely as good. {more}".strip()
    if rule.max_cost and (rule.max_cost < 1 or pick.is_better):
        why = f"the best within max_cost={rule.max_cost:g}"
    elif pick.is_better:
        why = "clearly better than yours, and costs no more money"
        why = why if search.unit == "usd" or rule.is_free else why.replace("money", "tokens")
    else:
        why = f"the cheapest that is, with confidence, within {rule.tolerance:g} of yours"
    return f"Of {among}, it is {why}: {_gain_and_cost(search, pick)}."


def notes_on(
    search: Search, standings: list[Standing], pick: Standing | None, trials: Trials
) -> list[str]:
    """What else the user should know: the unit of cost, a better but costlier one, failures."""
    found = []
    if trials.series.ran_out:
        found.append(
            "The total ran out, so this is the best so far, with no held-out comparison. With a "
            "store, the same call under a larger total goes on from here."
        )
    if search.outcomes and search.unit == "tokens":
        why = "No call cost money" if search.rule.is_free else "A price is unknown"
        found.append(f"{why}, so cost is counted in tokens, whichever model they go to.")
    least = pick.gain if pick else 0
    costly = [s for s in standings if s.is_better and s.gain > least and s.cost > search.rule.limit]
    if top := max((s for s in costly if s.cost < math.inf), key=lambda s: s.gain, default=None):
        found.append(
            f"{top.candidate.label} is clearly better than yours but costs more: "
            f"{_gain_and_cost(search, top)}. "
            f"max_cost={math.ceil(top.cost * 10.5) / 10:g} allows it."
        )
    return found + [
        f"{candidate.label} had {count(len(errors), 'failure')}: {clip(errors[0], 160)}"
        for candidate, errors in trials.failures.items()
        if not getattr(candidate, "agree", None)  # such a vote is meant to fail when split
    ]


def _gain_and_cost(search: Search, each: Standing) -> str:
    unit = "cost" if search.unit == "usd" else "tokens"
    return f"{each.gain:+z.3f} in score, at {each.cost:.2f} times the {unit}"


_WIDTH = 88
# The modules from which a name is imported, if they have it.
_HOMES = (
    *(f"brain.{name}" for name in ("patterns", "models", "evals", "tools", "retrieval", "memory")),
    *("brain.authoring", "brain.stores", "brain.testing", "functools", "typing"),
)


class CodeWriter:
    """Writes a pattern as a Python program, with its imports.

    Some objects, such as a lambda, cannot be written as code. `given` has the user's objects under
    expressions such as `models[0]`, which are written in their place.
    """

    def __init__(self, given: dict[str, Any], examples: list[Any]) -> None:
        self._places = {id(v): place for place, v in given.items() if not _parsed(code_of(v))}
        self._examples, self._example_ids = examples, [*map(id, examples)]
        self._seen: dict[str, Any] = {}

    def expression(self, value: Any) -> str:
        token = stand_in.set(self._note)
        try:
            text = code_of(value)
        finally:
            stand_in.reset(token)
        return _wrapped_code(tree.body) if (tree := _parsed(text)) else text

    def program(self, pattern: Any) -> str:
        values = {"pattern": self.expression(pattern)}
        if "examples" in _free_names(values["pattern"]):
            for each in self._examples:
                self.expression(each)  # so that the classes in it are imported
            rows = "".join(f"    {code_of(each)},\n" for each in self._examples)
            values = {"examples": f"[\n{rows}]", **values}
        lines = [f"{name} = {code}" for name, code in values.items()]
        homes = defaultdict(list)
        for name in sorted(_free_names(*values.values()) - {"pattern", "examples"}):
            homes[self._home(name)].append(name)
        own = homes.pop(None, [])
        head = [f"from {home} import {', '.join(homes[home])}" for home in sorted(map(str, homes))]
        if own:
            about = " (`yours` is the pattern that was tuned)" * ("yours" in own)
            head.append(f"# This also needs your own {', '.join(own)}{about}.")
        return "\n\n".join(filter(None, ["\n".join(head), *lines])) + "\n"

    def _note(self, value: Any) -> str | None:
        """Called for each value that is printed. Gives the text to write for it, if any.

        It also remembers the names of classes and functions, so that `_home` can import them.
        """
        if type(value) in (list, tuple) and value and [*map(id, value)] == self._example_ids:
            return "examples"
        for each in (type(value), value):
            if isinstance(name := getattr(each, "__name__", None), str):
                self._seen.setdefault(name, each)
        return self._places.get(id(value))

    def _home(self, name: str) -> str | None:
        """The module to import it from. None if it is in a script, a notebook or a function."""
        if name in ("yours", "models", "space", "key"):
            return None
        value = self._seen.get(name)
        for home in _HOMES:
            found = getattr(importlib.import_module(home), name, None)
            if found is not None and (value is None or found is value):
                return home
        module = getattr(value, "__module__", "__main__")
        is_there = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
        return module if is_there else None


def _parsed(code: str) -> ast.Expression | None:
    """None if it is not a Python expression, such as `<function f at 0x...>`."""
    try:
        return ast.parse(code, mode="eval")
    except SyntaxError:
        return None


def _free_names(*expressions: str) -> set[str]:
    """The names that the code uses and that are neither built in nor a lambda's parameters."""
    trees = list(map(_parsed, expressions))
    nodes = [node for tree in trees if tree for node in ast.walk(tree)] if all(trees) else []
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return used - {node.arg for node in nodes if isinstance(node, ast.arg)} - set(vars(builtins))


def _wrapped_code(node: ast.expr, indent: str = "", before: str = "") -> str:
    """The expression, with one argument or item to a line wherever it is too long."""
    flat, inner = ast.unparse(node), f"{indent}    "
    items: list[tuple[str, ast.expr]]
    if len(indent + before + flat) <= _WIDTH - len("pattern = "):
        return before + flat
    if isinstance(node, ast.Call):
        start, end = f"{ast.unparse(node.func)}(", ")"
        items = [("", a) for a in node.args] + [(f"{k.arg}=", k.value) for k in node.keywords]
    elif isinstance(node, ast.List):
        start, end, items = "[", "]", [("", item) for item in node.elts]
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        start, end, items = "{", "}", [(f"{ast.unparse(k)}: ", v) for k, v in pairs if k]
    else:
        return before + flat
    lines = "".join(f"{inner}{_wrapped_code(item, inner, name)},\n" for name, item in items)
    return f"{before}{start}\n{lines}{indent}{end}"
