"""Claude, on a stub that keeps Anthropic's rules."""

import dataclasses
import json

import attrs
import pytest

from brain.errors import ConfigError, ModelError, ServerError
from brain.memory import Conversation
from brain.models import Anthropic, Message, Reply, Request, ToolCall, ToolSpec
from brain.patterns import Agent, ReActAgent, Runner
from brain.testing import ScriptedModel
from brain.tools import Tool
from tests.catalogue import AGENTS, COMBINATORS, every_pattern, look_up
from tests.models.claude_stub import Claude
from tests.stub_server import Raw, Say

HELLO = Request([Message("user", "Hello")])
CURRENT, OLDER = "claude-sonnet-5-5", "claude-haiku-4-5"
BUDGETED = {"thinking": ("disabled", "enabled"), "most": 64_000}
LOOK = Say(calls=[("look_up", {"task": "rice"})])


@pytest.fixture
def claude(serve, monkeypatch):
    """Gives a model, its stub, and the requests that were sent."""

    def start(stub=None, name=CURRENT, **settings):
        stub = stub or Claude()
        server = serve(stub)
        for variable, value in server.environment().items():
            monkeypatch.setenv(variable, value)
        return Anthropic(name, **settings), stub, server.requests

    return start


def in_turn(*answers):
    left = list(answers)
    return lambda seen: left.pop(0) if len(left) > 1 else left[0]


def thoughts_in(seen):
    return json.dumps(seen.body["messages"]).count('"signature"')


@pytest.mark.parametrize(("name", "rules"), [(CURRENT, {}), (OLDER, BUDGETED)])
def test_no_pattern_breaks_a_rule(claude, name, rules):
    model, stub, sent = claude(Claude(**rules), name, reasoning="low", web_search=True)
    for pattern in *AGENTS, *COMBINATORS:
        built = every_pattern(pattern, ReActAgent([look_up]))
        built.model = model
        assert not isinstance(Runner(built).run("Rice?").exception, ModelError), pattern
    assert stub.refusals == []
    assert any(map(thoughts_in, sent))


def test_thinking_goes_back_while_the_history_is_unchanged(claude):
    model, stub, sent = claude(Claude(in_turn(LOOK, LOOK, "Done")))
    assert ReActAgent([look_up], model=model, max_steps=3).run("Rice?").answer == "Done"
    assert (list(map(thoughts_in, sent)), stub.refusals) == ([0, 1, 2], [])


@dataclasses.dataclass
class Dish:
    name: str


CHANGES = {
    "trimmed turns": {"memory": {"max_tokens": 600}},
    "overflow": {"stub": {"window": 1200}},
    "max_steps": {"agent": lambda n: {"max_steps": 2}},
    "new instructions": {"agent": lambda n: {"instructions": f"It is day {n}."}},
    "new tools": {"agent": lambda n: {"tools": [look_up, str.upper][: 1 + n % 2]}},
    "repair": {"agent": lambda n: {"output": Dish}, "says": ["No JSON"]},
}


@pytest.mark.parametrize("name", [CURRENT, "not-out-yet"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_stored_conversation_goes_on_after_its_history_changes(claude, tmp_path, change, name):
    says = [LOOK, *change.get("says", ()), '{"name": "rice"}'] * 5
    model, stub, sent = claude(Claude(in_turn(*says), **change.get("stub", {})), name)
    for n in range(5):
        memory = Conversation(id="a", store=tmp_path / "talk.db", **change.get("memory", {}))
        settings = {"tools": [look_up], **change.get("agent", lambda n: {})(n)}
        result = ReActAgent(model=model, memory=memory, **settings).run(f"{n}? " + "rice " * 150)
        assert result.ok, result.error
    assert sum("signature" in words for words in stub.refusals) <= (name != CURRENT)
    assert thoughts_in(sent[-1])


def test_thinking_that_another_account_signed_is_left_out_from_then_on(claude):
    model, stub, sent = claude()
    agent = Agent(model=model, memory=Conversation())
    agent.run("One")
    stub.account = "second"
    assert [agent.run(task).ok for task in ("Two", "Three")] == [True, True]
    assert list(map(thoughts_in, sent)) == [0, 1, 0, 1]


def test_a_budgeted_model_takes_over_a_loop_that_began_without_thinking(claude):
    model, stub, _ = claude(Claude(**BUDGETED), OLDER, reasoning="high")
    first = ScriptedModel([Reply("", [ToolCall("look_up", {"task": "a"})]), ServerError("Down")])
    assert ReActAgent([look_up], model=[first, model]).run("Rice?").ok
    assert stub.refusals == []


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("name", "rules", "reasoning", "thinking"),
    [
        (CURRENT, {}, "high", "adaptive"),
        (CURRENT, {"thinking": ("adaptive", "between_tools")}, "none", "between_tools"),
        ("claude-opus-5-5", {}, "none", "adaptive"),
        ("claude-haiku-5-5", {"thinking": ("adaptive", "disabled")}, "none", "disabled"),
        (OLDER, BUDGETED, "medium", "enabled"),
    ],
)
def test_a_model_is_asked_in_its_own_way_known_or_learned_once(
    claude, known, name, rules, reasoning, thinking
):
    settings = {"reasoning": reasoning, "temperature": None if known else 0.5}
    model, stub, sent = claude(Claude(**rules), name if known else "claude-new", **settings)
    pieces = []
    reply = model.complete(attrs.evolve(HELLO, on_token=len, on_reasoning=pieces.append))
    assert reply.reasoning == "".join(pieces) == "Hm." * (thinking in ("adaptive", "enabled"))
    refusals = len(stub.refusals)
    model.complete(HELLO)
    assert len(stub.refusals) == (0 if known else refusals)
    assert (sent[-1].body["thinking"]["type"], sent[-1].body["max_tokens"]) == (thinking, stub.most)


@pytest.mark.parametrize("settings", [{"max_tokens": 200_000}, {"extra": {"temperature": 1}}])
def test_what_the_user_insists_on_is_not_adapted(claude, settings):
    model, _, sent = claude(**settings)
    with pytest.raises(ModelError, match="400"):
        model.complete(HELLO)
    assert len(sent) == 1


def test_the_default_max_tokens_makes_room_for_a_long_prompt(serve):
    words = "input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000"
    server = serve([Raw({"error": {"message": words}}, 400), "Hi"])
    assert Anthropic("claude-sonnet-4-0", base_url=server.url).complete(HELLO).text == "Hi"
    assert server.requests[-1].body["max_tokens"] == 10_000


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"logprobs": True}, "logprobs=True"),
        ({"reasoning": "max"}, "reasoning must be"),
        ({"reasoning": "low", "max_tokens": 500}, "raise max_tokens"),
    ],
)
def test_what_cannot_work_is_refused_when_built(settings, words):
    with pytest.raises(ConfigError, match=words):
        Anthropic(OLDER, **settings)


