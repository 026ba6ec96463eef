"""`rerank=` on an index, its tool and a RAGAgent."""

import math
import pickle

import numpy
import pytest

from brain.authoring import Message, ask_model
from brain.errors import ConfigError
from brain.evals import run_batch
from brain.memory import SemanticMemory
from brain.patterns import (
    Agent,
    Budget,
    Chat,
    Index,
    RAGAgent,
    Runner,
)
from brain.testing import ScriptedModel

QUESTION = "Which shelf has the tea?"


@pytest.fixture(scope="module")
def index():
    """The higher a shelf's number, the longer its text, and so the lower it ranks by words."""
    index = Index()
    for n in range(40):
        index.add(f"{n} is a shelf of tea.{' Dust.' * n}", id=str(n), metadata={"odd": n % 2})
    return index


def highest(query, passages):
    return [int(passage.split()[0]) - 100 for passage in passages]


async def highest_later(query, passages):
    return highest(query, passages)


def by_index(index, **options):
    return [(hit.id, hit.score) for hit in index.search(QUESTION, 2, **options)]


def by_agent(retriever, **options):
    rag = RAGAgent(retriever, top_k=2, model=ScriptedModel(["There."]), **options)
    sources = rag.run(QUESTION).raise_for_error().metadata["sources"]
    return [(source["id"], source["score"]) for source in sources]


both = pytest.mark.parametrize("found", [by_index, by_agent])


@both
@pytest.mark.parametrize(
    "rerank",
    [
        highest,
        highest_later,
        lambda query, passages: numpy.array(highest(query, passages), "float32"),
        lambda query, passages: (score for score in highest(query, passages)),
    ],
)
def test_the_best_of_25_more_are_kept_with_the_rerankers_scores(index, found, rerank):
    hits = found(index, rerank=rerank)
    assert hits == [("26", -74.0), ("25", -75.0)] and type(hits[0][1]) is float


@both
def test_ties_keep_the_order_of_the_search(index, found):
    assert found(index, rerank=lambda query, texts: [1] * len(texts)) == [("0", 1), ("1", 1)]


@both
def test_a_reranker_sees_only_what_where_allows(index, found):
    assert found(index, rerank=highest, where={"odd": 0}) == [("38", -62), ("36", -64)]


@both
def test_a_reranker_sees_titles_and_headings_but_no_private_facts(found):
    index, calls = Index(), []
    index.add("# Kitchen\n\n## Tea\n\nOn the left.", id="a", metadata={"title": "House"})
    SemanticMemory(index).remember("Hides tea on a shelf.", namespace="ada")
    assert found(index, rerank=lambda *given: calls.append(given) or [3]) == [("a", 3)]
    assert calls == [(QUESTION, ["House\nKitchen > Tea\nOn the left."])]


@both
def test_with_nothing_found_the_reranker_is_not_called(found):
    assert found(Index(), rerank=lambda query, passages: 1 / 0) == []


@both
@pytest.mark.parametrize(
    ("given", "error"),
    [
        ([1], "gave 1 for 27"),
        ([1] * 28, "gave 28 for 27"),
        ([math.nan] * 27, "got nan"),
        ([None] * 27, "got None"),
        (["1"] * 27, "got .*'1'"),
        (numpy.ones((27, 2)), "got .*array"),
        (dict.fromkeys(range(27), 1), "got .*{"),
        (None, "got None"),
    ],
)
def test_anything_but_a_number_for_each_passage_is_an_error(index, found, given, error):
    with pytest.raises(Exception, match=f"rerank must give a number for each passage.*{error}"):
        found(index, rerank=lambda query, passages: given)


@pytest.mark.parametrize("rerank", ["cross-encoder", lambda passages: []])
def test_what_cannot_rerank_is_refused_at_once(index, rerank):
    for use in (lambda **k: RAGAgent(index, **k), index.as_tool, lambda **k: index.search("", **k)):
        with pytest.raises(ConfigError, match="rerank"):
            use(rerank=rerank)


