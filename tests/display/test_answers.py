"""An answer as Markdown, with its sources, in a real browser."""
# ruff: noqa: F811

import pytest

from brain.patterns import Guard, PatternResult, PatternRouter, RAGAgent, Runner
from brain.testing import ScriptedModel
from tests.browser import chromium, show, tab, tags  # noqa: F401
from tests.display.test_html import CONTRAST

PASSAGES = [
    {"text": "Sales rose by 12%.", "source": "review.pptx", "slide": 3, "heading": "Sales"},
    {"text": 'North: "40" <b>', "source": "sales.xlsx", "sheet": "Q3"},
    {"text": "Prices are fixed.", "source": "terms.pdf", "page": 7},
]
ANSWER = """\
## Sales

They **rose by 12%** [1], most in the north [2, 9].
See [the report](https://example.com/q3) and `rows[3]`.

| region | units |
|---|--:|
| North | 40 |

1. Keep prices
   - and review them

> A quotation

```python
print("<b>")
```"""


def reader(answer=ANSWER):
    return RAGAgent(lambda query: PASSAGES, model=ScriptedModel([answer]))


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_inner_texts()]


def test_an_answer_is_formatted_and_each_citation_has_its_passage(tab):
    show(tab, reader().run("Sales?"))
    assert {"h2", "strong", "table", "ol", "ul", "blockquote", "code"} <= tags(tab)
    assert tab.get_attribute(".bp a", "href") == "https://example.com/q3"
    assert texts(tab, ".bp-sources summary") == [
        "[1] review.pptx · slide 3 · Sales cited",
        "[2] sales.xlsx · sheet Q3 cited",
        "[3] terms.pdf · page 7",
    ]
    assert texts(tab, ".bp-sources pre:visible") == ["Sales rose by 12%.", 'North: "40" <b>']
    assert tab.eval_on_selector_all(".bp-cite", "all => all.map(each => each.title)") == [
        "review.pptx · slide 3 · Sales\nSales rose by 12%.",
        'sales.xlsx · sheet Q3\nNorth: "40" <b>',
        "No such passage was sent.",
    ]
    assert texts(tab, ".bp-warning") == ["The answer cites [9], but no such passage was sent."]


def test_markdown_runs_and_loads_nothing(tab):
    kept = [
        "<img src=x.png onerror='window.ran = 1'> <style>@import 'x.css';</style>",
        "[a](javascript:window.ran=1) [b](JaVaScRiPt&colon;x) <javascript:window.ran=1>",
        "[c](data:text/html,x) [d](file:///notes) [e](//example.com) [f](/api/x)",
        "![chart](https://example.com/x.png?secret=1) ![g](data:image/png;base64,AAAA)",
        "[1]: https://example.com/other",
        "&#x202e; &lt;",
    ]
    show(tab, PatternResult("\n\n".join(kept)))
    assert texts(tab, ".bp-prose p") == kept
    assert tags(tab) == {"style", "div", "span", "p"}
    show(tab, PatternResult('[a](https://example.com/"onclick="x) <https://example.com/%E2%80%AE>'))
    named = tab.eval_on_selector_all(".bp a", "all => all.flatMap(e => e.getAttributeNames())")
    assert set(named) == {"href", "title", "target", "rel"}
    assert "\u202e" not in tab.inner_text(".bp-answer")


@pytest.mark.parametrize(("ink", "paper"), [("#212121", "#fff"), ("#e0e0e0", "#111")])
def test_it_is_legible_in_either_theme(tab, ink, paper):
    host = f"<style>body {{ color: {ink}; background: {paper} }}</style>"
    show(tab, reader().run("Sales?"), host=host)
    assert tab.evaluate(CONTRAST, [".bp-prose *, .bp-sources *, .bp-warning", paper]) >= 4.5


def test_only_a_router_s_own_row_names_its_route(tab):
    inner = PatternRouter({"<b>": str.upper}, lambda task: "<b>")
    show(tab, Runner(PatternRouter({"billing": inner}, lambda task: "billing")).run("a"))
    assert texts(tab, ".bp-route:visible") == ["route: billing", "route: <b>"]


def test_json_is_shown_as_it_is():
    assert "*a*" in PatternResult('{"note": "*a*"}')._repr_html_()


def test_a_withheld_answer_has_no_sources_at_the_top():
    result = Guard(reader(), after=lambda result: False).run("Sales?")
    assert 'class="bp-sources"' not in result._repr_html_()


@pytest.mark.parametrize("sources", ["a text", ["a text", 3], [{"metadata": 1}], None])
def test_a_pattern_may_keep_anything_as_its_sources(sources):
    metadata = {"sources": sources, "cited": 1, "unknown_citations": 2}
    assert "Yes" in PatternResult("Yes [1].", metadata=metadata)._repr_html_()


@pytest.mark.parametrize(
    "answer",
    ["[1]" * 9_000, "|a" * 200 + "\n" + "|-:" * 200 + "\n" + "b\n" * 200],
    ids=["citations", "cells"],
)
def test_markdown_that_would_be_huge_is_shown_as_written(answer):
    metadata = {"sources": [{"text": "<" * 5_000}] * 1_000, "cited": [1]}
    html = PatternResult(answer, metadata=metadata)._repr_html_()
    assert len(html.encode()) < 2_000_000 and answer[:300] in html and "sources left out" in html
