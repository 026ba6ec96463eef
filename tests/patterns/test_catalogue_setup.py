"""A wrong set-up of a catalogue pattern gets a message with the cause and the fix."""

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
