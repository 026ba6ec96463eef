import itertools
import json
import subprocess
import sys

import attrs
import pytest

from brain.errors import ConfigError, ContextOverflowError
from brain.memory import Conversation
from brain.patterns import (
    Agent,
    Message,
    ReActAgent,
    Reply,
    Runner,
    Supervisor,
    Usage,
    ask_human,
    current_run,
    tool,
)
from brain.testing import ScriptedModel, ToolCall


class Windowed:
    """Fetches `turns` pages, searches for the code, and answers. It enforces its window."""

    def __init__(self, turns, window=32_000, *, tells=True, bytes_a_token=3.0, then=None):
        self.turns, self.window, self.bytes_a_token = turns, window, bytes_a_token
        self.context_window, self.then = window if tells else None, then
        self.requests, self.sizes, self.summaries, self.refused = [], [], 0, 0

    def complete(self, request):
        parts = [m.text + repr(m.tool_calls or "") for m in request.messages]
        size = int(len("".join([*parts, repr(request.tools)]).encode()) / self.bytes_a_token)
        if size + 200 > self.window:
            self.refused += 1
            raise ContextOverflowError("too long")
        self.sizes.append(size)
        return attrs.evolve(self.reply(request), usage=Usage(input_tokens=size))

    def reply(self, request):
        if not request.tools:
            self.summaries += 1
            return Reply("Notes: pages were fetched.")
        self.requests.append(request)
        *_, last = (None, *(c for m in request.messages for c in m.tool_calls))
        if last and last.name != "fetch":
            return Reply(request.messages[-1].text)
        page = last.arguments["page"] + 1 if last else 1
        if page <= self.turns:
            return Reply("", [ToolCall("fetch", {"page": page}, "call_0")])
        return Reply("", [self.then or ToolCall("read_result", {"find": "the code is"}, "call_0")])


def fetcher(size=20_000, filler="lorem ipsum "):
    def fetch(page: int) -> str:
        half = (filler * size)[: size // 2]
        return f"page {page} {half}{' The code is 7431. ' * (page == 3)}{half}"

    return fetch


def work(model, fetch=None, **settings):
    agent = ReActAgent(
        [fetch or fetcher()], instructions="Be exact.", max_steps=2000, model=model, **settings
    )
    return agent.run("Find the code.")


def assert_whole(model):
    for request in model.requests:
        system, task, *rest = request.messages
        assert system.text.startswith("Be exact.")
        assert task.text == "Find the code."
        for before, after in itertools.pairwise([task, *rest, task]):
            assert bool(before.tool_calls) == (after.role == "tool")


def test_300_turns_of_large_results_stay_in_the_window_and_can_be_read_back():
    result = work(model := Windowed(300))
    assert "3: fetch" in result.answer
    assert "The code is 7431" in result.answer
    assert model.refused == 0
    assert 0 < model.summaries < 10
    assert_whole(model)
    assert any("notes have replaced" in m.text for m in model.requests[-1].messages)


def test_most_requests_only_add_to_the_one_before():
    work(model := Windowed(300), fetcher(2000))
    pairs = list(itertools.pairwise(each.messages for each in model.requests))
    assert 0 < sum(after[: len(before)] != before for before, after in pairs) < len(pairs) / 15


@pytest.mark.parametrize(("filler", "bytes_a_token"), [("1234 ", 1.2), ("語", 3)])
def test_text_that_is_dense_in_tokens_fits(filler, bytes_a_token):
    model = Windowed(40, bytes_a_token=bytes_a_token)
    assert "7431" in work(model, fetcher(4000, filler)).answer
    assert model.refused == 0


def test_context_tokens_holds_where_the_window_is_larger():
    assert "7431" in work(model := Windowed(30), fetcher(1500), context_tokens=3000).answer
    assert max(model.sizes) < 3000 * 0.8


def test_an_unknown_window_is_learned_from_a_refusal():
    model = Windowed(100, tells=False)
    assert "7431" in work(model).answer
    assert model.refused == 1
    assert "left out" in model.requests[-1].messages[0].text
    assert_whole(model)


def test_a_result_larger_than_the_window_is_read_in_pages():
    text, pages = "".join(f"{n:05} " for n in range(5000)), []

    def reply(messages):
        if messages[-1].role == "user":
            return ToolCall("get")
        if "Set aside" in messages[-1].text:
            return ToolCall("read_result", {"number": 1})
        page, _, more = messages[-1].text.partition("\n[There is more at start=")
        pages.append(page)
        return ToolCall("read_result", {"number": 1, "start": int(more[:-2])}) if more else "Done"

    model = ScriptedModel(lambda m: "Notes" if "Write notes" in m[-1].text else reply(m))
    ReActAgent({"get": lambda: text}, model=model, context_tokens=4000, max_steps=30).run("x")
    assert "".join(pages) == text
    assert max(sum(m.estimated_tokens() for m in sent) for sent in model.calls) <= 3000


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, '3: fetch({"page": 3})'),
        ({"number": 99}, "from 1 to 8"),
        ({"number": 1, "start": -1}, "start must be"),
        ({"find": "(["}, "Nothing has"),
    ],
)
def test_the_reader_lists_and_explains(arguments, said):
    assert said in work(Windowed(8, then=ToolCall("read_result", arguments))).answer


