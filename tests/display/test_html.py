"""A result's view, in a real browser."""
# ruff: noqa: F811

import json
import re
import subprocess
import sys

import pytest

from brain.errors import WrongTypeError
from brain.patterns import (
    HITL,
    Agent,
    Attachment,
    Budget,
    Fallback,
    Guard,
    Loop,
    Parallel,
    PatternChain,
    PatternResult,
    RAGAgent,
    ReActAgent,
    Runner,
    Span,
    ToolCall,
    Usage,
)
from brain.stores import open_store
from brain.testing import ScriptedModel
from tests.browser import HOSTILE, UNFIT, UNFIT_AS_SHOWN, chromium, show, tab, tags  # noqa: F401
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern
from tests.pictures import PDF, image


def add(a: int, b: int) -> int:
    return a + b


def broken(task):
    raise ValueError("the ledger is closed")


def adder():
    model = ScriptedModel([ToolCall("add", {"a": 20, "b": 22}), "It is 42."], usd=0.01)
    return ReActAgent([add], instructions="Be exact.", name="adder", model=model)


def row(tab, name):
    return tab.locator("summary.bp-row", has=tab.locator(f".bp-name:text-is('{name}')"))


def fields(tab):
    """The (key, text) pairs that can be seen now."""
    keys = tab.locator(".bp-key:visible")
    pairs = keys.evaluate_all("all => all.map(key => [key.innerText, key.nextSibling.innerText])")
    return list(map(tuple, pairs))


def through_json(result):
    return PatternResult.from_dict(json.loads(json.dumps(result.to_dict())))


def test_the_answer_stop_reason_and_totals_come_first(tab):
    show(tab, adder().run("20 + 22?"))
    head = tab.inner_text(".bp-head")
    assert head.startswith("done\nadder")
    assert re.search(r"2 model calls · 1 tool call · \d+ tokens · \$0.0200\s+It is 42.$", head)


def test_rows_open_to_the_prompt_the_arguments_and_the_reply(tab):
    result = adder().run("20 + 22?")
    show(tab, result)
    assert fields(tab) == []
    row(tab, "scripted").first.click()
    assert fields(tab)[:3] == [
        ("system", result.trace.children[0].messages[0].text),
        ("user", "20 + 22?"),
        ("calls", 'add({"a": 20, "b": 22})'),
    ]
    row(tab, "scripted").first.click()
    row(tab, "add").press("Enter")
    assert fields(tab) == [("arguments", '{"a": 20, "b": 22}'), ("result", "42")]
    row(tab, "scripted").last.click()
    assert {("tool", "42"), ("reply", "It is 42.")} <= set(fields(tab))
    row(tab, "adder").click()
    assert fields(tab) == []


def test_a_pattern_s_details_open_to_its_task_with_its_blank_lines(tab):
    show(tab, PatternChain([str.strip]).run("\n\n  indented"))
    tab.click("summary:text-is('details')")
    assert fields(tab)[:2] == [("task", "\n\n  indented"), ("answer", "indented")]


def test_wrappers_are_open_down_to_where_the_run_branches(tab):
    show(tab, Runner(PatternChain([adder()])).run("20 + 22?"))
    assert row(tab, "add").is_visible()
    assert fields(tab) == []


def test_a_retrieval_opens_to_its_sources(tab):
    def handbook(query):
        return [{"text": "Two years.", "source": "warranty.pdf", "score": 0.5, "page": 3}]

    show(tab, RAGAgent(handbook, model=ScriptedModel(["Two [1]."])).run("How long?"))
    row(tab, "handbook").click()
    assert fields(tab)[1] == ("source 1", "warranty.pdf · page 3 · score 0.5\nTwo years.")


