"""`brain run`, which starts a run, and `brain runs`, which inspects and continues stored ones.

Standard output gets only the answer or the JSON, so that it can be piped. Progress, questions and
whatever the pattern prints go to standard error.
"""

from __future__ import annotations

import functools
import getpass
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import attrs
import click

from brain._files.text import UnreadableError, decode
from brain._values.checks import EXAMPLE_MODEL
from brain._values.plain import clip, to_plain
from brain.authoring import awaited
from brain.cli._keyboard import Keyboard
from brain.cli._target import as_runner, load_object, load_target
from brain.cli._terminal import (
    ask_at_terminal,
    describe_questions,
    list_questions,
    show,
    show_answer,
    show_table,
)
from brain.display import Progress
from brain.errors import BrainError, PatternError
from brain.patterns import Attachment, Budget, PatternResult, Runner, Span
from brain.stores import RunInfo, Store, open_store
from brain.stores._store import STATUSES
from brain.stores._stored_run import StoredRun

Decorator = Callable[[Any], Any]

_SUSPENDED = 3  # the exit status of a run that waits
_MOST_SPANS = 200
_FORK_WARNING = "A fork makes the later effects again: tools from that step on are really called."


def option_group(*options: Decorator) -> Decorator:
    """Several click options as one decorator, for the commands that share them."""
    return lambda command: functools.reduce(lambda f, add: add(f), reversed(options), command)


def output_file_option(name: str, help: str) -> Decorator:
    """An option for a file to write. Its folder is checked at once, before a run costs money."""

    def check(_context: object, _parameter: object, path: Path | None) -> Path | None:
        if path is not None and not path.resolve().parent.is_dir():
            raise click.BadParameter(f"There is no folder {path.resolve().parent}.")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(name, metavar="FILE", type=kind, callback=check, help=help)


def existing_store(place: str) -> Store:
    """Open a store, but do not create one at a mistyped path."""
    path = place.removeprefix("sqlite:///")
    if "://" not in path and not os.path.exists(os.path.expanduser(path)):
        raise click.BadParameter(f"There is no store at {path}.", param_hint="'--store'")
    return open_store(place)


def stored_runner(
    target: str, place: str | None, model: str | None, may_create: bool = False
) -> Runner:
    """TARGET's Runner, with the store that `--store` names, or else its own."""
    store = None if place is None else Store(place) if may_create else existing_store(place)
    runner = _runner_for(target, store, model)
    if runner.store is None:
        raise click.UsageError(f"{target} is no Runner with a store. Give --store.")
    return runner


def _runner_for(target: str, store: Store | None, model: str | None) -> Runner:
    with redirect_stdout(sys.stderr):
        runner = as_runner(load_target(target), model or None)
    runner.store = store or runner.store
    return runner


class ContextOption:
    """What `--context` gave: JSON, an object, or a function that makes one from a `RunInfo`."""

    def __init__(self, text: str | None) -> None:
        self.text, self._given = text, None
        if text is not None and text.lstrip().startswith(("{", "[", '"')):
            self._given = from_json(text, "--context")
        elif text is not None:
            with redirect_stdout(sys.stderr):
                self._given = load_object(text)

    def for_new_run(self) -> Any:
        if callable(self._given):
            raise click.UsageError("A new run has no RunInfo yet. Give --context as JSON.")
        return self._given

    def for_stored_run(self, info: RunInfo) -> Any:
        return self._given(info) if callable(self._given) else self._given


context_option = click.option(
    "--context",
    metavar="CONTEXT",
    callback=lambda _context, _parameter, text: ContextOption(text),
    help="As JSON, or as module:function of a stored run's RunInfo.",
)
_ABOUT_MODEL = f"For every call that names none, such as {EXAMPLE_MODEL}. By default BRAIN_MODEL."
model_option = click.option("--model", metavar="MODEL", help=_ABOUT_MODEL)
output_options = option_group(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    output_file_option("--html", "Also save the result as a page."),
)
_job_options = option_group(
    model_option,
    context_option,
    click.option(
        "--max-calls", type=click.IntRange(0), metavar="N", help="The most model calls in all."
    ),
    click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
    output_options,
)
store_option = click.option(
    "--store",
    metavar="PATH_OR_URL",
    required=True,
    callback=lambda _context, _parameter, place: existing_store(place),
    help="Where the runs are.",
)
own_store_option = click.option(
    "--store", metavar="PATH_OR_URL", help="Where the runs are. By default in TARGET's own store."
)


