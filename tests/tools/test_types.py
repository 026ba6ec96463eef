"""Types that use pydantic, unions of records, and what a tool leaves unsaid."""

import dataclasses
import json
import subprocess
import sys
from typing import Annotated, Generic, Literal, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, HttpUrl

from brain.errors import ConfigError, ToolError
from brain.patterns import HITL, Agent, PatternChain, PatternResult, ReActAgent, Runner, tool
from brain.testing import ScriptedModel, ToolCall
from brain.tools import toolbox

T = TypeVar("T")
Digit = Annotated[int, Field(le=9)]


def taking(hint, got):
    def take(given):
        got.append(given)
        return "done"

    take.__annotations__ = {"given": hint}
    return take


def as_parameter(hint, data):
    got = []
    tool(taking(hint, got)).invoke({"given": data})
    return got[0]


def as_output(hint, data):
    model = ScriptedModel([json.dumps(data)] * 3)
    return Agent(output=hint, model=model).run("Go").raise_for_error().value


def as_step(hint, data):
    got = []
    PatternChain([taking(hint, got)]).run(json.dumps(data)).raise_for_error()
    return got[0]


everywhere = pytest.mark.parametrize("read", [as_parameter, as_output, as_step])


def record(library, name, **fields):
    if library == "TypedDict":
        return TypedDict(name, fields)
    bases = {"msgspec": (msgspec.Struct,), "pydantic": (BaseModel,)}.get(library, ())
    cls = type(name, bases, {"__annotations__": fields, "__module__": __name__})
    return {"attrs": attrs.define, "dataclass": dataclasses.dataclass}.get(library, lambda c: c)(
        cls
    )


libraries = pytest.mark.parametrize(
    "library", ["attrs", "dataclass", "msgspec", "pydantic", "TypedDict"]
)


def only_colleagues(address):
    if not address.endswith("@acme.test"):
        raise ValueError("not a colleague")
    return address


@everywhere
@libraries
def test_pydantics_limits_and_validators_hold_inside_any_record(read, library):
    to = Annotated[str, AfterValidator(only_colleagues)]
    mail = record(library, "Mail", copies=Digit, to=list[to])
    hint = Annotated[list[mail], Field(max_length=1)]
    good = {"copies": 9, "to": ["a@acme.test"]}
    assert read(hint, [good]) == [mail(**good)]
    schema = tool(taking(hint, [])).schema["properties"]["given"]
    assert (schema["maxItems"], schema["items"]["properties"]["copies"]["maximum"]) == (1, 9)
    for bad, why in [
        ([good | {"copies": 5000}], "less than or equal to 9"),
        ([good | {"to": ["a@else.test"]}], "not a colleague"),
        ([good, good], "at most 1"),
    ]:
        with pytest.raises(Exception, match=why):
            read(hint, bad)


def test_a_validator_on_a_parameter_keeps_the_tool_from_running():
    sent = []
    send = tool(taking(Annotated[str, "Who gets it.", AfterValidator(only_colleagues)], sent))
    with pytest.raises(ToolError, match="not a colleague"):
        send.invoke({"given": "a@else.test"})
    assert not sent
    assert send.schema["properties"]["given"]["description"] == "Who gets it."


@pytest.mark.filterwarnings("error")
def test_the_limits_of_both_libraries_hold_together():
    code = Annotated[str, Field(pattern="^(?!x)", default_factory=str)]
    box = record("dataclass", "Box", size=Annotated[int, msgspec.Meta(le=3)], code=code)
    hint = Annotated[box, Field(description="A box.")]
    assert as_parameter(hint, {"size": 3, "code": "a"}) == box(3, "a")
    for bad, why in [({"size": 4, "code": "a"}, "<= 3"), ({"size": 3, "code": "x"}, "match")]:
        with pytest.raises(ToolError, match=why):
            as_parameter(hint, bad)


@everywhere
@libraries
def test_a_union_gives_the_record_that_fits_best(read, library):
    card = record(library, "Card", number=str)
    transfer = record(library, "Transfer", number=str, bank=str)
    order = record(library, "Order", pay=card | transfer | None)
    both = {"number": "1", "bank": "B"}
    assert read(card | transfer, {"number": "1"}) == card(number="1")
    assert read(card | transfer, both) == transfer(**both)
    assert read(order, {"pay": both}) == order(pay=transfer(**both))
    with pytest.raises(Exception, match="number"):
        read(card | transfer, {"cash": 1, "tip": 2})


@dataclasses.dataclass
class Number:
    kind: Literal["number"]
    size: int = Field(1, le=9)


@dataclasses.dataclass
class Sum:
    kind: Literal["sum"]
    terms: "list[Number | Sum]" = dataclasses.field(default_factory=list)


@attrs.define
class Page(Generic[T]):
    items: list[T]


class Link(TypedDict):
    url: HttpUrl
    rank: NotRequired[Digit]


