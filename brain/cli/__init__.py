"""The `brain` command. Every failure becomes a message and an exit status here.

All subcommands are imported at start-up. So each imports what only it needs, such as `brain.evals`
or a web server, inside its function.
"""

from __future__ import annotations

import os
from typing import Any

import click

import brain
from brain._values.plain import visible
from brain._values.secrets import masked
from brain.cli._ask import ask
from brain.cli._doctor import doctor
from brain.cli._evals import compare, tune
from brain.cli._runs import run, runs, work
from brain.cli._serve import mcp, serve
from brain.cli._target import list_patterns
from brain.cli._terminal import show
from brain.errors import BrainError, ConfigError

_FAILED, _WRONG_SET_UP, _INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    """Reports an error without a traceback, unless `BRAIN_DEBUG` is set."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            # click prints the message as it is, but it may quote a model's control characters.
            vars(error)["message"] = visible(error.message)
            raise
        except (click.exceptions.Exit, BrokenPipeError):
            raise  # click deals with these
        except (KeyboardInterrupt, click.Abort):
            show("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)
        except Exception as error:
            if os.environ.get("BRAIN_DEBUG"):
                raise
            show(f"Error: {masked(_describe(error))}", err=True)
            ctx.exit(_WRONG_SET_UP if isinstance(error, ConfigError) else _FAILED)


def _describe(error: Exception) -> str:
    if isinstance(error, BrainError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (set BRAIN_DEBUG=1 to see the traceback)"


@click.group(
    "brain",
    cls=_Commands,
    commands=[ask, compare, doctor, mcp, list_patterns, run, runs, serve, tune, work],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(brain.__version__, prog_name="brain")
def main() -> None:
    """Run agent patterns from the shell.

    The exit status is 0 on success, 1 if the run failed, 2 for wrong usage or set-up, 3 if it
    waits for a person or an event, and 130 after Ctrl-C, when a stored run can be resumed.

    NO_COLOR is respected, a pipe gets plain lines, and a character that the output cannot encode
    is printed as its escape. BRAIN_DEBUG=1 shows an error's traceback.

    \b
    Examples:
      brain ask "How do refunds work?" --docs ./handbook
      brain run "researcher > writer" "Why is the sky blue?"
      brain runs list --store runs.db
    """
