"""What `tune` says with confidence is true."""

import itertools
import math
import random
from dataclasses import dataclass

import pytest

from brain.evals import final_number, judge, tune
from brain.evals._tune.search import is_mean_above
from brain.models import Reply, Usage
from brain.patterns import Agent, Budget, Fallback, Runner, replace
from brain.testing import ScriptedModel
from tests.evals.test_tune import CASES, LOOSE, TASKS, asked, doubled, large, misses_threes, model


def binomial_tail(most, count, chance):
    return sum(
        math.comb(count, n) * chance**n * (1 - chance) ** (count - n) for n in range(most + 1)
    )


@pytest.mark.parametrize("count", [2, 14, 58, 59, 210, 700])
@pytest.mark.parametrize("chance", [0.01, 0.05, 0.5])
def test_on_agreement_the_test_is_the_exact_binomial_one(count, chance):
    for wrong in range(min(count, 360) + 1):
        passes = is_mean_above(-chance, {0: count - wrong, -1: wrong})
        assert passes == (binomial_tail(wrong, count, chance) <= 0.05), wrong


@pytest.mark.parametrize("count", [5, 14, 42])
@pytest.mark.parametrize("floor", [-0.2, -0.05, 0])
@pytest.mark.parametrize(("win", "loss"), [(1, -1), (0.3, -1), (0.02, -0.6)])
def test_on_scores_a_candidate_at_its_floor_passes_at_most_one_time_in_twenty(
    count, floor, win, loss
):
    passing = [
        (wins, losses, count - wins - losses)
        for wins, losses in itertools.product(range(count + 1), repeat=2)
        if wins + losses <= count
        and is_mean_above(floor, {win: wins, loss: losses, 0: count - wins - losses})
    ]
    for p_win in (0, 0.01, 0.05, 0.15, 0.3, 0.39):
        p_loss = (floor - p_win * win) / loss
        chances = p_win, p_loss, 1 - p_win - p_loss
        ways = (math.comb(count, seen[0]) * math.comb(count - seen[0], seen[1]) for seen in passing)
        risks = (math.prod(map(pow, chances, seen)) for seen in passing)
        assert sum(n * risk for n, risk in zip(ways, risks, strict=True)) <= 0.05


def wrong_on(tasks, name="small", usd=0.001):
    return model(lambda sent: "0" if sent[-1].text in tasks else doubled(sent), usd, name)


def test_four_models_that_are_each_too_bad_are_seldom_picked():
    """With 60 cases and each 6 points worse, as a user would meet them."""
    population, picks = [str(n) for n in range(1, 101)], 0
    for seed in range(20):
        choose = random.Random(seed)
        cheap = [wrong_on(choose.sample(population, 6), f"small {n}") for n in range(4)]
        cases = [(task, str(2 * int(task))) for task in choose.choices(population, k=60)]
        tuned = tune(Agent(model=large()), cases, "exact", models=cheap, tolerance=0.05, seed=seed)
        picks += tuned.name.startswith("small")
    assert picks <= 1


def held_out_tasks(**options):
    """The tasks that the seed holds out, which do not depend on the models."""
    tuned = tune(Agent(model=large()), TASKS, models=[model()], **options)
    return [case.task for case in tuned.comparison.reports["yours"].cases]


def test_a_candidate_that_the_held_out_cases_refute_is_not_the_pick():
    yours = Agent(model=large())
    tuned = tune(yours, TASKS, models=[wrong_on(held_out_tasks()[:35])])
    assert tuned.pattern is yours and tuned.cases_needed is None
    assert binomial_tail(35, 70, 1 - 0.396) <= 0.05 < binomial_tail(35, 70, 1 - 0.397)
    assert "on at least 39.6% of tasks" in tuned.reason and "seems to fall short" in tuned.reason


def test_the_test_stops_at_the_first_that_fails_and_the_pick_gets_only_its_floor():
    held = held_out_tasks()
    good, lucky = model(usd=0.01, name="good"), wrong_on(held[:2], "lucky")
    tuned = tune(Agent(model=large()), TASKS, models=[good, lucky])
    rows = {row["name"]: row for row in tuned.candidates}
    assert (tuned.agreement, rows["lucky"]["stage"], rows["lucky"]["at_least"]) == (
        0.95,
        "failed",
        0.912,
    )
    assert tuned.reason.startswith("Gives your answer on at least 95% of tasks")
    assert "Not picked: lucky gives your answer on at least 91.2%" in str(tuned)


@pytest.mark.parametrize("scorer", [None, "exact"])
def test_too_few_cases_name_the_best_saving_its_bound_and_the_cases_that_settle_it(scorer):
    yours, cheap = Agent(model=large()), [model(usd=0.01, name="good"), model(name="best")]
    options = {"models": cheap} | ({"tolerance": 0.05} if scorer else {})
    tuned = tune(yours, CASES, scorer, **options)
    bound = (
        "scores at most 0.069 below yours"
        if scorer
        else "gives your answer on at least 93.1% of tasks"
    )
    assert tuned.pattern is yours and not tuned.diff
    assert tuned.reason == (
        f"None qualifies: best {bound}, at 0.05 of the cost, and about 170 cases in all should "
        "settle it."
    )
    more = [(str(n), str(2 * n)) for n in range(tuned.cases_needed)]
    assert tune(yours, more, scorer, **options).name == "best"


