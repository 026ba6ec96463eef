"""What `tune` tries, spends and gives. `test_tune_claims.py` has what it proves."""

import itertools
import json
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from click.testing import CliRunner

from brain.authoring import BasePattern
from brain.cli import main
from brain.errors import ConfigError, WrongTypeError
from brain.evals import evaluate, judge, load_cases, tune
from brain.memory import Conversation
from brain.models import Reply, Usage
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Chat,
    PatternChain,
    PatternRouter,
    ReActAgent,
    Runner,
    Vote,
    classify,
    settings,
)
from brain.stores import open_store
from brain.testing import ScriptedModel
from brain.tools import tool
from tests.serving.servers import serve  # noqa: F401
from tests.test_docs import BLOCK, ROOT

CASES = [(str(n), str(2 * n)) for n in range(1, 61)]
TASKS = [str(n) for n in range(1, 101)]
LOOSE = {"tolerance": 0.1}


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


def asked(model):
    return [call[-1].text for call in model.calls]


def test_a_cheaper_model_that_is_as_good_is_picked_and_shown_on_cases_it_never_saw():
    yours, small = Agent("Double it.", model=large()), model(name="small")
    tuned = tune(yours, CASES, "exact", models=[model(misses_threes), small], **LOOSE)
    assert (tuned.name, tuned.pattern.model, yours.model.name) == ("small", small, "large")
    unseen = {case.task for case in tuned.comparison.reports["small"].cases}
    assert len(unseen) == 42 and not unseen & set(asked(yours.model)[:18])
    assert tuned.comparison.costs == pytest.approx({"yours": 0.02, "small": 0.001})
    assert str(built(tuned)) == str(tuned.pattern) and "\n+" in tuned.diff
    assert str(tuned).startswith(
        "Pick: small. Scores at most 0.069 below yours, at 0.05 of the cost."
    )
    assert tuned.agreement is None


def test_two_that_agree_make_a_cascade_which_the_search_predicts_and_the_test_runs():
    big, cheap = large(), [model(misses_threes), model(misses_fives)]
    tuned = tune(Agent(model=big), CASES, "number", models=cheap, **LOOSE)
    assert tuned.name == "2 agree of misses_fives, misses_threes, else yours"
    held_out = [int(case.task) for case in tuned.comparison.reports["yours"].cases]
    handed_on = sum(n % 3 == 0 or n % 5 == 0 for n in held_out)
    assert [len(each.calls) for each in (big, cheap[0])] == [60 + handed_on, 60]
    assert tuned.usage.usd == pytest.approx(
        0.02 * len(big.calls) + 0.06 + 0.001 * len(cheap[1].calls)
    )
    report = evaluate(built(tuned), tuned.comparison.reports["yours"].cases, "number")
    assert report.mean == 1
    assert f"at {report.usage.usd / (42 * 0.02):.2f} of the cost" in tuned.reason


def test_the_code_of_a_cascade_names_each_member_and_writes_the_tree_once():
    cheap = [
        model(misses_threes, name="org/3-mini-2025-01-31"),
        model(misses_fives, name="doubled"),
    ]
    tuned = tune(Agent("A long brief.", model=large()), TASKS, models=cheap)
    assert tuned.name == "2 agree of doubled, 3-mini, else yours"
    assert tuned.code.count("A long brief.") == 1
    assert tuned.code.endswith("Fallback([Vote([doubled_2, model_3_mini], agree=2), original])\n")
    assert str(built(tuned)) == str(tuned.pattern)


def test_three_must_agree_where_any_two_can_be_wrong_together():
    def wrong_on(*rests):
        def reply(messages):
            return "0" if int(messages[-1].text) % 7 in rests else doubled(messages)

        return model(reply, name=f"a model that is wrong on {rests}")

    tuned = tune(
        Agent(model=large()), TASKS, models=[wrong_on(0, 1), wrong_on(1, 2), wrong_on(0, 2)]
    )
    assert tuned.name == "3 agree of 3 voters, else yours"
    assert [tuned.pattern.run(task).answer for task in "789"] == ["14", "16", "18"]
    assert "wrong on (0, 2)" in tuned.candidates[0]["description"]
    names = [row["name"] for row in tuned.candidates]
    assert len(set(names)) == len(names) and max(map(len, names)) <= 54


