"""What holds for every pattern."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import brain.patterns
from brain.errors import ConfigError
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    PatternChain,
    PatternResult,
    Runner,
    current_run,
)
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern
from tests.parts import Ask, Calls, Do, boom, decline

EVERY = [*AGENTS, *COMBINATORS]
AS_A_TOOL = {"ReActAgent with a pattern", "CodeAgent with a pattern"}
TELL_THEIR_MODEL = {*AS_A_TOOL, "Supervisor"}  # of a failure, and go on

every = pytest.mark.parametrize("name", EVERY)
every_combinator = pytest.mark.parametrize("name", COMBINATORS)


def run(pattern, task="x", **options):
    return Runner(pattern, model=Obliging(), **options).run(task)


def test_the_catalogue_has_every_exported_pattern():
    exported = [getattr(brain.patterns, name) for name in brain.patterns.__all__]
    classes = {
        each for each in exported if isinstance(each, type) and issubclass(each, BasePattern)
    }
    built = [every_pattern(name) for name in EVERY]
    no_steps = {BasePattern, brain.patterns.Changed}
    assert {type(getattr(each, "chat", each)) for each in built} == classes - no_steps


@pytest.mark.parametrize("outer", COMBINATORS)
def test_every_pattern_nests_in(outer):
    for name in EVERY:
        inner, model = every_pattern(name), Obliging()
        result = Runner(COMBINATORS[outer](PatternChain([("inner", inner)])), model=model).run("x")
        assert result.ok, (name, result.error)
        assert result.usage.model_calls == len(model.calls) > 0
        assert {span.ok for span in result.trace.walk() if span.name == "inner"} == {True}
        assert run(COMBINATORS[outer](inner)).usage == result.usage


@every_combinator
@pytest.mark.parametrize(("child", "why"), [(boom, "boom"), (decline, "no luck")])
def test_a_failing_child_is_reported(name, child, why):
    result = run(COMBINATORS[name](Do(child)))
    assert result.ok == (name in TELL_THEIR_MODEL)
    assert why in (result.answer if result.ok else result.error)


@every_combinator
def test_a_config_error_reaches_the_caller(name):
    with pytest.raises(ConfigError, match="not runnable"):
        run(COMBINATORS[name](Do(lambda task: PatternChain([42]))))


@every_combinator
def test_a_rejection_is_final(name):
    asked = []
    review = HITL(reviewer=lambda question: asked.append(question) or "reject")
    result = run(COMBINATORS[name](PatternChain([review])))
    assert (result.ok, result.stop_reason, result.answer) == (False, "rejected", "")
    assert len(asked) == (2 if name in ("Parallel", "Debate", "Vote", "Map") else 1)  # side by side


@pytest.mark.parametrize("name", sorted(COMBINATORS.keys() - {"Runner", *AS_A_TOOL}))
def test_the_childrens_runs_are_listed(name):
    result = run(every_pattern(name))
    [rows] = [rows for key, rows in result.metadata.items() if key.endswith("_steps")]
    fields = "step_index pattern task answer iterations ok error seconds tokens usd"
    assert rows and all(row.keys() >= set(fields.split()) for row in rows)
    assert [row["answer"] for row in rows] == [c.answer for c in result.children[0].children]


@pytest.mark.parametrize("name", sorted(COMBINATORS.keys() - {"Workflow", *AS_A_TOOL}))
def test_keyword_arguments_reach_the_child(name):
    seen = set()

    class Child(BasePattern):
        def run(self, task, tone=None):
            seen.add(tone)
            return PatternResult(task)

    Runner(COMBINATORS[name](Child()), model=Obliging()).run("x", tone="dry")
    assert seen == {"dry"}


@every
def test_a_budget_stops_it_at_any_call_and_a_larger_one_finishes_it(name):
    whole = run(every_pattern(name))
    for cap in range(whole.usage.model_calls):
        model = Obliging()
        stopped = Runner(every_pattern(name), model=model, budget=Budget(model_calls=cap)).run("x")
        assert (stopped.ok, stopped.stop_reason, len(model.calls)) == (False, "budget", cap)
        done = Runner(every_pattern(name), model=model).resume(stopped)
        assert (done.answer, len(model.calls)) == (whole.answer, whole.usage.model_calls)


@every
def test_fresh_objects_resume_a_pause_from_a_store_and_repeat_nothing(name, tmp_path):
    def attempt(reviewer):
        model, steps = Obliging(), Calls()

        def fresh():
            child = PatternChain([Ask(), steps.step, HITL(reviewer=reviewer), Ask()])
            pattern = (
                COMBINATORS[name](child)
                if name in COMBINATORS
                else PatternChain([AGENTS[name](), child])
            )
            return Runner(pattern, model=model, store=tmp_path / "runs.db")

        result = fresh().run("x")
        assert result.suspended == (reviewer is None)
        while result.suspended:
            result = fresh().resume(result.run_id, answers={result.pending[-1]["id"]: "approve"})
        assert result.ok and fresh().run("x", run_id=result.run_id) == result
        return result.answer, result.stop_reason, result.usage, sorted(model.calls), sorted(steps)

    assert attempt(None) == attempt(lambda question: "approve")


@every
def test_one_object_serves_16_threads(name):
    child = PatternChain([Agent(), lambda text: f"{text} {current_run().context}"])
    runner = Runner(every_pattern(name, child), model=Obliging())
    alone = runner.run("@0@", context="@0@")
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda n: runner.run(f"@{n}@", context=f"@{n}@"), range(16)))
    for n, result in enumerate(results):
        assert set(re.findall(r"@(\d+)@", str(result.to_dict()))) == {str(n)}
        assert result.ok and result.usage.model_calls == alone.usage.model_calls


@every
def test_it_and_its_result_pickle(name):
    pattern = every_pattern(name)
    result = run(pattern)
    assert run(pickle.loads(pickle.dumps(pattern))).answer == result.answer
    assert pickle.loads(pickle.dumps(result)) == result
