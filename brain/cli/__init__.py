"""The `brain` command. Each subcommand has a module of its own."""

from brain.cli._main import main

__all__ = ["main"]