@everywhere
def test_recursive_discriminated_and_generic_records(read):
    data = {"kind": "sum", "terms": [{"kind": "number"}, {"kind": "sum"}]}
    for hint in (Sum, Annotated[Number | Sum, Field(discriminator="kind")]):
        assert read(hint, data) == Sum("sum", [Number("number", 1), Sum("sum")])
    url = "https://acme.test/"
    assert read(Page[Link], {"items": [{"url": url}]}) == Page([{"url": HttpUrl(url)}])
    assert read(HttpUrl, url) == HttpUrl(url)
    with pytest.raises(Exception, match="valid URL"):
        read(HttpUrl, "nowhere")


class Account(BaseModel, extra="forbid"):
    full_name: str = Field(alias="fullName")
    tags: set[str] = Field(set("fedcba"), serialization_alias="labels")
    password: str = Field("", exclude=True)

    @pydantic.computed_field
    def initial(self) -> str:
        return self.full_name[0]


@dataclasses.dataclass
class Login:
    account: Account
    pin: Annotated[str, Field(exclude=True)]


def test_a_result_hides_excluded_fields_and_has_computed_ones():
    found = tool(lambda: [Login(Account(fullName="Ada", password="secret"), "1234")], name="find")
    account = {"full_name": "Ada", "tags": list("abcdef"), "initial": "A"}
    assert json.loads(found.invoke({})) == [{"account": account}]


def test_an_approver_sees_every_field():
    call = ToolCall("take", {"given": {"fullName": "Ada", "password": "secret"}})
    agent = ReActAgent([tool(taking(Account, []), approval=True)], model=ScriptedModel([call]))
    shown = agent.run("Go").waiting_for["arguments"]["given"]
    assert shown == {"full_name": "Ada", "tags": list("abcdef"), "password": "secret"}


class Cat(msgspec.Struct, tag=True, rename="camel"):
    pet_name: str


class Dog(Cat):
    pass


@pytest.mark.parametrize(
    ("hint", "value"), [(Account, Account(fullName="Ada")), (Cat | Dog, Dog("Rex"))]
)
def test_the_json_of_a_value_reads_back(hint, value):
    text = PatternChain([str]).run(value).answer
    assert as_step(hint, json.loads(text)) == value


def test_a_url_reaches_its_step_after_a_resume(tmp_path):
    got = []
    agent = Agent(output=HttpUrl, model=ScriptedModel(["https://acme.test/"]))
    runner = Runner(PatternChain([HITL(agent), taking(HttpUrl, got)]), store=tmp_path / "runs.db")
    runner.resume(runner.run("Go").run_id, "approve").raise_for_error()
    assert got == [HttpUrl("https://acme.test/")]


def test_a_record_with_a_url_reaches_its_step_after_a_resume(tmp_path):
    class Page(BaseModel):
        url: HttpUrl

    got, model = [], ScriptedModel(['{"url": "https://acme.test/"}'])
    tree = PatternChain([HITL(Agent(output=Page, model=model)), taking(Page, got)])
    runner = Runner(tree, store=tmp_path / "runs.db")
    runner.resume(runner.run("Go").run_id, "approve").raise_for_error()
    assert got[0].url.host == "acme.test"


def test_a_step_may_hint_the_value_of_its_result():
    def count(text: str) -> PatternResult[int]:
        return PatternResult[int]("three", value=3)

    assert PatternChain([count]).run("abc").value == 3


def test_a_parameter_with_no_hint_has_the_type_of_its_default():
    @tool
    def purge(what, limit=10, confirmed=False, share=0.5, ids=(), note=None, top=Field(3, le=9)):  # noqa: B008
        return repr([what, limit, confirmed, share, ids, note, top])

    given = {"what": 1, "limit": "5", "confirmed": "false", "share": 1, "ids": [1], "note": 2}
    assert purge.invoke(given | {"top": "4"}) == "['1', 5, False, 1.0, (1,), '2', 4]"
    assert purge.schema["properties"]["confirmed"] == {"type": "boolean", "default": False}


def test_tools_with_names_outside_ascii_stay_apart():
    def 天气():
        return "rain"

    def 时间():
        return "noon"

    assert list(toolbox([天气])) == ["tool"]
    box = toolbox([天气, 时间, Agent(name="诗人")])
    assert list(box) == list(toolbox([Agent(name="诗人"), tool(时间), 天气]))[::-1]
    first, second, _ = box.values()
    assert (first.invoke({}), second.invoke({}), first.description) == ("rain", "noon", "天气")
    with pytest.raises(ConfigError, match="Two tools"):
        toolbox([Agent(name="诗人"), Agent(name="诗人")])


def test_unions_need_no_pydantic():
    program = """
import dataclasses, sys
from brain.patterns import tool
A, B = (dataclasses.make_dataclass(name, [(name, int)]) for name in "AB")
def echo(given: A | B): return given
print(tool(echo).invoke({"given": {"B": 1}}), "pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b'{"B": 1} False'
