"""The commands that do runs, `brain run` and `brain work`, and `brain runs` for stored ones.

Standard output gets only the answer or the JSON, so that it can be piped. Progress, questions and
whatever the pattern prints go to standard error.
"""

from __future__ import annotations

import datetime
import getpass
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
from click import argument, option

from brain._files.text import UnreadableError, decode
from brain._runtime.record import STEERING
from brain._values import checks
from brain._values.plain import clip, count, to_plain
from brain.authoring import awaited
from brain.cli._target import (
    ContextOption,
    context_option,
    count_option,
    existing_store,
    from_json,
    load_runner,
    model_option,
    option_group,
    output_options,
    own_store_option,
    store_option,
    stored_runner,
)
from brain.cli._terminal import (
    Keyboard,
    ask_at_terminal,
    describe_questions,
    list_questions,
    show,
    show_answer,
    show_json,
    show_table,
)
from brain.display import Progress
from brain.errors import BrainError, ConfigError, PatternError
from brain.patterns import Attachment, Budget, PatternResult, Runner, Span
from brain.stores import Store
from brain.stores._store import STATUSES
from brain.stores._stored_run import StoredRun

_SUSPENDED = 3  # the exit status of a run that waits
_MOST_SPANS = 200
_FORK_WARNING = "A fork makes the later effects again: tools from that step on are really called."


_job_options = option_group(
    model_option,
    context_option,
    option("--max-calls", type=click.IntRange(0), metavar="N", help="The most model calls in all."),
    option("--quiet", "-q", is_flag=True, help="Show no progress."),
    output_options,
)


_conversation_option = option("--conversation", metavar="ID", help="For a Chat: whose turn it is.")


class _Job:
    """What `run`, `resume` and `fork` share: TARGET's Runner, set up by `_job_options`."""

    def __init__(self, runner: Runner, options: dict[str, Any]) -> None:
        self.runner, self._options = runner, options
        if (max_calls := options["max_calls"]) is not None:
            if callable(runner.budget) or (runner.budget and runner.budget.key):
                raise click.UsageError("--max-calls cannot change a shared budget. Leave it out.")
            runner.budget = attrs.evolve(runner.budget or Budget(), model_calls=max_calls)
        others = [listener for listener in runner.on_event if not isinstance(listener, Progress)]
        runner.on_event = others if options["quiet"] else [*others, Progress()]

    @classmethod
    def for_stored_run(cls, options: dict[str, Any]) -> _Job:
        return cls(stored_runner(options["target"], options["store"], options["model"]), options)

    @property
    def store(self) -> Store:
        return self.runner._store_for("resume")

    def context_for(self, run_id: str) -> Any:
        context, store = self._options["context"], self.store
        if context.text is None:
            return None
        return awaited(context.for_stored_run(store._info_of(store._stored_run(run_id))))

    def run(self, start: Callable[[], PatternResult]) -> PatternResult:
        """Call `start`. If a person is at the terminal, ask them each question and resume."""
        keyboard = Keyboard.if_at_terminal(self.runner, quiet=self._options["quiet"])
        unread = keyboard.unread if keyboard else []
        try:
            with keyboard.listening() if keyboard else redirect_stdout(sys.stderr):
                result = start()
                while result.pending and sys.stdin.isatty() and sys.stderr.isatty():
                    if keyboard:
                        keyboard.lend()
                    if not (answers := ask_at_terminal(result.pending)):
                        break
                    result = self.runner.resume(result, answers=answers, by=_login_name())
            unread = [*result.metadata.get("unread_steering", ()), *unread]
        finally:
            for text in dict.fromkeys(unread):
                show(f"No agent has read: {text}", err=True)
        return result

    def finish(self, result: PatternResult) -> None:
        """Print the result, and exit with the status that it calls for."""
        if self._options["as_json"]:
            show_json(result.to_dict())
        elif result.ok:
            show_answer(result.answer)
        if self._options["html"] is not None:
            result.save_html(self._options["html"])
        if result.suspended:
            show(describe_questions(result, self._not_stored(), self.runner.store), err=True)
            raise click.exceptions.Exit(_SUSPENDED)
        if not result.ok:
            kept = "" if self.runner.store is None else f" (run {result.run_id})"
            why, cause = str(result).removeprefix("error: "), result.exception
            if cause and not isinstance(cause, BrainError) and type(cause).__name__ not in why:
                why += f" ({type(cause).__name__})"
            raise PatternError(why + kept, result)

    def _not_stored(self) -> list[str]:
        """The arguments that a store does not keep, so that a resume must repeat them."""
        given = self._options | {"context": self._options["context"].text}
        words = [given["target"]]
        for name in "model", "max_calls", "context":
            if given[name] is not None:
                words += [f"--{name.replace('_', '-')}", str(given[name])]
        return words