def test_each_row_has_its_bar_tokens_and_cost(tab):
    cost = Usage(input_tokens=1200, output_tokens=34, usd=0.25)
    late = Span("model", "late", start=13, seconds=1, ok=True, usage=cost)
    root = Span("pattern", "root", start=10, seconds=4, ok=True, entries=[late])
    show(tab, PatternResult(trace=root))
    assert row(tab, "late").locator(".bp-n").all_inner_texts() == ["1.0 s", "1,234", "$0.2500"]
    whole, bar = (row(tab, name).locator(".bp-bar").bounding_box() for name in ("root", "late"))
    assert bar["width"] == pytest.approx(whole["width"] / 4, abs=1)
    assert bar["x"] == pytest.approx(whole["x"] + whole["width"] * 3 / 4, abs=1)


@pytest.fixture(params=["live", "stored", "from_dict"])
def run(request, tmp_path):
    """Runs a pattern, and gives its result by each of the ways that one can be had."""

    def result_of(pattern, **options):
        with open_store(tmp_path / "runs.db") as store:
            result = Runner(pattern, store=store, **options).run("task", run_id="one")
            ways = {"live": result, "stored": store.load("one"), "from_dict": through_json(result)}
        return ways[request.param]

    result_of.way = request.param
    return result_of


def test_the_path_to_a_failure_is_open_and_no_other(tab, run):
    show(tab, run(PatternChain([adder(), Loop(PatternChain([str.upper, broken]))])))
    seen = dict(fields(tab))
    assert (seen["task"], seen["error"]) == ("IT IS 42.", "the ledger is closed")
    assert run.way == "from_dict" or "in broken" in seen["traceback"]
    assert "dispatch" not in seen.get("traceback", "")
    assert not row(tab, "add").is_visible()


def test_a_failure_that_was_recovered_from_is_open_too(tab):
    show(tab, PatternChain([Fallback([broken, str.upper])]).run("task"))
    assert ("error", "the ledger is closed") in fields(tab)


def test_every_open_question_shows_with_its_draft_and_id(tab, run):
    result = run(Parallel([HITL(str.upper), PatternChain([HITL(str.title)])]))
    show(tab, result)
    seen = fields(tab)
    assert [text for key, text in seen if key == "draft"] == ["TASK", "Task"]
    assert [text for key, text in seen if key == "id"] == [q["id"] for q in result.pending]
    assert set(tab.locator(".bp-badge").all_inner_texts()) == {"suspended", "waiting"}


def test_a_stopped_run_is_not_shown_as_failed(tab, run):
    model = ScriptedModel(["a", "b"])
    show(tab, run(Loop(Agent()), model=model, budget=Budget(model_calls=1)))
    assert set(tab.locator(".bp-tree .bp-badge").all_inner_texts()) == {"stopped"}
    assert "model_calls=1" in dict(fields(tab))["stopped"]


def test_a_decided_question_shows_its_decision(tab):
    review = HITL(str.upper)
    show(tab, review.resume(review.run("task"), "approve"))
    row(tab, "question").click()
    assert ("decision", '{"decision": "approve"}') in fields(tab)


def test_a_withheld_answer_is_only_inside_the_trace(tab, run):
    show(tab, run(Guard(Agent(model=ScriptedModel(["hunter2"])), after=lambda result: False)))
    assert "hunter2" not in tab.text_content(".bp-head")
    assert "hunter2" in tab.text_content(".bp-tree")
    assert "hunter2" not in tab.inner_text("body")


def test_a_result_that_never_ran_shows_what_it_has(tab):
    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    show(
        tab,
        PatternResult("x"),
        PatternResult(0, value=Unprintable()),
        PatternResult.from_error(KeyError("sku")),
        PatternResult(ok=False, stop_reason="suspended", pending=[{"question": "Pay?"}]),
    )
    assert tab.locator(".bp-answer").all_inner_texts() == ["x", "0", "'sku'"]
    assert tab.locator(".bp-tree").count() == 0
    assert fields(tab) == [
        ("value", "<Unprintable, which raised RuntimeError when shown>"),
        ("traceback", "KeyError: 'sku'"),
        ("question", "Pay?"),
    ]


