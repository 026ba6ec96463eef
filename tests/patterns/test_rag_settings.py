"""A RAGAgent's filter, instructions and typed output, and citations of passages it never had."""

import functools
from dataclasses import dataclass

import pytest

from brain.errors import ConfigError, OutputError, WrongTypeError
from brain.patterns import (
    HITL,
    Chat,
    Index,
    Message,
    PatternChain,
    PatternRouter,
    RAGAgent,
    ReflexionAgent,
    Runner,
)
from brain.testing import ScriptedModel

QUESTION = "What is the door code?"


@pytest.fixture(scope="module")
def index():
    index = Index()
    index.add("The door code is 1111.", id="acme", metadata={"tenant": "acme"})
    index.add("The door code is 2222.", id="zeta", metadata={"tenant": "zeta"})
    return index


def own(user):
    return {"tenant": user}


def ids(result):
    return [source["id"] for source in result.metadata["sources"]]


def test_a_dict_filters_every_run(index):
    rag = RAGAgent(index, where={"tenant": "zeta"}, model=ScriptedModel(["2222 [1]"]))
    assert ids(rag.run(QUESTION)) == ["zeta"]


TREES = {
    "alone": lambda rag: rag,
    "chat": Chat,
    "handed over": lambda rag: PatternChain([rag, ReflexionAgent(evaluator=lambda answer: 0)]),
    "retried": lambda rag: ReflexionAgent(rag, evaluator=lambda answer: 0),
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(("user", "secret"), [("acme", "2222"), ("zeta", "1111")])
def test_no_model_call_sees_another_tenant_s_passage(index, tree, user, secret):
    model = ScriptedModel(lambda messages: "The door code [1].")
    runner = Runner(TREES[tree](RAGAgent(index, where=own)), model=model)
    for task in (QUESTION, "And the back door?"):
        keywords = {"conversation": user} if tree == "chat" else {}
        assert ids(runner.run(task, context=user, **keywords)) == [user]
    assert secret not in repr(model.calls)


def test_a_resume_filters_by_the_context_of_its_run(index, tmp_path):
    def runner():
        steps = [HITL(), RAGAgent(index, where=own, model=ScriptedModel(["1111 [1]"]))]
        return Runner(PatternChain(steps), store=tmp_path / "runs.db")

    runner().run(QUESTION, context="acme", run_id="r")
    assert ids(runner().resume("r", "approve")) == ["acme"]


def test_passages_found_for_one_user_are_not_replayed_for_another(index, tmp_path):
    model = ScriptedModel([KeyboardInterrupt(), "1111 [1]"])
    runner = Runner(RAGAgent(index, where=own), model=model, store=tmp_path / "runs.db")
    with pytest.raises(KeyboardInterrupt):
        runner.run(QUESTION, context="acme", run_id="r")
    with pytest.raises(ConfigError, match="another `where`"):
        runner.resume("r", context="zeta")
    assert ids(runner.resume("r", context="acme")) == ["acme"]


def test_without_a_usable_filter_nothing_is_searched():
    searched = []

    def run(where, context):
        rag = RAGAgent(lambda query, where: searched.append(where), where=where)
        return Runner(rag).run(QUESTION, context=context)

    with pytest.raises(ConfigError, match="context="):
        run(own, None)
    with pytest.raises(WrongTypeError, match="must give a dict"):
        run({}.get, "acme")
    assert isinstance(run(lambda user: {}[user], "acme").exception, KeyError)
    assert searched == []


@pytest.mark.parametrize(
    "search",
    [
        lambda query, where: [str(where)],
        lambda query, limit, where: [str(where)] * limit,
        lambda query, *, where=None, k=9: [str(where)],
    ],
)
def test_a_function_is_given_the_filter_by_name(search):
    async def later(user):
        return own(user)

    rag = RAGAgent(search, where=later, model=ScriptedModel(["a"]))
    found = Runner(rag).run(QUESTION, context="acme").metadata["sources"]
    assert found[0]["text"] == "{'tenant': 'acme'}"


def test_a_filter_that_could_be_lost_is_refused_at_once(index):
    for search in (lambda query: [], lambda query, **options: [], lambda query, where, /: []):
        with pytest.raises(ConfigError, match="cannot take a filter"):
            RAGAgent(search, where=own)
    with pytest.raises(ConfigError, match="its own where"):
        RAGAgent(functools.partial(index.search, where={"public": True}), where=own)
    for where in ("acme", lambda: own("acme")):
        with pytest.raises(WrongTypeError, match="where"):
            RAGAgent(index, where=where)


@pytest.mark.parametrize("instructions", ["Be formal.", lambda: "Be formal."])
@pytest.mark.parametrize(
    "preamble", [None, [], [Message("user", "Hi"), Message("assistant", "Hi")]]
)
def test_instructions_end_the_one_system_message(index, instructions, preamble):
    model = ScriptedModel(["a"])
    RAGAgent(index, instructions=instructions, preamble=preamble, model=model).run(QUESTION)
    [system] = [message.text for message in model.calls[0] if message.role == "system"]
    assert system.endswith("Be formal.") and ("Cite each" in system) == (preamble is None)


@dataclass
class Code:
    digits: list[int]
    why: str


def test_a_typed_answer_is_repaired_and_only_its_texts_cite(index):
    model = ScriptedModel(["1111", '{"digits": [2, 7], "why": "1111 is in [1], not [9]"}'])
    result = RAGAgent(index, where=own("acme"), output=Code, model=model).run(QUESTION)
    assert result.value.digits == [2, 7] and "could not be used" in model.calls[1][-1].text
    assert (result.metadata["cited"], result.metadata["unknown_citations"]) == ([1], [9])


def test_with_no_value_to_give_a_typed_run_fails(index):
    rag = RAGAgent(index, output=Code, model=ScriptedModel(["no"] * 3))
    assert isinstance(rag.run(QUESTION).exception, OutputError)
    assert str(rag.run("Zebras?")) == "error: I found nothing about that in the documents."


@pytest.mark.parametrize(
    ("answer", "unknown"),
    [
        ("Yes [1].", None),
        ("Yes [2].", [2]),
        ("Yes[7][0], see [1, 3].", [0, 3, 7]),
        ("Use `rows[5]` or argv[4], as in [2019].", None),
    ],
)
def test_a_citation_of_a_passage_that_was_not_sent_is_flagged(answer, unknown):
    rag = RAGAgent(lambda query: ["Read argv[4]."], model=ScriptedModel(lambda messages: answer))
    checked = PatternChain([rag, ReflexionAgent(evaluator=lambda answer: 1)])
    chat = Runner(Chat(PatternChain([rag])))
    for result in (rag.run("How?"), chat.run("How?", history=[]), checked.run("How?")):
        assert result.metadata.get("unknown_citations") == unknown
        assert ("no such passage was sent" in result.explain()) == bool(unknown)


def test_a_revision_that_mends_the_citation_is_not_flagged():
    rag = RAGAgent(lambda query: ["It is five."])
    checker = ReflexionAgent(evaluator=lambda answer: ("[1]" in answer, "Cite it."))
    result = PatternChain([rag, checker], model=ScriptedModel(["Five [4].", "Five [1]."])).run("?")
    assert result.answer == "Five [1]." and "unknown_citations" not in result.metadata


def test_a_router_s_row_and_explanation_name_the_route():
    inner = PatternRouter({"refund": str.upper}, lambda task: "unknown", default="refund")
    outer = PatternRouter({"billing": inner}, lambda task: "billing")
    [row] = inner.run("a").metadata["router_steps"]
    assert (row["route"], row["pattern"]) == ("refund", "upper")
    lines = ["ended: done", "route: billing", "route: refund", "upper: A"]
    assert Runner(outer).run("a").explain().splitlines() == lines
    assert "PatternRouter (route: billing): A" in PatternChain([str, outer]).run("a").explain()
