"""`brain compare`: several patterns scored on one file of cases.

`brain tune`: search for a composition that is worth its cost.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from brain._values.checks import import_extra
from brain.cli._runs import _in_a_folder, output_options
from brain.cli._target import load_target
from brain.cli._terminal import show
from brain.errors import BrainError, ConfigError
from brain.patterns import Budget

_SCORERS = ("exact", "contains", "f1", "number")
_COUNT = click.IntRange(min=1)


@click.command(short_help="Score patterns on cases, and say which is worth its cost.")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True)
@click.option("--cases", metavar="FILE", required=True, help="CSV, TSV, JSON, JSON Lines or xlsx.")
@click.option("--scorer", type=click.Choice(_SCORERS, case_sensitive=False))
@click.option("--judge", metavar="RUBRIC", help="Have a model grade. A --scorer still decides.")
@click.option("--judge-model", metavar="MODEL", help="The judge's model. By default --model.")
@click.option("--judge-sources", is_flag=True, help="Show the judge each answer's passages.")
@click.option("--task", metavar="COLUMN", help="The column of tasks, if its name is unusual.")
@click.option("--expected", metavar="COLUMN", help="The column of right answers, likewise.")
@click.option("--max-bytes", metavar="N", type=_COUNT, help="The largest file of cases to read.")
@click.option("--limit", metavar="N", type=_COUNT, help="Use only the first N cases.")
@click.option("--repeats", metavar="N", type=_COUNT, default=1, help="Runs for each case.")
@click.option("--model", metavar="MODEL", help="For every call that names none.")
@click.option("--max-usd", metavar="USD", type=float, help="The most that all may cost together.")
@click.option("--workers", metavar="N", type=_COUNT, help="The most runs in flight.")
@click.option("--store", metavar="STORE", help="Keep the runs, so that a rerun does only the rest.")
@click.option("--retry-failed", is_flag=True, help="Try the store's failed runs again.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
@output_options
def compare(
    targets: tuple[str, ...],
    cases: str,
    scorer: str | None,
    judge: str | None,
    judge_model: str | None,
    judge_sources: bool,
    limit: int | None,
    max_usd: float | None,
    scheduler: str | None,
    html: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Run each TARGET on the cases, and print its score and cost. The first is the baseline.

    A TARGET is module:object, file.py:object, a registered name, or names joined by >, | or <->.
    """
    from brain import evals

    if len(set(targets)) < len(targets):
        raise click.BadParameter("One is given twice. Use --repeats.", param_hint="TARGET")
    scoring = chosen_scorer(scorer, judge, judge_model, judge_sources)
    options = {name: value for name, value in given.items() if value is not None}
    reading = {
        name: options.pop(name) for name in ("task", "expected", "max_bytes") & options.keys()
    }
    loaded = evals.load_cases(cases, **reading)[:limit]
    before = set(sys.modules)
    patterns = {target: load_target(target) for target in targets}
    total = None if max_usd is None else Budget(usd=max_usd)
    with _cluster(scheduler, targets, set(sys.modules) - before) as client:
        table = evals.compare(patterns, loaded, scoring, total=total, executor=client, **options)
    show(json.dumps(table.to_dict(), indent=2) if as_json else str(table))
    if html is not None:
        table.save_html(html)
    if not any(result.ok for report in table.reports.values() for result in report.results):
        raise BrainError("Every run failed, so nothing was compared.")
    if table.best is None:
        raise BrainError("The scorer failed on every answer, so nothing was compared.")


def chosen_scorer(scorer: str | None, rubric: str | None, model: str | None, sources: bool) -> Any:
    from brain.evals import judge

    if rubric is not None:
        grader = judge(rubric, model, sources=sources)
        return grader if scorer is None else {scorer: scorer, "judge": grader}
    if model is not None or sources:
        raise click.UsageError("--judge-model and --judge-sources need --judge RUBRIC.")
    if scorer is None:
        raise click.UsageError(f"Give --scorer ({', '.join(_SCORERS)}), or --judge RUBRIC.")
    return scorer


