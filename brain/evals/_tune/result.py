"""`Tuned`, the result of `tune`: what the search found, in words and as code."""

from __future__ import annotations

import ast
import bisect
import builtins
import difflib
import importlib
import keyword
import math
import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import attrs

from brain._values.plain import clip, count, visible
from brain._values.secrets import masked_setting
from brain._values.table import columns_of
from brain._values.usage import Usage, as_dict
from brain._views.markup import ROWS, escape, line, page, view
from brain._views.markup import table_html as rows_html
from brain.authoring._showing import code_of, stand_in
from brain.evals._score.evaluate import Comparison
from brain.evals._score.page import STYLE, plot_html, table_html
from brain.evals._score.report import nan_as_none
from brain.evals._score.standings import size_text, table_text
from brain.evals._tables import Table
from brain.evals._tune.candidates import (
    Candidate,
    Combination,
    Tree,
    Variant,
    differing,
    short_names,
    unwrapped,
)
from brain.evals._tune.search import Search, Standing
from brain.evals._tune.trials import Trials
from brain.patterns import settings

_FORMAT = 2  # of `Tuned.to_dict()`
_MOST_CASES = 1_000_000  # that a user is told would settle it
_STYLE = """
.bp.bp .tune-code { margin: 6px 0; padding: 8px 0; border-radius: 6px; background: var(--bp-wash);
  font: 12px/1.6 ui-monospace, Menlo, Consolas, monospace; max-height: 420px; overflow: auto }
.bp.bp .tune-code div { padding: 0 12px; min-height: 1.6em; white-space: pre-wrap;
  overflow-wrap: anywhere;
  background: color-mix(in srgb, var(--tone, transparent) 16%, transparent) }
"""
_TONES = {"+": ' style="--tone: var(--bp-green)"', "-": ' style="--tone: var(--bp-red)"'}


class Candidates(list[dict[str, Any]], Table):
    """A list with a row for each candidate. It also has `to_frame()` and `save(path)`."""

    def _records(self) -> list[dict[str, Any]]:
        return self

    def _repr_html_(self) -> str:
        return rows_html(repr(self), columns_of(self[:ROWS]), len(self))

    def __repr__(self) -> str:
        return f"<{count(len(self), 'candidate')}>"


@attrs.frozen(repr=False, eq=False)
class Tuned:
    """What `tune` gives. It prints as a summary, and a notebook shows it with a plot.

    Attributes:
        pattern: The pick. It is the very pattern that was given, if nothing else was proved.
        name: The pick in a few words, as in `comparison`. `"yours"` is the pattern that was given.
        reason: The headline: what is known of the pick, or of the best that fell short.
        code: Python that builds it, as `pattern`, with any `model=` that `tune` was given, and
            without keys. It imports what it can by name, so save it beside your modules. A comment
            names the rest. A lambda, or closures that share a name, are taken from `yours` and
            `models`, which must then name your arguments. In a vote or a cascade, your tree is
            `original`.
        diff: The lines in which that differs from yours.
        comparison: Yours, the pick and any that fell short, on the held-out cases. None if yours
            has no results on those.
        usage: What it all cost, with any judge, and with what a store had of it.
        cases_needed: If you got your own pattern back, about how many cases would settle it. None
            if the best seems to fall short.
        notes: What else to know, such as failures, the unit of cost and what was spent.
        agreement: The share of tasks on which the pick is known to give your answer. None if it
            was scored against right answers.
        candidates: A dict for each that was tried: its `stage`, its `cost` against yours, its
            `agreement` or `gain` on its `cases`, and if it was tested, what is proved `at_least`.
            The list has `to_frame()` and `save(path)`.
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
    agreement: float | None
    candidates: Candidates

    def to_dict(self) -> dict[str, Any]:
        """JSON data, whose `version` is 2: all but `pattern`."""
        plain = ("name", "reason", "code", "diff", "cases_needed", "notes", "agreement")
        return {
            "version": _FORMAT,
            **{name: getattr(self, name) for name in plain},
            "candidates": list(self.candidates),
            "usage": as_dict(self.usage),
            "comparison": self.comparison and self.comparison.to_dict(),
        }

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write what a notebook shows as one file."""
        Path(path).write_text(page(f"Tuned: {self.name}", self._repr_html_()), encoding="utf-8")

    def _pick_as_best(self) -> Comparison | None:
        """The comparison, showing the pick as its best.

        The held-out cases may favour another candidate, but they must not change the choice.
        """
        if self.comparison is None:
            return None
        shown = attrs.evolve(self.comparison)
        vars(shown).update(best=self.name, _best_word="pick")  # fills in its cached properties
        return shown

    def __repr__(self) -> str:
        parts = [f"Pick: {self.name}. {self.reason}"]
        if table := self._pick_as_best():
            parts.append(f"On {size_text(table)} held out:\n{table_text(table)}")
        return visible("\n\n".join(filter(None, [*parts, self.diff, "\n".join(self.notes)])))

    def _repr_html_(self) -> str:
        parts = [
            f'<div class="cmp-verdict"><span>Pick:</span> {line(self.name, 120)}</div>',
            f'<div class="cmp-soft">{escape(self.reason)}</div>',
        ]
        if table := self._pick_as_best():
            parts += _title(f"On {size_text(table)} held out"), plot_html(table), table_html(table)
        parts += [f'<div class="cmp-note">{escape(note)}</div>' for note in self.notes]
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