def test_every_pattern_has_a_row_for_each_span(tab):
    names = [*AGENTS, *COMBINATORS]
    results = [Runner(every_pattern(name), model=Obliging()).run("task") for name in names]
    show(tab, *results)
    spans = [span.name for result in results for span in result.trace.walk()]
    assert tab.locator(".bp-name").all_text_contents() == spans


@pytest.mark.parametrize(
    ("text", "shown"), [*((t, t) for t in HOSTILE), (UNFIT, UNFIT_AS_SHOWN)], ids=range(5)
)
def test_any_text_in_any_place_shows_as_text(tab, text, shown):
    def echo():
        return text

    def fail():
        raise ValueError(text)

    def search(query):
        return [{"text": text, "source": text, "id": "a"}]

    replies = [[ToolCall("echo"), ToolCall("fail"), ToolCall(text, text)], text, text]
    model = ScriptedModel(replies, name=text)
    steps = [ReActAgent([echo, fail], name=text), RAGAgent(search)]
    result = PatternChain(steps, name=text, model=model).run(text)
    asking = PatternResult(ok=False, stop_reason=text, pending=[{"question": text, "draft": text}])
    show(tab, result, asking)
    tab.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    seen = set(fields(tab))
    for key in ("task", "user", "result", "error", "reply", "answer", "query", "question", "draft"):
        assert (key, shown) in seen
    if "**" not in text:  # the answer at the top is Markdown
        assert tab.inner_text(".bp-answer") == shown
    assert tab.inner_text(".bp-name")[:12] == shown[:12]
    assert tags(tab) - {"strong", "code"} == {
        "style",
        "div",
        "span",
        "p",
        "pre",
        "details",
        "summary",
    }
    named = tab.eval_on_selector_all(".bp *", "all => all.flatMap(e => e.getAttributeNames())")
    assert set(named) == {"class", "style", "open"}
    assert tab.locator(".bp:not(.mathjax_ignore.tex2jax_ignore)").count() == 0


CONTRAST = """([selector, paper]) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const light = (...colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1) }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(c => (c / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...[...document.querySelectorAll(selector)].map(element => {
    const behind = [];
    for (let e = element; e; e = e.parentElement)
      behind.unshift(getComputedStyle(e).backgroundColor);
    const ink = getComputedStyle(element).color;
    const ratio = light(paper, ...behind, ink) / light(paper, ...behind);
    return Math.max(ratio, 1 / ratio);
  }));
}"""
TEXTS = "pre, .bp-name, .bp-gist, .bp-kind, .bp-badge, .bp-key, .bp-n, .bp-totals"


def mixed():
    reader = RAGAgent(lambda query: ["a"], model=ScriptedModel(["b"]))
    return Parallel([adder(), reader, broken, HITL()]).run("task")


@pytest.mark.parametrize(("ink", "paper"), [("#212121", "#fff"), ("#e0e0e0", "#111")])
def test_it_is_legible_in_the_host_s_theme_whatever_the_browser_prefers(tab, ink, paper):
    tab.emulate_media(color_scheme="dark" if paper == "#fff" else "light")
    host = f"<style>body {{ color: {ink}; background: {paper} }}</style>"
    show(tab, mixed(), adder().run("task"), host=host)
    assert tab.evaluate(CONTRAST, [TEXTS, paper]) >= 4.5


@pytest.mark.parametrize(("theme", "paper"), [("light", 255), ("dark", 21)])
def test_a_saved_file_is_the_same_view_in_the_theme_that_is_preferred(tab, tmp_path, theme, paper):
    result = mixed()
    path = result.save_html(tmp_path / "new folder" / "run.html")
    assert result._repr_html_() in path.read_bytes().decode()
    tab.emulate_media(color_scheme=theme)
    tab.goto(path.as_uri())
    background = tab.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    assert background.startswith(f"rgb({paper},")
    assert tab.evaluate(CONTRAST, [TEXTS, background]) >= 4.5
    assert tab.title() == "Parallel: suspended"


