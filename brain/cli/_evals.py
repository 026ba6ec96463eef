"""`brain compare` and `brain tune`, which score patterns on cases from a file or a store."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click import argument, option

from brain._values.checks import import_extra
from brain.cli._target import (
    count_option,
    load_object,
    load_target,
    model_option,
    option_group,
    output_file_option,
    output_options,
)
from brain.cli._terminal import show
from brain.errors import BrainError, ConfigError
from brain.patterns import Budget

_SCORERS = ("exact", "contains", "f1", "number", "fields", "retrieved")

_scoring_options = option_group(
    option("--cases", metavar="FILE", required=True, help="CSV, JSON, xlsx or such, or a store."),
    option("--scorer", type=click.Choice(_SCORERS, case_sensitive=False)),
    option("--judge", metavar="RUBRIC", help="Have a model grade. A --scorer still decides."),
    option("--judge-model", metavar="MODEL", help="The judge's model. By default --model."),
    option("--judge-sources", is_flag=True, help="Show the judge each answer's passages."),
)
_reading_options = option_group(
    option("--task", metavar="COLUMN", help="The column of tasks, if its name is unusual."),
    option("--expected", metavar="COLUMN", help="The column of right answers, likewise."),
    count_option("--max-bytes", "The largest file of cases to read."),
    count_option("--limit", "Use only the first N cases."),
)
_batch_options = option_group(
    count_option("--workers", "The most runs in flight. By default, what fits."),
    option("--store", metavar="STORE", help="Keep the runs, so that a rerun does only the rest."),
    option("--retry-failed", is_flag=True, help="Try the store's failed runs again."),
    option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
)


@click.command(short_help="Score patterns on cases, and say which is worth its cost.")
@argument("targets", metavar="TARGET...", nargs=-1, required=True)
@_scoring_options
@_reading_options
@count_option("--repeats", "Runs for each case.", default=1)
@model_option
@option("--max-usd", metavar="USD", type=float, help="The most that all may cost together.")
@_batch_options
@output_options
def compare(targets: tuple[str, ...], html: Path | None, as_json: bool, **given: Any) -> None:
    """Run each TARGET on the cases, and print its score and cost. The first is the baseline.

    A TARGET is module:object, file.py:object, a registered name, or names joined by >, | or <->.
    """
    from brain import evals
    from brain.evals._score.standings import headline_reason

    if given["scorer"] is None and given["judge"] is None:
        raise click.UsageError(f"Give --scorer ({', '.join(_SCORERS)}), or --judge RUBRIC.")
    if len(set(targets)) < len(targets):
        raise click.BadParameter("One is given twice. Use --repeats.", param_hint="TARGET")
    with _prepared(targets, given) as (patterns, cases, scorer, options):
        table = evals.compare(patterns, cases, scorer, **options)
    show(json.dumps(table.to_dict(), indent=2) if as_json else str(table))
    if html is not None:
        table.save_html(html)
    if table.best is None:
        raise BrainError(f"There is no winner. {headline_reason(table)}")


def _space(_context: object, _parameter: object, given: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {path: json.loads(values) for path, values in (g.split("=", 1) for g in given)}
    except ValueError:
        raise click.BadParameter("Give a path and a JSON list, such as 'top_k=[1, 3]'.") from None


@click.command(short_help="Find a cheaper composition that gives the same answers, or better.")
@argument("target")
@_scoring_options
@option("--try", "models", metavar="MODEL", multiple=True, help="A model to try. Repeatable.")
@option("--space", metavar="PATH=LIST", multiple=True, callback=_space, help="Values to try.")
@option("--shots", metavar="N", type=int, multiple=True, help="Try showing N examples.")
@option("--instructions", metavar="MODEL", help="Have this model rewrite the instructions.")
@option("--agreement", metavar="SHARE", type=float, help="To give your answer on. By default 0.95.")
@option("--key", metavar="MODULE:FUNCTION", help="What must be equal for two answers to agree.")
@option("--tolerance", type=float, help="How much lower a score is as good. By default 0.01.")
@option("--max-cost", metavar="TIMES", type=float, help="Pick the best within this multiple.")
@option("--held-out", metavar="SHARE", type=float, help="To test on. By default 0.7.")
@option("--seed", type=int, help="For splitting the cases.")
@option("--repeat-tools", is_flag=True, help="It is safe to call its tools many times.")
@_reading_options
@model_option
@option("--max-usd", metavar="USD", type=float, help="The most that the search may cost.")
@_batch_options
@output_file_option("--code", "Save the code.")
@output_options
def tune(target: str, code: Path | None, html: Path | None, as_json: bool, **given: Any) -> None:
    """Try other models and settings in TARGET, and print the pick with the code that builds it.

    With no --scorer or --judge it needs no right answers: the pick must give TARGET's own.

    A TARGET is module:object, file.py:object, a registered name, or names joined by >, | or <->.
    """
    from brain import evals

    given["key"] = given["key"] and load_object(given["key"])
    with _prepared((target,), given) as (patterns, cases, scorer, options):
        tuned = evals.tune(patterns[target], cases, scorer, **options)
    text = str(tuned) if code else f"{tuned}\n\n{tuned.code.rstrip()}"
    show(json.dumps(tuned.to_dict(), indent=2) if as_json else text)
    if code is not None:
        code.write_text(tuned.code, encoding="utf-8")
    if html is not None:
        tuned.save_html(html)


@contextlib.contextmanager
def _prepared(targets: tuple[str, ...], given: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Turn the options that both commands share into the arguments that `brain.evals` takes.

    It yields the patterns by target, the cases, the scorer, and the remaining keywords. Those that
    were not given are left out, so that the library's defaults apply.
    """
    from brain.evals import load_cases
    from brain.evals._cases import is_store

    is_labelled = given["scorer"] is not None
    scorer = _scorer(*map(given.pop, ("scorer", "judge", "judge_model", "judge_sources")))
    path, limit, max_usd, scheduler = map(given.pop, ("cases", "limit", "max_usd", "scheduler"))
    options = {name: value for name, value in given.items() if value is not None}
    reading = {key: options.pop(key) for key in ("task", "expected", "max_bytes") & options.keys()}
    cases = load_cases(path, **reading)
    if is_labelled and is_store(path):
        runs, cases = len(cases), [case for case in cases if case.expected is not None]
        note = f"A reviewer approved or wrote the answers of {len(cases):,} of {runs:,} runs."
        show(note, err=True)
    before = set(sys.modules)
    patterns = {target: load_target(target) for target in targets}
    total = None if max_usd is None else Budget(usd=max_usd)
    with _cluster(scheduler, targets, set(sys.modules) - before) as client:
        yield patterns, cases[:limit], scorer, {**options, "total": total, "executor": client}