def tuned_from(search: Search, writer: CodeWriter) -> Tuned:
    """The result of a search that has ended: the passed candidate worth most, or else yours."""
    trials, yours = search.trials, search.trials.tree.yours
    passed = [each for each in search.tested if each.stage == "passed"]
    pick = max(passed, key=search.rule.worth, default=None)
    short = [each for each in search.tested[-1:] if each.stage != "passed"]
    chosen = pick.candidate if pick else yours
    shown = [yours, chosen, *(each.candidate for each in short)]
    latest = search.standings | {each.candidate: each for each in search.tested}
    names = short_names([*shown, *(each.candidate for each in search.tested), *latest])
    shortfall, needed = _shortfall(search, short[0], names[shown[-1]]) if short else ("", None)
    if pick:
        reason = f"{_claim(trials, pick).capitalize()}."
    elif trials.series.ran_out:
        reason = "The total ran out before anything was proved."
    elif not search.is_yours_tested:
        reason = "Yours gave too few answers to compare with."
    elif not short and any(report._lacks_scores for report in trials.reports.values()):
        reason = "The scorer failed too often to prove anything."
    else:
        reason = f"None qualifies: {shortfall or 'none came near yours and saved enough'}."
    reports = {names[each]: trials.reports[each] for each in shown if search.is_yours_tested}
    tried = {each: name for each, name in names.items() if each is not yours}
    rows = [_row(trials, latest[each], name, each == chosen) for each, name in tried.items()]
    code, diff = writer.program(chosen, trials.key)
    return Tuned(
        pattern=trials.tree.pattern(chosen, trials.key),
        name=names[chosen],
        reason=reason,
        code=code,
        diff=diff,
        comparison=Comparison(reports) if reports else None,
        usage=trials.series.spent,
        cases_needed=None if pick else needed,
        notes=[f"Not picked: {shortfall}."] * bool(pick and short) + _notes(search, names),
        agreement=round(1 + (pick.at_least if pick else 0), 9) if trials.is_agreement else None,
        candidates=Candidates(rows),
    )


def _claim(trials: Trials, each: Standing) -> str:
    """What the test has proved of it, and its cost."""
    gain, cost = round(each.at_least, 9), each.cost
    if trials.is_agreement:
        tasks = "the tasks that yours answers" if trials.failures[trials.tree.yours] else "tasks"
        said = f"gives your answer on at least {100 * (1 + gain):g}% of {tasks}"
    else:
        said = f"at least {gain:g} above" if gain > 0 else f"at most {-gain:g} below"
        said = f"scores {said if gain else 'no lower than'} yours"
        # Nothing can be proved of a mean if a rare score may be anything.
        said += f" (if scores stay from {trials.lowest:g} to {trials.highest:g})" * (each.span > 1)
    ratio = f"{cost:.1g} of" if cost < 0.01 else f"{cost:.2f} {'of' if cost < 1 else 'times'}"
    unit = "cost" if trials.unit == "usd" else "tokens"
    return f"{said}, at {ratio} the {unit}" if cost else f"{said}, at no cost"


