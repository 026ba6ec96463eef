import copy
import datetime
import pickle
import random
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

from brain.errors import ConfigError
from brain.retrieval import Index


def ids(hits):
    return [hit.id for hit in hits]


def test_hits_come_best_first_with_their_document(index):
    index.add("Cats sleep a lot.", id="cats", metadata={"source": "pets.org", "year": 2020})
    index.add("Dogs sleep too.", id="dogs")
    index.add("Fish swim.", id="fish")
    first, second = index.search("Why is my cat sleeping?")
    assert (first.id, first.text, first.source) == ("cats", "Cats sleep a lot.", "pets.org")
    assert first.metadata == {"source": "pets.org", "year": 2020}
    assert first.score > second.score > 0
    assert second.source == "dogs"
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.text = ""


def test_adding_an_id_again_replaces_the_document(index):
    index.add("Old apples.", id="a", metadata={"v": 1})
    assert index.add("New pears.", id="a") == "a"
    assert (len(index), index.search("apples"), ids(index.search("pears"))) == (1, [], ["a"])
    assert index.search("pears", where={"v": 1}) == []


def test_the_same_text_without_an_id_is_kept_once_for_each_metadata(index):
    assert index.add("Tea.") == index.add("Tea.") != index.add("Tea.", metadata={"user": "b"})
    assert len(index) == 2


def test_delete_says_how_many_went(index):
    index.add("Tea.", id="a")
    assert (index.delete("a"), index.delete("a"), index.search("tea")) == (1, 0, [])


def test_an_empty_index_is_true_and_finds_nothing(index):
    assert index and len(index) == 0 and index.search("anything") == []


def test_title_and_headings_are_searched(index):
    index.add("# Billing\n## Refunds\nFive days.", id="a", metadata={"title": "Handbook"})
    for query in ("handbook", "billing", "refund"):
        (hit,) = index.search(query)
        assert (hit.text, hit.metadata["heading"]) == ("Five days.", "Refunds")


@pytest.mark.parametrize(
    "query",
    [
        '"',
        '"tea',
        "AND",
        "a OR",
        "NOT NEAR(",
        "*",
        "te*",
        "",
        " ",
        "terms:x",
        "-^{}",
        "\0",
        "\ud800",
    ],
)
def test_no_query_is_an_error(index, query):
    index.add("Tea.", id="tea")
    assert ids(index.search(f"{query} tea")) == ["tea"]
    assert ids(index.search(query)) == (["tea"] if "tea" in query else [])


def test_random_text_can_be_added_and_searched(index):
    rng = random.Random(0)
    for _ in range(300):
        top = rng.choice([128, 0x1000, 0x10000, 0x110000])
        text = "".join(chr(rng.randrange(top)) for _ in range(rng.randrange(1, 40)))
        id = index.add(f"{text}\n\nmarker", id=text, metadata={text: text, "title": text})
        assert id in ids(index.search(f"{text} marker", where={"title": text}))


def test_nul_and_lone_surrogates_do_not_hide_what_follows(index):
    index.add("one\0two \ud83d three", id="a\0\udcff")
    (hit,) = index.search("two three")
    assert (hit.id, hit.text) == ("a\0\udcff", "one two \ufffd three")


def test_a_huge_query_still_finds_its_rare_word(index):
    index.add("A zebra.", id="zebra")
    assert ids(index.search(" ".join(f"w{n}" for n in range(50_000)) + " zebra")) == ["zebra"]


def test_a_query_of_stop_words_prefers_the_phrase(index):
    index.add("Not to worry: be it to go or to be gone, be calm, or not.", id="other")
    index.add("To be, or not to be, that is the question.", id="hamlet")
    assert ids(index.search("to be or not to be")) == ["hamlet", "other"]


def test_stop_words_alone_do_not_make_a_match(index):
    index.add("What is the time?")
    assert index.search("What is the zeppelin?") == []


@pytest.mark.parametrize(
    ("query", "text"),
    [("c++", "Use C++ here"), ("C#", "Use c# here"), ("What is the WHO?", "The WHO met")],
)
def test_names_that_look_like_syntax_or_stop_words_are_found(index, query, text):
    for other in ("Vitamin C", "What is the time", "A", "B"):
        index.add(other)
    index.add(text, id="it")
    assert index.search(query)[0].id == "it"


@pytest.mark.parametrize("text", ["parse_score(x)", "parseScore(x)", "the par-\nse step"])
def test_words_are_found_inside_names_and_across_a_line_break(index, text):
    index.add(text, id="it")
    assert ids(index.search("parse")) == ["it"]


def test_a_long_document_leaves_room_for_others(index):
    index.add("".join(f"# Part {n}\nRefund rules: a refund is paid.\n" for n in range(300)), id="a")
    index.add("Ask the shop for a refund by Friday.", id="b")
    hits = index.search("refund")
    assert ids(hits)[0] == "a" and "b" in ids(hits) and len(hits) == 5
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_in_a_small_index_a_word_that_most_passages_have_still_counts(index):
    texts = {"both": "Kettle warranty terms.", "rare": "Opening hours.", "a": "Kettle warranty."}
    texts |= {"b": "Kettle warranty.", "c": "Opening day."}
    for id, text in texts.items():
        index.add(text, id=id)
    assert ids(index.search("opening a kettle under warranty"))[:3] == ["a", "b", "both"]


