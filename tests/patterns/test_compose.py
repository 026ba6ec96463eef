import attrs
import pytest

from brain.patterns import (
    HITL,
    Agent,
    Loop,
    PatternResult,
    Runner,
    Step,
    classify,
    current_run,
    parallel_map,
    tool,
)
from brain.patterns.compose import ChainStepRecord, PatternChain, PatternRouter
from brain.testing import ScriptedModel
from tests.parts import Ask, Calls, Do, boom, decline, echo_model


def two_steps(task):
    return PatternResult(task + "2", [Step(0), Step(1)], 2, value=2)


def sourced(task):
    return PatternResult("draft", metadata={"sources": [{"text": "fact"}]})


def test_a_chain_numbers_all_steps_and_lists_each_run():
    result = PatternChain([Do(two_steps), ("loud", str.upper), Do(two_steps)]).run("a")
    assert (result.answer, result.iterations, result.value) == ("A22", 5, 2)
    assert [step.index for step in result.steps] == [0, 1, 2, 3, 4]
    assert [step.index for step in result.children[2].steps] == [0, 1]
    assert result.metadata["chain_length"] == 3
    row = result.metadata["chain_steps"][1]
    assert row == ChainStepRecord(1, "loud", "a2", "A2", 1, True, seconds=row["seconds"]).to_dict()
    assert [row["pattern"] for row in result.metadata["chain_steps"]] == ["Do", "loud", "Do"]


def test_the_arguments_are_attributes():
    chain = PatternChain(each for each in [str.upper])
    assert (chain.patterns, chain.stop_on_failure) == ([str.upper], True)
    assert chain.transform_fn(PatternResult("a"), 0) == "a"
    router = PatternRouter({"a": chain}, str.lower, "a")
    assert (router.routes, router.route_fn, router.default) == ({"a": chain}, str.lower, "a")


def test_transform_makes_each_next_task_and_is_not_called_last():
    seen = []
    chain = PatternChain([str.upper] * 3, lambda r, i: seen.append(i) or f"{r.answer}{i}")
    assert (chain.run("a").answer, seen) == ("A01", [0, 1])


def test_a_transform_that_raises_passes_the_answer_on(caplog):
    assert PatternChain([str.upper, str.strip], lambda r, i: 1 / 0).run(" a").answer == "A"
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize(
    ("step", "answer", "error"),
    [
        (boom, "", "Step 1 (boom) raised: boom"),
        (decline, "half", "Step 1 (decline) failed: no luck"),
    ],
)
def test_a_bad_step_ends_the_chain_or_is_passed_over(step, answer, error):
    after = Calls()
    result = PatternChain([str.upper, step, after.step]).run("a")
    assert (result.ok, result.answer, result.error, after) == (False, answer, error, [])
    assert (len(result.metadata["chain_steps"]), result.metadata["chain_length"]) == (2, 3)
    result = PatternChain([str.upper, step, after.step], stop_on_failure=False).run("a")
    assert (result.ok, result.answer, result.error) == (False, answer + "!", error)


def test_a_failure_keeps_its_traceback():
    error = PatternChain([PatternChain([boom])]).run("a").exception
    assert isinstance(error, RuntimeError) and error.__traceback__ is not None


def test_a_tool_is_a_step():
    result = PatternChain([str.strip, tool(lambda amount: {"paid": amount}, name="pay")]).run(" 5 ")
    assert (result.answer, result.usage.tool_calls) == ('{"paid": "5"}', 1)


def test_sources_are_handed_to_the_next_step_alone():
    seen = []
    probe = Do(lambda task: seen.append(current_run().handover) or task)
    result = PatternChain([sourced, Runner(probe), probe]).run("Why?")
    assert (seen[0].question, seen[0].sources, seen[1]) == ("Why?", [{"text": "fact"}], None)
    assert result.metadata["sources"] == [{"text": "fact"}]
    PatternChain([sourced, probe], lambda result, index: result.answer).run("Why?")
    assert seen[2] is None


def test_what_a_step_redacted_does_not_cross_it():
    def redact(task):
        return task.replace("4111", "****")

    model, seen = echo_model(), []
    PatternChain([redact, Agent()], model=model).run("card 4111")
    assert [message.text for message in model.calls[0]] == ["card ****"]
    probe = Do(lambda task: seen.append(current_run().handover.question))
    PatternChain([PatternChain([redact, sourced]), probe]).run("card 4111")
    assert seen == ["card ****"]


