"""However large the run, its view is under 2 MB and says what it left out."""
# ruff: noqa: F811

import re

import pytest

from brain.patterns import (
    HITL,
    Agent,
    Map,
    Message,
    PatternChain,
    PatternResult,
    ReActAgent,
    Span,
    ToolCall,
    ask_model,
)
from brain.testing import ScriptedModel
from tests.browser import chromium, show, tab  # noqa: F401


def small_view(result):
    html = result._repr_html_()
    assert len(html.encode()) < 2_000_000
    return html


def number(text):
    return int(text.replace(",", ""))


def assert_every_span_is_counted(html, total):
    rows = html.count('<span class="bp-name">')
    folds = sum(map(number, re.findall(r">([\d,]+) spans? left out", html)))
    assert rows + folds == total
    assert f"{folds:,} of {total:,} spans are left out" in html


def span(name, *children, error=None, text="text", seconds=0.0):
    ok = error is None
    return Span("pattern", name, text, 0.0, text, ok, error, seconds, entries=list(children))


def result_of(*children):
    return PatternResult("answer", trace=span("root", *children))


def parts(count):
    return lambda task: [f"part {n}" for n in range(count)]


def test_ten_thousand_repeats_are_folded():
    agent = Agent(model=ScriptedModel(lambda messages: "word " * 200))
    html = small_view(Map(agent, parts(5_000), max_workers=1).run("task"))
    assert_every_span_is_counted(html, 10_001)
    assert "(all ok): Agent × " in html
    assert len(html) < 500_000
    assert "part 0<" in html
    assert "part 4999<" in html


def bushy(depth, name="n"):
    return span(name, *(bushy(depth - 1, f"{name}.{n}") for n in range(10 if depth else 0)))


def deep(count, error=None):
    inner = span("innermost", error=error)
    for level in range(count - 1):
        inner = span(f"level {level}", inner, error=error and f"passed on: {error}")
    return inner


WORST = '"\0\U0001f600' * 30_000  # each character takes 4 to 6 bytes


@pytest.mark.parametrize(
    "children",
    [
        lambda: [span(f"step {n}") for n in range(10_000)],
        lambda: [span(f"{n}{WORST[:99]}", text=WORST, error=WORST) for n in range(10_000)],
        lambda: [bushy(4)],
        lambda: [deep(10_000)],
    ],
    ids=["all different", "long failures", "nested", "one chain"],
)
def test_ten_thousand_spans_of_any_shape_fit(children):
    result = result_of(*children())
    assert_every_span_is_counted(small_view(result), len(list(iter_spans(result.trace))))


def iter_spans(root):
    stack = [root]
    while stack:
        yield (each := stack.pop())
        stack += each.children


def test_a_failure_and_a_question_among_thousands_are_in_sight(tab):
    def work(task):
        if task == "part 1234":
            raise ValueError("the needle")
        return HITL(question="The question?").run(task) if task == "part 2345" else task

    show(tab, Map(work, parts(4_000), max_workers=1).run("task"))
    assert {"the needle", "The question?"} <= set(tab.inner_text(".bp-tree").splitlines())
    assert all("(all ok)" in fold for fold in tab.locator(".bp-fold").all_inner_texts())


def test_a_failure_at_any_depth_is_in_sight(tab):
    show(tab, result_of(deep(10_000, "the needle")))
    assert "the needle" in tab.inner_text(".bp-tree").splitlines()
    assert "listed flat" in tab.inner_text(".bp-foot")


def test_no_success_is_shown_while_a_failure_is_folded():
    children = [span("bad", error="usual") if n % 2 else span("good") for n in range(10_000)]
    children[5_001] = span("bad", error="a rare error")
    html = small_view(result_of(*children))
    assert '<span class="bp-name">good' not in html
    assert "a rare error" in html
    assert re.search(r"of 10,001 spans are left out \(3,\d\d\d failed\)", html)


def test_the_slowest_repeat_is_kept():
    children = [span("step") for _ in range(5_000)]
    children[2_500] = span("step", text="the slow one", seconds=9.0)
    assert "the slow one" in small_view(result_of(*children))


def test_a_long_conversation_shows_each_turn_without_repeating_the_history():
    def read(page: int) -> str:
        return f"(page {page}) " + "word " * 200

    model = ScriptedModel([*(ToolCall("read", {"page": n}) for n in range(200)), "The end."])
    html = small_view(ReActAgent([read], max_steps=201, model=model).run("task"))
    assert "left out" not in html
    assert {html.count(f"<pre>\n{read(n)}</pre>") for n in range(200)} == {2}  # given, then sent


def test_a_history_that_is_new_on_every_call_fits():
    def chat(task):
        for turn in range(200):
            ask_model([Message("user", f"{turn}.{n} " * 30) for n in range(300)])
        return "done"

    html = small_view(PatternChain([chat], model=ScriptedModel(lambda messages: "ok")).run("task"))
    assert "messages left out" in html
    assert html.count('<span class="bp-name">') == 202


def test_a_huge_text_keeps_its_start_and_end():
    text = "START" + "<" * 10_000_000 + "END"
    html = small_view(Agent(model=ScriptedModel([text])).run(text))
    kept = re.findall(
        r"<pre>\n(START[^<]*)<[^>]*>… ([\d,]+) characters left out …</span>(.*?END)", html
    )
    assert len(kept) == 5
    for start, cut, end in kept:
        assert len((start + end).replace("&lt;", "<")) + number(cut) == len(text)
    assert "The middle of 5 long texts is left out." in html
