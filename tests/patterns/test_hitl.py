import time

import pytest

from brain.patterns import HITL, Agent, PatternChain
from brain.testing import ScriptedModel
from tests.parts import Calls, boom


def test_a_chain_pauses_at_the_review_and_goes_on_from_there():
    before, after = Calls("1"), Calls("2")
    chain = PatternChain([before.step, HITL(question="Send it?"), after.step])
    paused = chain.run("x")
    assert (paused.ok, paused.suspended, paused.stop_reason) == (False, True, "suspended")
    assert paused.waiting_for.items() >= {"question": "Send it?", "draft": "x1"}.items()
    done = chain.resume(paused, "approve")
    assert (done.answer, done.pending, done.run_id, before) == ("x12", [], paused.run_id, ["x"])


@pytest.mark.parametrize(
    ("decision", "expected"),
    [
        ("approve", ("[1]", [1], "approved", None)),
        ({"decision": "edit", "text": "[2]"}, ("[2]", [2], "approved", None)),
        ({"decision": "reject", "text": "rude"}, ("", None, "rejected", "rude")),
    ],
)
def test_each_decision_keeps_the_childs_metadata(decision, expected):
    review = HITL(PatternChain([Agent(output=list[int], model=ScriptedModel(["[1]"]))]))
    result = review.resume(review.run("x"), decision)
    assert (result.answer, result.value, result.stop_reason, result.error) == expected
    assert result.metadata["chain_length"] == 1


def test_revise_runs_the_child_again_with_the_feedback_up_to_a_cap():
    model = ScriptedModel(["long draft", "short"])
    review = HITL(Agent(model=model), max_revisions=1)
    again = review.resume(review.run("Write"), {"decision": "revise", "text": "Cut it"})
    assert all(text in model.calls[1][-1].text for text in ("Write", "long draft", "Cut it"))
    with pytest.raises(ValueError, match="not a decision"):
        review.resume(again, {"decision": "revise", "text": "More"})
    assert review.resume(again, "approve").answer == "short"


@pytest.mark.parametrize(
    "decision", ["yes", True, "edit", {"decision": "edit", "text": 3}, {"text": "a"}, ["approve"]]
)
def test_anything_else_is_refused_and_the_run_still_waits(decision):
    review = HITL()
    paused = review.run("x")
    with pytest.raises(ValueError, match='Give one of: "approve"'):
        review.resume(paused, decision)
    assert review.resume(paused).pending == paused.pending
    assert review.resume(paused, "approve").ok


def test_a_reviewer_is_not_asked_again_after_a_resume():
    asked = []
    chain = PatternChain([HITL(reviewer=lambda q: asked.append(q["draft"]) or "approve"), HITL()])
    assert (chain.resume(chain.run("x"), "approve").answer, asked) == ("x", ["x"])


@pytest.mark.parametrize("decision", ["approve", None])
def test_an_expired_question_is_rejected(decision):
    review = HITL(expires=0.2)
    paused = review.run("x")
    time.sleep(0.25)
    assert review.resume(paused, decision).stop_reason == "rejected"


def test_nobody_is_asked_about_a_failure():
    assert HITL(boom).run("x").error == "Step 0 (boom) raised: boom"
