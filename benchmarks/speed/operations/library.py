"""What users call from Python: views, stores and measurements."""

from pathlib import Path

from brain.evals import compare, diff, evaluate, load_cases, run_batch, tune
from brain.patterns import Chat, Index, PatternResult, Runner, replace

from ..durable import distinct_texts
from .cases import agent, case, labelled, stored, tree, waiting


def on_each(table, unit, small, large, make):
    """A case for each `{name: f(thing)}`, where `make(size)` gives the thing."""
    for name, use in table.items():

        def work(size, use=use):
            thing = make(size)
            yield lambda: use(thing)

        case(name, unit, small, large)(work)


on_each(
    {
        "a result in a notebook": lambda result: "Yes" in result._repr_html_(),
        "`save_html`": lambda result: result.save_html("run.html").exists(),
        "`explain`": lambda result: "Yes" in result.explain(),
        "`to_dict` and back": lambda result: PatternResult.from_dict(result.to_dict()).ok,
        "`to_records`": lambda result: result.to_records()[0]["ok"],
        "`diff`": lambda result: bool(str(diff(result, result))),
    },
    *("calls", 4, 2000, lambda calls: tree(calls).run("Go")),
)
on_each(
    {
        "a pattern in a notebook": lambda pattern: "Parallel" in pattern._repr_html_(),
        "`to_mermaid`": lambda pattern: "Agent" in pattern.to_mermaid(),
        "`str(pattern)`": lambda pattern: "Agent" in str(pattern),
        "`replace`": lambda pattern: replace(pattern, {"name": "other"}).name == "other",
    },
    *("agents", 4, 400, tree),
)
on_each(
    {
        "`store.load`": lambda runner: runner.store.load("0").ok,
        "`follow`": lambda runner: [*runner.follow("0")][-1].result.ok,
        "`fork`": lambda runner: runner.fork("0", runner.store.load("0").trace.children[0]).ok,
    },
    *("calls", 4, 1000, lambda calls: stored(1, tree(calls))),
)
on_each(
    {
        "`store.runs`": lambda runner: runner.store.runs()[0].status == "done",
        "`store.to_frame`": lambda runner: len(runner.store.to_frame()) > 0,
        "`load_cases(store)`": lambda runner: len(load_cases(runner.store)) > 0,
    },
    *("runs", 10, 1000, stored),
)
on_each(
    {"`runner.check`": lambda runner: runner.check() == []},
    *("waiting runs", 10, 1000, waiting),
)
on_each(
    {
        "`evaluate`": lambda cases: evaluate(agent(), cases, "exact", progress=False).mean == 1,
        "`compare`": lambda cases: bool(
            compare({"a": agent(), "b": agent(0.001)}, cases, "f1", progress=False).best
        ),
        "`tune`": lambda cases: bool(
            tune(agent(), cases, "exact", models=[agent(0.001).model], progress=False).name
        ),
    },
    *("cases", 20, 2000, labelled),
)
on_each(
    {
        "a report in a notebook": lambda found: "100" in found._repr_html_(),
        "a report as xlsx": lambda found: found.save("a.xlsx") or Path("a.xlsx").exists(),
    },
    *("cases", 20, 2000, lambda n: evaluate(agent(), labelled(n), "exact", progress=False)),
)
on_each(
    {
        "a batch in a notebook": lambda results: "Yes" in results._repr_html_(),
        "a batch's `to_frame`": lambda results: len(results.to_frame()) == len(results),
    },
    *("rows", 20, 2000, lambda n: run_batch(agent(), distinct_texts(n), progress=False)),
)


@case("`Index.search`", "texts", 10, 5000)
def search(count):
    texts, index = distinct_texts(count), Index()
    for number, text in enumerate(texts):
        index.add(text, id=str(number))
    yield lambda: index.search(texts[0][:80])[0].id == "0"


@case("a turn of a stored `Chat`", "earlier turns", 2, 500)
def turn(turns):
    runner = Runner(Chat(agent()), store="runs.db")
    for number in range(turns):
        runner.run(f"Turn {number}", conversation="a")
    yield lambda: runner.run("And now?", conversation="a").ok
