import itertools
import json
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from click.testing import CliRunner

from brain.authoring import BasePattern
from brain.cli import main
from brain.errors import ConfigError, WrongTypeError
from brain.evals import evaluate, judge, tune
from brain.models import Reply, Usage
from brain.patterns import (
    Agent,
    Budget,
    PatternChain,
    PatternRouter,
    ReActAgent,
    Runner,
    Vote,
    classify,
    settings,
)
from brain.testing import ScriptedModel
from brain.tools import tool

CASES = [(str(n), str(2 * n)) for n in range(1, 61)]
LOOSE = {"tolerance": 0.05}


def doubled(messages):
    return str(2 * int(messages[-1].text))


def misses_threes(messages):
    return doubled(messages) if int(messages[-1].text) % 3 else "1"


def misses_fives(messages):
    return doubled(messages) if int(messages[-1].text) % 5 else "3"


def model(replies=doubled, usd=0.001, name=None):
    return ScriptedModel(replies, usd=usd, name=name or replies.__name__)


def large():
    return model(usd=0.02, name="large")


def built(tuned, **names):
    exec(tuned.code, names)
    return names["pattern"]


def test_a_cheaper_model_that_is_as_good_is_picked_and_shown_on_cases_it_never_saw():
    yours, small = Agent("Double it.", model=large()), model(name="small")
    tuned = tune(yours, CASES, "exact", models=[model(misses_threes), small], **LOOSE)
    assert (tuned.name, tuned.pattern.model, yours.model.name) == ("small", small, "large")
    unseen = {case.task for case in tuned.comparison.reports["small"].cases}
    asked = [call[-1].text for call in small.calls]
    assert len(unseen) == 18 and not unseen & set(asked[:-18])
    assert tuned.comparison.costs == pytest.approx({"yours": 0.02, "small": 0.001})
    assert str(built(tuned)) == str(tuned.pattern)
    assert "Pick: small." in str(tuned) and "\n+" in tuned.diff
    assert json.loads(json.dumps(tuned.to_dict()))["comparison"]["reports"]["small"]["mean"] == 1


def test_two_that_agree_make_a_cascade_and_no_call_is_paid_for_twice():
    big, cheap = large(), [model(misses_threes), model(misses_fives)]
    tuned = tune(Agent(model=big), CASES, "number", models=cheap, held_out=0, **LOOSE)
    assert tuned.name == "2 agree of misses_fives, misses_threes, else yours"
    assert [len(each.calls) for each in (big, cheap[0])] == [60, 60]
    assert (
        tuned.usage.usd == pytest.approx(1.26 + 0.001 * len(cheap[1].calls))
        and tuned.comparison is None
    )
    report = evaluate(built(tuned), CASES, "number")
    assert report.mean == 1
    assert f"at {report.usage.usd / 1.2:.2f} times the cost" in tuned.reason


def unsure_of_threes(messages):
    logprob = -0.01 if int(messages[-1].text) % 3 else -2.0
    text = misses_threes(messages)
    return Reply(text, logprobs=[(text, logprob)], usage=Usage(usd=0.001))


def test_a_model_that_knows_when_it_is_wrong_makes_a_cascade_on_confidence():
    tuned = tune(Agent(model=large()), CASES, "exact", models=[model(unsure_of_threes)], **LOOSE)
    assert tuned.name.endswith("sure, else yours")
    report = evaluate(built(tuned), CASES, "exact")
    assert (report.mean, report.usage.model_calls) == (1, 80)


def test_where_the_cases_cannot_tell_you_get_your_own_and_the_number_that_would():
    yours = Agent(model=large())
    tuned = tune(yours, CASES, "exact", models=[model()])
    assert tuned.pattern is yours and not tuned.diff
    assert f"About {tuned.cases_needed} cases" in tuned.reason
    more = [(str(n), str(2 * n)) for n in range(tuned.cases_needed)]
    assert tune(yours, more, "exact", models=[model()]).name == "doubled"


def test_losers_and_costly_models_drop_out_early():
    wrong, dear = model(lambda messages: "no", name="wrong"), model(usd=1.0, name="dear")
    tuned = tune(Agent(model=large()), CASES, "exact", models=[wrong, dear], held_out=0)
    assert (tuned.name, tuned.cases_needed) == ("yours", None)
    assert (len(wrong.calls), len(dear.calls)) == (10, 1)


def test_a_smaller_vote_reuses_the_samples_of_yours():
    big = large()
    tuned = tune(Vote(Agent(model=big), n=5), CASES[:20], "exact", max_cost=0.5, held_out=0)
    assert (tuned.pattern.n, len(big.calls)) == (1, 3 * 20)
    assert "at 0.33 times the cost" in tuned.reason