def _login_name() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


@click.command(short_help="Run a pattern on a task.")
@argument("target")
@argument("task", required=False)
@option("--attach", metavar="FILE", multiple=True, help="An image, a PDF or audio. Repeatable.")
@option("--store", metavar="PATH_OR_URL", help="Keep the run here, so that it can resume.")
@option("--run-id", metavar="ID", help="A name for the run. A stored one goes on.")
@_conversation_option
@_job_options
def run(task: str | None, attach: tuple[str, ...], run_id: str | None, **options: Any) -> None:
    """Run TARGET on TASK, or on standard input if there is no TASK.

    TARGET is module:object, file.py:object, a name from `brain patterns`, or such names joined by
    > (a chain), | (side by side) or <-> (draft and critique). The object is a pattern, a function
    of the task, or a class or function that makes a pattern from no arguments. The current folder
    is importable.

    The answer goes to stdout, and all else to stderr. --json never holds an attachment's bytes.
    An attachment that cannot be used ends the command with status 2 before anything runs.

    At a terminal, type a line and press Enter to steer the agent. Backspace, Ctrl-W and Ctrl-U
    erase; Ctrl-D and the arrows do nothing. It also works with --quiet, which hides the hint.
    A line that is left over from an answer, or not ended when the run stops, is shown as "Not
    sent", and the shell does not get it. One that came too late is shown as "No agent has read",
    and a stored run that can go on keeps it. Nothing is read on Windows, with TERM=dumb, in the
    background, if stdin or stderr is no terminal, or if a line was typed before the command began,
    since that is kept for its questions.

    \b
    Examples:
      brain run writer "A haiku on rain"
      brain run "writer <-> critic" "A tagline for a bakery" --max-calls 6
      brain run writer "Describe this" --attach photo.jpg
      cat report.txt | brain run summarizer --json
      brain run app.py:refunds "Order 7" --store runs.db --run-id ticket-7
    """
    files = [Attachment(source) for source in attach]
    store = None if options["store"] is None else Store(options["store"])
    job = _Job(load_runner(options["target"], store, options["model"]), options)
    text = _read_task(task)
    given: Any = [text, *files] if files else text
    job.finish(job.run(partial(job.runner.run, given, run_id=run_id, **_keywords(options))))


def _keywords(options: dict[str, Any]) -> dict[str, Any]:
    """The context of a new run, and its conversation if one is named."""
    named = {} if options["conversation"] is None else {"conversation": options["conversation"]}
    return {"context": options["context"].for_new_run(), **named}


def _read_task(given: str | None) -> str:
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


@click.group()
def runs() -> None:
    """Start, inspect, resume, cancel and delete stored runs.

    \b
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
      brain runs cancel 7 --store runs.db
      brain runs delete ticket-7 --store runs.db
      brain runs erase --tag user=ada --store runs.db
    """


@runs.command("list")
@store_option
@option("--status", type=click.Choice(STATUSES), help="Only the runs that have it.")
@option("--json", "as_json", is_flag=True, help="Print them as JSON.")
def list_runs(store: Store, status: str | None, as_json: bool) -> None:
    """List the runs, oldest first."""
    found = store.runs(status)
    if as_json:
        show_json(to_plain(found))
    elif not found:
        show("There are no such runs.", err=True)
    else:
        rows = []
        for run in found:
            when = f"{run.updated.astimezone():%Y-%m-%d %H:%M}"
            status = f"{run.status}, set aside" if run.set_aside else run.status
            rows.append((run.id, status, when, str(run.usage.model_calls), clip(run.task, 60)))
        show_table(("id", "status", "updated", "calls", "task"), rows)