def test_one_that_is_far_better_for_a_little_more_is_the_headline():
    yours = Agent(model=wrong_on(TASKS[::2], "large", usd=0.02))
    options = {"cases": CASES, "scorer": "exact", "models": [model(usd=0.0204, name="better")]}
    tuned = tune(yours, **options)
    assert tuned.pattern is yours and len(tuned.notes) == 1
    assert "better scores at least 0.241 above yours" in tuned.reason
    assert tuned.reason.endswith("at 1.02 times the cost, and needs max_cost=1.1.")
    assert tune(yours, max_cost=1.1, **options).name == "better"


def test_agreeing_is_not_being_right():
    yours = Agent(model=wrong_on(TASKS[::2], "large", usd=0.02))
    tuned = tune(yours, TASKS, models=[model(name="right"), wrong_on(TASKS[::2], "as wrong")])
    assert tuned.name == "as wrong" and "Agreeing is not being right" in str(tuned)


def test_equal_tasks_get_samples_of_their_own_in_the_search_and_in_the_test(tmp_path):
    big, small = large(), model()
    tune(Agent(model=big), ["1", "2"] * 50, models=[small], store=tmp_path / "tune.db")
    assert len(big.calls) == 100 and len(small.calls) >= 100


def test_a_task_that_is_half_of_the_traffic_weighs_half():
    tuned = tune(Agent(model=large()), ["7"] * 100 + TASKS, models=[wrong_on(["7"])])
    assert tuned.name == "yours" and 0.3 < tuned.candidates[0]["agreement"] < 0.7


def wordy(messages):
    return f"That makes {doubled(messages)}."


@dataclass
class Sum:
    total: int
    why: str


def total_of(answer: Sum):
    return answer.total


def test_answers_agree_as_in_a_vote_or_by_a_key():
    def search(reply, yours=doubled, output=None, **options):
        agent = Agent(model=model(yours, usd=0.02, name="large"), output=output)
        return tune(agent, TASKS, models=[model(reply, name="small")], **options).name

    def record(why):
        return lambda sent: f'{{"total": {doubled(sent)}, "why": "{why}"}}'

    assert search(lambda sent: f"Hm.\nAnswer: {doubled(sent)}.") == "small"
    assert (search(wordy), search(wordy, key=final_number)) == ("yours", "small")
    assert search(record("a"), record("b"), Sum) == "yours"
    assert search(record("a"), record("b"), Sum, key=total_of) == "small"


@pytest.mark.parametrize(
    ("key", "said"), [(lambda a: None, "has no key"), (lambda a: 1 / 0, "raised ZeroDivisionError")]
)
def test_answers_without_a_key_do_not_agree(key, said):
    tuned = tune(Agent(model=large()), TASKS, models=[model()], key=key)
    assert (tuned.name, tuned.reason) == ("yours", "Yours gave too few answers to compare with.")
    assert said in str(tuned)


def test_tasks_that_yours_fails_are_left_out_and_the_headline_says_so():
    big = model(
        lambda sent: ValueError("No.") if sent[-1].text[-1] == "0" else doubled(sent), 0.02, "large"
    )
    tuned = tune(Agent(model=big), TASKS, models=[small := model()])
    assert tuned.name == "doubled" and "of the tasks that yours answers" in tuned.reason
    assert "yours had 10 failures" in str(tuned) and "10" not in asked(small)


@pytest.mark.parametrize(("verdict", "pick"), [("0.9", "wordy"), ("0.5", "yours"), (None, "yours")])
def test_a_judge_says_whether_free_text_agrees(verdict, pick):
    grader = ScriptedModel(lambda sent: f'{{"score": {verdict}}}' if verdict else OSError("Down."))
    cheap = model(
        lambda sent: wordy(sent) if int(sent[-1].text) % 2 else doubled(sent), name="wordy"
    )
    scorer = judge("The same?", grader)
    tuned = tune(Agent(model=large()), TASKS, scorer, models=[cheap], agreement=0.95)
    assert tuned.name == pick
    assert all("<right_answer>" in text and "That makes" in text for text in asked(grader))
    assert not verdict or f"The judge's part: {len(grader.calls)} model calls" in str(tuned)


def test_a_scorer_that_fails_on_yours_makes_no_other_look_better():
    def scorer(answer, expected):
        return 1 / 0 if answer.isdigit() else 0.5

    tuned = tune(Agent(model=large()), CASES, scorer, models=[model(wordy)], tolerance=0.1)
    assert tuned.name == "yours" and "The scorer failed" in str(tuned)


def test_scores_beyond_0_and_1_are_proved_only_within_the_range_that_was_seen():
    def out_of_100(answer, expected):
        return 100 * (answer == expected)

    options = {"cases": CASES, "scorer": out_of_100, "models": [model()]}
    assert tune(Agent(model=large()), tolerance=5, **options).name == "yours"
    assert tune(Agent(model=large()), tolerance=10, **options).reason == (
        "Scores at most 6.9 below yours (if scores stay from 0 to 100), at 0.05 of the cost."
    )