@contextlib.contextmanager
def _cluster(address: str | None, targets: tuple[str, ...], modules: set[str]) -> Iterator[Any]:
    if address is None:
        yield None
        return
    distributed, pickler = (import_extra(name, "dask") for name in ("distributed", "cloudpickle"))
    # The workers cannot import what lies here or beside a target's file, so its code is sent.
    files = (Path(place) for t in targets if (place := t.rpartition(":")[0]).endswith(".py"))
    folders = {Path.cwd().resolve(), *(file.expanduser().resolve().parent for file in files)}
    for name in modules:
        file, top = getattr(sys.modules[name], "__file__", None), name.partition(".")[0]
        places = [folder / each for folder in folders for each in (top, f"{top}.py")]
        if file and top != "brain" and any(map(Path(file).resolve().is_relative_to, places)):
            pickler.register_pickle_by_value(sys.modules[name])
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Dask scheduler answers at {address!r}: {error}") from None
    with client:
        yield client


_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def _space(_context: object, _parameter: object, given: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {path: json.loads(values) for path, values in (g.split("=", 1) for g in given)}
    except ValueError:
        raise click.BadParameter("Give a path and a JSON list, such as 'top_k=[1, 3]'.") from None


@click.command(short_help="Find a composition that is as good for less, or better.")
@click.argument("target")
@click.option("--cases", metavar="FILE", required=True, help="CSV, TSV, JSON, JSON Lines or xlsx.")
@click.option("--scorer", type=click.Choice(_SCORERS, case_sensitive=False))
@click.option("--judge", metavar="RUBRIC", help="Have a model grade. A --scorer still decides.")
@click.option("--judge-model", metavar="MODEL", help="The judge's model. By default --model.")
@click.option("--judge-sources", is_flag=True, help="Show the judge each answer's passages.")
@click.option("--try", "models", metavar="MODEL", multiple=True, help="A model to try. Repeatable.")
@click.option("--space", metavar="PATH=LIST", multiple=True, callback=_space, help="Values to try.")
@click.option("--shots", metavar="N", type=int, multiple=True, help="Try showing N examples.")
@click.option("--instructions", metavar="MODEL", help="Have this model rewrite the instructions.")
@click.option("--tolerance", type=float, help="How much lower a score is as good. By default 0.01.")
@click.option("--max-cost", metavar="TIMES", type=float, help="Pick the best within this multiple.")
@click.option("--held-out", metavar="SHARE", type=float, help="For the comparison. By default 0.3.")
@click.option("--seed", type=int, help="For splitting the cases.")
@click.option("--repeat-tools", is_flag=True, help="It is safe to call its tools many times.")
@click.option("--task", metavar="COLUMN", help="The column of tasks, if its name is unusual.")
@click.option("--expected", metavar="COLUMN", help="The column of right answers, likewise.")
@click.option("--max-bytes", metavar="N", type=_COUNT, help="The largest file of cases to read.")
@click.option("--limit", metavar="N", type=_COUNT, help="Use only the first N cases.")
@click.option("--model", metavar="MODEL", help="For every call that names none.")
@click.option("--max-usd", metavar="USD", type=float, help="The most that the search may cost.")
@click.option("--workers", metavar="N", type=_COUNT, help="The most runs in flight.")
@click.option("--store", metavar="STORE", help="Keep the runs, so that a rerun does only the rest.")
@click.option("--retry-failed", is_flag=True, help="Try the store's failed runs again.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
@click.option("--code", metavar="FILE", type=_FILE, callback=_in_a_folder, help="Save the code.")
@output_options
def tune(
    target: str,
    cases: str,
    limit: int | None,
    max_usd: float | None,
    scheduler: str | None,
    code: Path | None,
    html: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Try other models and settings in TARGET, and print the pick with the code that builds it.

    A TARGET is module:object, file.py:object, a registered name, or names joined by >, | or <->.
    """
    from brain import evals

    scoring = chosen_scorer(*map(given.pop, ("scorer", "judge", "judge_model", "judge_sources")))
    options = {name: value for name, value in given.items() if value is not None}
    reading = {
        name: options.pop(name) for name in ("task", "expected", "max_bytes") & options.keys()
    }
    loaded = evals.load_cases(cases, **reading)[:limit]
    before = set(sys.modules)
    pattern = load_target(target)
    total = None if max_usd is None else Budget(usd=max_usd)
    with _cluster(scheduler, (target,), set(sys.modules) - before) as client:
        tuned = evals.tune(pattern, loaded, scoring, total=total, executor=client, **options)
    text = str(tuned) if code else f"{tuned}\n\n{tuned.code.rstrip()}"
    show(json.dumps(tuned.to_dict(), indent=2) if as_json else text)
    if code is not None:
        code.write_text(tuned.code, encoding="utf-8")
    if html is not None:
        tuned.save_html(html)
