"""`brain ask`: a question answered from files."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import click
import platformdirs
from click import argument, option

from brain._values.plain import digest
from brain._values.span import unknown_citations
from brain.cli._target import count_option, model_option
from brain.cli._terminal import show, show_answer, show_json
from brain.errors import ConfigError, PatternError
from brain.patterns import Index, PatternChain, PatternResult, RAGAgent, ReflexionAgent
from brain.patterns._agents.sources import citations, closest_uncited
from brain.retrieval._documents import files_under

_FILE = click.Path(exists=True, dir_okay=False)


@click.command(short_help="Answer a question from your documents.")
@argument("question")
@option("--docs", metavar="PATH", multiple=True, help="A file or a folder. Repeatable.")
@option("--index", "saved", type=_FILE, help="A saved Index to search, in place of --docs.")
@option(
    "--embedder",
    metavar="NAME",
    help="Search by meaning too, such as with local. An --index made with a provider's needs it.",
)
@count_option("--top-k", "The most passages. By default 5.", default=5)
@option("--where", metavar="NAME=VALUE", multiple=True, help="Only passages with this metadata.")
@option("--check", is_flag=True, help="Have the model score its answer, and revise a poor one.")
@model_option
@option("--json", "as_json", is_flag=True, help="Print the whole result as JSON instead.")
def ask(
    question: str,
    docs: tuple[str, ...],
    saved: str | None,
    embedder: str | None,
    top_k: int,
    where: tuple[str, ...],
    check: bool,
    model: str | None,
    as_json: bool,
) -> None:
    """Answer QUESTION from documents, and print the answer, its sources and the usage.

    Give a name again in --where to allow another value.
    """
    if not question.strip():
        raise click.BadParameter("It is empty. Ask something.", param_hint="QUESTION")
    if bool(docs) == (saved is not None):
        raise click.UsageError("Give either --docs PATH or --index FILE.")
    if not all(docs):  # an unset shell variable must not mean the whole working directory
        raise click.BadParameter("It is empty. Name a file or a folder.", param_hint="--docs")
    only = _filter(where)
    with Index(saved, embedder=embedder) if saved else _from_cache(docs, embedder) as index:
        if docs:
            _update(index, docs)
        steps = [RAGAgent(index, where=only, top_k=top_k), *[ReflexionAgent()] * check]
        result = PatternChain(steps, model=model).run(question)
    if as_json:
        show_json(result.to_dict())
    elif result.ok:
        show_answer(result.answer)
        show(_report(result))
    if not result.ok:
        raise PatternError(str(result.exception or result.error or result), result)


def _filter(pairs: tuple[str, ...]) -> dict[str, list[Any]] | None:
    """A shell has only text, so `year=2024` matches both that text and the number."""
    where: dict[str, list[Any]] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals and value):
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.", param_hint="--where")
        where.setdefault(name, []).append(value)
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value), int | float):
                where[name].append(parsed)
    return where or None


def _update(index: Index, docs: tuple[str, ...]) -> None:
    """Make the index hold just the files that can be read at these paths."""
    files = index.add_files(docs)
    # `add_files` keeps the text of an unchanged file that is out of reach just now. Remove it.
    readable = {*files.added, *files.unchanged}
    for root in {Path(path).expanduser().resolve().anchor for path in docs}:
        stored = index._collection.database.read(files_under, Path(root).as_posix())
        for id in (id for id, source in stored.items() if source not in readable):
            index.delete(id)
    if not readable:
        raise ConfigError(
            f"No document could be read in {', '.join(docs)}. "
            "Point --docs at a document, or at a folder that has some."
        )


def _from_cache(docs: tuple[str, ...], embedder: str | None) -> Index:
    """Open the index in the user's cache, or one in memory if the cache cannot be used.

    Each set of paths has its own file, so that no other folder's passages can be found.
    """
    root = os.environ.get("BRAIN_CACHE_DIR") or platformdirs.user_cache_dir("brain", False)
    folder = Path(root).expanduser() / "indexes-v1"
    # Sources are named by the path as it was given, so that is part of the key too.
    paths = sorted({(Path(d).as_posix(), os.path.realpath(os.path.expanduser(d))) for d in docs})
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the documents' text
        return Index(folder / f"{digest(paths, embedder)}.db", embedder=embedder)
    except (OSError, ConfigError) as error:
        index = Index(embedder=embedder)
        show(f"Warning: the index is not kept. {error} BRAIN_CACHE_DIR names the folder.", err=True)
        return index


def _report(result: PatternResult) -> str:
    """What is printed under the answer: any warning, the sources and the usage."""
    from brain._views.panels import place_of

    answer, sources = result.answer, result.metadata["sources"]
    lines = ["", f"Warning: {warning}", ""] if (warning := unknown_citations(result)) else [""]
    if sources:
        cited = citations(answer, sources)
        closest = closest_uncited(answer, result.metadata["question"], sources, cited)
        marks = {closest or 0: " (closest to the answer)", **dict.fromkeys(cited, " (cited)")}
        lines.append("Sources:")
        for number, source in enumerate(sources, 1):
            place = " ".join(", ".join(place_of(source)).split())
            lines.append(f"  [{number}] {place}{marks.get(number, '')}")
        lines.append("")
    return "\n".join([*lines, f"Usage: {result.usage}"])
