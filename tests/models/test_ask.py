import pytest

from brain.errors import ConfigError, OutputError
from brain.models import Reply, Usage
from brain.patterns import Agent, PatternChain, Runner, ask_model
from brain.testing import ScriptedModel
from tests.parts import Ask, Do, echo_model


class Named:
    """A user's own model: one method."""

    def __init__(self, name):
        self.name = name

    def complete(self, request):
        return Reply(f"{request.messages[-1].text} {self.name}", usage=Usage(input_tokens=2))


def test_the_nearest_model_serves():
    inner = PatternChain([Agent(), Agent(model=Named("own"))], model=Named("inner"))
    result = Runner(PatternChain([Ask(), inner, Agent()]), model=Named("outer")).run(">")
    assert result.answer == "> outer inner own outer"
    assert (result.usage.model_calls, result.usage.input_tokens) == (4, 8)


def test_the_environment_names_the_model_where_no_pattern_does(monkeypatch):
    monkeypatch.setenv("BRAIN_MODEL", "no-such-provider")
    assert Agent(model=Named("own")).run(">").ok
    with pytest.raises(ConfigError, match="no-such-provider"):
        Agent().run(">")


def test_one_unknown_price_makes_the_total_unknown():
    priced = Agent(model=echo_model(usd=0.5))
    assert PatternChain([priced, priced]).run("x").usage.usd == 1
    assert PatternChain([priced, Agent(model=echo_model())]).run("x").usage.usd is None


def test_the_trace_has_the_exact_messages_of_each_call():
    def chat(task):
        messages = [{"role": "system", "content": "Be kind."}]
        for text in "ab":
            messages.append({"role": "user", "content": text})
            messages.append(ask_model(messages).message)
        return ask_model("anew").text

    spans = Runner(Do(chat), model=echo_model()).run("x").trace.children[0].children
    assert [[message.text for message in span.messages] for span in spans] == [
        ["Be kind.", "a"],
        ["Be kind.", "a", "<a>", "b"],
        ["anew"],
    ]


def test_a_reply_that_does_not_fit_raises_unless_lenient():
    model = ScriptedModel(["many", "many"])
    with pytest.raises(OutputError) as caught:
        ask_model("How many?", model=model, output=int)
    assert caught.value.reply.text == "many"
    assert ask_model("How many?", model=model, output=int, lenient=True).value is None


def test_a_script_that_runs_out_says_so():
    assert "ran out of replies: it has 0" in Agent(model=ScriptedModel([])).run("x").error
