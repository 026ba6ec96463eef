import asyncio
import dataclasses
import datetime
import enum
import functools
import pickle
import threading
import uuid
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from pydantic import Field

from brain.errors import ConfigError, ToolError
from brain.patterns import Index, Runner, ask_model, tool
from tests.parts import Do, echo_model


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclasses.dataclass
class Item:
    name: str
    size: Size = Size.SMALL


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=2)


@dataclasses.dataclass
class Node:
    children: list["Node"]


@tool
def order(
    items: list[Item],
    to: Address | None = None,
    count: Annotated[int, msgspec.Meta(ge=1), "How many"] = 1,
    note="",
):
    """Place an order.

    Args:
        items: What to buy,
            in any order.
        to (Address): Where to.

    Returns:
        Its parts.
    """
    return repr((items, to, count, note))


class Shop:
    def __init__(self):
        self.stock = 7

    @tool(approval=True)
    def take(self, count: int):
        return self.stock - count


def test_the_schema_comes_from_hints_limits_and_the_docstring():
    properties = order.schema["properties"]
    assert (order.name, order.description) == ("order", "Place an order.")
    assert order.schema["required"] == ["items"]
    assert properties["items"]["description"] == "What to buy, in any order."
    assert sorted(properties["items"]["items"]["properties"]["size"]["enum"]) == ["large", "small"]
    wanted = {"type": "integer", "minimum": 1, "description": "How many", "default": 1}
    assert properties["count"] == wanted
    assert properties["note"]["type"] == "string"
    assert "$ref" not in str(order.schema)


@pytest.mark.parametrize(
    "docstring",
    [
        "Go.\n\nParameters\n----------\ncity : str\n    Where to.\n\nReturns\n-------\nstr\n",
        "Go.\n\n:param str city: Where\n    to.\n:returns: Nothing.",
    ],
)
def test_other_docstring_styles_are_read(docstring):
    def go(city): ...

    go.__doc__ = docstring
    assert (tool(go).description, tool(go).schema["properties"]["city"]["description"]) == (
        "Go.",
        "Where to.",
    )


def test_arguments_are_coerced_to_their_types():
    given = {"items": '[{"name": "tea", "size": "large"}]', "to": {"city": "Bern"}, "note": 7}
    expected = ([Item("tea", Size.LARGE)], Address(city="Bern"), 2, "7")
    assert order.invoke({**given, "count": "2"}) == repr(expected)
    assert order.invoke({"items": [], "count": None}) == repr(([], None, 1, ""))


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (str, 5, "5"),
        (dict[str, object], {"a": [1]}, {"a": [1]}),
        (float, "2.5", 2.5),
        (bool, "false", False),
        (Path, "a/b", Path("a/b")),
        (datetime.date, "2026-01-02", datetime.date(2026, 1, 2)),
        (tuple[int, str], [1, "a"], (1, "a")),
        (Node, {"children": [{"children": []}]}, Node([Node([])])),
        (Annotated[int | None, pydantic.Field(le=5)], "5", 5),
    ],
)
def test_each_kind_of_hint_converts(hint, given, expected):
    def take(value: hint):
        return value == expected

    assert tool(take).invoke({"value": given}) == "true"


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        (int, 2.5),
        (int, None),
        (Literal["a"], "b"),
        (Address, {"city": ""}),
        (Annotated[int, pydantic.Field(le=5)], 6),
        (list[Annotated[str, msgspec.Meta(max_length=1)]], ["ab"]),
    ],
)
def test_a_bad_argument_stops_the_call(hint, given):
    def take(value: hint):
        raise AssertionError("it ran")

    with pytest.raises(ToolError, match="Bad arguments for take: value"):
        tool(take).invoke({"value": given})


def test_what_a_partial_fixed_is_not_the_models_to_set():
    def read(user: str, path: str, /, *, admin: bool = False):
        """Read a file."""
        return f"{user} {path} {admin}"

    made = tool(functools.partial(read, "ada", admin=False))
    assert (made.name, made.description, list(made.schema["properties"])) == (
        "read",
        "Read a file.",
        ["path"],
    )
    assert made.invoke({"path": "a"}) == "ada a False"
    with pytest.raises(ToolError, match="no parameter 'admin'"):
        made.invoke({"path": "a", "admin": True})


