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


PLAIN = [
    *["2*3*4", "2**3**4", "a*b*c", "5*$20 and 3*$10", "(1+2)*(3+4)*5", "x**2 + y**2", "长*宽*高"],
    *["*.py and *.txt", "*.py,*.txt", "**/*.py and **/*.txt", "**/build/**", "*test*.py", ".*a.*"],
    *["f(*args, **kwargs) or g(**options)", "int *p = (int*)q", "COUNT(*) + COUNT(*)"],
    *['"*" or "*"', '"***" or "***"', "138****1234 or 139****5678", "f**k and s**t"],
    *["__init__", "__init__.py and __main__.py", "a_b_c", "(^_^) (^_^)", "___", "don`t, it`s"],
    *[r"C:\dir\*.txt", r"\\server\share", r"\(x\) \[y\] a\.b", "C:\\dir\\\nD:\\", r"\*a\*"],
    *["~~", "~~~", "~~~ hello ~~~", "a~~b~~c", "好的~~谢谢~~", "```", "Ann <ann@example.com>"],
    *["2024. ", "42.", "1984. A good year.", "- 5", "+ 5", "It is\n- $5", "-", "*", "---", "***"],
    *["* * * * *", "* * * * * backup", "> 5", ">= 5", ">>> 1 + 1", ">", "#", "# of days: 3"],
    *["x\n=\n5", "a\n-\nb", "12\n===\n12"],
]


def test_text_that_is_not_meant_as_markdown_reads_as_written(tab):
    show(tab, *map(PatternResult, PLAIN))
    assert tab.locator(".bp-prose").all_inner_texts() == [text.strip() for text in PLAIN]
    assert tags(tab) == {"style", "div", "span", "p", "br"}


MARKDOWN = {
    "**bold**, *word* and _word_.": "<strong>bold</strong>, <em>word</em> and <em>word</em>.",
    "***both*** ~~gone~~": "<em><strong>both</strong></em> <s>gone</s>",
    "**a *b*** (*c*)": "<strong>a <em>b</em></strong> (<em>c</em>)",
    "**2*3*4** is *24*[1]": "<strong>2*3*4</strong> is <em>24</em>[1]",
    "**$5**/**`a`**": "<strong>$5</strong>/<strong><code>a</code></strong>",
    "**/etc/hosts**, **src/**": "<strong>/etc/hosts</strong>, <strong>src/</strong>",
    '**"Yes"**, *"no"*': '<strong>"Yes"</strong>, <em>"no"</em>',
    "**A**rtificial **Note:**5": "<strong>A</strong>rtificial <strong>Note:</strong>5",
    "这是**重点**和**Python**内容": "这是<strong>重点</strong>和<strong>Python</strong>内容",
    "**注意：**这是**“重点”**。": "<strong>注意：</strong>这是<strong>“重点”</strong>。",
    "用`a*b`和 `__init__`s": "用<code>a*b</code>和 <code>__init__</code>s",
    "[**a** *b*](https://example.com)": "<strong>a</strong> <em>b</em></a>",
    "- 5\n- 6": "<li>5</li>\n<li>6</li>",
    "Do:\n* **this**": "<li><strong>this</strong></li>",
    "Title\n===\na\n\n---\n# B": "<h1>Title</h1>\n<p>a</p>\n<hr>\n<h1>B</h1>",
    "> 1. a": "<blockquote>\n<ol>",
    "- a\n  ~~~\n  b\n  ~~~": "<pre><code>b\n</code></pre>",
    "~~~\n*a*\n~~~": "<pre><code>*a*\n</code></pre>",
    "```print(1)\nprint(2)\n```": "<pre><code>print(1)\nprint(2)\n</code></pre>",
}


def test_ordinary_markdown_is_formatted(tab):
    show(tab, *map(PatternResult, MARKDOWN))
    shown = tab.eval_on_selector_all(".bp-prose", "all => all.map(each => each.innerHTML)")
    assert [b for a, b in zip(MARKDOWN.values(), shown, strict=True) if a not in b] == []


def test_a_list_keeps_its_own_numbers(tab):
    show(tab, PatternResult("1. a\n5. b\n9. c\n\nThen:\n\n01) d"))
    marks = tab.eval_on_selector_all("li", "all => all.map(e => getComputedStyle(e).listStyleType)")
    assert marks == ['"1. "', '"5. "', '"9. "', '"01) "']


def test_a_row_with_more_cells_than_the_header_keeps_them(tab):
    show(tab, PatternResult("| a | b |\n|---|---|\n| 1 | 2 | 3 |\n| x \\| y | `p|q` |\n| 4 |"))
    assert texts(tab, "td") == ["1", "2 | 3", "x | y", "p|q", "4", ""]
