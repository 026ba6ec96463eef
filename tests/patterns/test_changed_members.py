"""A `Changed` that is no step in a run is not counted among a pattern's children."""

from brain.patterns import Agent, Changed, Critique, Debate, Vote
from brain.testing import ScriptedModel
from tests.parts import boom

REMOVED = Changed("removed", None, old=boom)


def test_a_removed_critic_does_not_object():
    result = Critique(str.upper, [REMOVED, lambda draft: "APPROVED"]).run("hi")
    assert (result.answer, result.stop_reason) == ("HI", "approved")


def test_a_draft_that_no_critic_saw_is_not_approved():
    result = Critique(str.upper, REMOVED).run("hi")
    assert (result.ok, result.answer, result.error) == (False, "HI", "There was no critic to ask.")


def test_debaters_keep_their_names_after_a_removed_one():
    model = ScriptedModel(["Either."])
    Debate([REMOVED, str.upper, str.lower], Agent(model=model), rounds=1).run("Hi")
    assert "## Debater 1 (upper)\nHI\n\n## Debater 2 (lower)\nhi" in model.calls[0][-1].text


def test_a_removed_voter_does_not_count_towards_the_majority():
    assert Vote([REMOVED, str.upper], score=len).run("hi").ok


def test_too_few_voters_to_agree_is_a_failure():
    result = Vote([REMOVED, str.upper], agree=2).run("hi")
    assert result.error == "Vote: 2 must agree, but this run has only 1 of the voters."