def _scorer(scorer: str | None, rubric: str | None, model: str | None, sources: bool) -> Any:
    """The scorer, the judge, both or None. With both, the scorer is first, so that it decides."""
    from brain.evals import judge

    if rubric is not None:
        grader = judge(rubric, model, sources=sources)
        return grader if scorer is None else {scorer: scorer, "judge": grader}
    if model is not None or sources:
        raise click.UsageError("--judge-model and --judge-sources need --judge RUBRIC.")
    return scorer


def _cluster(address: str | None, targets: tuple[str, ...], modules: set[str]) -> Any:
    """A context manager that gives a Dask client, or None if there is no address.

    `modules` are the names of those that loading the targets imported.
    """
    if address is None:
        return contextlib.nullcontext()
    distributed, pickler = (import_extra(name, "dask") for name in ("distributed", "cloudpickle"))
    # Workers cannot import modules from the current folder or from beside a target's file. So those
    # are pickled by value, which sends their code along.
    files = (Path(place) for t in targets if (place := t.rpartition(":")[0]).endswith(".py"))
    folders = {Path.cwd().resolve(), *(file.expanduser().resolve().parent for file in files)}
    for name in modules:
        file, top = getattr(sys.modules[name], "__file__", None), name.partition(".")[0]
        places = [folder / each for folder in folders for each in (top, f"{top}.py")]
        if file and top != "brain" and any(map(Path(file).resolve().is_relative_to, places)):
            pickler.register_pickle_by_value(sys.modules[name])
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Dask scheduler answers at {address!r}: {error}") from None