def test_a_model_that_always_fails_is_not_the_best_within_a_cost():
    broken = model(lambda messages: ConnectionError("It is down."), name="broken")
    tuned = tune(Agent(model=large()), CASES[:20], "exact", models=[broken], max_cost=0.5)
    assert tuned.name == "yours" and "broken had 10 failures" in tuned.notes[0]


def test_a_runners_own_cache_and_store_do_not_make_it_look_free(tmp_path):
    yours = Runner(Agent(model=large()), cache=tmp_path / "calls.db", store=tmp_path / "runs.db")
    for task, _ in CASES[:10]:
        yours.run(task)
    tuned = tune(yours, CASES[:10], "exact", models=[model()], held_out=0, tolerance=0.3)
    assert tuned.name == "doubled" and "at 0.05 times the cost" in tuned.reason


class Quadruple(BasePattern):
    def __init__(self, llm):
        self.first, self.second = Agent("Hard.", model=llm), Agent("Easy.", model=llm)

    def run(self, task, **kwargs):
        return self.second.run(self.first.run(task).answer)


def test_one_agent_of_a_subclass_gets_the_cheap_model():
    def easy_only(messages):
        return doubled(messages) if messages[0].text == "Easy." else "0"

    cases = [(str(n), str(4 * n)) for n in range(1, 41)]
    yours = Quadruple(large())
    tuned = tune(yours, cases, "exact", models=[model(easy_only)], held_out=0, **LOOSE)
    assert tuned.name == "second on easy_only"
    assert "needs your own easy_only" in tuned.code
    assert evaluate(built(tuned, easy_only=easy_only), cases, "exact").mean == 1


def test_settings_that_help_only_together_are_found_and_a_lambda_is_taken_from_yours():
    def obedient(messages):
        return doubled(messages) if messages[0].text == "Double." else "0"

    steps = [Agent(name=name, model=model(obedient)) for name in "ab"]
    yours = PatternChain([lambda task: task.strip(), *steps])
    space = {f"{name}.instructions": ["Halve.", "Double."] for name in "ab"}
    cases = [(str(n), str(4 * n)) for n in range(1, 21)]
    tuned = tune(yours, cases, "exact", space=space, held_out=0)
    assert tuned.name == "a.instructions='Double.', b.instructions='Double.'"
    assert built(tuned, yours=yours, obedient=obedient).run("5").answer == "20"


def copies_the_nearest(messages):
    return next((each.text for each in reversed(messages) if each.role == "assistant"), "pet")


@pytest.mark.parametrize("inside", [False, True])
def test_examples_come_from_other_cases_than_those_that_are_scored(inside):
    yours = classify({"pet": "", "tree": ""}, model(copies_the_nearest, usd=0))
    if inside:
        yours = PatternRouter({"pet": lambda task: "pet", "tree": lambda task: "tree"}, yours)
    cases = [(f"{w} x{n}{w}", k) for n in range(30) for w, k in [("cat", "pet"), ("oak", "tree")]]
    tuned = tune(yours, cases, "exact", shots=[0, 1])
    assert tuned.name == "1 shots" and "No call cost money" in tuned.notes[0]
    held = tuned.comparison.reports["1 shots"]
    assert evaluate(built(tuned, yours=yours), held.cases, "exact").mean == held.mean == 1
    assert not any(repr(str(case.task)) in tuned.code for case in held.cases)


def test_examples_that_only_give_away_their_own_answer_win_nothing():
    def recalls(messages):
        texts = [message.text for message in messages]
        return dict(itertools.pairwise(texts)).get(texts[-1], "0")

    yours = Agent("Double.", model=model(recalls, usd=0))
    assert Agent(model=yours.model, examples=CASES).run("7").answer == "14"
    assert tune(yours, CASES, "exact", shots=[4]).pattern is yours


def test_instructions_are_rewritten_from_failures_and_a_higher_cost_is_said():
    def obedient(messages):
        return doubled(messages) if "Double" in messages[0].text else "0"

    writer = model(lambda messages: "Double the number that you are given.", name="writer")
    yours = Agent("Go.", model=model(obedient, usd=None))
    tuned = tune(yours, CASES, "exact", instructions=writer)
    assert "Right answer:" in writer.calls[0][-1].text and len(writer.calls) == 1
    assert tuned.pattern is yours and "A price is unknown" in tuned.notes[0]
    allowed = float(tuned.notes[1].split("max_cost=")[1].split()[0])
    tuned = tune(yours, CASES, "exact", instructions=writer, max_cost=allowed)
    assert settings(tuned.pattern)["instructions"].startswith("Double the number")


