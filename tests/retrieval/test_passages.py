import re

import pytest

from brain.errors import ConfigError
from brain.patterns import RAGAgent
from brain.retrieval import Index
from brain.testing import ScriptedModel


def cut(index, text, word="tea"):
    """All passages that have the word."""
    index.add(text, metadata={"title": word})
    return index.search(word, top_k=100_000)


@pytest.mark.parametrize(
    "sentence",
    [
        "Dr. J. Smith poured cup {} at noon. ",
        "he poured cup {} at noon, slowly. ",
        "他在中午倒了第{}杯茶。",
        "उसने दोपहर में चाय का कप {} भरा। ",
        "Он налил чашку {} в полдень. ",
        "هل صب الكوب {} عند الظهر؟ ",
    ],
)
def test_long_text_is_cut_between_sentences_and_nothing_is_lost(index, sentence):
    sentences = [sentence.format(n) for n in range(200)]
    texts = [hit.text for hit in cut(index, "".join(sentences))]
    assert len(texts) > 3 and max(map(len, texts)) <= 1000
    assert all(sum(each.strip() in text for text in texts) == 1 for each in sentences)


def test_a_mark_stays_with_its_letter_where_there_is_no_space(index):
    assert {hit.text[0] for hit in cut(index, "ที่นี่มี" * 500)} <= set("ทนม")


@pytest.mark.parametrize("unit", ["x", " ", "\n", "`", "#", "a-", "aB", ". ", "|-", '."', "\u0301"])
def test_a_huge_line_is_cut_small(index, unit):
    hits = cut(index, f"start{unit * 200_000}end")
    assert max(len(hit.text) for hit in hits) <= 1000
    assert any(hit.text.endswith("d") for hit in hits)


def test_ten_megabytes_on_one_line_are_searchable(index):
    index.add("x" * 10_000_000 + " needle", id="big")
    (hit,) = index.search("needle")
    assert hit.text.endswith("needle") and len(hit.text) <= 1000


def test_a_hash_in_a_fence_is_no_heading(index):
    text = "# Setup\n````md\n```\n# inner\n```\n\n# comment\n````\nAfter."
    (hit,) = cut(index, text)
    assert hit.metadata["heading"] == "Setup"
    assert hit.text == "````md\n```\n# inner\n```\n\n# comment\n````\n\nAfter."


def test_each_piece_of_long_code_is_fenced(index):
    hits = cut(index, "```py\n" + "".join(f"    x{n} = {n}\n" for n in range(300)) + "```")
    assert len(hits) > 1
    assert all(re.fullmatch(r"```py\n(    x\d+ = \d+\n)+```", hit.text) for hit in hits)


def test_each_piece_of_a_long_table_has_its_header(index):
    header = "| name | price |\n|---|---|\n"
    hits = cut(index, header + "".join(f"| item{n} | {n} |\n" for n in range(300)))
    assert len(hits) > 1 and all(hit.text.startswith(header) for hit in hits)
    assert sum(hit.text.count("item") for hit in hits) == 300


def test_every_kind_of_heading_starts_a_passage(index):
    hits = cut(index, "One\n===\na\n\n## Two ##\nb\n\n---\n\n#hashtag\n\n## C# {#id}\nc\n# Last")
    assert {hit.metadata["heading"]: hit.text for hit in hits} == {
        "One": "a",
        "Two": "b\n\n#hashtag",
        "C#": "c",
        "Last": "Last",
    }


def test_a_name_goes_with_the_text_that_it_introduces(index):
    first, second = "It waits. " * 50 + "Default 5.", "It tries. " * 50 + "Default 9."
    hits = cut(index, f"**timeout**\n\n{first}\n\n**retries**\n\n{second}")
    assert {hit.text for hit in hits} == {f"**timeout**\n\n{first}", f"**retries**\n\n{second}"}


def test_a_model_sees_the_whole_path_of_headings(index):
    index.add("# Kettle\n## Warranty\nTwo years.\n# Toaster\n## Warranty\nOne year.", id="a")
    assert "a, Toaster > Warranty\nOne year." in index.as_tool().invoke({"query": "warranty"})
    assert len(index.search("year", where={"heading": "Warranty"})) == 2
    sent = []
    model = ScriptedModel(lambda messages: sent.append(messages) or "Two years [1].")
    RAGAgent(index, model=model).run("How long is the warranty?")
    assert "Kettle > Warranty" in str(sent[0])


@pytest.mark.parametrize("size", [100, 3000])
def test_an_index_remembers_the_size_of_its_passages(tmp_path, size):
    text = "Tea is poured at noon. " * 400
    (tmp_path / "a.txt").write_text(text)
    Index(tmp_path / "i.db", passage_chars=500).close()  # while it is empty, it may change
    with Index(tmp_path / "i.db", passage_chars=size) as index:
        index.add(text)
    with Index(tmp_path / "i.db") as index:
        index.add_files(tmp_path / "a.txt")
        hits = index.search("tea", 1000)
    for id in {hit.id for hit in hits}:
        assert 0.7 * size < max(len(hit.text) for hit in hits if hit.id == id) <= size
    Index(tmp_path / "i.db", passage_chars=size).close()
    with pytest.raises(ConfigError, match=f"cut with passage_chars={size}, not 1000"):
        Index(tmp_path / "i.db", passage_chars=1000)


def test_too_small_a_passage_is_refused():
    with pytest.raises(ConfigError, match="passage_chars must be at least 100"):
        Index(passage_chars=99)