class _Job:
    """What `run`, `resume` and `fork` share: TARGET's Runner, set up by `_job_options`."""

    def __init__(self, target: str, runner: Runner, options: dict[str, Any]) -> None:
        self._target, self._runner, self._options = target, runner, options
        if (max_calls := options["max_calls"]) is not None:
            if callable(runner.budget) or (runner.budget and runner.budget.key):
                raise click.UsageError("--max-calls cannot change a shared budget. Leave it out.")
            runner.budget = attrs.evolve(runner.budget or Budget(), model_calls=max_calls)
        others = [listener for listener in runner.on_event if not isinstance(listener, Progress)]
        runner.on_event = others if options["quiet"] else [*others, Progress()]

    @property
    def store(self) -> Store:
        return self._runner._store_for("resume")

    def context_for(self, run_id: str) -> Any:
        option, store = self._options["context"], self.store
        return option.text and awaited(
            option.for_stored_run(store._info_of(store._stored_run(run_id)))
        )

    def run(self, start: Callable[[Runner], PatternResult]) -> PatternResult:
        """Call `start`. If a person is at the terminal, ask them each question and resume."""
        keyboard = Keyboard.if_at_terminal(self._runner, quiet=self._options["quiet"])
        unread = keyboard.unread if keyboard else []
        try:
            with keyboard.listening() if keyboard else redirect_stdout(sys.stderr):
                result = start(self._runner)
                while result.pending and sys.stdin.isatty() and sys.stderr.isatty():
                    if keyboard:
                        keyboard.lend()
                    if not (answers := ask_at_terminal(result.pending)):
                        break
                    result = self._runner.resume(result, answers=answers, by=_login_name())
            unread = [*result.metadata.get("unread_steering", ()), *unread]
        finally:
            for text in dict.fromkeys(unread):
                show(f"No agent has read: {text}", err=True)
        return result

    def finish(self, result: PatternResult) -> None:
        """Print the result, and exit with the status that it calls for."""
        if self._options["as_json"]:
            show(json.dumps(result.to_dict(), indent=2))
        elif result.ok:
            show_answer(result.answer)
        if self._options["html"] is not None:
            result.save_html(self._options["html"])
        if result.suspended:
            given = [self._target]
            for name in "model", "max_calls":
                if (value := self._options[name]) is not None:
                    given += [f"--{name.replace('_', '-')}", str(value)]
            if (context := self._options["context"].text) is not None:
                given += ["--context", context]
            show(describe_questions(result, given, self._runner.store), err=True)
            raise click.exceptions.Exit(_SUSPENDED)
        if not result.ok:
            kept = "" if self._runner.store is None else f" (run {result.run_id})"
            why, cause = str(result).removeprefix("error: "), result.exception
            if cause and not isinstance(cause, BrainError) and type(cause).__name__ not in why:
                why += f" ({type(cause).__name__})"
            raise PatternError(why + kept, result)


def _login_name() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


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
@_job_options
def run(
    target: str,
    task: str | None,
    attach: tuple[str, ...],
    store: str | None,
    run_id: str | None,
    conversation: str | None,
    **options: Any,
) -> None:
    """Run TARGET on TASK, or on standard input if there is no TASK.

    TARGET is module:object, file.py:object, a name from `brain patterns`, or such names joined by
    > (a chain), | (side by side) or <-> (draft and critique).
    """
    files = [Attachment(source) for source in attach]
    place = None if store is None else Store(store)
    job = _Job(target, _runner_for(target, place, options["model"]), options)
    text = read_task(task)
    given: Any = [text, *files] if files else text
    keywords = {} if conversation is None else {"conversation": conversation}
    context = options["context"].for_new_run()
    job.finish(job.run(lambda r: r.run(given, run_id=run_id, context=context, **keywords)))


def read_task(given: str | None) -> str:
    """The TASK argument, or standard input in its place."""
    text = _read_input() if given is None or given == "-" else given
    if not text.strip():
        raise click.UsageError("There is no task. Give one as an argument or on standard input.")
    return text


def _read_input() -> str:
    if sys.stdin.isatty():
        show("Type the task, and end it with Ctrl-D (Ctrl-Z on Windows).", err=True)
    try:
        return decode(sys.stdin.buffer.read()).replace("\r\n", "\n").removesuffix("\n")
    except UnreadableError as error:
        raise click.UsageError(f"Cannot read the task: {error}.") from None


