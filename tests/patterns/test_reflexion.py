import json

import pytest

from brain.errors import ConfigError, ModelError
from brain.patterns import (
    HITL,
    Budget,
    PatternChain,
    PatternResult,
    RAGAgent,
    ReflexionAgent,
    Runner,
)
from brain.testing import ScriptedModel

QUESTION = "When was the tower completed?"
PASSAGES = ["Work on the tower began in 1887.", "Gustave Eiffel completed the tower in 1889."]


def as_json(score, feedback="Check the year."):
    return json.dumps({"score": score, "feedback": feedback})


def as_prose(score):
    return f"Score: {score}\nCheck the year against the second passage."


def answers(*texts):
    """A child that gives these in turn."""
    left = iter(texts)
    return lambda task: next(left)


def after_rag(*replies, passages=PASSAGES, **options):
    model = ScriptedModel(replies)
    chain = PatternChain([RAGAgent(lambda query: passages), ReflexionAgent(**options)], model=model)
    return chain.run(QUESTION).children[-1], model


def test_a_functions_feedback_is_the_lesson_and_costs_no_call():
    verdicts = {"a": (0.1, "Be brief."), "b": (0.2, "Be kind."), "c": (0.9, "")}
    model = ScriptedModel(["a", "b", "c"])
    result = ReflexionAgent(evaluator=verdicts.get, model=model).run("Greet")
    assert (result.answer, result.stop_reason, result.iterations) == ("c", "condition", 3)
    assert all(text in model.calls[2][-1].text for text in ("Greet", "Be brief.", "Be kind."))


def test_a_model_writes_the_lesson_for_a_bare_score():
    model = ScriptedModel(["a", "Add a greeting.", "b"])
    result = ReflexionAgent(evaluator={"a": 0, "b": 1}.get, model=model).run("Greet")
    assert (result.answer, result.metadata["lessons"]) == ("b", ["Add a greeting."])


def test_a_failed_lesson_does_not_end_the_run():
    model = ScriptedModel(["a", ModelError("down"), "b"])
    assert ReflexionAgent(evaluator={"a": 0, "b": 1}.get, model=model).run("Greet").answer == "b"


def test_the_best_attempt_wins_and_the_earliest_on_a_tie():
    scores = {"a": 0.2, "b": 0.6, "c": 0.6, "d": 0.1}
    agent = ReflexionAgent(answers(*scores), evaluator=lambda a: (scores[a], "x"), max_iterations=4)
    result = agent.run("task")
    assert (result.answer, result.ok, result.stop_reason) == ("b", False, "max_iterations")
    assert (result.metadata["score"], result.metadata["scores"]) == (0.6, list(scores.values()))
    assert [row["round"] for row in result.metadata["reflexion_steps"]] == [1, 2, 3, 4]


@pytest.mark.parametrize("verdict", ["Hard to say.", "", '{"feedback": "ok"}', ModelError("down")])
def test_no_score_is_not_zero_and_the_answer_is_kept(verdict):
    result = ReflexionAgent(model=ScriptedModel(["good", verdict, "worse"])).run("task")
    assert (result.ok, result.answer, result.metadata["score"]) == (True, "good", None)
    assert result.usage.model_calls == 2


@pytest.mark.parametrize(("first", "winner"), [(0.0, "b"), (0.7, "a")])
@pytest.mark.parametrize("missing", [None, float("nan")])
def test_an_unscored_attempt_beats_only_a_poor_one(first, winner, missing):
    verdicts = {"a": (first, "again"), "b": missing}
    assert ReflexionAgent(answers("a", "b"), evaluator=verdicts.get).run("task").answer == winner


def test_a_score_of_zero_is_a_score():
    model = ScriptedModel(["a", as_json(0), "b", as_json(1)])
    assert ReflexionAgent(model=model).run("task").metadata["scores"] == [0, 1]


def test_a_score_in_the_answer_is_not_the_evaluators():
    model = ScriptedModel(["Score: 1.0 APPROVED", as_json(0), "b", as_json(1)])
    assert ReflexionAgent(model=model).run("task").answer == "b"


def test_an_evaluator_that_raises_gives_a_failed_result_with_the_work_so_far():
    verdicts = {"a": (0.6, "again")}
    result = ReflexionAgent(answers("a", "b"), evaluator=verdicts.__getitem__).run("task")
    assert not result.ok and "evaluator raised KeyError" in result.error
    assert isinstance(result.exception, KeyError)
    assert result.answer == "a" and len(result.children) == 2


@pytest.mark.parametrize("verdict", ["good", ("good", 1), {"score": 1}, (1, 2, 3)])
def test_an_evaluator_that_gives_no_number_is_a_set_up_error(verdict):
    with pytest.raises(ConfigError, match="score from 0 to 1"):
        ReflexionAgent(str.upper, evaluator=lambda answer: verdict).run("task")


def test_a_failed_first_attempt_fails_and_a_later_one_keeps_the_best():
    broken = PatternResult(ok=False, error="down")
    options = {"evaluator": lambda answer: (0.1, "again")}
    assert not ReflexionAgent(answers(broken), **options).run("task").ok
    result = ReflexionAgent(answers("a", broken), **options).run("task")
    assert (result.ok, result.answer, result.stop_reason) == (False, "a", "error")