def test_a_method_is_bound_and_keeps_its_options():
    take = pickle.loads(pickle.dumps(Shop().take))
    assert (take(2), take.approval, take.schema["required"]) == (5, True, ["count"])
    assert pickle.loads(pickle.dumps(order)) is order


def test_a_json_schema_is_taken_as_it_is():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    made = tool(lambda **arguments: arguments, name="raw", schema=schema)
    assert (made.schema, made.invoke({"n": "1", "more": [2]})) == (schema, '{"n": 1, "more": [2]}')
    with pytest.raises(ToolError, match="'n' is missing"):
        made.invoke({})


def test_a_tool_that_timed_out_can_spend_nothing_more():
    go_on, ended, model = threading.Event(), threading.Event(), echo_model()

    @tool(timeout=0.05)
    def slow(task):
        try:
            go_on.wait(30)
            return ask_model(task).text
        finally:
            ended.set()

    assert "timed out after 0.05 seconds" in Runner(slow, model=model).run("x").error
    go_on.set()
    assert ended.wait(30) and model.calls == []


def test_a_direct_call_in_a_run_is_a_tool_call():
    @tool
    async def double(items: list[int]):
        return items * 2

    async def step(task):
        return str(await double([1]))

    result = Runner(step).run("x")
    assert (result.answer, result.usage.tool_calls) == ("[1, 1]", 1)
    assert asyncio.run(double([2])) == [2, 2]


def test_an_unusable_tool_is_refused_when_it_is_made():
    def query(connection: Do): ...

    def later(value: "Missing"): ...  # noqa: F821

    for make, message in [
        (lambda: tool(query), "'connection' of the tool 'query'"),
        (lambda: tool(later), "Missing"),
        (lambda: tool(len, name="a b"), "letters, digits"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make()


def test_null_is_none_where_the_type_allows_it_and_else_the_default():
    @tool
    def find(limit: int | None = 10, page: int = 1, note="none"):
        return repr((limit, page, note))

    assert find.invoke({"limit": None, "page": None, "note": None}) == "(None, 1, 'none')"


def test_a_default_may_be_a_pydantic_field():
    @tool
    def top(
        query: str = pydantic.Field(description="What to find."),
        n: int = pydantic.Field(5, gt=0),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
    ):
        return repr((query, n, tags))

    assert top.invoke({"query": "a"}) == "('a', 5, [])"
    assert top.schema["required"] == ["query"]
    assert top.schema["properties"]["query"]["description"] == "What to find."
    with pytest.raises(ToolError, match="n: Input should be greater than 0"):
        top.invoke({"query": "a", "n": 0})


def test_a_models_argument_that_the_library_refuses_is_a_tool_error():
    def search(top_k: int):
        return Index().search("cats", top_k)

    with pytest.raises(ToolError, match="top_k must be at least 1"):
        tool(search).invoke({"top_k": 0})
    with pytest.raises(ConfigError, match="must return text"):  # a set-up, further down
        Runner(lambda task: None).as_tool().invoke({"task": "x"})


def test_an_approver_and_a_permit_see_the_defaults_that_will_be_used(tmp_path):
    seen = []

    def remove(path: str, recursive: bool = True, ticket: str = Field(default_factory=new_id)):
        return ticket

    def permit(name, arguments):
        seen.append(arguments)
        return "ask" if arguments["recursive"] else "allow"

    runner = Runner(tool(remove), permit=permit, store=tmp_path / "runs.db")
    paused = runner.run("/data")
    shown = paused.waiting_for["arguments"]
    assert seen[0] == {"path": "/data", "recursive": True}
    assert shown == {**seen[0], "ticket": shown["ticket"]}
    assert runner.resume(paused, "approve").answer == shown["ticket"]


def new_id():
    return uuid.uuid4().hex