def test_the_reader_comes_only_when_needed_and_leaves_a_users_tool_its_name():
    model = Windowed(8, then=ToolCall("read_result_", {"find": "code is"}))
    tools = {"fetch": fetcher(), "read_result": lambda: "mine"}
    assert "7431" in ReActAgent(tools, model=model, max_steps=20).run("x").answer
    assert [len(model.requests[n].tools) for n in (0, -1)] == [2, 3]


def test_a_task_with_no_room_beside_it_is_refused_unsent():
    model = ScriptedModel([])
    result = ReActAgent([fetcher()], model=model, context_tokens=500).run("word " * 500)
    assert "context_tokens=500 leaves no room" in result.error
    assert not model.calls


def test_old_turns_from_memory_give_way_and_the_model_is_told():
    memory = Conversation(max_tokens=100_000)
    for n in range(30):
        memory.add_turn([Message("user", f"q{n} " * 100), Message("assistant", f"a{n}")])
    model = ScriptedModel(["ok"])
    assert ReActAgent(memory=memory, model=model, context_tokens=2000).run("x").ok
    assert "left out" in model.calls[0][0].text
    assert model.calls[0][-2].text == "a29"
    assert sum(m.estimated_tokens() for m in model.calls[0]) < 1500


def test_a_users_policy_replaces_the_default():
    model = Windowed(20)
    assert "7431" in work(model, context_policy=lambda transcript: transcript.turns[-1:]).answer
    assert not any("Set aside" in m.text for each in model.requests for m in each.messages)


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        (lambda t: None, "list of turns"),
        (lambda t: t.turns, "room for only"),
        (lambda t: [t.turns[-1][:1]], "parted a call"),
    ],
)
def test_a_policy_that_gives_something_unusable_is_named(policy, said):
    with pytest.raises(ConfigError, match=said):
        work(Windowed(20), context_policy=policy)


@pytest.mark.parametrize("summary", [Reply(""), Reply("Notes: pages 1 and", cut_off=True)])
def test_after_a_summary_that_is_missing_or_cut_off_the_model_is_told_of_the_gaps(summary):
    class Terse(Windowed):
        def reply(self, request):
            return super().reply(request) if request.tools else summary

    result = work(model := Terse(100, 4000), fetcher(1000))
    assert "7431" in result.answer
    assert any("notes have gaps" in message.text for message in model.requests[-1].messages)


def test_a_summary_that_fails_fails_the_run_with_its_error():
    class Failing(Windowed):
        def reply(self, request):
            if not request.tools:
                raise RuntimeError("no notes today")
            return super().reply(request)

    result = work(Failing(100, 4000), fetcher(1000))
    assert result.stop_reason == "error"
    assert "no notes today" in result.error


def pausing(model, store, at=60):
    get = fetcher(1500)

    @tool(idempotent=True)
    def fetch(page: int) -> str:
        if page == at:
            ask_human("Go on?")
        return get(page)

    return Runner(ReActAgent([fetch], max_steps=200), model=model, store=store)


def sent(model):
    return [[(m.role, m.text) for m in each.messages] for each in model.requests]


