import time

import pytest

from brain.errors import WrongTypeError
from brain.evals import diff
from brain.patterns import HITL, Agent, Parallel, PatternChain, ReActAgent, Runner, ToolCall
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern


def add(a: int, b: int) -> int:
    return a + b


def adding(*replies):
    return ReActAgent([add], model=ScriptedModel(list(replies))).run("Add.")


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_a_run_is_like_another_and_like_its_stored_self(name, tmp_path):
    with open_store(tmp_path / "runs.db") as store:
        a, b = (Runner(every_pattern(name), model=Obliging(), store=store).run("Tea") for _ in "ab")
        assert diff(b, store.load(b.run_id)).first is None
        for other in (b, store.load(a.run_id), store.load(b.run_id)):
            assert diff(a, other).first is None
            assert "alike" in str(diff(a, other))
        assert diff(a, Runner(every_pattern(name), model=Obliging()).run("Rum")).first is not None


def test_they_part_at_the_reply_that_calls_differently_and_not_at_what_follows():
    a = adding(ToolCall("add", {"a": 1, "b": 2}, "x"), ToolCall("add", {"a": 3, "b": 4}), "7")
    b = adding(ToolCall("add", {"b": 2, "a": 1}, "y"), ToolCall("add", {"a": 3, "b": 5}), "8")
    assert diff(a, b).first == (a.trace.children[2], b.trace.children[2])
    marked = [line for line in str(diff(a, b)).splitlines() if line.startswith(">")]
    assert len(marked) == 1 and "model" in marked[0]


def test_other_instructions_are_a_difference_though_the_reply_is_the_same():
    a, b = (Agent(text, model=ScriptedModel(["ok"])).run("Hi") for text in ("Be kind.", "Be curt."))
    assert [span.kind for span in diff(a, b).first] == ["model", "model"]
    assert "Be curt." in str(diff(a, b))


def test_an_extra_step_stands_beside_nothing_and_the_rest_stays_in_line():
    a = PatternChain([str.strip, str.upper]).run("tea")
    b = PatternChain([str.strip, str.lower, str.upper]).run("tea")
    assert diff(a, b).first == (None, b.trace.children[1])
    assert diff(b, a).first == (b.trace.children[1], None)
    assert str(diff(a, b)).count("\n*") == 0


def test_the_order_in_which_branches_finish_is_no_difference():
    def run(*waits):
        def branch(n):
            return lambda task: time.sleep(waits[n]) or str(n)

        return Parallel({"a": branch(0), "b": branch(1)}).run("x")

    assert diff(run(0.03, 0), run(0, 0.03)).first is None


def test_a_waiting_run_parts_from_its_finished_self_at_the_question():
    runner = Runner(PatternChain([str.upper, HITL()]))
    waiting = runner.run("tea")
    done = runner.resume(runner.run("tea"), "approve")
    assert [span.kind for span in diff(waiting, done).first] == ["human", "human"]


def test_the_views_show_the_place_in_a_long_text_and_obey_none_of_it():
    a, b = (adding("same " * 5000 + end) for end in ("<script>\x1b[2J", "<img src=x>"))
    text, html = str(diff(a, b)), diff(a, b)._repr_html_()
    assert "<script>\\x1b[2J" in text and "\x1b" not in text + html
    assert "&lt;script&gt;" in html and "<script" not in html and "<img" not in html
    assert len(text) < 3000


def test_a_long_run_is_shown_in_part():
    def run(word):
        return PatternChain([str.strip] * 100 + [lambda task: word] + [str.strip] * 300).run("x")

    text = str(diff(run("a"), run("b")))
    assert "96 steps alike" in text and "106 more steps, not shown" in text


def test_what_is_no_result_is_refused():
    with pytest.raises(WrongTypeError, match="two results"):
        diff(adding("1"), "run-7")
