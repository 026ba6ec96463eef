"""A wrong set-up of a catalogue pattern gets a message with the cause and the fix."""

import functools

import pytest

from brain import patterns as p


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: p.Critique(str, []), "at least one critic"),
        (lambda: p.Critique(str, str, quorum=2), "only 1 critics"),
        (lambda: p.Critique(str, str, max_rounds=0), "max_rounds must be at least 1"),
        (lambda: p.Vote([]), "at least one voter"),
        (lambda: p.Vote(str, n=0), "n must be at least 1"),
        (lambda: p.Vote([str, str], n=3), "Leave n out"),
        (lambda: p.Vote(str, key=str, score=len), "only one of them"),
        (lambda: p.Vote(str, score=str).run("x"), "score must give a number"),
        (lambda: p.Map(str, None), "split must be a function"),
        (lambda: p.Map(str, str).run("x"), "split must give a list of texts"),
        (lambda: p.Fallback([]), "at least one pattern"),
        (lambda: p.Retry(str, attempts=0), "attempts must be at least 1"),
        (lambda: p.Retry(str, accept=lambda: True), r"is called as accept\(result\)"),
        (lambda: p.PatternChain([str], lambda result: ""), r"transform_fn\(result, step_index\)"),
        (lambda: p.PatternRouter({"a": str}, lambda: "a"), r"route_fn\(task\)"),
        (lambda: p.Debate([str, str], key=lambda: 1), r"key\(answer\)"),
        (lambda: p.ReflexionAgent(evaluator=lambda task, answer: 1), r"evaluator\(answer\)"),
        (lambda: p.PlanExecute(plan_parser=lambda: ["a"]), r"plan_parser\(text\)"),
        (lambda: p.HITL(reviewer=lambda: "approve"), r"reviewer\(question\)"),
        (lambda: p.Runner(str, permit=lambda name: "allow"), r"permit\(tool_name, arguments\)"),
        (lambda: p.Runner(str, on_event=lambda: None), r"on_event\(event\)"),
        (lambda: p.Guard(str, on_violation="raise"), '"fail" or "warn"'),
        (lambda: p.Guard(str, after=["no secrets"]), "after must be a function"),
        (lambda: p.Supervisor({}), "at least one worker"),
        (lambda: p.Supervisor({"a": str}, max_steps=0), "max_steps must be at least 1"),
        (lambda: p.Swarm([str]), "at least 2 agents, got 1"),
        (lambda: p.Swarm({"a": str, "b": str}, "c"), r"the agents are \['a', 'b'\]"),
        (lambda: p.Swarm([str, str], max_handoffs=0), "max_handoffs must be at least 1"),
        (lambda: p.Blackboard([]), "at least one expert"),
        (lambda: p.TreeOfThoughts(beam=0), "beam must be at least 1"),
        (lambda: p.TreeOfThoughts(3), "proposer must be a model, a pattern or"),
        (lambda: p.TreeOfThoughts(lambda task: []), r"proposer\(task, thoughts\)"),
    ],
)
def test_the_message_names_the_cause(mistake, message):
    with pytest.raises(p.ConfigError, match=message):
        mistake()


def test_a_decorator_may_supply_an_argument():
    def with_limit(function):
        return functools.wraps(function)(lambda *given: function(*given, 2))

    @with_limit
    def cut(text, limit):
        return text[:limit]

    @with_limit
    def enough(text, round, limit):
        return round == limit

    result = p.Loop(cut, enough).run("abc")
    assert (result.answer, result.stop_reason) == ("ab", "condition")
