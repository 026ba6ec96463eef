import pytest

from brain.errors import ConfigError, ContextOverflowError, CutOffError, ModelError
from brain.patterns import Index, Message, PlanExecute, RAGAgent, Reply
from brain.testing import ScriptedModel

PEOPLE = ["Babbage was born in 1791.", "Ada was born in 1815.", "Turing was born in 1912."]
FILLER = " Nothing more is known." * 20


def ask(retriever, *replies, question="When was Ada born?", **options):
    model = ScriptedModel(replies or ["In 1815."])
    return RAGAgent(retriever, model=model, **options).run(question), model


def texts(result):
    return [source["text"] for source in result.metadata["sources"]]


def ids(result):
    return [source["id"] for source in result.metadata["sources"]]


def scored(*scores):
    return lambda query: [{"id": i, "text": FILLER * 2, "score": s} for i, s in enumerate(scores)]


@pytest.fixture(scope="module")
def index():
    index = Index()
    index.add("The Orla lighthouse has a copper roof and a granite stair." + FILLER, id="orla")
    index.add("Barley malt is dried in a kiln." + FILLER, id="malt")
    for number in range(4):
        index.add(f"Barn {number} has a roof." + FILLER, id=f"barn{number}")
    for number in range(12):
        index.add(f"Field {number} lies fallow." + FILLER, id=f"field{number}")
    return index


def test_passages_are_numbered_as_they_are_listed_in_sources():
    result, model = ask(lambda query: PEOPLE, "In 1815 [2].")
    assert (result.answer, texts(result)) == ("In 1815 [2].", PEOPLE)
    assert all(f"[{i}] {text}" in model.calls[0][-1].text for i, text in enumerate(PEOPLE, 1))
    assert set(result.metadata["sources"][0]) == {"id", "text", "source", "score", "metadata"}


def test_the_model_sees_the_heading_of_a_passage():
    index = Index()
    index.add("# Ada\n\nShe was born in 1815.")
    assert "[1] Ada\nShe was born in 1815." in ask(index)[1].calls[0][-1].text


@pytest.mark.parametrize(
    ("answer", "numbers"),
    [
        ("In 1815 [2].", [2]),
        ("See [3][1] and [1, 2].", [1, 2, 3]),
        ("In 1815.", []),
        ("In 1815 [7].", []),
        ("In 1815 [3].", [2]),
        ("Print `years[1]` to get 1815.", []),
        ("No idea.", []),
    ],
)
def test_cited_mends_a_wrong_number_and_invents_none(answer, numbers):
    result, _ = ask(lambda query: PEOPLE, answer)
    assert (result.answer, result.metadata["cited"]) == (answer, numbers)


def test_an_answer_that_contradicts_its_passage_does_not_cite_it():
    result, _ = ask(lambda query: ["Refunds take 5 days."], "Refunds take 30 days.")
    assert result.metadata["cited"] == []


def test_with_no_hits_it_says_so_and_calls_no_model():
    result, model = ask(Index())
    assert result.ok and "nothing" in result.answer
    assert result.metadata["sources"] == [] and model.calls == []


@pytest.mark.parametrize("odd", ["{name}", "{{", "%s", "$x", "{task}", "{passages}", r"\1"])
def test_template_signs_reach_the_model_unchanged(odd):
    _, model = ask(lambda query: [f"passage {odd} end"], question=f"question {odd} end")
    assert f"passage {odd} end" in model.calls[0][-1].text
    assert f"question {odd} end" in model.calls[0][-1].text


def test_weak_hits_of_an_index_are_left_out_unless_cutoff_is_zero(index):
    question = "What is the roof of the Orla lighthouse made of?"
    assert ids(ask(index, question=question)[0]) == ["orla"]
    assert len(ids(ask(index, question=question, cutoff=0)[0])) == 5


def test_no_hit_is_left_out_for_a_question_of_words_that_most_passages_have():
    index = Index()
    index.add("The Orla lighthouse roof. " * 5, id="short")
    for id in "abc":
        index.add("The Orla lighthouse roof." + FILLER * 2, id=id)
    index.add("The ferry.")
    best, second, *_ = index.search("The Orla lighthouse roof?")
    assert second.score < 0.7 * best.score
    assert set(ids(ask(index, question="The Orla lighthouse roof?")[0])) == {"short", *"abc"}


def test_a_weak_hit_stays_if_it_covers_another_part_of_the_question(index):
    question = "Has the Orla lighthouse a copper roof and a granite stair, and how is malt dried?"
    best, second, *_ = index.search(question)
    assert second.score < 0.7 * best.score
    assert ids(ask(index, question=question)[0]) == ["orla", "malt"]


