"""`brain work`, and the commands of `brain runs` for runs that go on by themselves."""

from __future__ import annotations

import datetime
import logging
from typing import Any

import click

from brain._runtime.record import STEERING
from brain._values import checks
from brain.cli._runs import (
    ContextOption,
    context_option,
    existing_store,
    from_json,
    model_option,
    own_store_option,
    read_task,
    runs,
    store_option,
    stored_runner,
)
from brain.cli._terminal import show, show_table
from brain.stores import Store


@click.command(
    short_help="Do stored runs as they fall due.",
    epilog="""\b
Examples:
  brain work app.py:orders
  brain work app.py:orders --context app.py:context_of --workers 4""",
)
@click.argument("target")
@own_store_option
@context_option
@model_option
@click.option("--workers", type=click.IntRange(1), metavar="N", help="The most runs at once.")
@click.option("--until-idle", is_flag=True, help="Exit when no run is due.")
def work(
    target: str,
    store: str | None,
    context: ContextOption,
    model: str | None,
    workers: int | None,
    until_idle: bool,
) -> None:
    """Do TARGET's runs that are queued, answered, woken or left by a dead worker.

    SIGTERM or Ctrl-C stops it at each run's next step, and those runs stay due.
    """
    runner = stored_runner(target, store, model)
    logging.basicConfig(format="%(asctime)s %(message)s")
    show(f"Working on the runs named {runner._run_name!r} in {runner.store!r}.", err=True)
    runner.work(context=context.for_stored_run, workers=workers, until_idle=until_idle)


def _moment(_context: object, _parameter: object, text: str | None) -> datetime.datetime | None:
    try:
        return None if text is None else datetime.datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is no time. Write one as 2027-03-01T09:00Z.") from None


@runs.command("start")
@click.argument("target")
@click.argument("task", required=False)
@own_store_option
@context_option
@click.option("--run-id", metavar="ID", help="A name for the run. A known one starts nothing new.")
@click.option("--at", metavar="TIME", callback=_moment, help="Not before this, in ISO 8601.")
@click.option("--conversation", metavar="ID", help="For a Chat: whose message this is.")
def start(
    target: str,
    task: str | None,
    store: str | None,
    context: ContextOption,
    conversation: str | None,
    **options: Any,
) -> None:
    """Queue a run for a worker, and print its id."""
    runner = stored_runner(target, store, None, may_create=True)
    options |= {} if conversation is None else {"conversation": conversation}
    show(runner.start(read_task(task), context=context.for_new_run(), **options))


@runs.command("send", context_settings={"ignore_unknown_options": True})  # such as -5
@click.argument("run_id")
@click.argument("name")
@click.argument("value", default="null")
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
@click.argument("run_id")
@click.argument("text")
@store_option
def steer(run_id: str, text: str, store: Store) -> None:
    """Tell a run's agent something, which it reads before its next turn."""
    if not text.strip():
        raise click.UsageError("TEXT is empty. Give what the agent is to be told.")
    store._send(run_id, STEERING, text)


@runs.command("check")
@click.argument("target")
@own_store_option
@context_option
def check(target: str, store: str | None, context: ContextOption) -> None:
    """List the runs that TARGET cannot go on with.

    It makes no call and writes nothing. The exit status is 1 if there are any.
    """
    runner = stored_runner(target, store, None)
    assert runner.store is not None
    existing_store(runner.store._location)
    if stranded := runner.check(context=context.for_stored_run):
        show_table(("id", "why"), stranded)
        raise click.exceptions.Exit(1)
    show("This code fits every unfinished run.", err=True)


@runs.command("erase")
@store_option
@click.option(
    "--tag", "tags", metavar="NAME=VALUE", multiple=True, required=True, help="Runs have them all."
)
def erase(store: Store, tags: tuple[str, ...]) -> None:
    """Delete tagged runs, and all that they left in the store."""
    wanted = {name: value for name, _, value in (tag.partition("=") for tag in tags if "=" in tag)}
    if len(wanted) < len(tags):
        raise click.BadParameter("Write NAME=VALUE, with each name once.", param_hint="--tag")
    count = store.erase(tags=wanted)
    show(f"Erased {count:,} run{'s' * (count != 1)}.", err=True)