def test_common_words_decide_among_many_equal_matches_of_a_rare_one(index):
    for n in range(700):
        words = "kettle" if n < 70 else "toaster", "warranty" if n >= 69 else "colour"
        index.add(" ".join(words), id=str(n))
    assert ids(index.search("kettle warranty", 3)) == ["69", "0", "1"]


def test_weak_matches_do_not_push_out_a_documents_good_passages(index):
    index.add("".join(f"# Part {n}\nRefund of shipping fees.\n" for n in range(5)), id="a")
    for n in range(20):
        index.add(f"Shipping note {n}.")
    assert ids(index.search("refund shipping")) == ["a"] * 5


@pytest.mark.parametrize(("first", "second"), [("tea", "coffee"), ("绿茶", "咖啡")])
def test_a_word_that_the_query_repeats_counts_for_more(index, first, second):
    for text in (first, second, "milk", "water", "juice"):
        index.add(text, id=text)
    assert ids(index.search(f"{first}, {second}, {second}")) == [second, first]
    assert ids(index.search(f"{second}, {first}, {first}")) == [first, second]


def test_where_filters_before_the_cut(index):
    for n in range(200):
        index.add(f"Tea tea {n}", metadata={"user": "ann"})
    index.add("Some tea, and many other words as well.", id="bob", metadata={"user": "bob"})
    assert ids(index.search("tea", 1, where={"user": "bob"})) == ["bob"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, "ab"),
        ({"year": 1.0}, "a"),
        ({"year": "1"}, ""),
        ({"year": True}, "b"),
        ({"tags": "x"}, "a"),
        ({"lang": ["en", "de"]}, "ab"),
        ({"lang": []}, ""),
        ({"lang": "en", "year": True}, ""),
        ({"heading": "Green", "lang": "en"}, "a"),
        ({"source": "b"}, "b"),
        ({"a.b'\"": None}, "b"),
        ({"day": datetime.date(2020, 1, 2)}, "b"),
    ],
)
def test_where_means_the_same_to_search_and_delete(index, where, expected):
    index.add("# Green\nTea", id="a", metadata={"year": 1, "tags": ["x", "y"], "lang": "en"})
    about = {"year": True, "lang": "de", "a.b'\"": None, "day": datetime.date(2020, 1, 2)}
    index.add("Tea", id="b", metadata=about)
    assert sorted(ids(index.search("tea", where=where))) == list(expected)
    if where:
        assert index.delete(where=where) == len(expected)
        assert set(ids(index.search("tea"))) == {"a", "b"} - set(expected)


def test_delete_with_id_and_where_needs_both(index):
    index.add("Tea", id="a", metadata={"user": "ann"})
    assert index.delete("a", where={"user": "bob"}) == 0
    assert index.delete("a", where={"user": "ann"}) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.add(b"x"), "must be text"),
        (lambda index: index.add(Path("a.md")), "Use add_files"),
        (lambda index: index.add("x", id=3), "id must be text"),
        (lambda index: index.add("x", id=""), "id is empty"),
        (lambda index: index.add("x", metadata={"k": object()}), r"metadata\['k'\]"),
        (lambda index: index.search(None), "query must be text"),
        (lambda index: index.search("x", 0), "at least 1"),
        (lambda index: index.search("x", where={"n": {"$gt": 1}}), "no operators"),
        (lambda index: index.delete(where={}), "Say what to delete"),
    ],
)
def test_bad_arguments_are_explained(index, call, message):
    with pytest.raises(ConfigError, match=message):
        call(index)
    assert len(index) == 0


def test_the_tool_gives_passages_with_their_sources(index):
    index.add("# Refunds\nFive days.", metadata={"source": "faq.md", "team": "a"})
    index.add("Secret refunds.", metadata={"team": "b"})
    tool = pickle.loads(pickle.dumps(index.as_tool(where={"team": "a"})))
    assert tool.idempotent and list(tool.schema["properties"]) == ["query"]
    assert tool.invoke({"query": "refund"}) == "[1] faq.md, Refunds\nFive days."
    assert "No passage" in tool.invoke({"query": "zebra"})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_copy_shares_a_file_but_not_memory(tmp_path, clone, in_file):
    with Index(tmp_path / "i.db" if in_file else None) as index:
        index.add("Tea.", id="a")
        with clone(index) as other:
            other.add("More tea.", id="b")
            assert ids(other.search("tea")) == ["a", "b"]
        assert len(index) == (2 if in_file else 1)


def test_importing_loads_nothing_heavy():
    heavy = "{'sqlite3', 'tqdm', 'numpy', 'csv', 'html.parser', 'charset_normalizer', 'pypdf'}"
    code = f"import sys, brain.retrieval; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
