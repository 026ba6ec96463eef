"""A step or a callback gets text, unless its hint asks for a value."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NewType

import attrs
import msgspec
import pydantic
import pytest

from brain import patterns as p
from brain.errors import ConfigError
from brain.patterns import HITL, Agent, Map, PatternChain, PatternResult, Runner
from brain.testing import ScriptedModel
from tests.catalogue import COMBINATORS, Obliging
from tests.parts import Do
from tests.stores.raw import needs_signals, start


@dataclasses.dataclass
class Line:
    item: str
    count: int


@attrs.frozen
class Invoice:
    number: int
    lines: list[Line]


class Priced(pydantic.BaseModel):
    francs: float


class Report(msgspec.Struct):
    francs: float


INVOICE = Invoice(7, [Line("tea", 2), Line("jam", 3)])
JSON = '{"number": 7, "lines": [{"item": "tea", "count": 2}, {"item": "jam", "count": 3}]}'


def validate(invoice: Invoice) -> Invoice:
    assert type(invoice.lines[0]) is Line
    return invoice


def lines(invoice: Invoice) -> list[Line]:
    return invoice.lines


def price(line: Line) -> Priced:
    return Priced(francs=1.5 * line.count)


def total(priced: list[Priced]) -> Report:
    return Report(sum(each.francs for each in priced))


def flow(price=price):
    extract = Agent("Extract.", output=Invoice, model=ScriptedModel([JSON]))
    return PatternChain([extract, validate, Map(price, lines, total, max_workers=1)])


def test_values_flow_through_a_pipeline():
    result = flow().run("An invoice")
    assert (result.value, result.answer) == (Report(7.5), '{"francs": 7.5}')
    assert type(result.answer) is str


def killed_at_the_jam(store):
    def price_or_die(line: Line) -> Priced:
        return price(line) if line.item == "tea" else os.kill(os.getpid(), signal.SIGKILL)

    Runner(flow(("price", price_or_die)), store=store).run("An invoice", run_id="r")


@needs_signals
def test_and_keep_their_types_across_a_kill(store):
    start(killed_at_the_jam, store).join()
    seen = []

    def noted(line: Line) -> Priced:
        return seen.append(line) or price(line)

    assert Runner(flow(("price", noted)), store=store).resume("r").value == Report(7.5)
    assert seen == [Line("jam", 3)]


class Opaque:
    """No JSON can stand for it, so it arrives only if the value itself is passed on."""

    def __repr__(self):
        return "an opaque value"


def make(task) -> Opaque:
    return Opaque()


def take(value: Opaque) -> str:
    return type(value).__name__


PASS_THE_TASK_ON = "Fallback Guard HITL PatternRouter Retry Runner Vote Workflow".split()  # noqa: SIM905


@pytest.mark.parametrize("name", [*PASS_THE_TASK_ON, "a user's"])
def test_a_value_goes_into_and_comes_out_of_a_combinator(name):
    wrap = COMBINATORS.get(name, lambda child: Do(child.run))
    assert PatternChain([make, wrap(PatternChain([take]))]).run("x").answer == "Opaque"
    if name != "Workflow":  # whose value is its state
        assert PatternChain([wrap(PatternChain([make])), take]).run("x").answer == "Opaque"


@pytest.mark.parametrize("name", ["Critique", "Debate", "Loop", "ReflexionAgent", "Swarm"])
def test_the_winning_value_comes_out(name):
    pattern = COMBINATORS[name](PatternChain([make]))
    pattern = p.replace(pattern, {"judge": None}) if name == "Debate" else pattern
    assert Runner(PatternChain([pattern, take]), model=Obliging()).run("x").answer == "Opaque"


def test_callbacks_get_the_value():
    seen = []

    def see(value: Opaque, *more) -> str:
        return seen.append(type(value)) or "only"

    def check(value: Opaque):
        seen.append(type(value))

    patterns = [
        p.Loop(make, see),
        p.Vote(make, n=1, key=see),
        p.Debate([make, make], key=see),
        PatternChain([make, p.PatternRouter({"only": str}, see)]),
        PatternChain([make, p.Guard(str, before=check)]),
    ]
    assert all(pattern.run("x").ok for pattern in patterns) and seen == [Opaque] * 6


def test_workflow_nodes_get_values():
    graph = p.Workflow().add_node("extract", Agent(output=Invoice, model=ScriptedModel([JSON])))

    @graph.node
    def first(extract: Invoice, input: Line) -> Line:
        return Line(input.item, extract.lines[0].count)

    graph.add_node("priced", PatternChain([price]), input="first").add_edge("first", "priced")
    assert graph.run(Line("rum", 0)).answer == '{"francs": 3.0}'


def test_parallel_gives_and_combines_its_childrens_values():
    assert p.Parallel([price, price]).run(Line("tea", 2)).value == [Priced(francs=3)] * 2
    assert p.Parallel([price, price], total).run(Line("tea", 2)).value == Report(6)
    assert PatternChain([Map(price, lines), total]).run(INVOICE).value == Report(7.5)
    assert PatternChain([Map(price, lines), total]).run(Invoice(1, [])).value == Report(0)
    assert p.Parallel([str, str]).run("x").value is None


@pytest.mark.parametrize(
    "value", [INVOICE, Line("é", 1), Priced(francs=1), Report(1), INVOICE.lines]
)
def test_a_value_can_be_a_task_whose_json_an_agent_sees(value, tmp_path):
    model = ScriptedModel(["Fine."])
    Agent(model=model).run(value)
    assert msgspec.json.decode(model.calls[0][0].text) == msgspec.to_builtins(value, enc_hook=dict)
    runner = Runner(HITL(), store=tmp_path / "runs.db")
    assert runner.resume(runner.run(value).run_id, "approve").value == value


def test_text_is_parsed_as_the_hint():
    def double(number: int) -> int:
        return 2 * number

    assert PatternChain([validate]).run(f"Here it is:\n```json\n{JSON}\n```").value == INVOICE
    assert PatternChain([double, str.strip, double]).run(" 21 ").value == 84
    assert Map(str, str.splitlines, total).run('{"francs": 1}\n{"francs": 2}').value == Report(3)


def test_a_persons_edit_is_parsed_too():
    chain = PatternChain([validate, HITL(), lines])
    edit = {"decision": "edit", "text": JSON.replace("tea", "rum")}
    assert chain.resume(chain.run(INVOICE), edit).value[0] == Line("rum", 2)
    review = HITL(validate)
    assert review.resume(review.run(INVOICE), edit).value.lines[0] == Line("rum", 2)


@pytest.mark.parametrize(
    ("steps", "task", "why"),
    [
        ([validate], "Hello", "validate takes Invoice, but got the text 'Hello'"),
        ([validate], '{"number": 7}', "missing required field `lines`"),
        ([validate, price], INVOICE, r"Step 1 \(price\) raised: price takes Line, but got a"),
        ([take], "x", "take takes Opaque.*cannot be read from text"),
        ([p.PatternRouter({"a": str}, price)], "x", "price takes Line"),
    ],
)
def test_what_does_not_fit_fails_that_step(steps, task, why):
    with pytest.raises(Exception, match=why):
        PatternChain(steps).run(task).raise_for_error()
    assert not PatternChain(steps).run(task).ok


@pytest.mark.parametrize(
    "hint",
    [str, "str", Any, object, str | None, Annotated[str, "a"], NewType("A", str), Sequence[str]],
)
def test_these_hints_mean_text(hint):
    def step(text):
        return type(text).__name__

    step.__annotations__ = {"text": hint, "return": str}
    assert PatternChain([validate, step]).run(INVOICE).answer == "str"


@pytest.mark.parametrize("hint", [list, list[str], Sequence[str], Any, tuple[str, ...]])
def test_these_mean_the_answers_to_reduce(hint):
    def reduce(answers):
        return "".join(answers)

    reduce.__annotations__ = {"answers": hint}
    assert Map(price, lines, reduce).run(INVOICE).answer == '{"francs": 3.0}{"francs": 4.5}'


def test_any_kind_of_callable_may_have_hints():
    class Pricer:
        def __call__(self, line: Line) -> Priced:
            return price(line)

        def scaled(self, factor: int, line: Line) -> Priced:
            return price(line)

    async def later(line: Line) -> Priced:
        return price(line)

    for step in (Pricer(), partial(Pricer().scaled, 1), later):
        assert PatternChain([step]).run(Line("tea", 2)).value == Priced(francs=3)


def test_a_hint_that_cannot_be_found_takes_the_value_if_there_is_one():
    class Local:
        pass

    def first(task: Missing) -> Local:  # noqa: F821
        return Local() if task == "x" else None

    def second(value: Local) -> str:
        return type(value).__name__

    assert PatternChain([first, second]).run("x").answer == "Local"


def test_a_step_that_changes_its_value_changes_no_other():
    def empty(invoice: Invoice) -> Literal["emptied"]:
        invoice.lines.clear()
        return "emptied"

    result = PatternChain([validate, p.Parallel([empty, lines], max_workers=1)]).run(INVOICE)
    assert result.value == ["emptied", INVOICE.lines] and len(INVOICE.lines) == 2


def test_a_step_with_no_return_hint_must_still_give_text():
    with pytest.raises(ConfigError, match="give the function a return hint"):
        PatternChain([len]).run("x")
    assert PatternChain([lambda task: PatternResult("a", value=1)]).run("x").value == 1


def test_a_step_that_asks_for_a_whole_result_is_told_what_it_can_get():
    def cite(result: PatternResult) -> str:
        return result.answer

    assert "is given an answer or a value" in PatternChain([str.strip, cite]).run("x").error


def test_a_class_whose_default_needs_the_object_is_refused_as_an_output():
    @attrs.define
    class Total:
        net: int
        gross: int = attrs.Factory(lambda self: self.net, takes_self=True)

    with pytest.raises(ConfigError, match="has no JSON form"):
        Agent(output=Total)


def test_a_step_can_change_an_extra_field_of_its_argument():
    class Open(pydantic.BaseModel, extra="allow"):
        pass

    def make(task) -> object:
        return PatternResult("{}", value=Open(tags=["a"]))

    def add(given):
        given.tags.append("b")
        return str(given.model_dump())

    add.__annotations__["given"] = Open
    assert PatternChain([make, add]).run("x").answer == "{'tags': ['a', 'b']}"


def test_a_set_in_a_field_that_is_declared_a_list_is_written_in_order():
    class Tagged(pydantic.BaseModel):
        tags: list[str] = set("edcba")

    answer = Agent(output=Tagged, model=ScriptedModel(["{}"])).run("x").answer
    assert answer == '{"tags": ["a", "b", "c", "d", "e"]}'


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({1: "a", "1": "b"}, '{"1": "a", "1 (str)": "b"}'),
        ({"None": "a", None: "b"}, '{"None": "a", "None (NoneType)": "b"}'),
        ({"1": "a", "1 (int)": "b", 1: "c"}, '{"1": "a", "1 (int)": "b", "1 (int) 2": "c"}'),
    ],
)
def test_keys_that_read_alike_all_reach_the_answer(value, text):
    def step(task) -> dict:
        return value

    assert PatternChain([step]).run("x").answer == text