@pytest.mark.parametrize("calls", [0, 7, 75])
def test_the_total_holds_exactly_with_a_judge(calls):
    big, small, grader = large(), model(), model(lambda messages: '{"score": 1}', name="judge")
    scorer, total = judge("Is it right?", grader), Budget(model_calls=calls)
    tuned = tune(Agent(model=big), CASES, scorer, models=[small], total=total, tolerance=0.2)
    assert sum(len(each.calls) for each in (big, small, grader)) == tuned.usage.model_calls == calls
    assert tuned.name == ("doubled" if calls == 75 else "yours") and tuned.comparison is None
    assert "The total ran out" in str(tuned) and "The total ran out" in tuned._repr_html_()


def test_with_a_store_a_stopped_search_goes_on_and_pays_for_nothing_twice(tmp_path):
    big, small = large(), model()

    def search(**options):
        options |= {"models": [small], "store": tmp_path / "tune.db", "tolerance": 0.1}
        return tune(Agent(model=big), CASES[:30], "exact", **options)

    assert search(total=Budget(model_calls=25)).comparison is None
    for _ in range(2):
        tuned = search(total=Budget(model_calls=200))
        assert tuned.name == "doubled" and tuned.comparison
        assert (len(big.calls), len(small.calls)) == (30, tuned.usage.model_calls - 30)


def test_processes_share_calls_too():
    yours = Vote(Agent(model=large()), n=3)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        tuned = tune(yours, CASES[:10], "exact", max_cost=0.6, held_out=0, executor=pool)
    assert (tuned.pattern.n, tuned.usage.model_calls) == (1, 20)


def test_one_bar_shows_the_whole_spend(capsys):
    tune(Agent(model=large()), CASES[:10], "exact", models=[model()], held_out=0, progress=True)
    assert "done, 0 failed, $0.2200" in capsys.readouterr().err


def refund(order: str):
    return "done"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"cases": CASES[:9]}, "needs at least 14"),
        ({"space": {"instruction": ["a"]}}, "The nearest are 'instructions'"),
        ({"space": {"instructions": "abc"}}, "must be a list"),
        ({"space": {"max_steps": [3, -1]}}, "max_steps"),
        ({"models": [model(usd=None)], "total": Budget(usd=1)}, "price of the model 'doubled'"),
        ({"instructions": model(usd=None), "total": Budget(usd=1)}, "price of the model"),
        ({"models": "openai:gpt-4o"}, "models must be a list"),
        ({"models": []}, "nothing to try"),
        ({"shots": [4]}, "needs an Agent"),
        ({"space": {"tools": [[refund]]}}, "not idempotent: refund"),
        ({"scorer": "number", "cases": [*CASES, ("a", "b")]}, "no number"),
        ({"held_out": 1}, "held_out"),
        ({"max_cost": 0}, "max_cost"),
        ({"worker": 2}, "no option worker="),
    ],
)
def test_a_wrong_set_up_is_said_before_anything_is_spent(changes, said):
    big = large()
    given = {"cases": CASES, "scorer": "exact", "models": [model()]} | changes
    with pytest.raises((ConfigError, WrongTypeError), match=said):
        tune(ReActAgent(model=big), **given)
    assert not big.calls


def test_tools_must_be_idempotent_or_declared_safe():
    def search(given, **options):
        yours = PatternChain([ReActAgent([given], model=large())])
        return tune(yours, CASES[:10], "exact", models=[model()], held_out=0, **options)

    with pytest.raises(ConfigError, match="repeat_tools=True"):
        search(refund)
    assert search(refund, repeat_tools=True).usage.model_calls == 30
    assert search(tool(refund, idempotent=True)).usage.model_calls == 30


def test_the_page_shows_users_text_as_text():
    yours = Agent("<script>", model=large())
    page = tune(yours, CASES, "exact", models=[model(name="<b>")], **LOOSE)._repr_html_()
    assert "<svg" in page and "What changed" in page and ">pick<" in page
    assert "<script>" not in page and "<b>" not in page


def test_the_command_prints_the_pick_and_saves_its_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = f"app{zlib.crc32(bytes(tmp_path))}"
    (tmp_path / f"{name}.py").write_text(
        "from brain.patterns import Agent\nfrom brain.testing import ScriptedModel\n"
        "def echo(messages): return messages[0].text\n"
        "agent = Agent('no', model=ScriptedModel(echo, usd=0.01))\n"
    )
    (tmp_path / "cases.csv").write_text(
        "task,expected\n" + "".join(f"{n},yes\n" for n in range(20))
    )
    command = (
        f"tune {name}.py:agent --cases cases.csv --scorer exact --code pick.py --space".split()
    )
    done = CliRunner().invoke(main, [*command, 'instructions=["yes"]'])
    assert done.exit_code == 0 and "Pick: instructions='yes'." in done.output, done.output
    exec((tmp_path / "pick.py").read_text(), names := {})
    assert names["pattern"].run("Well?").answer == "yes"
    assert "a JSON list" in CliRunner().invoke(main, [*command, "instructions"]).output