@pytest.mark.parametrize("core", ["agent", "function", "subclass"])
def test_a_cascade_goes_inside_your_runner_and_chat(core, tmp_path):
    cores = {"agent": Agent(), "function": asks_the_model, "subclass": Twice()}
    yours = Runner(Chat(cores[core]), model=large(), store=tmp_path / "runs.db", name="desk")
    tuned = tune(yours, TASKS, models=[model(misses_threes), model(misses_fives)], agreement=0.9)
    assert tuned.name.endswith("else yours")
    for pick in tuned.pattern, built(tuned):
        pick.pattern.conversation("ada").clear()
        results = [pick.run(task, conversation="ada") for task in "13"]
        assert [result.answer for result in results] == ["2", "6"]
        assert results[0].usage.usd < 0.02 < results[1].usage.usd
        assert pick.name == "desk" and pick.store.load(results[0].run_id).ok
        assert len(pick.pattern.conversation("ada").messages) == 4


def asks_the_model(task):
    return Agent().run(task).answer


class Twice(BasePattern):
    def __init__(self):
        self.agent = Agent()

    def run(self, task, **kwargs):
        return self.agent.run(task)


def unsure_of_threes(messages):
    logprob = -0.01 if int(messages[-1].text) % 3 else -2.0
    text = misses_threes(messages)
    return Reply(text, logprobs=[(text, logprob)], usage=Usage(usd=0.001))


def test_a_model_that_knows_when_it_is_wrong_makes_a_cascade_on_confidence():
    tuned = tune(Agent(model=large()), CASES, "exact", models=[model(unsure_of_threes)], **LOOSE)
    assert tuned.name.endswith("sure, else yours")
    report = evaluate(built(tuned), CASES, "exact")
    assert (report.mean, report.usage.model_calls) == (1, 80)


def test_a_total_that_counts_tool_errors_is_refused_and_not_ignored():
    with pytest.raises(ConfigError, match="tool_errors counts for each run"):
        tune(Agent(model=large()), TASKS, models=[model()], total=Budget(tool_errors=1))


def test_losers_and_costly_models_drop_out_early():
    wrong, dear = model(lambda messages: "no", name="wrong"), model(usd=1.0, name="dear")
    tuned = tune(Agent(model=large()), TASKS, models=[wrong, dear])
    assert (tuned.name, tuned.cases_needed, tuned.agreement) == ("yours", None, 1)
    assert (len(wrong.calls), len(dear.calls)) == (15, 1)
    assert {row["name"]: row["cases"] for row in tuned.candidates} == {"wrong": 15, "dear": 1}


@pytest.mark.parametrize("count", [20, 100])
@pytest.mark.parametrize("tried", ["models", "space"])
def test_a_search_spends_at_most_eight_evaluations(tried, count):
    many = {
        "models": [model(usd=0.018 - n / 10_000, name=f"m{n}") for n in range(20)],
        "space": {"instructions": [f"Double it, {n}." for n in range(24)]},
    }
    tuned = tune(Agent(model=large()), TASKS[:count], **{tried: many[tried]})
    assert len(tuned.candidates) >= 20 and tuned.usage.usd <= 8 * count * 0.02


def test_a_smaller_vote_reuses_the_samples_of_yours_until_it_is_tested():
    big = large()
    tuned = tune(Vote(Agent(model=big), n=5), CASES[:20], "exact", max_cost=0.5)
    assert (tuned.pattern.n, len(big.calls)) == (1, 3 * 20 + 6)
    assert tuned.reason == "Scores at most 0.394 below yours, at 0.33 of the cost."


def test_a_model_that_always_fails_is_not_the_best_within_a_cost():
    broken = model(lambda messages: ConnectionError("It is down."), name="broken")
    tuned = tune(Agent(model=large()), CASES[:20], "exact", models=[broken], max_cost=0.5)
    assert tuned.name == "yours" and "broken had 14 failures" in tuned.notes[0]


