import pytest

from brain.patterns import HITL, Agent, Critique
from brain.testing import ScriptedModel
from tests.parts import Calls, boom


def says(*replies):
    return Agent(model=ScriptedModel(replies))


def test_a_revision_gets_the_task_the_draft_and_the_feedback():
    writer, critic = says("first {x}", "second"), says("Too short.", "APPROVED")
    result = Critique(writer, critic).run("the task")
    assert (result.answer, result.stop_reason) == ("second", "approved")
    assert all(s in writer.model.calls[1][-1].text for s in ("the task", "first {x}", "Too short."))
    assert all(s in critic.model.calls[1][-1].text for s in ("the task", "second", "APPROVED"))
    assert [row["round"] for row in result.metadata["critique_steps"]] == [1, 1, 2, 2]


@pytest.mark.parametrize("review", ["unacceptable", "APPROVED: false", "Not approved.", ""])
def test_what_only_looks_like_an_approval_is_none(review):
    result = Critique(says("a", "b"), lambda case: review, max_rounds=2).run("x")
    assert (result.ok, result.answer, result.stop_reason) == (False, "b", "max_rounds")
    assert result.metadata["feedback"] == [review]


@pytest.mark.parametrize("critic", [lambda case: "Redo it.", lambda case: case])
def test_approved_in_the_task_or_the_draft_ends_nothing(critic):
    assert Critique(lambda task: "APPROVED", critic).run("APPROVED").stop_reason == "max_rounds"


@pytest.mark.parametrize(("quorum", "reason"), [(None, "max_rounds"), (2, "approved")])
def test_all_critics_must_approve_unless_the_quorum_is_lower(quorum, reason):
    critics = [lambda case: "APPROVED", lambda case: "No.", lambda case: "APPROVED"]
    assert Critique(str, critics, quorum=quorum).run("x").stop_reason == reason


def test_a_quorum_outvotes_a_failure_but_not_a_person():
    refusal = HITL(reviewer=lambda question: "reject")
    assert Critique(str, [boom, lambda case: "APPROVED"], quorum=1).run("x").ok
    result = Critique(str, [refusal, lambda case: "APPROVED"], quorum=1).run("x")
    assert (result.stop_reason, result.answer) == ("rejected", "")


def test_approved_reads_each_review():
    drafts = Calls()
    result = Critique(drafts.step, lambda case: "fine", approved=lambda r: r == "fine").run("x")
    assert (result.stop_reason, drafts) == ("approved", ["x"])


@pytest.mark.parametrize(
    "critique",
    [
        Critique(says("draft"), boom),
        Critique(says("draft"), str, approved=boom),
        Critique(says("draft", RuntimeError("boom")), str),
    ],
)
def test_a_failure_keeps_the_draft(critique):
    result = critique.run("x")
    assert (result.ok, result.answer) == (False, "draft") and "boom" in result.error
