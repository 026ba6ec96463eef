import itertools
import json
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from brain.errors import ConfigError
from brain.evals import compare
from brain.patterns import Agent, Budget, Runner, Vote
from brain.testing import ScriptedModel
from tests.browser import FONTS, HOSTILE, UNFIT, UNFIT_AS_SHOWN, chromium, show, tab  # noqa: F401

CASES = [(str(number), "yes") for number in range(40)]


def solver(right, usd=None, words=1):
    """It gets the first `right` cases right."""
    model = ScriptedModel(lambda m: "yes " * words if int(m[-1].text) < right else "no", usd=usd)
    return Agent(model=model)


@pytest.fixture(scope="module")
def table():
    prices = {"plain": (20, 0.001), "good": (34, 0.004), "top": (35, 0.05), "waste": (30, 0.06)}
    return compare({name: solver(*how) for name, how in prices.items()}, CASES, "contains")


def test_best_is_the_cheapest_that_is_not_significantly_worse(table):
    assert (table.best, table.frontier) == ("good", ["plain", "good", "top"])
    assert (table.cost_unit, table.costs["top"]) == ("usd", pytest.approx(0.05))


def test_differences_are_paired_with_the_first(table):
    gap, (low, high) = table.differences["waste"]
    assert gap == 0.25
    assert 0 < low < gap < high  # though their own intervals overlap
    assert table.reports["waste"].interval[0] < table.reports["plain"].interval[1]
    assert table.differences["plain"] == (0, (0, 0))


@pytest.mark.parametrize("prices", [(5, None), (0, 0)])
def test_cost_is_tokens_where_a_price_is_unknown_or_all_are_free(prices):
    patterns = {"wordy": solver(40, prices[1], words=9), "brief": solver(40, prices[0])}
    table = compare(patterns, CASES, "contains")
    assert (table.cost_unit, table.costs) == ("tokens", {"wordy": 10, "brief": 2})
    assert (table.best, table.frontier) == ("brief", ["brief"])


def test_equal_patterns_get_runs_of_their_own_and_share_the_frontier(tmp_path):
    model = ScriptedModel(["yes"] * 4)
    for _ in range(2):
        patterns = {"a": Agent(), "b": Agent()}
        table = compare(patterns, CASES[:2], "exact", model=model, store=tmp_path / "runs.db")
    assert (table.best, table.frontier, len(model.calls)) == ("a", ["a", "b"], 4)


def test_runners_that_differ_by_budget_share_no_results(tmp_path):
    patterns = {str(n): Runner(solver(40), budget=Budget(model_calls=n)) for n in (1, 0)}
    compare({"1": patterns["1"]}, CASES[:2], "exact", store=tmp_path / "runs.db")
    table = compare({"0": patterns["0"]}, CASES[:2], "exact", store=tmp_path / "runs.db")
    assert table.reports["0"].mean == 0


def test_a_total_is_shared_evenly_and_the_table_says_what_it_left_undone():
    patterns = {"a": solver(40), "b": solver(40)}
    table = compare(patterns, CASES, "exact", total=Budget(model_calls=20), workers=1)
    assert [report.usage.model_calls for report in table.reports.values()] == [10, 10]
    assert "a: 30 budget, scored 0. The batch's total" in str(table)


@pytest.mark.parametrize("patterns", [{}, [Agent()], {1: Agent()}, {"a": 5}])
def test_what_is_no_dict_of_patterns_is_refused(patterns):
    with pytest.raises(ConfigError):
        compare(patterns, CASES, "exact")


def test_it_prints_as_a_table(table):
    lines = [" ".join(line.split()) for line in str(table).splitlines()]
    assert lines[2].startswith("good 0.85 0.71 to 0.93 +0.35 +0.18 to +0.50 $0.0040")
    assert lines[2].endswith("0 best")
    assert lines[-1].startswith("Best on 40 cases: good.")


def test_json_keeps_every_field_of_format_1():
    def fields(data):
        if isinstance(data, list):
            return [fields(item) for item in data]
        return {name: fields(item) for name, item in data.items()} if type(data) is dict else None

    sample = json.loads((Path(__file__).parent / "samples" / "comparison-1.json").read_text())
    sample["reports"]["a"]["unscored"] = 0  # new in format 3
    data = compare({"a": solver(1, 0.5)}, CASES[:1], "exact").to_dict()
    assert fields(json.loads(json.dumps(data, allow_nan=False))) == fields(sample)