@pytest.mark.parametrize(
    "scores", [(None,) * 3, (0.1, 0.9, 4.0), (2 / 61, 1 / 62, 1 / 63), (9, 2, 1)]
)
def test_all_hits_of_a_users_retriever_reach_the_model(scores):
    result, model = ask(scored(*scores))
    assert ids(result) == [0, 1, 2] and "[3] " in model.calls[0][-1].text


@pytest.mark.parametrize(
    ("scores", "kept"), [((9, 5, 1), 2), ((0.1, 0.9, 4), 3), ((-1, -2, -9), 3), ((9, None, 1), 3)]
)
def test_a_cutoff_applies_only_to_positive_scores_that_fall(scores, kept):
    assert len(ids(ask(scored(*scores), cutoff=0.5)[0])) == kept


def test_top_k_is_passed_to_the_retriever_and_enforced():
    asked = []
    result, _ = ask(lambda query, top_k: asked.append(top_k) or PEOPLE, top_k=2)
    assert asked == [2] and texts(result) == PEOPLE[:2]


def test_fewer_passages_are_sent_and_listed_after_an_overflow():
    result, model = ask(lambda query: PEOPLE, ContextOverflowError("too long"), "1815")
    assert texts(result) == PEOPLE[:2] and "Turing" not in model.calls[-1][-1].text


def test_the_examples_give_way_to_the_last_passage():
    result, model = ask(lambda query: PEOPLE[1:2], ContextOverflowError("too long"), "1815")
    assert result.ok and [message.role for message in model.calls[-1]] == ["system", "user"]


def test_one_passage_that_overflows_is_an_error_and_is_never_cut():
    result, model = ask(lambda query: PEOPLE, *[ContextOverflowError("too long")] * 9)
    assert isinstance(result.exception, ContextOverflowError) and not result.ok
    assert PEOPLE[0] in model.calls[-1][-1].text


@pytest.mark.parametrize("loop", ["She wrote notes. ", "She wrote. She read.\n", "她写了笔记。"])
def test_a_reply_that_goes_in_circles_gives_what_came_before(loop):
    rambling = Reply("In 1815 [2]. " + loop * 30 + "She wr", cut_off=True)
    result, _ = ask(lambda query: PEOPLE, rambling)
    assert result.ok and result.answer == f"In 1815 [2]. {loop}".strip()


def test_a_reply_cut_off_midway_is_a_failure_that_keeps_its_text_and_sources():
    result, _ = ask(lambda query: PEOPLE, Reply("In 1815. She was, howev", cut_off=True))
    assert not result.ok and isinstance(result.exception, CutOffError)
    assert (result.answer, texts(result)) == ("In 1815. She was, howev", PEOPLE)


@pytest.mark.parametrize(("reply", "why"), [(ModelError("down"), "down"), (" ", "empty")])
def test_no_answer_from_the_model_is_a_failed_result(reply, why):
    result, _ = ask(lambda query: PEOPLE, reply)
    assert not result.ok and why in result.error


def test_a_retriever_that_raises_is_a_failed_result():
    result, model = ask(lambda query: 1 / 0)
    assert isinstance(result.exception, ZeroDivisionError) and model.calls == []


def test_a_prompt_of_ones_own_is_sent_without_the_examples():
    _, model = ask(lambda query: ["P"], question="Q", prompt="{task} / {passages}")
    assert [message.text for message in model.calls[0]] == ["Q / [1] P"]


def test_a_preamble_replaces_the_instructions():
    _, model = ask(lambda query: ["P"], preamble=[Message("system", "Antworte auf Deutsch.")])
    assert [message.text for message in model.calls[0]][:-1] == ["Antworte auf Deutsch."]


def test_as_an_executor_it_searches_for_each_step_and_not_for_the_brief():
    queries = []
    rag = RAGAgent(lambda query: queries.append(query) or PEOPLE)
    model = ScriptedModel(lambda messages: "1815")
    PlanExecute(lambda task: "1. Find Ada\n2. Find Turing", rag, model=model).run("Who is older?")
    assert sorted(queries) == ["Find Ada", "Find Turing"]


@pytest.mark.parametrize(
    "options",
    [{"top_k": 0}, {"cutoff": 2}, {"cutoff": "high"}, {"prompt": "{text}"}, {"preamble": "Hi"}],
)
def test_bad_set_up_is_refused_at_construction(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        RAGAgent(Index(), **options)
