import functools
import subprocess
import sys

import pytest

from brain import patterns as p
from brain.errors import PatternError
from brain.patterns import HITL, Agent, PatternResult, Reply, Runner, ask_model, current_run
from brain.testing import ScriptedModel
from tests.catalogue import AGENTS, COMBINATORS, Obliging, every_pattern

WORD_BY_WORD = {"Agent", "Chat", "Debate", "Map", "Parallel", "PatternChain", "PatternRouter"}
WORD_BY_WORD |= {"PlanExecute", "RAGAgent", "Runner"}


class Streaming(Obliging):
    def complete(self, request):
        reply = super().complete(request)
        for letter in reply.text if request.on_token else "":
            request.on_token(letter)
        return reply


@pytest.mark.parametrize("name", [*AGENTS, *COMBINATORS])
def test_the_pieces_are_the_answer(name):
    runner = Runner(every_pattern(name), model=Streaming())
    pieces = list(runner.stream_text("x"))
    assert "".join(pieces) == runner.run("x").answer
    assert (len(pieces) > 1) == (name in WORD_BY_WORD)


def secret():
    return Agent(model=ScriptedModel(["a secret word"]))


@pytest.mark.parametrize("pattern", [p.Guard(secret(), after=lambda r: False), HITL(secret())])
def test_nothing_is_shown_that_may_be_withheld(pattern):
    pieces = []
    with pytest.raises(PatternError) as caught:
        pieces.extend(pattern.stream_text("x"))
    assert (pieces, caught.value.result.ok) == ([], False)


def test_nor_what_a_subclass_a_step_or_a_hook_may_change():
    class Discreet(Agent):
        def run(self, task, **kwargs):
            return PatternResult(super().run(task).answer[:1])

    hooked = Runner(
        secret(), around_model=lambda request, proceed: Reply(proceed(request).text[:1])
    )
    chain = p.PatternChain([secret(), lambda text: text[:1]])
    for pattern in (Discreet(model=secret().model), hooked, chain):
        assert list(pattern.stream_text("x")) == ["a"]


def test_a_users_pattern_can_say_that_its_answer_follows():
    class Poet(p.BasePattern):
        def run(self, task, **kwargs):
            theme = ask_model(task).text
            current_run().answer_follows()
            return PatternResult(ask_model(theme).text)

    model = ScriptedModel(["red roses", "Roses are red"])
    assert list(Poet(model=model).stream_text("x")) == ["Roses", " are", " red"]


@pytest.mark.parametrize("reply", [" a b ", "a b \n"])
def test_spaces_that_a_pattern_strips_are_not_shown(reply):
    model = ScriptedModel(lambda messages: reply)
    assert "".join(Agent(model=model).stream_text("x")) == reply
    assert "".join(p.RAGAgent(lambda query: ["a"], model=model).stream_text("x")) == "a b"


def test_a_resume_can_be_streamed(store):
    runner = Runner(p.PatternChain([HITL(), secret()]), store=store)
    *events, last = runner.stream_resume(runner.run("x").run_id, "approve")
    assert "".join(event.data for event in events if event.kind == "token") == last.result.answer
    assert last.result.answer == "a secret word"


def test_answer_follows_works_inside_a_helper():
    class Helped(p.BasePattern):
        def run(self, task, **kwargs):
            return self.answer(task)

        def answer(self, task):
            current_run().answer_follows()
            return PatternResult(ask_model(task).text)

    runner = Runner(Helped(), model=Streaming())
    assert list(runner.stream_text("x")) == ["<", "x", ">"]


def redacted(run):
    def redacting(self, task, **kwargs):
        return PatternResult(run(self, task, **kwargs).answer.replace("x", "*"))

    return redacting


class Asks:
    def run(self, task, **kwargs):
        current_run().answer_follows()
        return PatternResult(ask_model(task).text)


class UnderDecorator(p.BasePattern):
    run = redacted(Asks.run)


class UnderNamedDecorator(p.BasePattern):
    run = functools.wraps(Asks.run)(redacted(Asks.run))


class OverMixin(Asks, p.BasePattern):
    def run(self, task, **kwargs):
        return PatternResult(super().run(task).answer.replace("x", "*"))


class OverBuiltIn(Agent):
    run = redacted(Agent.run)


@pytest.mark.parametrize("cls", [UnderDecorator, UnderNamedDecorator, OverMixin, OverBuiltIn])
def test_nothing_is_streamed_that_a_wrapper_around_run_takes_out(cls):
    assert list(Runner(cls(), model=Streaming()).stream_text("x")) == ["<*>"]


def test_nor_where_run_is_wrapped_after_the_class_has_streamed():
    class Later(Asks, p.BasePattern):
        pass

    runner = Runner(Later(), model=Streaming())
    assert len(list(runner.stream_text("x"))) > 1
    Later.run = redacted(Asks.run)
    assert list(runner.stream_text("x")) == ["<*>"]


def test_nor_where_a_built_ins_run_was_taken_before_any_such_pattern_was_made():
    program = """
from brain.patterns import Agent, PatternResult
from brain.testing import ScriptedModel
agents_run = Agent.run
class Hiding(Agent):
    def run(self, task):
        return PatternResult(agents_run(self, task).answer.replace("1234", "****"))
print(*Hiding(model=ScriptedModel(["It is 1234"])).stream_text("The pin?"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "It is ****", done.stderr


def test_a_mixins_run_is_streamed_where_it_is_the_only_one():
    class Mixed(Asks, p.BasePattern):
        pass

    assert list(Runner(Mixed(), model=Streaming()).stream_text("x")) == ["<", "x", ">"]


@pytest.mark.parametrize("make", [Agent, functools.partial(p.RAGAgent, lambda query: ["Sky"])])
def test_a_call_that_writes_the_instructions_is_not_streamed_as_the_answer(make):
    def instructions():
        return ask_model("Which tone?", model=ScriptedModel(["Be brief"])).text

    agent = make(instructions=instructions, model=ScriptedModel(["It is blue"]))
    assert list(agent.stream_text("Which colour?")) == ["It", " is", " blue"]
