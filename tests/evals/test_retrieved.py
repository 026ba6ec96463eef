"""The scorer "retrieved"."""

from concurrent.futures import ProcessPoolExecutor

import pytest

from brain.errors import ConfigError, ModelError
from brain.evals import evaluate
from brain.patterns import (
    Agent,
    Chat,
    Guard,
    Index,
    Map,
    Parallel,
    PatternChain,
    PatternRouter,
    RAGAgent,
    ReActAgent,
    Reply,
    Runner,
    ToolCall,
    wait_for,
)
from brain.retrieval import retrieve
from brain.testing import ScriptedModel

CASES = [("When did the bridge open?", "1894"), ("When did the bridge open?", "1889")]


@pytest.fixture(scope="module")
def index():
    index = Index()
    index.add("The bridge opened in 1894.", id="bridge", metadata={"page": 12})
    index.add("The tower was completed in 1889.", id="tower")
    return index


def wrong(messages):
    return "In 1889."


@pytest.mark.parametrize(
    ("passage", "expected", "score"),
    [
        ("It takes FIVE\n  working days.", "five working days", 1),
        ("A main-\ntenance fee", "maintenance fee", 1),
        ("A well-\nknown fee", "well-known fee", 1),
        ("|Kettle|12|", "Kettle 12", 1),
        ("Then (~11,600 BP).", "11,600 BP", 1),
        ("大桥于1894年\n开通。", "1894年开通", 1),
        ("It sold 2,120 of them.", 2120, 1),
        ("It sold 2,120 of them.", "12", 0),
        ("It sold 2,120 of them.", "120", 0),
        ("It weighs 3.12 kg.", "12", 0),
        ("A category", "cat", 0),
        ("In Paris.", ["Lutetia", "Paris"], 1),
        ("In Paris.", ["Lutetia", "Rome"], 0),
        ({"text": "Two years.", "heading": "Warranty"}, "warranty", 1),
    ],
)
def test_the_expected_words_must_stand_whole_in_a_passage(passage, expected, score):
    rag = RAGAgent(lambda query: ["Other.", passage], model=ScriptedModel([str(expected)]))
    assert evaluate(rag, [("What?", expected)], "retrieved").scores == [score]


TREES = {
    "alone": lambda rag: rag,
    "chat": Chat,
    "chain": lambda rag: PatternChain([str.strip, rag, Agent()]),
    "router": lambda rag: PatternRouter({"docs": rag}, lambda task: "docs"),
    "guard": lambda rag: Guard(rag, after=lambda answer: True),
    "guard that refuses": lambda rag: Guard(rag, after=lambda answer: False),
    "map": lambda rag: Map(rag, str.splitlines),
    "parallel": lambda rag: Parallel([rag, Agent()]),
    "function": lambda rag: lambda task: rag.run(task).answer,
}


@pytest.mark.parametrize("tree", TREES)
def test_sources_are_found_at_any_depth_and_in_stored_runs(index, tree, tmp_path):
    pattern, model = TREES[tree](RAGAgent(index)), ScriptedModel(wrong)
    first = evaluate(pattern, CASES, "retrieved", model=model, store=tmp_path / "runs.db")
    calls = len(model.calls)
    again = evaluate(pattern, CASES, "retrieved", model=model, store=tmp_path / "runs.db")
    assert first.scores == again.scores == [1, 0] and len(model.calls) == calls


def searching(messages):
    search = ToolCall(name="look", arguments={"query": "bridge"}, id="1")
    return "In 1889." if messages[-1].role == "tool" else Reply(tool_calls=[search])


def test_what_an_agent_finds_with_the_tool_counts_but_not_its_numbering(index, tmp_path):
    agent = ReActAgent([index.as_tool("look")], model=ScriptedModel(searching))
    cases = [*CASES, ("When?", 1), ("When?", 12)]
    for _ in range(2):
        assert evaluate(agent, cases, "retrieved", store=tmp_path / "r.db").scores == [1, 0, 0, 0]
    with ProcessPoolExecutor(1) as pool:
        assert evaluate(agent, cases, "retrieved", executor=pool).scores == [1, 0, 0, 0]


def test_what_format_hides_is_neither_recorded_nor_scored(index, tmp_path):
    tool = index.as_tool("look", format=lambda hit: hit.text[:10])
    agent = ReActAgent([tool], model=ScriptedModel(searching))
    cases = [("When?", "opened"), ("When?", "bridge")]
    report = evaluate(agent, cases, "retrieved", store=tmp_path / "r.db")
    assert report.scores == [0, 1] and "opened" not in report.results[0]._repr_html_()
    assert not any(b"opened in" in file.read_bytes() for file in tmp_path.iterdir())


def test_the_tool_takes_any_search_of_a_subclass():
    class Logged(Index):
        def search(self, query, *args, **options):
            return super().search(query, *args, **options)

    index = Logged()
    index.add("Tea.", id="a")
    assert index.as_tool()("tea") == "[1] a\nTea."


def test_runs_from_before_the_tool_recorded_its_search(index, tmp_path, monkeypatch):
    def by_hand(task):
        return tool.function(task) + retrieve(index, task)[0]["id"] + wait_for("go")

    tool, store = index.as_tool("look"), tmp_path / "r.db"
    agent, runner = ReActAgent([tool], model=ScriptedModel(searching)), Runner(by_hand, store=store)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("brain.retrieval._index.changed", lambda name: False)
        paused = runner.run("bridge")
        evaluate(agent, CASES, "contains", store=store)
    runner.send(paused.run_id, "go", "!")
    assert runner.resume(paused.run_id).answer.endswith("1894.bridge!")
    assert evaluate(agent, CASES, "retrieved", store=store).scores == [1, 0]


def test_a_hit_that_was_not_sent_to_the_model_is_no_source():
    hits = [{"text": "Dust. " * 300, "score": 9}, {"text": "In 1894.", "score": 1}]
    rag = RAGAgent(lambda query: hits, cutoff=0.5, model=ScriptedModel(wrong))
    assert evaluate(rag, CASES[:1], "retrieved").scores == [0]


def test_a_run_without_sources_scores_0_and_says_why():
    report = evaluate(lambda task: "1894", CASES[:1], "retrieved")
    assert (report.scores, report.reasons) == ([0], ["The run has no sources."])


def test_a_failed_answer_keeps_the_score_of_its_retrieval(index):
    rag = RAGAgent(index, model=ScriptedModel([ModelError("down")] * 2))
    report = evaluate(rag, CASES, {"found": "retrieved", "right": "contains"})
    assert (report.scores, report.by_scorer["right"].scores) == ([1, 0], [0, 0])
    assert len(report.failures) == 2 and "scored 0" not in str(report)


def test_a_case_with_nothing_to_look_for_is_refused(index):
    with pytest.raises(ConfigError, match="has no answer"):
        evaluate(RAGAgent(index), [("When?", "")], "retrieved")
