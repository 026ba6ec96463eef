"""`brain serve`: a pattern as a web service."""

from __future__ import annotations

import json
import os
import secrets
from typing import Any

import click

from brain._values.checks import import_extra
from brain.cli._target import as_runner, load_object, load_target
from brain.cli._terminal import show
from brain.stores import open_store

_SETTINGS = "BRAIN_SERVE_SETTINGS"  # how they reach each worker's process
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # with one of them that a link can name


@click.command(
    short_help="Serve a pattern as an OpenAI model, with a page for reviewers.",
    epilog="""\b
Examples:
  brain serve app.py:support --store runs.db
  BRAIN_TOKEN=... BRAIN_REVIEWER_TOKEN=... brain serve app.py:support --store runs.db \\
      --host 0.0.0.0 --allow-host support.example.com --workers 4""",
)
@click.argument("target")
@click.option("--store", metavar="PATH_OR_URL", help="Where runs are kept.")
@click.option("--model", metavar="MODEL", help="For every call that names none.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--workers", default=1, type=click.IntRange(1), metavar="N", help="Processes.")
@click.option("--token", envvar="BRAIN_TOKEN", show_envvar=True, help="For chat clients.")
@click.option(
    "--reviewer-token",
    envvar="BRAIN_REVIEWER_TOKEN",
    show_envvar=True,
    help="For reviewers. By default a new one, in a link that is printed.",
)
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name it is known by.")
@click.option("--context", metavar="FILE:FUNCTION", help="Makes a run's context from a request.")
@click.option("--user", metavar="FILE:FUNCTION", help="Names the user of a request.")
@click.option("--max-runs", type=click.IntRange(1), metavar="N", help="At once, in each worker.")
@click.option("--max-body-bytes", type=click.IntRange(1), metavar="N", help="The largest request.")
def serve(host: str, port: int, workers: int, **settings: Any) -> None:
    """Serve TARGET, which is as for `brain run`."""
    uvicorn = import_extra("uvicorn", "serve")
    from brain.serving._access import is_loopback

    if not is_loopback(host) and settings["token"] is None:
        raise click.UsageError(f"To listen on {host}, set BRAIN_TOKEN.")
    fragment = ""
    if settings["reviewer_token"] is None:  # one that was given is not printed
        settings["reviewer_token"] = secrets.token_urlsafe(32)
        fragment = f"#token={settings['reviewer_token']}"
    served, is_kept = _built(**settings)  # here, so that a wrong set-up is told once
    if workers > 1 and not is_kept:
        raise click.UsageError("Several workers need a --store to share.")
    if not is_kept:
        show("There is no --store, so runs are lost when the server stops.", err=True)
    name = _EVERY_ADDRESS.get(host, host)
    address = f"http://{f'[{name}]' if ':' in name else name}:{port}"
    show(f"Chat at {address}/v1, review at {address}/{fragment}", err=True)
    if workers > 1:
        os.environ[_SETTINGS], served = json.dumps(settings), f"{__name__}:worker_app"
    uvicorn.run(
        served, factory=workers > 1, host=host, port=port, workers=workers, log_level="warning"
    )


def worker_app() -> Any:
    # Taken out, so that no program that a tool starts inherits the tokens.
    return _built(**json.loads(os.environ.pop(_SETTINGS)))[0]


def _built(target: str, store: str | None, model: str | None, **options: Any) -> tuple[Any, bool]:
    """The app, and whether it has a store."""
    from brain.serving import app

    runner = as_runner(load_target(target), model)
    if store is not None:
        runner.store = open_store(store)
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: load_object(given[name]) for name in ("context", "user") if name in given}
    return app(runner, name=target.rpartition(":")[2], **given), runner.store is not None
