"""A reply's reasoning, confidence, sources and model, on their way through a run."""

import math

import pytest

from brain.errors import OutputError, ServerError
from brain.models import Recorded, Reply, Usage
from brain.patterns import (
    Agent,
    PatternResult,
    RAGAgent,
    ReActAgent,
    Runner,
    ask_human,
    ask_model,
)
from brain.testing import ScriptedModel, ToolCall

URL = "https://example.com/oslo"
PAGE = {"id": URL, "text": "Oslo", "source": URL, "score": None, "metadata": {"url": URL}}
FULL = Reply(
    "Oslo",
    usage=Usage(input_tokens=9, usd=0.25, cache_write_tokens=7, web_searches=2),
    reasoning="Think of fjords.",
    logprobs=[("Os", math.log(0.5)), ("lo", -3.0)],
    sources=[PAGE],
    model="big-2",
)


def weather(city: str) -> str:
    return "sleet"


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("Oslo", [("\n", 0.1), ("Os", 0.8), ("lo", 0.2)], 0.8),
        ("No", [("<think>", 0.1), ("No", 0.2), ("</think>", 0.1), ("No", 0.7)], 0.7),
        ('{"a": "no"}', [('{"', 0.01), ("a", 0.01), ('": "', 0.1), ("no", 0.6), ('"}', 0.1)], 0.6),
        ("[true, 12]", [("[", 0.01), ("true", 0.9), (",", 0.1), (" 1", 0.4), ("2]", 0.1)], 0.4),
        ("{}", [("{}", 0.1)], None),
        ("", [("<call>", 0.9)], None),
    ],
)
def test_confidence_is_that_of_the_first_token_of_each_value(text, tokens, expected):
    reply = Reply(text, logprobs=[(token, math.log(chance)) for token, chance in tokens])
    assert reply.confidence == pytest.approx(expected)


@pytest.mark.parametrize("make", [Agent, ReActAgent, lambda **kw: RAGAgent(lambda q: ["a"], **kw)])
def test_an_agent_gives_confidence_and_sources_only_where_there_are_any(make):
    result = make(model=ScriptedModel([FULL])).run("Capital?")
    assert (result.answer, result.metadata["confidence"]) == ("Oslo", 0.5)
    assert result.metadata["sources"][-1] == PAGE
    assert "confidence" not in make(model=ScriptedModel(["Oslo"])).run("Capital?").metadata


def test_a_tool_loop_keeps_the_sources_of_every_turn_once():
    turn = Reply("", [ToolCall("weather", {"city": "Oslo"})], sources=[PAGE])
    result = ReActAgent([weather], model=ScriptedModel([turn, turn, "Sleet"])).run("Weather?")
    assert result.metadata == {"sources": [PAGE]}


def test_reasoning_is_in_the_events_the_trace_and_the_view():
    events = list(Agent(name="a", model=ScriptedModel([FULL])).stream("Capital?"))
    assert [(e.path, e.data) for e in events if e.kind == "reasoning"] == [(("a",), FULL.reasoning)]
    result = PatternResult.from_dict(events[-1].result.to_dict())
    assert result.trace.children[0].reasoning == FULL.reasoning
    assert FULL.reasoning in result._repr_html_() and result.usage.web_searches == 2


def test_reasoning_that_was_streamed_is_not_sent_again():
    class Thinker:
        def complete(self, request):
            request.on_reasoning("Hm")
            request.on_reasoning("m.")
            return Reply("Yes", reasoning="Hmm.")

    events = Agent(model=Thinker()).stream("Well?")
    assert [e.data for e in events if e.kind in ("reasoning", "token")] == ["Hm", "m.", "Yes"]


def test_a_resume_gives_the_same_reply(tmp_path):
    replies = []

    def step(task):
        replies.append(ask_model(task))
        try:
            ask_model(task)
        except OutputError as error:
            replies.append(error.reply)
        return str(ask_human("Go on?"))

    def runner(script):
        return Runner(step, model=ScriptedModel(script), store=tmp_path / "runs.db")

    result = runner([]).resume(
        runner([FULL, OutputError("Bad", FULL)]).run("Capital?").run_id, "yes"
    )
    assert replies == [FULL] * 4 and replies[2].model == "big-2"
    assert (result.usage.cache_write_tokens, result.usage.web_searches) == (7, 2)


@pytest.mark.parametrize(
    "setting", [("reasoning", "low"), ("logprobs", True), ("web_search", True)]
)
def test_a_recording_keeps_the_whole_reply_for_the_same_settings(tmp_path, setting):
    ask_model("Capital?", model=Recorded(ScriptedModel([FULL]), tmp_path / "r.json"))
    other = ScriptedModel(["Asked again"])
    assert ask_model("Capital?", model=Recorded(other, tmp_path / "r.json")) == FULL
    setattr(other, *setting)
    assert ask_model("Capital?", model=Recorded(other, tmp_path / "r.json")).text == "Asked again"


def test_a_list_of_models_names_the_one_that_answered():
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from brain.display import OpenTelemetry

    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(spans))
    models = [ScriptedModel([ServerError("Down")], name="a"), ScriptedModel(["Hi"], name="b")]
    runner = Runner(lambda t: ask_model(t).model, model=models, on_event=OpenTelemetry(provider))
    assert runner.run("Hello").answer == "b"
    span = spans.get_finished_spans()[0]
    assert (span.name, span.attributes["gen_ai.request.model"]) == ("chat b", "b")


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("written", ['{"name": "weather", "arguments": {"town": 1}}', "<function="])
def test_an_agent_recovers_from_a_call_that_the_provider_refused(written, copies):
    refused = OutputError("missing properties: 'city'", Reply(written))
    model = ScriptedModel([refused, ToolCall("weather", {"city": "Oslo"}), "Sleet"])
    models = [model, ScriptedModel([refused])][:copies]
    result = ReActAgent([weather], model=models).run("Weather?")
    *_, said, told = model.calls[1].messages
    assert result.answer == "Sleet" and "city" in told.text
    assert said.tool_calls or said.text == written