def test_any_retriever_is_reranked():
    def shelves(query, top_k):
        return ({"id": n, "text": f"{n} has tea."} for n in range(top_k))

    assert by_agent(shelves, rerank=highest) == [(26, -74), (25, -75)]


def test_only_a_cutoff_that_was_given_applies_to_a_rerankers_scores():
    index = Index()
    for id in "ab":
        index.add(f"Tea {id}.{' Dust.' * 150}", id=id)
    assert by_agent(index, rerank=lambda query, passages: [9, 2]) == [("a", 9), ("b", 2)]
    assert by_agent(index, rerank=lambda query, passages: [9, 2], cutoff=0.5) == [("a", 9)]


def test_a_tool_and_an_agent_that_rerank_can_be_pickled_and_drawn(index):
    tool, rag = index.as_tool(top_k=1, rerank=highest), RAGAgent(index, rerank=highest)
    tool, rag = pickle.loads(pickle.dumps((tool, rag)))
    assert tool.invoke({"query": "tea"}).startswith("[1] 25\n25 is a shelf")
    assert rag.rerank is highest and "highest" in rag.to_mermaid()


def test_a_resume_does_not_rerank_again(index, tmp_path):
    calls = []

    def counted(query, passages):
        calls.append(query)
        return highest(query, passages)

    def runner():
        model = ScriptedModel(["There."])
        rag = RAGAgent(index, rerank=counted, top_k=1)
        return Runner(rag, model=model, store=tmp_path / "runs.db", budget=budget)

    budget = Budget(model_calls=0)
    stopped = runner().run(QUESTION)
    budget = None
    done = runner().resume(stopped.run_id)
    assert (stopped.stop_reason, done.answer, calls) == ("budget", "There.", [QUESTION])
    assert done.metadata["sources"][0]["id"] == "25"


def by_model(query, passages):
    return [float(ask_model([Message("user", f"Rate: {text}")]).text) for text in passages]


def rating(messages):
    return str(len(messages[-1].text)) if messages[-1].text.startswith("Rate") else "There."


def three(query):
    return ["Tea.", "Green tea.", "No tea."]


def test_a_rerankers_model_calls_are_budgeted_and_not_repeated(tmp_path):
    model, rag = ScriptedModel(rating), RAGAgent(three, rerank=by_model, top_k=1)
    runner = Runner(rag, model=model, store=tmp_path / "runs.db", budget=Budget(model_calls=2))
    stopped = runner.run(QUESTION)
    assert (stopped.stop_reason, len(model.calls)) == ("budget", 2)
    done = Runner(rag, model=model, store=tmp_path / "runs.db").resume(stopped.run_id)
    assert done.metadata["sources"][0]["text"] == "Green tea."
    assert done.usage.model_calls == len(model.calls) == 4


def by_agent_alone(query, passages):
    return [float(Agent().run(f"Rate: {text}").answer) for text in passages]


@pytest.mark.parametrize("rerank", [by_model, by_agent_alone])
def test_a_rerankers_replies_are_no_part_of_a_chat(rerank):
    model = ScriptedModel(rating)
    chat = Chat(RAGAgent(three, rerank=rerank), model=model)
    for _ in range(2):
        assert "".join(chat.stream_text(QUESTION, conversation="u")) == "There."
    assert {len(call) for call in model.calls if call[-1].text.startswith("Rate")} == {1}


def test_a_stored_batch_is_not_taken_for_one_with_another_reranker(index, tmp_path):
    def best(rerank):
        rag, model = RAGAgent(index, rerank=rerank), ScriptedModel(rating)
        [result] = run_batch(rag, [QUESTION], model=model, store=tmp_path / "runs.db")
        return result.metadata["sources"][0]["id"], len(model.calls)

    assert [best(None), best(highest), best(highest)] == [("0", 1), ("29", 1), ("29", 0)]