def _shortfall(search: Search, each: Standing, name: str) -> tuple[str, int | None]:
    """What is known of one that was tested and cannot be picked, and the cases that it needs."""
    text, before = f"{name} {_claim(search.trials, each)}", search.standings[each.candidate]
    if each.stage == "too costly":
        is_allowed = each.at_least > 0 or search.rule.limit < 1  # by a higher `max_cost`
        return text + f", and needs {_max_cost(each.cost)}" * is_allowed, None
    reports = (search.trials.reports[c] for c in (each.candidate, search.trials.tree.yours))
    if unscored := sum(len(report._unscored) for report in reports):
        return f"{text}, but the scorer failed on {count(unscored, 'answer')}", None
    floor, given = search.rule.floor(before), len(search.trials.cases)
    needed = bisect.bisect(range(_MOST_CASES), False, key=lambda n: each.proves(floor, n / given))
    if needed == _MOST_CASES:
        return f"{text}, and seems to fall short", None
    # So many would pass only half the time, and twice as many about four times in five.
    needed = int(float(f"{2 * needed:.2g}"))
    return f"{text}, and about {needed:,} cases in all should settle it", needed


def _max_cost(cost: float) -> str:
    """The argument that allows this cost and 5% more, rounded up to a tenth."""
    return f"max_cost={math.ceil(min(cost, 1e6) * 10.5) / 10:g}"


def _notes(search: Search, names: dict[Candidate, str]) -> list[str]:
    """What else the user should know: what a claim means, a costlier candidate, failures."""
    trials, found = search.trials, []
    if trials.is_agreement:
        found.append("Agreeing is not being right: where yours is wrong, so is one that agrees.")
        if any(isinstance(c := s.candidate, Combination) and c.agree for s in search.tested):
            found.append("An answer that a cascade leaves to yours counts as agreeing.")
    best = max((each.gain for each in search.standings.values()), default=0)
    if best < -0.5 and not (trials.key or trials.scorer):
        found.append("If the answers are free text, compare them by key= or by a judge.")
    if 2 * (distinct := len({*trials.keys})) < len(trials.cases):
        found.append(f"Only {distinct:,} tasks are distinct. This holds for such traffic alone.")
    if trials.series.ran_out:
        found.append("The total ran out. With a store, the same call under a larger one goes on.")
    if search.standings and trials.unit == "tokens":
        unknown = trials.unpriced
        why = f"A price is unknown for {unknown}" if unknown else "No call cost money"
        found.append(f"{why}, so cost is counted in tokens, whichever model they go to.")
    untested = {*search.survivors} - {each.candidate for each in search.tested}
    for top in search.rule.too_costly(s for c, s in search.standings.items() if c in untested):
        about = f"scored {top.gain:.2f} more than yours in the search"
        found.append(f"{names[top.candidate]} {about}, but needs {_max_cost(top.cost)}.")
    for each, errors in trials.failures.items():
        failures = f"{names.get(each, each.label)} had {count(len(errors), 'failure')}"
        found += [f"{failures}: {clip(error, 160)}" for error in errors[:1]]
    judged = f" The judge's part: {trials.judge_usage}." * bool(trials.judge_usage.model_calls)
    return [*found, f"Spent: {trials.series.spent}.{judged}"]


def _row(trials: Trials, each: Standing, name: str, is_pick: bool) -> dict[str, Any]:
    """Its figures on the held-out cases if it was tested, and else on the search cases."""
    column, base = ("agreement", 1) if trials.is_agreement else ("gain", 0)
    return {
        "name": name,
        "stage": "pick" if is_pick else each.stage,
        "cases": each.gaps.total(),
        column: round(base + each.gain, 9),
        "at_least": nan_as_none(round(base + each.at_least, 9)),
        "cost": each.cost if each.cost < math.inf else None,
        "description": each.candidate.label,
    }


# Writes the pick of `tune` as a Python program.


_WIDTH = 88
# The modules from which a name is imported, if they have it.
_HOMES = (
    *(f"brain.{name}" for name in ("patterns", "models", "evals", "tools", "retrieval", "memory")),
    *("brain.authoring", "brain.stores", "brain.testing", "functools", "typing"),
)
# The arguments of `tune` that a program may need.
_GIVEN = ("yours", "model", "models", "space", "key")
_RESERVED = {*_GIVEN, *dir(builtins), *keyword.kwlist, "pattern", "examples", "replace", "settings"}


