"""`brain ask`: a question answered from files."""

from __future__ import annotations

import json
from typing import Any

import click

from brain._values.checks import EXAMPLE_MODEL
from brain.cli._terminal import show, show_answer
from brain.errors import ConfigError, PatternError
from brain.patterns import Index, PatternChain, PatternResult, RAGAgent, ReflexionAgent
from brain.patterns._sources import citations


@click.command(short_help="Answer a question from your documents.")
@click.argument("question")
@click.option(
    "--docs",
    metavar="PATH",
    required=True,
    multiple=True,
    help="A file or a folder of documents. May be given more than once.",
)
@click.option(
    "--model",
    metavar="MODEL",
    help=f"Such as {EXAMPLE_MODEL}. By default BRAIN_MODEL, or else the embedded model.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON instead.")
def ask(question: str, docs: tuple[str, ...], model: str | None, as_json: bool) -> None:
    """Answer QUESTION from documents, and print the answer, its sources and the usage."""
    if not question.strip():
        raise click.BadParameter("It is empty. Ask something.", param_hint="QUESTION")
    if not all(docs):  # an unset shell variable must not mean the whole working directory
        raise click.BadParameter("It is empty. Name a file or a folder.", param_hint="--docs")
    index = Index()
    files = index.add_files(docs)
    if not files.added:
        raise ConfigError(
            f"No document could be read in {', '.join(docs)}. "
            "Point --docs at text or Markdown files, or at a folder that has some."
        )
    result = PatternChain([RAGAgent(index), ReflexionAgent()], model=model).run(question)
    if as_json:
        show(json.dumps(result.to_dict(), indent=2))
    elif result.ok:
        show_answer(result.answer)
        show(_report(result))
    if not result.ok:
        raise PatternError(str(result.exception or result.error or result), result)


def _report(result: PatternResult) -> str:
    answer, sources = result.answer, result.metadata["sources"]
    lines = [""]
    if sources:
        cited = result.metadata["cited"]
        mark = "cited" if cited == citations(answer, sources) else "closest to the answer"
        lines.append("Sources:")
        for number, source in enumerate(sources, 1):
            lines.append(f"  [{number}] {_place(source)}{f' ({mark})' if number in cited else ''}")
        lines.append("")
    return "\n".join([*lines, f"Usage: {result.usage}"])


def _place(source: dict[str, Any]) -> str:
    about = source["metadata"]
    page = about.get("page") and f"page {about['page']}"
    parts = source["source"] or source["id"], page, about.get("heading")
    return " ".join(", ".join(str(part) for part in parts if part).split())
