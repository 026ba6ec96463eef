"""`brain runs`: looking after the runs in a store."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import click

from brain._values.plain import clip, to_plain
from brain.cli._questions import list_questions
from brain.cli._run import (
    finish,
    login_name,
    make_runner,
    output_options,
    run_and_ask,
    runner_options,
)
from brain.cli._terminal import show, show_table
from brain.patterns import Attachment, Span
from brain.stores import Store, open_store
from brain.stores._store import STATUSES
from brain.stores._stored_run import StoredRun

_MOST_SPANS = 200
_AGAIN = "A fork makes the later effects again: tools from that step on are really called."


def _existing(_context: object, _parameter: object, place: str) -> Store:
    path = place.removeprefix("sqlite:///")
    if "://" not in path and not os.path.exists(os.path.expanduser(path)):
        raise click.BadParameter(f"There is no store at {path}.")
    return open_store(place)


store_option = click.option(
    "--store", metavar="PATH_OR_URL", required=True, callback=_existing, help="Where the runs are."
)


@click.group(
    epilog="""\b
Examples:
  brain runs list --store runs.db --status suspended
  brain runs show ticket-7 --store runs.db --html run.html
  brain runs resume ticket-7 app.py:refunds --store runs.db --decision approve
  brain runs resume ticket-7 app.py:refunds --store runs.db --decision edit --text "Hello"
  brain runs fork ticket-7 app.py:refunds --store runs.db --at 4 --new-id ticket-7b
  brain runs diff ticket-7 ticket-7b --store runs.db
  brain runs delete ticket-7 --store runs.db"""
)
def runs() -> None:
    """List, show, compare, resume, fork and delete stored runs."""


@runs.command("list")
@store_option
@click.option("--status", type=click.Choice(STATUSES), help="Only the runs that have it.")
@click.option("--json", "as_json", is_flag=True, help="Print them as JSON.")
def list_runs(store: Store, status: str | None, as_json: bool) -> None:
    """List the runs, oldest first."""
    found = store.runs(status)
    if as_json:
        show(json.dumps(to_plain(found), indent=2))
    elif not found:
        show("There are no such runs.", err=True)
    else:
        rows = []
        for run in found:
            when = f"{run.updated.astimezone():%Y-%m-%d %H:%M}"
            rows.append((run.id, run.status, when, str(run.usage.model_calls), clip(run.task, 60)))
        show_table(("id", "status", "updated", "calls", "task"), rows)


@runs.command("show")
@click.argument("run_id")
@store_option
@output_options
def show_run(run_id: str, store: Store, as_json: bool, html: Path | None) -> None:
    """Show how a run stands: its answer or questions, its usage and its tree."""
    record = StoredRun(store._tables, run_id).read()
    result = record.result()
    if html is not None:
        result.save_html(html)
    if as_json:
        show(json.dumps(result.to_dict(), indent=2))
        return
    given = "".join(f"given {file!r}\n" for file in getattr(record.task, "attachments", ()))
    show(f"{run_id}: {result.stop_reason}; {result.usage}\n{given}")
    show(list_questions(result.pending) or (result.answer if result.ok else str(result.error)))
    tree = [_span_line(span, len(path) - 1) for span, path in result.trace.paths()]
    more = [f"... and {len(tree) - _MOST_SPANS:,} more; see --html"] * (len(tree) > _MOST_SPANS)
    show("\n".join(["", *tree[:_MOST_SPANS], *more]))


def _span_line(span: Span, depth: int) -> str:
    calls = ", ".join(f"calls {call.name}" for call in getattr(span.value, "tool_calls", ()))
    outcome = (span.answer or calls) if span.ok else f"({span.error or 'unfinished'})"
    kind = "" if span.kind == "pattern" else f"{span.kind} "
    gave = span.value if span.kind == "tool" and isinstance(span.value, list) else []
    outcome = clip(outcome, 70) + "".join(f" {f!r}" for f in gave if isinstance(f, Attachment))
    return f"{'  ' * depth}{kind}{clip(span.name, 40)}  {span.seconds:.1f}s  {outcome}"


@runs.command("diff")
@click.argument("first")
@click.argument("second")
@store_option
def diff_runs(first: str, second: str, store: Store) -> None:
    """Show two runs side by side, and where they part."""
    from brain.evals import diff

    show(str(diff(store.load(first), store.load(second))))


@runs.command("resume")
@click.argument("run_id")
@click.argument("target")
@store_option
@click.option("--decision", help="Such as approve or reject, an answer, or a JSON object.")
@click.option("--text", help="The text that goes with the decision, such as an edit.")
@click.option("--question", metavar="ID", help="Which open question the decision is for.")
@click.option("--by", metavar="NAME", help="Who decided. By default, your login.")
@click.option("--retry-failed", is_flag=True, help="Try again the failures that it ended on.")
@runner_options
def resume(
    run_id: str,
    target: str,
    store: Store,
    decision: str | None,
    text: str | None,
    question: str | None,
    by: str | None,
    retry_failed: bool,
    as_json: bool,
    html: Path | None,
    **settings: Any,
) -> None:
    """Go on with a run. TARGET is the pattern that it was started with."""
    if decision is None and (text is not None or question is not None):
        raise click.UsageError("--text and --question go with --decision.")
    if decision is not None and question is None and len(asked := store.load(run_id).pending) > 1:
        raise click.UsageError(f"Say which with --question ID:\n{list_questions(asked)}")
    runner, given = make_runner(target, store, **settings), _decision(decision, text)
    options: dict[str, Any] = {"by": by or login_name(), "retry_failed": retry_failed}
    options |= {"decision": given} if question is None else {"answers": {question: given}}
    result = run_and_ask(runner, lambda: runner.resume(run_id, **options))
    finish(result, runner, target, as_json, html)


def _decision(decision: str | None, text: str | None) -> Any:
    if decision is not None and decision.lstrip().startswith("{"):
        try:
            return json.loads(decision)
        except ValueError as error:
            raise click.BadParameter(f"It is not JSON: {error}.", param_hint="--decision") from None
    return decision if text is None else {"decision": decision, "text": text}


@runs.command("fork", short_help="Make a new run from a step of a stored one.")
@click.argument("run_id")
@click.argument("target")
@store_option
@click.option("--at", type=int, metavar="N", help="The first step to do again. Without it, a list.")
@click.option("--new-id", metavar="ID", help="A name for the new run.")
@runner_options
def fork(
    run_id: str,
    target: str,
    store: Store,
    at: int | None,
    new_id: str | None,
    as_json: bool,
    html: Path | None,
    **settings: Any,
) -> None:
    """Make a new run that keeps all that had finished before step N, and does the rest with TARGET.

    A fork makes the later effects again: a mail that was sent from step N on is sent once more.
    The first run is not changed.
    """
    steps = [(span, len(path) - 1) for span, path in store.load(run_id).trace.paths()]
    if at is None:
        show("\n".join(f"{span.number:>4}  {_span_line(span, depth)}" for span, depth in steps))
        raise click.UsageError(f"Say with --at N which of these steps to go on from. {_AGAIN}")
    if all(span.number != at for span, _ in steps):
        raise click.UsageError(f"{run_id} has no step {at}. Leave out --at to list its steps.")
    runner = make_runner(target, store, **settings)
    show(_AGAIN, err=True)
    result = run_and_ask(runner, lambda: runner.fork(run_id, at, new_id))
    show(f"The new run is {result.run_id}.", err=True)
    finish(result, runner, target, as_json, html)


@runs.command("delete")
@click.argument("run_id")
@store_option
def delete(run_id: str, store: Store) -> None:
    """Remove a run and all that was kept of it."""
    store.delete(run_id)
    show(f"Deleted {run_id}.", err=True)