@pytest.mark.parametrize(
    ("kind", "count", "enforced"),
    [(str | None, 16, True), (str | None, 17, False), (str, 24, True), (str, 25, False)],
)
def test_a_schema_beyond_the_limits_goes_in_the_prompt(claude, kind, count, enforced):
    form = dataclasses.make_dataclass("Form", [(f"f{n}", kind, "") for n in range(count)])
    model, stub, sent = claude(Claude(lambda seen: '{"form": {"f1": "a"}}'))
    outer = dataclasses.make_dataclass("Outer", [("form", form)])
    assert Agent(model=model, output=outer).run("Fill it.").value.form.f1 == "a"
    assert (stub.refusals, "output_config" in sent[0].body) == ([], enforced)
    assert ("f15" in str(sent[0].body.get("system"))) is not enforced


@pytest.mark.parametrize(
    ("union", "required"), [("anyOf", ["by"]), ("oneOf", ["by"]), ("allOf", ["by", "id", "name"])]
)
def test_a_union_at_the_top_of_a_tool_becomes_one_object(claude, union, required):
    def by(key):
        return {"properties": {"by": {"const": key}, key: {}}, "required": ["by", key]}

    schema = {union: [by("id"), {"$ref": "#/$defs/Name"}], "$defs": {"Name": by("name")}}
    model, _, sent = claude()
    model.complete(attrs.evolve(HELLO, tools=[ToolSpec("find", "Finds.", schema)]))
    flat = sent[0].body["tools"][0]["input_schema"]
    assert (list(flat["properties"]), flat["required"]) == (["by", "id", "name"], required)
    assert flat["properties"]["by"] == {"anyOf": [{"const": "id"}, {"const": "name"}]}


@pytest.mark.parametrize(("name", "rules"), [(CURRENT, {}), (OLDER, BUDGETED)])
def test_caching_makes_a_long_tool_loop_cost_at_most_a_quarter(claude, name, rules):
    def read(page: int) -> str:
        return "word " * 400

    def cost(**settings):
        pages = [Say(calls=[("read", {"page": n})]) for n in range(29)]
        model, _, _ = claude(Claude(in_turn(*pages, "Done"), **rules), name, **settings)
        usage = ReActAgent([read], model=model, max_steps=40).run("Read it all.").usage
        assert usage.model_calls == 30
        return usage.usd

    assert cost() <= cost(prompt_cache=False) / 4


def test_instructions_are_cached_and_a_task_that_is_sent_once_is_not(claude):
    model, _, _ = claude()
    assert Agent(model=model).run("rice " * 2000).usage.cache_write_tokens == 0
    agent = Agent("Be brief. " * 400, model=model)
    first, second = (agent.run(task * 2000).usage for task in ("rice ", "oats "))
    assert 1000 < first.cache_write_tokens == second.cached_tokens < 1100
    assert second.cache_write_tokens == 0


def test_recorded_searches_give_their_pages_and_go_back_whole(shared_data, serve):
    cases = shared_data("wire_features.jsonl")
    for case in (
        c for c in cases if c["api"] == "messages" and c["expect_more"].get("web_searches")
    ):
        server = serve([Raw(case["body"], 200, case["content_type"]), "Yes"])
        model = Anthropic(OLDER, base_url=server.url, web_search=True)
        reply = model.complete(HELLO)
        assert [page["source"] for page in reply.sources] == case["expect_more"]["citations"]
        assert reply.usage.web_searches == 1
        model.complete(Request([*HELLO.messages, reply.message, Message("user", "Sure?")]))
        assert "encrypted_index" in json.dumps(server.requests[-1].body)


def test_a_long_agent_sends_no_stale_thinking(claude):
    turns = iter(range(12))

    def script(seen):
        return "Done" if next(turns, None) is None else LOOK

    model, stub, sent = claude(Claude(script, window=6000))
    model.context_window = 6000
    tools = {"look_up": Tool(lambda **_: "rice " * 500, schema={"type": "object"}, name="look_up")}
    result = ReActAgent(tools, model=model, max_steps=20, max_repeats=None).run("Rice?")
    assert result.answer == "Done"
    assert "Set aside" in json.dumps(sent[-1].body)
    assert (thoughts_in(sent[2]), stub.refusals) == (2, [])