@click.group(
    epilog="""\b
Examples:
  brain runs list --store runs.db --status suspended
  brain runs show ticket-7 --store runs.db --html run.html
  brain runs resume ticket-7 app.py:refunds --store runs.db --decision approve
  brain runs resume ticket-7 app.py:refunds --store runs.db --decision edit --text "Hello"
  brain runs fork ticket-7 app.py:refunds --store runs.db --at 4 --new-id ticket-7b
  brain runs diff ticket-7 ticket-7b --store runs.db
  brain runs start app.py:orders "Order 7" --run-id 7
  brain runs send 7 paid '{"amount": 40}' --store runs.db
  brain runs steer 7 "Ship it by air" --store runs.db
  brain runs check app.py:orders
  brain runs delete ticket-7 --store runs.db
  brain runs erase --tag user=ada --store runs.db"""
)
def runs() -> None:
    """Start, inspect, resume and delete stored runs."""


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
    calls = ", ".join(f"calls {call.name}" for call in getattr(span._reply, "tool_calls", ()))
    outcome = (span.answer or calls) if span.ok else f"({span.error or 'unfinished'})"
    kind = "" if span.kind == "pattern" else f"{span.kind} "
    gave = span._returned if span.kind == "tool" and isinstance(span._returned, list) else []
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
@own_store_option
@click.option("--decision", help="Such as approve or reject, an answer, or a JSON object.")
@click.option("--text", help="The text that goes with the decision, such as an edit.")
@click.option("--question", metavar="ID", help="Which open question the decision is for.")
@click.option("--by", metavar="NAME", help="Who decided. By default, your login.")
@click.option("--retry-failed", is_flag=True, help="Try again the failures that it ended on.")
@_job_options
def resume(
    run_id: str,
    target: str,
    store: str | None,
    decision: str | None,
    text: str | None,
    question: str | None,
    by: str | None,
    retry_failed: bool,
    **options: Any,
) -> None:
    """Go on with a run. TARGET is the pattern that it was started with."""
    if decision is None and (text is not None or question is not None):
        raise click.UsageError("--text and --question go with --decision.")
    job = _Job(target, stored_runner(target, store, options["model"]), options)
    asked = job.store.load(run_id).pending if decision is not None and question is None else []
    if len(asked) > 1:
        raise click.UsageError(f"Say which with --question ID:\n{list_questions(asked)}")
    given = _decision(decision, text)
    keywords: dict[str, Any] = {"by": by or _login_name(), "retry_failed": retry_failed}
    keywords |= {"decision": given} if question is None else {"answers": {question: given}}
    keywords["context"] = job.context_for(run_id)
    job.finish(job.run(lambda runner: runner.resume(run_id, **keywords)))


def _decision(decision: str | None, text: str | None) -> Any:
    """`--decision` and `--text` in the form that `Runner.resume` takes."""
    if decision is not None and decision.lstrip().startswith("{"):
        return from_json(decision, "--decision")
    return decision if text is None else {"decision": decision, "text": text}


def from_json(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"It is not JSON: {error}.", param_hint=option) from None


@runs.command("fork", short_help="Make a new run from a step of a stored one.")
@click.argument("run_id")
@click.argument("target")
@own_store_option
@click.option("--at", type=int, metavar="N", help="The first step to do again. Without it, a list.")
@click.option("--new-id", metavar="ID", help="A name for the new run.")
@_job_options
def fork(
    run_id: str, target: str, store: str | None, at: int | None, new_id: str | None, **options: Any
) -> None:
    """Make a new run that keeps all that had finished before step N, and does the rest with TARGET.

    A fork makes the later effects again: a mail that was sent from step N on is sent once more.
    The first run is not changed.
    """
    job = _Job(target, stored_runner(target, store, options["model"]), options)
    steps = [(span, len(path) - 1) for span, path in job.store.load(run_id).trace.paths()]
    if at is None:
        show("\n".join(f"{span.number:>4}  {_span_line(span, depth)}" for span, depth in steps))
        raise click.UsageError(
            f"Say with --at N which of these steps to go on from. {_FORK_WARNING}"
        )
    if all(span.number != at for span, _ in steps):
        raise click.UsageError(f"{run_id} has no step {at}. Leave out --at to list its steps.")
    show(_FORK_WARNING, err=True)
    context = job.context_for(run_id)
    result = job.run(lambda runner: runner.fork(run_id, at, new_id, context=context))
    show(f"The new run is {result.run_id}.", err=True)
    job.finish(result)


@runs.command("delete")
@click.argument("run_id")
@store_option
def delete(run_id: str, store: Store) -> None:
    """Remove a run and all that was kept of it."""
    store.delete(run_id)
    show(f"Deleted {run_id}.", err=True)
