"""Looking into an index, and narrowing what it gives."""

import pickle
from pathlib import Path

import attrs
import pytest

from brain.errors import ConfigError, ToolError
from brain.retrieval import Hit, Index

SOURCES = ["docs/a.md", "docs/sub/b.txt", "docs2/c.md", "r[1].md", "r1.md", "r*", "it's [old]/é.md"]


@pytest.mark.parametrize("embedder", [None, lambda texts: [[1.0]] * len(texts)])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("docs", [0, 1]),
        ("./docs/", [0, 1]),
        ("./docs/a.md", [0]),
        (Path("docs/sub"), [1]),
        (Path("docs/a.md"), [0]),
        ("doc", []),
        ("", []),
        ("./", []),
        ("docs\0", []),
        pytest.param("*" * 60_000, [], id="huge"),
        (3, []),
        ("*.txt", [1]),
        ("docs/**/*.md", [0]),
        ("docs*/[!a].md", [2]),
        ("r[1].md", [3]),
        ("r[12].md", []),
        ("r*", [5]),
        ("it's [old]", [6]),
        (["docs2", "r1.md", "*.txt", "docs/sub"], [1, 2, 4]),
    ],
)
def test_a_source_is_itself_or_else_a_folder_or_a_glob(embedder, source, expected):
    index = Index(embedder=embedder)
    for each in SOURCES:
        index.add("Tea.", metadata={"source": each, "team": "a"})
    where = {"team": "a", "source": source}
    hits = index.search("tea", 10, where=where)
    assert sorted(SOURCES.index(hit.source) for hit in hits) == expected
    assert index.delete(where=where) == len(expected)


def test_a_misspelt_name_is_warned_of_with_the_nearest(index, caplog):
    assert index.search("tea", where={"team": "a"}) == []
    index.add("# Green\nTea.", metadata={"team": "a", "year": 2020})
    assert index.search("tea", where={"team": "b", "heading": "Black", "source": "x"}) == []
    assert not caplog.messages
    for wrong, right in {"taem": "team", "headng": "heading", "SOURCE": "source"}.items():
        caplog.clear()
        assert index.search("tea", where={wrong: "a", "year": 2020}) == []
        assert index.delete(where={wrong: "a"}) == 0
        assert [repr(wrong) in text and repr(right) in text for text in caplog.messages] == [1, 1]


def test_passages_come_in_order_by_id_or_source(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.md").write_text("# One\nTea.\n# Two\nCoffee.")
    index.add_files("a.md")
    index.add("", id="empty")
    found = index.passages(index.search("coffee")[0].id)
    assert [(hit.metadata["heading"], hit.text) for hit in found] == [
        ("One", "Tea."),
        ("Two", "Coffee."),
    ]
    assert found == index.passages("a.md") == index.passages(Path("a.md"))
    assert index.passages("empty") == []
    with pytest.raises(ConfigError, match="no document 'b"):
        index.passages("b.md")


def test_hits_and_passages_are_rows(index):
    pandas = pytest.importorskip("pandas")
    index.add("# One\nTea.\n# Two\nMore tea.", id="a")
    for hits in (index.search("tea"), index.passages("a")):
        frame = pandas.DataFrame(hits)
        assert list(frame) == ["id", "text", "score", "source", "metadata"]
        assert frame.to_dict("records") == [attrs.asdict(hit) for hit in hits]


def test_a_hit_is_still_a_frozen_value():
    hit = Hit("a", "Tea.", metadata={"page": 1})
    assert {hit, pickle.loads(pickle.dumps(hit)), attrs.evolve(hit)} == {hit}
    assert repr(hit) == "Hit(id='a', text='Tea.', score=0.0, source='', metadata={'page': 1})"


def test_format_words_each_hit_of_the_tool(index):
    index.add("Tea.", metadata={"year": 2020})
    tool = index.as_tool(format=lambda hit: f"{hit.text} ({hit.metadata['year']})")
    assert tool.invoke({"query": "tea"}) == "[1] Tea. (2020)"
    with pytest.raises(ConfigError, match="format must be a function"):
        index.as_tool(format="{text}")
    with pytest.raises(ToolError, match="What format gives must be text"):
        index.as_tool(format=lambda hit: None).invoke({"query": "tea"})