def test_a_runners_own_cache_and_store_do_not_make_it_look_free(tmp_path):
    yours = Runner(Agent(model=large()), cache=tmp_path / "calls.db", store=tmp_path / "runs.db")
    for task, _ in CASES[:10]:
        yours.run(task)
    tuned = tune(yours, CASES[:10], "exact", models=[model()], tolerance=0.4)
    assert tuned.name == "doubled" and "at 0.05 of the cost" in tuned.reason


class Quadruple(BasePattern):
    def __init__(self, llm):
        self.first, self.second = Agent("Hard.", model=llm), Agent("Easy.", model=llm)

    def run(self, task, **kwargs):
        return self.second.run(self.first.run(task).answer)


def test_one_agent_of_a_subclass_gets_the_cheap_model():
    def easy_only(messages):
        return doubled(messages) if messages[0].text == "Easy." else "0"

    cases = [(str(n), str(4 * n)) for n in range(1, 51)]
    tuned = tune(Quadruple(large()), cases, "exact", models=[model(easy_only)], **LOOSE)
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
    tuned = tune(yours, cases, "exact", space=space)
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
    allowed = float(tuned.reason.split("max_cost=")[1].rstrip("."))
    tuned = tune(yours, CASES, "exact", instructions=writer, max_cost=allowed)
    assert settings(tuned.pattern)["instructions"].startswith("Double the number")


@pytest.mark.parametrize("calls", [0, 7, 100, 170, 1000])
def test_the_total_holds_exactly_with_a_judge(calls):
    big, small, grader = large(), model(), model(lambda messages: '{"score": 1}', name="judge")
    scorer, total = judge("Is it right?", grader), Budget(model_calls=calls)
    tuned = tune(Agent(model=big), CASES, scorer, models=[small], total=total, **LOOSE)
    assert sum(len(each.calls) for each in (big, small, grader)) == tuned.usage.model_calls <= calls
    assert f"The judge's part: {len(grader.calls)} model call" in str(tuned) or not grader.calls
    if ran_out := tuned.usage.model_calls == calls:
        assert "The total ran out" in str(tuned) and "The total ran out" in tuned._repr_html_()
    assert (tuned.name, ran_out) == (("doubled", False) if calls == 1000 else ("yours", True))


def test_with_a_store_a_stopped_search_goes_on_and_pays_for_nothing_twice(tmp_path):
    big, small = large(), model()

    def search(**options):
        return tune(Agent(model=big), TASKS, models=[small], store=tmp_path / "tune.db", **options)

    assert search(total=Budget(model_calls=150)).comparison is None
    for _ in range(2):
        tuned = search(total=Budget(model_calls=400))
        assert tuned.name == "doubled" and tuned.comparison
        assert (len(big.calls), len(small.calls)) == (100, tuned.usage.model_calls - 100)


def test_processes_share_calls_too():
    yours = Vote(Agent(model=large()), n=3)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        tuned = tune(yours, TASKS[:10], max_cost=0.6, executor=pool)
    assert (tuned.pattern.n, tuned.usage.model_calls) == (1, 2 * 10 + 3)


def test_a_large_model_of_your_own_is_not_read_again_at_each_call():
    class Table(dict):
        reads = 0

        def items(self):
            Table.reads += 1
            return super().items()

    class Lookup:
        def __init__(self):
            self.table = Table((task, str(2 * int(task))) for task in TASKS)

        def complete(self, request):
            return Reply(self.table[request.messages[-1].text], usage=Usage(usd=0.001))

    assert tune(Agent(model=large()), TASKS, models=[Lookup()]).name == "Lookup"
    assert Table.reads < 10


def test_one_bar_shows_the_whole_spend(capsys):
    tuned = tune(Agent(model=large()), CASES[:10], "exact", models=[model()], progress=True)
    assert f"done, 0 failed, ${tuned.usage.usd:.4f}" in capsys.readouterr().err


