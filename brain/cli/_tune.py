"""`brain tune`: search for a composition that is worth its cost."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import click

from brain.cli._compare import _COUNT, _SCORERS, _cluster, chosen_scorer
from brain.cli._run import _in_a_folder, output_options
from brain.cli._target import load_target
from brain.cli._terminal import show
from brain.patterns import Budget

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
