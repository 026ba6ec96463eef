"""The command's dealings with the terminal: printing, and putting a run's questions to a person.

What a model or a document wrote may hold escape codes. It is printed through this module, which
shows them as text so that the terminal does not obey them.
"""

from __future__ import annotations

import contextlib
import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from brain._values.plain import to_text, visible
from brain.display._progress import encodable_for, printable
from brain.patterns import PatternResult
from brain.stores import Store


def show(text: str = "", *, err: bool = False) -> None:
    """Print a line, with its control characters escaped."""
    click.echo(printable(text, sys.stderr if err else sys.stdout), err=err)


def show_json(data: Any) -> None:
    show(json.dumps(data, indent=2))


def show_answer(answer: str) -> None:
    """Print an answer. Control characters are escaped at a terminal, but kept in a file or pipe."""
    if sys.stdout.isatty():
        show(answer)
    else:
        click.echo(encodable_for(sys.stdout, answer), color=True)  # or click strips escape codes


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A table at a terminal. In a pipe, a line of tab-separated cells for each row."""
    cleaned = [[" ".join(printable(cell, sys.stdout).split()) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        for row in cleaned:
            click.echo("\t".join(row))
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=None, pad_edge=False)
    for row in cleaned:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)


def _question_text(question: dict[str, Any]) -> str:
    """A question with its draft and attachments. One about a tool call already quotes the call."""
    shown_in_question = question["draft"] is None or "tool" in question
    draft = "" if shown_in_question else visible(to_text(question["draft"]))
    lines = [question["question"], *(f"  | {line}" for line in draft.splitlines())]
    return "\n".join([*lines, *(f"  {file!r}" for file in question.get("attachments", ()))])


def list_questions(pending: list[dict[str, Any]]) -> str:
    return "\n".join(f"[{question['id']}] {_question_text(question)}" for question in pending)


def describe_questions(result: PatternResult, given: list[str], store: Store | None) -> str:
    """What a suspended run waits for, and the command that answers its first question.

    `given` is the target, and the options that a store does not keep.
    """
    if not result.pending:
        where = "" if store is None else f" It is stored as run {result.run_id}."
        return f"{result.error}{where or ' To go on later, run it with --store.'}"
    told = f"The run waits for a person.\n{list_questions(result.pending)}\n"
    if store is None:
        return f"{told}To answer later, run it with --store; to answer at once, at a terminal."
    first = result.pending[0]
    choices = first.get("choices") or {"YOUR_ANSWER": None}
    decision, *others = choices
    if others:
        forms = " | ".join(_as_argument(*choice) for choice in choices.items())
        told += f"The decisions: {forms}\n"
    command = ["brain", "runs", "resume", result.run_id, *given, "--store", store._name]
    command += ["--question", first["id"], "--decision", decision]
    return f"{told}To go on: {shlex.join(command)}"


def _as_argument(decision: str, field: str | None) -> str:
    """What to write after `--decision` for a choice. `field` is what else it needs, if anything."""
    if field in (None, "text"):
        return shlex.quote(visible(decision)) + (" --text TEXT" if field else "")
    return shlex.quote(f'{{"decision": {json.dumps(decision)}, {json.dumps(field)}: ...}}')


def ask_at_terminal(pending: list[dict[str, Any]]) -> dict[str, Any]:
    """Ask each question, and return the decisions by its id. An empty reply leaves it open."""
    answers = {}
    for question in pending:
        show(f"\n{_question_text(question)}", err=True)
        if (decision := _ask_decision(question.get("choices"))) is not None:
            answers[question["id"]] = decision
    return answers


def _ask_decision(choices: dict[str, str | None] | None) -> Any:
    """Prompt for free text, or for one of `choices`, which any unambiguous prefix selects."""
    if choices is None:
        return _ask_line("Your answer (or Enter to leave it open)") or None
    while typed := _ask_line(f"{', '.join(choices)} (or Enter to leave it open)"):
        typed = "approve" if typed == "a" and {"approve", "always"} <= set(choices) else typed
        matches = [c for c in choices if c == typed] or [c for c in choices if c.startswith(typed)]
        if len(matches) == 1:
            field = choices[matches[0]]
            return {"decision": matches[0], **({field: _ask_field(field)} if field else {})}
        show(f"Type one of: {', '.join(choices)}.", err=True)
    return None


def _ask_field(name: str) -> Any:
    """Prompt for what goes with a decision, such as an edited text or new arguments."""
    if name != "arguments":
        return click.prompt(visible(name.capitalize()), err=True)
    while True:
        with contextlib.suppress(ValueError):
            if isinstance(given := json.loads(_ask_line("The arguments to change, as JSON")), dict):
                return given
        show('Type a JSON object, such as {"amount": 5}.', err=True)


def _ask_line(prompt: str) -> str:
    return str(click.prompt(visible(prompt), default="", show_default=False, err=True)).strip()