@runs.command("show")
@argument("run_id")
@store_option
@output_options
def show_run(run_id: str, store: Store, as_json: bool, html: Path | None) -> None:
    """Show how a run stands: its answer or questions, its usage and its tree."""
    record = StoredRun(store._tables, run_id).read()
    result = record.result()
    if html is not None:
        result.save_html(html)
    if as_json:
        show_json(result.to_dict())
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
@argument("first")
@argument("second")
@store_option
def diff_runs(first: str, second: str, store: Store) -> None:
    """Show two runs side by side, and where they part."""
    from brain.evals import diff

    show(str(diff(store.load(first), store.load(second))))


@runs.command("resume")
@argument("run_id")
@argument("target")
@own_store_option
@option("--decision", help="Such as approve or reject, an answer, or a JSON object.")
@option("--text", help="The text that goes with the decision, such as an edit.")
@option("--question", metavar="ID", help="Which open question the decision is for.")
@option("--by", metavar="NAME", help="Who decided. By default, your login.")
@option("--retry-failed", is_flag=True, help="Try again the failures that it ended on.")
@_job_options
def resume(
    run_id: str, decision: str | None, text: str | None, question: str | None, **options: Any
) -> None:
    """Go on with a run. TARGET is the pattern that it was started with.

    --text goes with edit, revise, reject or done. A store does not keep --model, --max-calls or
    --context, so give them again. To change a tool's call, write:

    \b
      --decision '{"decision": "edit", "arguments": {"amount": 50}}'
    """
    if decision is None and (text is not None or question is not None):
        raise click.UsageError("--text and --question go with --decision.")
    job = _Job.for_stored_run(options)
    asked = job.store.load(run_id).pending if decision is not None and question is None else []
    if len(asked) > 1:
        raise click.UsageError(f"Say which with --question ID:\n{list_questions(asked)}")
    given = _decision(decision, text)
    said: Any = {"decision": given} if question is None else {"answers": {question: given}}
    said |= {"by": options["by"] or _login_name(), "retry_failed": options["retry_failed"]}
    job.finish(job.run(partial(job.runner.resume, run_id, context=job.context_for(run_id), **said)))


def _decision(decision: str | None, text: str | None) -> Any:
    """`--decision` and `--text` in the form that `Runner.resume` takes."""
    if decision is not None and decision.lstrip().startswith("{"):
        return from_json(decision, "--decision")
    return decision if text is None else {"decision": decision, "text": text}


@runs.command("fork", short_help="Make a new run from a step of a stored one.")
@argument("run_id")
@argument("target")
@own_store_option
@option("--at", type=int, metavar="N", help="The first step to do again. Without it, a list.")
@option("--new-id", metavar="ID", help="A name for the new run.")
@_job_options
def fork(run_id: str, at: int | None, new_id: str | None, **options: Any) -> None:
    """Make a new run that keeps all that had finished before step N, and does the rest with TARGET.

    A fork makes the later effects again: a mail that was sent from step N on is sent once more.
    The first run is not changed.
    """
    job = _Job.for_stored_run(options)
    steps = [(span, len(path) - 1) for span, path in job.store.load(run_id).trace.paths()]
    if at is None:
        show("\n".join(f"{span.number:>4}  {_span_line(span, depth)}" for span, depth in steps))
        message = f"Say with --at N which of these steps to go on from. {_FORK_WARNING}"
        raise click.UsageError(message)
    if all(span.number != at for span, _ in steps):
        raise click.UsageError(f"{run_id} has no step {at}. Leave out --at to list its steps.")
    show(_FORK_WARNING, err=True)
    result = job.run(partial(job.runner.fork, run_id, at, new_id, context=job.context_for(run_id)))
    show(f"The new run is {result.run_id}.", err=True)
    job.finish(result)


@runs.command("cancel")
@argument("run_id")
@store_option
def cancel(run_id: str, store: Store) -> None:
    """End an unfinished run for good.

    If a Saga in it has calls to undo, a worker or the next `brain runs resume` does that.
    """
    store.cancel(run_id)
    if (status := store._row(run_id).status) != "cancelled":
        raise ConfigError(f"Run {run_id!r} had already ended as {status}, so nothing was changed.")
    show(f"Cancelled {run_id}.", err=True)