def refund(order: str):
    return "done"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"cases": CASES[:9]}, "needs at least 10"),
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
        ({"scorer": None, "tolerance": 0.1}, "need right answers"),
        ({"scorer": None, "instructions": model()}, "need right answers"),
        ({"scorer": None, "agreement": 95}, "between 0 and 1"),
        ({"scorer": None, "agreement": 1}, "between 0 and 1"),
        ({"agreement": 0.9}, "by key= or by a judge"),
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
        return tune(yours, CASES[:10], "exact", models=[model()], **options)

    with pytest.raises(ConfigError, match="repeat_tools=True"):
        search(refund)
    assert search(refund, repeat_tools=True).usage.model_calls == 23
    assert search(tool(refund, idempotent=True)).usage.model_calls == 23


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


def test_the_table_has_every_candidate_and_can_be_saved(tmp_path):
    tuned = tune(Agent(model=large()), TASKS, models=[model(misses_threes), model(name="=small")])
    pick, *others = tuned.candidates
    assert pick == {
        "name": "=small",
        "stage": "pick",
        "cases": 70,
        "agreement": 1,
        "at_least": 0.958,
        "cost": 0.05,
        "description": "=small",
    }
    assert {row["stage"] for row in others} == {"passed", "searched"}
    assert list(tuned.candidates.to_frame()["name"]) == [row["name"] for row in tuned.candidates]
    tuned.candidates.save(tmp_path / "all.csv")
    assert '"\'=small","pick"' in (tmp_path / "all.csv").read_text("utf-8-sig")
    assert len(repr(tuned.candidates)) < 40 and "misses_threes" in tuned.candidates._repr_html_()


def test_format_2_is_as_its_sample_and_has_every_field_of_format_1():
    samples = Path(__file__).parent / "samples"
    first, second = (json.loads((samples / f"tuning-{n}.json").read_text()) for n in (1, 2))
    tuned = tune(Agent(model=large()), CASES[:10], "exact", models=[model()], tolerance=0.4)
    data = json.loads(json.dumps(tuned.to_dict(), allow_nan=False))
    assert {**data, "comparison": None} == {**second, "comparison": None}
    assert first.keys() < data.keys() and (first["version"], data["version"]) == (1, 2)
    assert all(type(data[name]) is type(value) for name, value in first.items())


