"""Any text as a setting's path, and any JSON as a `where`. Each works, or is a ConfigError."""

import contextlib
import json

import atheris
from harness import damaged, fuzz

with atheris.instrument_imports(
    include=["brain.authoring._settings", "brain.retrieval._documents"]
):
    from brain.authoring._settings import replace, settings
    from brain.errors import ConfigError
    from brain.patterns import Agent, Loop, Parallel
    from brain.retrieval import Index

editor = Agent("Shorten.", name="editor")
TREE = Loop([editor, Parallel([editor, Agent(name="a.b"), Agent(name="a.b")])])
BEFORE = repr(TREE)
WHERE = '{"source": ["docs/**/[!a]*.md", "./docs/"], "year": 2024.0, "tags": ["a", {"b": null}]}'
index = Index()
index.add("Tea", metadata={"source": "docs/b.md", "year": 2024, "tags": ["a"]})
index.add("Tea", id="other")


def target(data):
    text, source = data.decode(errors="surrogateescape"), atheris.FuzzedDataProvider(data[::-1])
    with contextlib.suppress(ConfigError):
        settings(replace(TREE, {text: source.PickValueInList(["a", 2, None, [], editor])}))
    assert repr(TREE) == BEFORE, "the original has changed"
    try:
        where = json.loads(damaged(WHERE, source))
    except (ValueError, RecursionError):
        where = None
    for each in where, {"source": text}, {text: text}:
        with contextlib.suppress(ConfigError):
            hits = index.search("tea", where=each)
            if isinstance(each, dict) and "year" in each:
                assert all(hit.id != "other" for hit in hits), "a hit got past the filter"


if __name__ == "__main__":
    fuzz(target, [*settings(TREE), "editor.instructions", "a.b.name", "body.1", "docs/*.md"])