@runs.command("delete")
@argument("run_id")
@store_option
def delete(run_id: str, store: Store) -> None:
    """Remove a run and all that was kept of it.

    This undoes none of its calls. For a Saga to undo them, use `brain runs cancel`.
    """
    store.delete(run_id)
    show(f"Deleted {run_id}.", err=True)


@click.command(short_help="Do stored runs as they fall due.")
@argument("target")
@own_store_option
@context_option
@model_option
@count_option("--workers", "The most runs at once.")
@option("--until-idle", is_flag=True, help="Exit when no run is due.")
def work(context: ContextOption, workers: int | None, until_idle: bool, **given: Any) -> None:
    """Do TARGET's runs that are queued, answered, woken or left by a dead worker.

    SIGTERM or Ctrl-C stops it at each run's next step, and those runs stay due.

    \b
    Examples:
      brain work app.py:orders
      brain work app.py:orders --context app.py:context_of --workers 4
    """
    runner = stored_runner(**given)
    logging.basicConfig(format="%(asctime)s %(message)s")
    show(f"Working on the runs named {runner._run_name!r} in {runner.store!r}.", err=True)
    runner.work(context=context.for_stored_run, workers=workers, until_idle=until_idle)


def _moment(_context: object, _parameter: object, text: str | None) -> datetime.datetime | None:
    try:
        return None if text is None else datetime.datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is no time. Write one as 2027-03-01T09:00Z.") from None


@runs.command("start")
@argument("target")
@argument("task", required=False)
@own_store_option
@context_option
@option("--run-id", metavar="ID", help="A name for the run. A known one starts nothing new.")
@option("--at", metavar="TIME", callback=_moment, help="Not before this, in ISO 8601.")
@_conversation_option
def start(task: str | None, run_id: str | None, at: Any, **options: Any) -> None:
    """Queue a run for a worker, and print its id."""
    runner = stored_runner(options["target"], options["store"], may_create=True)
    show(runner.start(_read_task(task), run_id=run_id, at=at, **_keywords(options)))


@runs.command("send", context_settings={"ignore_unknown_options": True})  # such as -5
@argument("run_id")
@argument("name")
@argument("value", default="null")
@store_option
def send(run_id: str, name: str, value: str, store: Store) -> None:
    """Send a run an event. VALUE is JSON, or else text."""
    try:
        data = from_json(value, "VALUE")
    except click.BadParameter:
        if value.lstrip().startswith(("{", "[")):
            raise
        data = value
    store._send(run_id, checks.name("An event's name", name), data)


@runs.command("steer")
@argument("run_id")
@argument("text")
@store_option
def steer(run_id: str, text: str, store: Store) -> None:
    """Tell a run's agent something, which it reads before its next turn."""
    if not text.strip():
        raise click.UsageError("TEXT is empty. Give what the agent is to be told.")
    store._send(run_id, STEERING, text)


@runs.command("check")
@argument("target")
@own_store_option
@context_option
def check(target: str, store: str | None, context: ContextOption) -> None:
    """List the runs that TARGET cannot go on with.

    It makes no call and writes nothing. The exit status is 1 if there are any.
    """
    runner = stored_runner(target, store)
    assert runner.store is not None
    existing_store(runner.store._location)
    if stranded := runner.check(context=context.for_stored_run):
        show_table(("id", "why"), stranded)
        raise click.exceptions.Exit(1)
    show("This code fits every unfinished run.", err=True)


@runs.command("erase")
@store_option
@option("--tag", "tags", metavar="NAME=VALUE", multiple=True, required=True, help="All must match.")
def erase(store: Store, tags: tuple[str, ...]) -> None:
    """Delete tagged runs, and all that they left in the store."""
    wanted = {name: value for name, _, value in (tag.partition("=") for tag in tags if "=" in tag)}
    if len(wanted) < len(tags):
        raise click.BadParameter("Write NAME=VALUE, with each name once.", param_hint="--tag")
    show(f"Erased {count(store.erase(tags=wanted), 'run')}.", err=True)