def test_the_recipe_goes_from_a_served_trees_store_to_a_cheaper_tree(serve, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    app, _, tuning, *_ = BLOCK.finditer((ROOT / "docs/recipes/tuning.md").read_text("utf-8"))
    exec(app["code"], names := {})
    site = serve(names["service"])
    client = site.client()
    for number in range(1, 201):
        site.chat(str(number), client=client)
    exec(tuning["code"], names)
    tuned = names["tuned"]
    assert f"{tuned.name}\n{tuned.reason}\n" == tuning["output"]
    assert all(case.expected is None for case in load_cases("runs.db"))
    pick = built(tuned, yours=names["tree"], models=names["cheap"])
    cheaper = serve(Runner(pick, store="new.db"))
    answers = [cheaper.chat(task).choices[0].message.content for task in ("301", "303")]
    assert answers == ["602", "606"]
    assert [run.usage.usd for run in open_store("new.db").runs()] == pytest.approx([0.003, 0.023])


def test_erasing_a_user_removes_what_tuning_and_its_judge_kept_of_them(tmp_path):
    yours = Runner(Agent(model=large()), store=tmp_path / "runs.db", tags=lambda who: {"user": who})
    for task in ["98765", *TASKS[:19]]:
        yours.run(task, context="ada" if task == "98765" else "bob")
    same = judge("Do they agree?", model(lambda messages: '{"score": 1}', name="judge"))
    padded = model(lambda messages: f"It is {doubled(messages)}", name="padded")
    assert tune(yours, yours, same, models=[padded], agreement=0.7).name == "padded"
    assert len(load_cases(yours)) == 20
    assert yours.store.erase(tags={"user": "ada"}) >= 4
    yours.store.close()
    assert not any(b"98765" in file.read_bytes() for file in tmp_path.iterdir())
    with pytest.raises(ConfigError, match="users' stored tasks"):
        tune(yours, yours, same, shots=[2])


def test_the_command_tunes_on_a_store_with_or_without_its_reviewers_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = f"app{zlib.crc32(bytes(tmp_path))}"
    (tmp_path / f"{name}.py").write_text(
        "from brain.patterns import Agent, Vote\nfrom brain.testing import ScriptedModel\n"
        "def say(messages): return f'Say {messages[-1].text}'\n"
        "tree = Vote(Agent(model=ScriptedModel(say, usd=0.01)), n=3)\n"
    )
    desk = Runner(HITL(str.strip), store="runs.db")
    paused = [desk.run(task) for task in TASKS]
    for each in paused[:12]:
        desk.resume(each, "approve")
    command = f"tune {name}.py:tree --cases runs.db --json".split()
    done = CliRunner().invoke(main, [*command, "--key", "brain.evals:final_number"])
    assert json.loads(done.stdout)["agreement"] == 0.958, done.output
    done = CliRunner().invoke(main, [*command, "--scorer", "number", "--tolerance", "0.4"])
    assert "12 of 100 runs" in done.stderr and json.loads(done.stdout)["name"] == "n=1"


def test_a_failure_of_yours_on_the_first_case_drops_no_model():
    calls = itertools.count()
    big = model(lambda sent: doubled(sent) if next(calls) else OSError("Busy."), 0.02, "large")
    assert tune(Agent(model=big), CASES, "exact", models=[model()], **LOOSE).name == "doubled"


@pytest.mark.parametrize("scorer", [None, "exact"])
@pytest.mark.parametrize("times", [5, 30])
def test_a_costly_setting_does_not_take_a_search_past_eight_evaluations(scorer, times):
    yours, space = Agent(model=model(misses_threes, 0.02)), {"model": [model(usd=0.02 * times)]}
    assert tune(yours, CASES, scorer, space=space).usage.usd <= 8 * 60 * 0.02


def test_an_agent_that_keeps_a_conversation_is_put_in_no_vote_or_cascade():
    yours = Agent(model=large(), memory=Conversation())
    tuned = tune(yours, TASKS, models=[model(misses_threes), model(misses_fives)])
    assert tuned.pattern is yours and len(tuned.candidates) == 2


class Desk(Runner):
    pass


def test_a_cascade_goes_inside_your_subclass_of_runner(tmp_path):
    yours = Desk(Agent(model=large()), store=tmp_path / "runs.db")
    tuned = tune(yours, TASKS, models=[model(misses_threes), model(misses_fives)])
    assert tuned.name.endswith("else yours") and type(tuned.pattern) is Desk
    assert tuned.pattern.run("3").answer == built(tuned).run("3").answer == "6"


def test_a_budget_that_no_cascade_fits_in_loses_no_saving():
    yours = Runner(Agent(model=large()), budget=Budget(model_calls=1))
    assert tune(yours, TASKS, models=[model(usd=0.002), model(name="small")]).name == "small"


@pytest.mark.parametrize("failures", [4, 100])
def test_no_model_is_tried_until_yours_has_answered(failures):
    calls, dear = itertools.count(1), model(usd=2.0, name="dear")
    big = model(lambda sent: doubled(sent) if next(calls) > failures else OSError(), 0.02, "large")
    tuned = tune(Agent(model=big), CASES, "exact", models=[dear, model()], **LOOSE)
    assert (tuned.name, len(dear.calls)) == (("doubled", 1) if failures == 4 else ("yours", 0))
    assert failures == 4 or tuned.reason == "Yours gave too few answers to compare with."


def test_a_judge_with_no_price_leaves_the_spending_plan_in_force():
    cheap = [model(usd=0.019, name=f"m{n}") for n in range(60)]
    scorer = judge("Right?", model(lambda messages: '{"score": 1}', usd=None, name="judge"))
    tune(Agent(model=large()), CASES, scorer, models=cheap)
    assert sum(len(each.calls) for each in cheap) <= 7 * 60