def test_saving_needs_a_path():
    with pytest.raises(WrongTypeError, match=r"run\.html"):
        PatternResult("x").save_html(None)


LOOKS = """all => all.map(element => {
  const style = getComputedStyle(element), box = element.getBoundingClientRect();
  return [style.color, style.backgroundColor, style.font, style.display, box.width, box.height];
})"""


def test_its_styles_stay_inside_it(tab):
    host = '<details class="bp-row"><summary>a</summary></details><pre class="bp-key">b</pre><svg>'
    host = f'<div id="host">{host}<text>c</text></svg></div>'
    show(tab, host=host)
    before = tab.eval_on_selector_all("#host *", LOOKS)
    show(tab, mixed(), adder(), host=host)
    assert tab.eval_on_selector_all("#host *", LOOKS) == before


def test_jupyter_s_own_styles_change_nothing_in_it(tab):
    import nbconvert
    import nbformat

    exported, _ = nbconvert.HTMLExporter().from_notebook_node(nbformat.v4.new_notebook())
    sheets = "".join(re.findall(r"<style.*?</style>", exported, re.S))
    assert ".jp-RenderedHTMLCommon pre" in sheets
    # The application's rule is heavier than the exporter's.
    sheets += "<style>.jp-ThemedContainer .jp-RenderedHTMLCommon pre { background: red }</style>"
    sheets += '<body class="jp-ThemedContainer">'
    frame = "<style>div.jp-RenderedHTMLCommon { color: #000; width: 900px; padding: 0 }</style>"
    things, looks = (mixed(), adder()), []
    for host in (frame, sheets + frame):
        show(tab, *things, host=host)
        looks.append(tab.eval_on_selector_all(".bp *", LOOKS))
    assert looks[0] == looks[1]


def test_the_view_is_not_loaded_until_it_is_asked_for():
    code = "import sys, brain.patterns; sys.exit('brain.display' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def looker(picture):
    def look():
        return picture

    return ReActAgent([look], model=ScriptedModel([ToolCall("look"), "Noise."]))


def test_each_picture_is_embedded_once_and_other_files_are_labels(tab):
    given, seen = Attachment(image(), name=HOSTILE[1]), Attachment(image(seed=1), name="seen.png")
    others = Attachment(PDF, name="bill.pdf"), Attachment("http://127.0.0.1:9/far.png")
    result = HITL(looker(seen)).run(["What?", given, *others])
    show(tab, result)
    assert result._repr_html_().count("data:image/webp") == 2
    assert "img" not in tags(tab)
    for place in (tab.locator(".bp-head"), tab.locator("details:has(> .bp-waiting)").last):
        assert place.locator(".bp-file .bp-caption").all_text_contents()[1:] == [
            "bill.pdf",
            "far.png",
        ]
        [picture] = place.locator(".bp-picture").all()
        assert "data:" in picture.evaluate("it => getComputedStyle(it).backgroundImage")
    assert tab.locator(".bp-file:has(.bp-picture)", has_text="seen.png").count() == 2


def test_a_picture_that_a_guard_withheld_is_not_in_sight(tab):
    inner = PatternChain([lambda task: Attachment(image()), Agent(model=ScriptedModel(["A"]))])
    show(tab, Guard(inner, after=lambda result: False).run("Draw"))
    assert tab.locator(".bp-picture").count()
    assert not tab.locator(".bp-picture:visible").count()


def test_many_pictures_keep_within_the_size_of_a_view():
    files = [Attachment(image(size=(288, 192), seed=n), name=f"p{n}") for n in range(70)]
    view = Agent(model=ScriptedModel(["Noise."])).run(["What?", *files])._repr_html_()
    assert len(view.encode()) < 2_000_000
    assert ">p69<" in view
