import itertools
from collections import Counter

import pytest

from brain.errors import ConfigError
from brain.patterns import Agent, Fallback, Vote
from brain.testing import ScriptedModel
from tests.parts import boom


def voters(*answers):
    return [lambda task, answer=answer: answer for answer in answers]


def majority(answers):
    return Counter(answers).most_common(1)[0][0]


@pytest.mark.parametrize("size", range(1, 5))
def test_it_gives_the_full_counts_winner_and_stops_as_soon_as_that_is_certain(size):
    def is_certain(cast):
        rests = itertools.product("abcz", repeat=size - len(cast))
        return len({majority(cast + rest) for rest in rests}) == 1

    for answers in itertools.product("abc", repeat=size):
        result = Vote(voters(*answers)).run("x")
        needed = next(n for n in range(1, size + 1) if is_certain(answers[:n]))
        assert (result.answer, len(result.children)) == (majority(answers), needed), answers
        assert result.metadata["votes"] == Counter(answers[:needed])


def test_one_child_is_asked_n_times():
    model = ScriptedModel(["a", "b", "c", "d", "d"])
    assert Vote(Agent(model=model), n=5, max_workers=1).run("x").answer == "d"


def test_the_default_key_reads_the_answer_line_in_any_case():
    result = Vote(voters("Lyon", "I think so.\nAnswer: Paris", "paris.")).run("x")
    assert result.answer == "I think so.\nAnswer: Paris"
    assert result.metadata["votes"] == {"Lyon": 1, "Paris": 2}


def test_failures_and_keys_of_none_have_no_vote():
    vote = Vote([boom, *voters("?", "?", "7")], key=lambda a: int(a) if a.isdigit() else None)
    result = vote.run("x")
    assert (result.ok, result.answer, result.metadata["votes"]) == (False, "7", {7: 1})


def test_an_answer_that_the_key_cannot_read_has_no_vote():
    assert Vote(voters("?", "7", "7"), key=int).run("x").answer == "7"


def test_with_no_vote_at_all_it_fails():
    assert "boom" in Vote(boom).run("x").error
    assert not Vote(str, key=lambda answer: None).run("x").ok


def test_the_best_score_wins_and_the_earliest_on_a_tie():
    scores = {"a": float("nan"), "b": -2, "c": -1, "d": -1}
    result = Vote(voters(*scores), score=scores.get).run("x")
    assert (result.answer, result.metadata["scores"]) == ("c", [None, -2, -1, -1])


@pytest.mark.parametrize("options", [{"key": boom}, {"score": boom}, {"key": list}])
def test_a_function_that_raises_keeps_the_work(options):
    result = Vote(str.upper, **options).run("x")
    assert (result.ok, result.answer, result.children[0].answer) == (False, "X", "X")


def test_it_gets_226_of_the_recorded_gsm8k_questions_with_fewer_than_four_calls(shared_data):
    def number(answer):
        return answer.rpartition("A:")[2].strip().replace(",", "")

    cases, right, calls = shared_data("gsm8k.jsonl"), 0, 0
    for case in cases:
        agent = Agent(model=ScriptedModel(case["samples"]))
        result = Vote(agent, n=4, key=number, max_workers=1).run(case["task"])
        right += case["correct"][case["samples"].index(result.answer)]
        calls += result.usage.model_calls
    assert (right, len(cases)) == (226, 400)
    assert calls == 1270 < 4 * len(cases)


@pytest.mark.parametrize(("size", "agree"), [(1, 1), (2, 2), (3, 2), (4, 2), (4, 3), (4, 4)])
def test_agree_asks_until_that_many_agree_or_no_longer_can(size, agree):
    def lead(cast):
        return max(Counter(cast).values())

    for answers in itertools.product("abc", repeat=size):
        result = Vote(voters(*answers), agree=agree).run("x")
        asked = answers[: len(result.children)]
        assert result.ok == (lead(answers) >= agree), answers
        assert result.answer == majority(asked)
        if result.ok:
            assert lead(asked) == agree and asked[-1] == result.answer
        else:
            assert lead(asked) + size - len(asked) < agree
            assert f"{agree} must agree" in result.error


def test_a_hopeless_vote_asks_no_more():
    assert len(Vote(voters(*"abcdaa"), agree=4).run("x").children) == 4


def test_a_vote_that_must_agree_makes_a_cascade():
    def cascade(*cheap):
        return Fallback([Vote(list(cheap), agree=2), lambda task: "large"]).run("x").answer

    assert cascade(*voters("a", "A")) == "a"
    assert cascade(*voters("a", "b")) == "large"
    assert cascade(*voters("a"), boom) == "large"


@pytest.mark.parametrize("options", [{"agree": 0}, {"agree": 4}, {"agree": 2, "score": len}])
def test_an_agreement_that_cannot_be_is_refused(options):
    with pytest.raises(ConfigError, match="agree"):
        Vote(str.upper, **options)
