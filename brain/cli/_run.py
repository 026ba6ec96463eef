"""`brain run`, and what it shares with `brain runs resume`."""

from __future__ import annotations

import getpass
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import attrs
import click

from brain._files.text import UnreadableError, decode
from brain.cli._questions import ask_at_terminal, describe_questions
from brain.cli._target import as_runner, load_target
from brain.cli._terminal import show, show_answer
from brain.display import Progress
from brain.errors import BrainError, PatternError
from brain.patterns import Attachment, Budget, PatternResult, Runner
from brain.stores import Store

F = TypeVar("F", bound=Callable[..., Any])
SUSPENDED = 3


def _in_a_folder(_context: object, _parameter: object, path: Path | None) -> Path | None:
    if path is not None and not path.resolve().parent.is_dir():  # fail before the run costs money
        raise click.BadParameter(f"There is no folder {path.resolve().parent}.")
    return path


def output_options(command: F) -> F:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    html = click.option(
        "--html",
        metavar="FILE",
        type=click.Path(dir_okay=False, writable=True, path_type=Path),
        callback=_in_a_folder,
        help="Also save the result as a page.",
    )
    return as_json(html(command))


def runner_options(command: F) -> F:
    model = click.option("--model", metavar="MODEL", help="For every call that names none.")
    calls = click.option(
        "--max-calls", type=click.IntRange(0), metavar="N", help="The most model calls in all."
    )
    quiet = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
    return model(calls(quiet(output_options(command))))


@click.command(
    short_help="Run a pattern on a task.",
    epilog="""\b
Examples:
  brain run writer "A haiku on rain"
  brain run "writer <-> critic" "A tagline for a bakery" --max-calls 6
  brain run writer "Describe this" --attach photo.jpg
  cat report.txt | brain run summarizer --json
  brain run app.py:refunds "Order 7" --store runs.db --run-id ticket-7""",
)
@click.argument("target")
@click.argument("task", required=False)
@click.option(
    "--attach",
    metavar="FILE",
    multiple=True,
    help="An image, a PDF or audio that goes with the task. May be given more than once.",
)
@click.option("--store", metavar="PATH_OR_URL", help="Keep the run here, so that it can resume.")
@click.option("--run-id", metavar="ID", help="A name for the run. A stored one goes on.")
@click.option("--conversation", metavar="ID", help="For a Chat: whose message this is.")
@runner_options
def run(
    target: str,
    task: str | None,
    attach: tuple[str, ...],
    store: str | None,
    run_id: str | None,
    conversation: str | None,
    as_json: bool,
    html: Path | None,
    **settings: Any,
) -> None:
    """Run TARGET on TASK, or on standard input if there is no TASK.

    TARGET is module:object, file.py:object, a name from `brain patterns`, or such names joined by
    > (a chain), | (side by side) or <-> (draft and critique).
    """
    files = [Attachment(source) for source in attach]
    runner = make_runner(target, None if store is None else Store(store), **settings)
    text = _read_task() if task is None or task == "-" else task
    if not text.strip():
        raise click.UsageError("There is no task. Give one as an argument or on standard input.")
    given: Any = [text, *files] if files else text
    keywords = {} if conversation is None else {"conversation": conversation}
    result = run_and_ask(runner, lambda: runner.run(given, run_id=run_id, **keywords))
    finish(result, runner, target, as_json, html)


def _read_task() -> str:
    if sys.stdin.isatty():
        show("Type the task, and end it with Ctrl-D (Ctrl-Z on Windows).", err=True)
    try:
        return decode(sys.stdin.buffer.read()).replace("\r\n", "\n").removesuffix("\n")
    except UnreadableError as error:
        raise click.UsageError(f"Cannot read the task: {error}.") from None


def make_runner(
    target: str, store: Store | None, *, model: str | None, max_calls: int | None, quiet: bool
) -> Runner:
    """The target under the command line's settings. One that is a Runner stays the outermost."""
    with redirect_stdout(sys.stderr):
        pattern = load_target(target)
    runner = as_runner(pattern, model or None)
    runner.store = store or runner.store
    if max_calls is not None:
        if callable(runner.budget) or (runner.budget and runner.budget.key):
            raise click.UsageError("--max-calls cannot change a shared budget. Leave it out.")
        runner.budget = attrs.evolve(runner.budget or Budget(), model_calls=max_calls)
    others = [listener for listener in runner.on_event if not isinstance(listener, Progress)]
    runner.on_event = others if quiet else [*others, Progress()]
    return runner


def run_and_ask(runner: Runner, start: Callable[[], PatternResult]) -> PatternResult:
    """Run, asking each question there and then if a person is at the terminal."""
    with redirect_stdout(sys.stderr):  # stdout is for the answer, whatever the pattern prints
        result = start()
        while result.suspended and sys.stdin.isatty() and sys.stderr.isatty():
            if not (answers := ask_at_terminal(result.pending)):
                break
            result = runner.resume(result, answers=answers, by=login_name())
    return result


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


def finish(
    result: PatternResult, runner: Runner, target: str, as_json: bool, html: Path | None
) -> None:
    """Print the result, and leave with the exit status that it calls for."""
    if as_json:
        show(json.dumps(result.to_dict(), indent=2))
    elif result.ok:
        show_answer(result.answer)
    if html is not None:
        result.save_html(html)
    if result.suspended:
        show(describe_questions(result, target, runner.store), err=True)
        raise click.exceptions.Exit(SUSPENDED)
    if not result.ok:
        kept = "" if runner.store is None else f" (run {result.run_id})"
        why, cause = str(result).removeprefix("error: "), result.exception
        if cause and not isinstance(cause, BrainError) and type(cause).__name__ not in why:
            why += f" ({type(cause).__name__})"
        raise PatternError(why + kept, result)