def test_another_process_repeats_no_summary_and_sends_the_same_messages(tmp_path):
    path = str(tmp_path / "runs.db")
    pausing(whole := Windowed(90, 4000), None, at=0).run("x")
    assert pausing(first := Windowed(90, 4000), path).run("x", run_id="r").pending
    code = (
        "import json, sys; from tests.patterns.test_long_agent import *; m = Windowed(90, 4000);"
        "pausing(m, sys.argv[1]).resume('r', 'yes'); print(json.dumps([m.summaries, sent(m)]))"
    )
    summaries, rest = json.loads(subprocess.check_output([sys.executable, "-c", code, path]))
    assert first.summaries > 0
    assert first.summaries + summaries == whole.summaries
    assert rest == json.loads(json.dumps(sent(whole)[60:]))


@pytest.mark.parametrize(("before", "after"), [(4000, 10**6), (10**6, 4000)])
def test_a_resume_with_another_window_repeats_no_call(tmp_path, before, after):
    pausing(Windowed(70, before), tmp_path / "runs.db").run("x", run_id="r")
    result = pausing(model := Windowed(70, after), tmp_path / "runs.db").resume("r", "yes")
    assert "7431" in result.answer
    assert (len(model.requests), model.refused, result.usage.tool_calls) == (12, 0, 71)


@pytest.mark.parametrize("make", [Agent, ReActAgent, lambda **s: Supervisor({"w": str.upper}, **s)])
def test_instructions_are_asked_for_before_each_model_call(make):
    count, model = itertools.count(), ScriptedModel(["many", "[1]"])
    agent = make(instructions=lambda: f"{current_run().context} {next(count)}.", output=list[int])
    assert Runner(agent, model=model).run("x", context="Ann").value == [1]
    assert [each[0].text[:6] for each in model.calls] == ["Ann 0.", "Ann 1."]
    with pytest.raises(ConfigError, match="no arguments"):
        make(instructions=lambda task: task)
    with pytest.raises(ConfigError, match="instructions function"):
        make(instructions=lambda: None, model=model).run("x")


def test_calls_can_run_in_order():
    done = []

    def step(name: str, seconds: float) -> None:
        current_run().sleep(seconds)
        done.append(name)

    calls = [ToolCall("step", {"name": n, "seconds": s}) for n, s in [("write", 0.05), ("test", 0)]]
    ReActAgent([step], parallel_tools=False, model=ScriptedModel([calls, "ok"])).run("x")
    assert done == ["write", "test"]


@pytest.mark.parametrize(
    ("names", "max_repeats", "ended", "turns"),
    [
        ("a" * 9, None, "done", 10),
        ("a" * 9, 5, "stuck", 5),
        ("ab" * 5, 3, "stuck", 6),
        ("c" + "aab" * 4, 3, "stuck", 10),
        ("ababcababc", 3, "done", 11),
    ],
)
def test_repeats_and_cycles(names, max_repeats, ended, turns):
    model = ScriptedModel([*map(ToolCall, names), "ok"])
    tools = {name: lambda: "same" for name in "abc"}
    result = ReActAgent(tools, max_steps=20, max_repeats=max_repeats, model=model).run("x")
    assert (result.stop_reason, result.iterations) == (ended, turns)


@pytest.mark.parametrize(
    "setting",
    [{"max_repeats": 1}, {"context_tokens": 0}, {"parallel_tools": "no"}, {"context_policy": 3}],
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        Supervisor({"w": str.upper}, **setting)


def test_a_supervisor_has_tools_memory_and_a_context():
    model, memory = Windowed(12, then=ToolCall("shout", {"task": "hi"})), Conversation()
    team = Supervisor({"shout": str.upper}, tools=[fetcher()], memory=memory, max_steps=20)
    result = Runner(team, model=model).run("x")
    assert (result.answer, memory.messages[-1].text, model.refused) == ("HI", "HI", 0)
    assert len(result.metadata["supervisor_steps"]) == 1
    with pytest.raises(ConfigError, match="both named 'fetch'"):
        Supervisor({"fetch": str.upper}, tools=[fetcher()])


def test_a_cycle_on_record_does_not_end_a_resume(tmp_path):
    def runner(replies, **settings):
        tools = {"a": lambda: "same", "b": lambda: "same", "c": tool(lambda: "", approval=True)}
        agent = ReActAgent(tools, max_steps=20, **settings)
        return Runner(agent, model=ScriptedModel(replies), store=tmp_path / "runs.db")

    runner(map(ToolCall, "ababababc"), max_repeats=None).run("x", run_id="r")
    assert runner(["ok"]).resume("r", "approve").answer == "ok"