class CodeWriter:
    """Writes a candidate as a Python program, with its imports.

    Some objects cannot be written as code, such as a lambda, or closures that share a name. `given`
    has the user's objects under expressions such as `models[0]`, which are written in their place.
    """

    def __init__(self, tree: Tree, given: dict[str, Any], examples: list[Any]) -> None:
        self._tree, self._examples, self._example_ids = tree, examples, [*map(id, examples)]
        self._places: dict[int, str] = {}  # what to write for an object, by its id
        self._seen: dict[str, Any] = {}
        self._ambiguous: set[str] = set()  # the names of several functions or classes
        codes = [(place, value, self._code(value)) for place, value in given.items()]
        for place, value, code in codes:
            if not _parsed(code) or _free_names(code) & self._ambiguous:
                self._places[id(value)] = place

    def program(self, candidate: Candidate, key: Any) -> tuple[str, str]:
        """The program, and the lines in which it differs from that of the user's pattern."""
        before = f"pattern = {self._expression(self._tree.yours.pattern)}"
        values = self._assignments(candidate, key)
        after = "\n".join(f"{name} = {code}" for name, code in values.items())
        diff = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
        if "examples" in _free_names(*values.values()):
            rows = "".join(f"    {self._code(each)},\n" for each in self._examples)
            values = {"examples": f"[\n{rows}]", **values}
        homes = defaultdict(list)
        for name in sorted(_free_names(*values.values()) - values.keys()):
            homes[self._home(name)].append(name)
        own = homes.pop(None, [])
        head = [f"from {home} import {', '.join(homes[home])}" for home in sorted(map(str, homes))]
        if own:
            about = " (`yours` is the pattern that was tuned)" * ("yours" in own)
            head.append(f"# This also needs your own {', '.join(own)}{about}.")
        lines = ["\n".join(head), *(f"{name} = {code}" for name, code in values.items())]
        return "\n\n".join(filter(None, lines)) + "\n", "\n".join(list(diff)[3:])

    def _assignments(self, candidate: Candidate, key: Any) -> dict[str, str]:
        """The code for each variable: `pattern`, and before it the members of a combination."""
        tree, values = self._tree, dict[str, str]()
        if isinstance(candidate, Variant):
            return {"pattern": self._expression(tree.pattern(candidate, key))}
        members = [(voter.label, tree.member(voter)) for voter in candidate.voters]
        whole = tree.pattern(candidate, key, [member for _, member in members])
        taken = {*_free_names(self._code([whole, tree.inner])), *_RESERVED}
        for label, member in ("original", tree.inner), *members:
            name = re.sub(r"^(?=\d|$)", "model_", re.sub(r"(?a)\W+", "_", label[:30]).strip("_"))
            while name in taken or name in values:
                name += "_2"
            self._as_edit(unwrapped(member)[0])
            values[name] = self._expression(member)
            self._places[id(member)] = name
        return values | {"pattern": self._expression(whole)}

    def _as_edit(self, copy: Any) -> None:
        """Have a copy of the user's pattern written as its changes to that, where it can be."""
        inner = self._tree.inner
        if copy is not inner and (old := settings(inner)).keys() == (new := settings(copy)).keys():
            changes = {p: masked_setting(p, v) for p, v in differing(old, new).items()}
            name = self._places[id(inner)]
            self._places[id(copy)] = f"replace({name}, {self._code(changes)})" if changes else name

    def _expression(self, value: Any) -> str:
        text = self._code(value)
        return _wrapped_code(tree.body) if (tree := _parsed(text)) else text

    def _code(self, value: Any) -> str:
        token = stand_in.set(self._note)
        try:
            return code_of(value)
        finally:
            stand_in.reset(token)

    def _note(self, value: Any) -> str | None:
        """Called for each value that is printed. Gives the text to write for it, if any.

        It also remembers the names of classes and functions, so that `_home` can import them.
        """
        if type(value) in (list, tuple) and value and [*map(id, value)] == self._example_ids:
            return "examples"
        for each in (type(value), value):
            if isinstance(name := getattr(each, "__name__", None), str):
                self._ambiguous |= {name} if self._seen.setdefault(name, each) != each else set()
        return self._places.get(id(value))

    def _home(self, name: str) -> str | None:
        """The module to import it from. None if it is in a script, a notebook or a function."""
        if name in _GIVEN:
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