def test_a_call_that_failed_for_one_candidate_gets_no_second_chance_with_the_next():
    calls = itertools.count()
    flaky = model(
        lambda sent: doubled(sent) if next(calls) % 14 else OSError("Busy."), name="flaky"
    )
    tuned = tune(Agent(model=large()), [str(n) for n in range(150)], models=[flaky])
    assert tuned.name in ("flaky, else yours", "vote of 3 × flaky")
    assert all(row["stage"] != "passed" for row in tuned.candidates if row["name"] == "flaky")


@pytest.mark.parametrize("cached", [False, True])
def test_a_cascade_that_your_budget_would_cut_short_is_not_picked(cached, tmp_path):
    cheap = [wrong_on(TASKS[::5], "one"), model(misses_threes)]
    cache = tmp_path / "calls.db" if cached else None
    yours = Runner(Agent(model=large()), budget=Budget(model_calls=2), cache=cache)
    assert tune(yours, TASKS, models=cheap).pattern is yours
    assert (
        tune(replace(yours, {"budget": Budget(model_calls=3)}), TASKS, models=cheap).name != "yours"
    )


def test_a_cascade_is_not_blamed_for_yours_differing_from_itself():
    calls = itertools.count()
    big = model(
        lambda sent: doubled(sent) if int(sent[-1].text) % 3 else str(next(calls)), 0.02, "large"
    )
    small = model(lambda sent: doubled(sent) if int(sent[-1].text) % 3 else "", name="small")
    tuned = tune(Fallback([Agent(model=big)]), TASKS, models=[small])
    assert (tuned.name, tuned.agreement) == ("small, else yours", 0.958)


def test_a_failure_counts_as_the_lowest_score_where_scores_are_negative():
    def off_by_two(messages):
        return str(int(doubled(messages)) + 2)

    crashing = model(
        lambda sent: off_by_two(sent) if int(sent[-1].text) % 2 else OSError(), name="x"
    )
    yours = Agent(model=model(off_by_two, 0.02, "large"))
    tuned = tune(yours, CASES, lambda a, e: -abs(int(a) - int(e)), models=[crashing])
    assert tuned.pattern is yours and all(row["gain"] <= 0 for row in tuned.candidates)


def test_agreement_still_holds_under_a_max_cost_and_the_pick_keeps_to_that():
    yours, poor = Agent(model=large()), model(misses_threes)
    assert tune(yours, TASKS, models=[poor], max_cost=0.5).agreement < 0.7
    assert tune(yours, TASKS, models=[poor], max_cost=0.5, agreement=0.9).pattern is yours
    assert tune(yours, TASKS, models=[wrong_on(TASKS)], max_cost=0.5).pattern is yours
    held = held_out_tasks(max_cost=0.5)
    dear = model(
        lambda sent: Reply(
            doubled(sent), usage=Usage(usd=0.012 if sent[-1].text in held else 0.008)
        )
    )
    tuned = tune(yours, TASKS, models=[dear], max_cost=0.5)
    assert tuned.pattern is yours and tuned.reason.endswith(
        "0.60 of the cost, and needs max_cost=0.7."
    )


def test_the_headline_or_a_note_gives_the_true_reason_for_no_pick():
    yours, down = (
        Agent(model=large()),
        judge("Right?", ScriptedModel(lambda sent: OSError("Down."))),
    )
    assert tune(yours, CASES, down, models=[model()]).reason.startswith("The scorer failed")
    assert "free text" in str(tune(yours, TASKS, models=[model(wordy)]))
    assert "saved enough" in tune(yours, TASKS, models=[model(usd=0.0195)]).reason
    assert "max_cost" not in str(tune(yours, TASKS, space={"model": [model(usd=0.03)]}))
    assert "Only 10 tasks are distinct" in str(tune(yours, TASKS[:10] * 10, models=[model()]))


def test_a_wider_score_of_a_later_candidate_undoes_an_earlier_proof():
    def scorer(answer, expected):
        return 1 if answer == expected else -100

    held = held_out_tasks()
    cases, cheap = [(t, str(2 * int(t))) for t in TASKS], [model(usd=0.01), wrong_on(held[:1])]
    tuned = tune(Agent(model=large()), cases, scorer, models=cheap, tolerance=0.05)
    assert tuned.name == "yours" and "(if scores stay from -100 to 1)" in tuned.reason


def test_a_scorer_whose_best_is_0_keeps_a_flawless_candidate():
    options = {"models": [model()], **LOOSE}
    tuned = tune(Agent(model=large()), CASES, lambda a, e: -abs(int(a) - int(e)), **options)
    assert tuned.name == "doubled"


def test_a_shortfall_that_the_scorer_caused_is_put_down_to_it():
    def scorer(answer, expected):
        return 1 / int(answer[-1]) > 0

    tuned = tune(Agent(model=large()), CASES, scorer, models=[model()], **LOOSE)
    assert tuned.name == "yours" and "but the scorer failed on" in tuned.reason