def test_a_router_runs_into_a_chain_and_keeps_its_metadata():
    routes = {"billing": PatternChain([str.upper, Ask()]), "tech": boom}
    route = classify({"billing": "money", "tech": "bugs"}, ScriptedModel(["It is **billing**."]))
    result = PatternRouter(routes, route, model=echo_model()).run("refund")
    assert (result.answer, result.usage.model_calls) == ("<REFUND>", 2)
    wanted = {"route": "billing", "pattern": "PatternChain", "available_routes": list(routes)}
    assert result.metadata.items() >= {**wanted, "chain_length": 2}.items()
    assert "route" not in result.children[0].metadata


@pytest.mark.parametrize("route_fn", [boom, lambda task: "x", lambda task: ["unhashable"]])
def test_the_default_route_covers_a_bad_label(route_fn):
    result = PatternRouter({"a": str.upper, "b": boom}, route_fn, default="a").run("hi")
    assert (result.answer, result.metadata["route"]) == ("HI", "a")


@pytest.mark.parametrize("default", [None, "missing"])
def test_an_unknown_route_lists_the_known_ones(default):
    result = PatternRouter({"a": boom, "b": boom}, lambda task: "x", default).run("hi")
    assert result.error == "PatternRouter: unknown route 'x'. Available: ['a', 'b']"
    assert (result.ok, result.metadata["pattern"]) == (False, None)


def test_a_route_that_raises_is_named():
    result = PatternRouter({"a": Do(boom)}, lambda task: "a").run("hi")
    assert result.error == "PatternRouter: pattern Do raised: boom"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda child: child,
        lambda child: Loop(PatternChain([child], stop_on_failure=False)),
        lambda child: PatternRouter({"a": Runner(child)}, lambda task: "a"),
        lambda child: Do(lambda task: child.run(task).raise_for_error()),
        lambda child: Do(lambda task: PatternResult(ok=child.run(task).ok)),
        lambda child: Do(
            lambda task: PatternResult(
                ok=parallel_map(lambda p: p.run(task), [child, Do(str)])[0].ok
            )
        ),
    ],
)
def test_a_rejection_is_final_at_any_depth(wrap):
    after = Calls()
    review = HITL(reviewer=lambda question: "reject")
    result = PatternChain([wrap(review), after.step], stop_on_failure=False).run("x")
    assert (result.ok, result.stop_reason, result.answer, after) == (False, "rejected", "", [])


def test_a_step_added_to_the_list_later_is_run():
    chain = PatternChain([str.strip])
    chain.patterns.append(str.upper)
    assert chain.run(" a ").answer == "A"


def test_a_rejection_inside_a_transform_or_a_route_is_final():
    def reviewed(*given):
        return HITL(reviewer=lambda question: "reject").run("x").raise_for_error().answer

    calls = Calls()
    chain = PatternChain([str.upper, calls.step], reviewed)
    router = PatternRouter({"a": calls.step}, reviewed, default="a")
    assert [each.run("x").stop_reason for each in (chain, router)] == ["rejected"] * 2
    assert not calls


def test_a_callback_that_raises_is_named_in_the_row_and_in_explain_at_any_depth():
    def broken(*_):
        raise KeyError("card")

    chain = PatternChain([str.strip, str.upper], transform_fn=broken)
    first, second = chain.run("a").metadata["chain_steps"]
    assert "transform_fn raised KeyError" in first["warning"] and "warning" not in second
    router = PatternRouter({"a": str.upper}, broken, "a")
    assert "route_fn raised KeyError" in router.run("a").metadata["router_steps"][0]["warning"]
    result = PatternChain([PatternChain([chain, router]), str]).run("a")
    assert result.answer == "A" and result.explain().count("raised KeyError") == 2


def test_a_task_that_does_not_fit_the_hint_of_route_fn_takes_no_default():
    @attrs.define
    class Invoice:
        amount: int

    def by_size(invoice: Invoice):
        return "large" if invoice.amount > 1000 else "small"

    router = PatternRouter({"small": str.lower, "large": str.upper}, by_size, "small")
    result = router.run("Please pay 90,000")
    assert not result.ok and "by_size takes Invoice" in result.error and not result.children
    assert router.run('{"amount": 90000}').metadata["route"] == "large"


def test_what_went_wrong_in_a_step_that_is_ok_reaches_the_chains_error():
    def unchecked(task):
        return PatternResult(task, error="The judge failed.")

    result = PatternChain([PatternChain([unchecked, str.upper]), str.strip]).run("a")
    assert result.ok and "unchecked: The judge failed." in result.error