@pytest.mark.parametrize(
    "scorer", ["exact", lambda *_: 0, lambda *_: -3, lambda a, e: 1e9 * len(a)]
)
@pytest.mark.parametrize("cases", [1, 3])
def test_any_scores_give_a_sound_plot(scorer, cases):
    table = compare({UNFIT + HOSTILE[1]: str, "b": solver(1)}, CASES[:cases], scorer)
    svg = ElementTree.fromstring(table.to_svg())
    heights = [float(dot.get("cy")) for dot in svg.findall(".//{*}g/{*}circle")]
    assert len(heights) >= 2
    assert all(0 <= height <= 380 for height in heights)


def test_the_page_plots_score_against_cost_and_lists_disagreements(table, tab, tmp_path):  # noqa: F811
    table.save_html(tmp_path / "page.html")
    tab.goto((tmp_path / "page.html").as_uri())
    dots = {
        group.locator("text").text_content(): group.locator("circle").last.bounding_box()
        for group in tab.locator("svg:visible g").all()
    }
    assert sorted(dots, key=lambda name: dots[name]["x"]) == ["plain", "good", "top", "waste"]
    assert sorted(dots, key=lambda name: dots[name]["y"]) == ["top", "good", "waste", "plain"]
    assert sorted(tab.locator(".cmp-task").all_inner_texts()) == [str(n) for n in range(20, 35)]


@pytest.mark.parametrize("font", FONTS)
def test_the_plot_s_words_stay_apart_and_on_the_picture(tab, font):  # noqa: F811
    names = ["W" * 30, "m" * 30, "ПРОВЕРКА ЖАЛОБЫ", "i" * 30]
    patterns = {name: solver(30 + n, 0.01 + n / 400) for n, name in enumerate(names)}
    tab.set_content(FONTS[font] + compare(patterns, CASES, "contains").to_svg())
    edges = "all => all.map(t => t.getBBox()).map(b => [b.x, b.y, b.x + b.width, b.y + b.height])"
    boxes = tab.eval_on_selector_all("text", edges)
    assert all(left >= 0 and right <= 860 for left, _, right, _ in boxes)
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_no_text_becomes_markup_and_no_style_leaves_the_view(tab):  # noqa: F811
    texts = [*HOSTILE, UNFIT]
    patterns = {text: str if number else lambda task: 1 / 0 for number, text in enumerate(texts)}
    host = "<table><tr><td id=host>x</table><details><summary id=fold>y</summary></details>"
    look = "[host, fold].map(e => getComputedStyle(e).padding + getComputedStyle(e).background)"
    show(tab, host=host)
    before = tab.evaluate(look)
    show(tab, compare(patterns, [(text, text) for text in texts], "exact"), host=host)
    assert tab.locator(".cmp-task").all_text_contents() == [
        *HOSTILE,
        UNFIT_AS_SHOWN.replace(r"\x85", " "),
    ]
    assert (tab.locator("script, img").count(), tab.evaluate(look)) == (0, before)


def test_a_pattern_that_never_answers_is_not_best_however_few_the_cases():
    table = compare({"good": solver(40, 0.01), "broken": lambda task: 1 / 0}, CASES[:3], "contains")
    assert table.best == "good"


def test_a_cache_makes_no_pattern_look_cheaper(tmp_path):
    def cached(pattern):
        return Runner(pattern, cache=tmp_path / "calls.db")

    patterns = {"one": cached(solver(40, 0.5)), "vote": cached(Vote(solver(40, 0.5)))}
    for paid in 2, 0, 0:
        options = {"store": tmp_path / "runs.db"} if not paid else {}
        table = compare(patterns, CASES[:2], "exact", workers=1, **options)
        assert (table.costs, table.best) == ({"one": 0.5, "vote": 1}, "one")
        assert sum(report.usage.usd for report in table.reports.values()) == paid
        assert "From a cache" in str(table)


def test_seconds_leave_out_the_wait_for_the_embedded_model(monkeypatch):
    def slow(worker, job):
        time.sleep(0.1)
        job.results.put({"choices": [{"delta": {"content": "yes"}, "finish_reason": "stop"}]})

    pytest.importorskip("xllamacpp")
    monkeypatch.setattr("brain.models._local_engine._Worker._start", slow)
    report = compare({"a": Agent(model="local")}, CASES[:8], "exact", workers=8).reports["a"]
    with_queue = sum(result.trace.seconds for result in report.results)
    assert report.mean == 1
    assert 0.8 <= sum(row["seconds"] for row in report.to_records()) < with_queue - 0.8