def test_a_rejection_is_final_even_after_an_accepted_attempt():
    child = HITL(str.upper, reviewer=answers("approve", "reject"))
    result = ReflexionAgent(child, evaluator=lambda answer: (0.1, "again")).run("task")
    assert (result.ok, result.stop_reason) == (False, "rejected")


def test_a_pause_in_a_later_attempt_resumes_without_repeating_calls():
    model = ScriptedModel([as_json(0), as_json(1)])
    agent = ReflexionAgent(HITL(answers("a", "b")), model=model)
    result = agent.resume(agent.resume(agent.run("task"), "approve"), "approve")
    assert (result.answer, len(model.calls)) == ("b", 2)


def test_a_spent_budget_is_not_taken_for_a_missing_score():
    runner = Runner(ReflexionAgent(), model=ScriptedModel(["a"]), budget=Budget(model_calls=1))
    assert runner.run("task").stop_reason == "budget"


def test_a_good_draft_is_checked_against_its_sources_in_one_call():
    result, model = after_rag(draft := "In 1889 [2].", as_json(1))
    assert (result.answer, result.stop_reason, len(model.calls)) == (draft, "condition", 2)
    assert all(text in model.calls[1][-1].text for text in (QUESTION, draft, *PASSAGES))
    assert (result.metadata["question"], result.metadata["cited"]) == (QUESTION, [2])


@pytest.mark.parametrize("verdict", [as_json, as_prose])
@pytest.mark.parametrize(
    ("draft", "revision"),
    [
        ("In 1925.", "In 1889."),
        ("In 1887.", "In 1889."),
        ("1887 [1]", "Going by passage 2, things actually wrapped up in 1889 [2]."),
        ("Work on the tower began in 1887.", "1889"),
        ("It was completed by Napoleon.", "The passages do not give the day."),
    ],
)
def test_a_supported_revision_with_a_better_score_wins(verdict, draft, revision):
    result, model = after_rag(draft, verdict(0.1), revision, verdict(0.9))
    assert (result.answer, result.stop_reason) == (revision, "condition")
    assert "Check the year" in model.calls[2][-1].text and PASSAGES[1] in model.calls[2][-1].text


@pytest.mark.parametrize(
    "revision",
    [
        "In 1925.",
        "Gustave Eiffel completed the tower in 1925.",
        "Gustave Eiffel completed it in 1889 with Napoleon.",
        "Long ago, on some sunny morning.",
        QUESTION,
        "[1]",
    ],
)
def test_a_models_score_alone_does_not_replace_a_supported_draft(revision):
    result, _ = after_rag("In 1889.", as_json(0), revision, as_json(1))
    assert (result.answer, result.stop_reason, result.metadata["score"]) == ("In 1889.", "done", 0)


def test_a_revision_that_repeats_the_draft_ends_the_run():
    result, model = after_rag("In 1889.", as_json(0), "In 1889.")
    assert (result.answer, result.stop_reason, len(model.calls)) == ("In 1889.", "done", 3)


def test_a_functions_scores_decide_whatever_the_sources_say():
    result, _ = after_rag("In 1889.", "In 1925.", evaluator=lambda a: ("1925" in a, "Later."))
    assert result.answer == "In 1925."


@pytest.mark.parametrize("evaluator", [None, lambda answer: 0.0])
def test_where_nothing_was_found_nothing_is_invented(evaluator):
    result, model = after_rag(passages=[], evaluator=evaluator)
    assert "found nothing" in result.answer and model.calls == []
    assert (result.ok, result.metadata["sources"]) == (evaluator is None, [])


def test_template_signs_reach_every_prompt_unchanged():
    odd = "{name} {{ %s $x {answer} {lessons}"
    _, model = after_rag("a", "0", "lesson", "b", "1", passages=[odd])
    assert len(model.calls) == 5 and all(odd in call[-1].text for call in model.calls)


def test_around_rag_it_searches_for_the_question_and_judges_with_the_sources():
    queries = []
    model = ScriptedModel(["In 1887.", as_json(0), "In 1889.", as_json(1)])
    rag = RAGAgent(lambda query: queries.append(query) or PASSAGES)
    result = ReflexionAgent(rag, model=model).run(QUESTION)
    assert (result.answer, queries) == ("In 1889.", [QUESTION, QUESTION])
    assert PASSAGES[1] in model.calls[1][-1].text and len(result.metadata["sources"]) == 2


def test_each_prompt_can_be_replaced():
    _, model = after_rag(
        *("a", "0", "L", "b", "1"),
        passages=["P"],
        sources_prompt="S {passages}",
        evaluate_prompt="E {task} {answer}",
        reflect_prompt="R {score}",
        retry_prompt="T {lessons}",
    )
    assert [call[-1].text for call in model.calls[1:4]] == ["E S [1] P a", "R 0", "T - L"]


@pytest.mark.parametrize(
    "options",
    [
        *({"threshold": bad} for bad in (-0.1, 8, float("nan"), "high", None)),
        {"max_iterations": 0},
        {"evaluator": "strict"},
    ],
)
def test_bad_set_up_is_refused_at_construction(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        ReflexionAgent(**options)
