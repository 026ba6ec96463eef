"""A wrong set-up gets a message with the cause and the fix."""

import subprocess
import sys

import pytest

from brain.errors import ConfigError
from brain.patterns import (
    Agent,
    Budget,
    Debate,
    Loop,
    Parallel,
    PatternChain,
    PatternResult,
    PatternRouter,
    PlanExecute,
    RAGAgent,
    ReActAgent,
    Runner,
    tool,
)
from tests.parts import Ask, Do


class Wrong(Do):
    def run(self, task, **kwargs):
        return task


class Async(Do):
    async def run(self, task, **kwargs):
        return PatternResult(task)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: PatternChain([]), "at least one pattern"),
        (lambda: PatternChain(Agent()), "list of children"),
        (lambda: PatternChain([42]), "int 42 is not runnable. A child is a pattern"),
        (lambda: PatternChain([Agent]), r"is a class. Pass an object: Agent\(\)"),
        (lambda: PatternChain([lambda a, b: a]), "gets the task as its one argument"),
        (lambda: PatternChain([tool(lambda a, b: a)]), "tool of one argument"),
        (lambda: PatternChain(["writter"]), "'writter'.*react"),
        (lambda: PatternRouter({}, str), "at least one route"),
        (lambda: Parallel([str], min_ok=2), "only 1 branches"),
        (lambda: Debate([Agent()]), "Debate needs at least 2 debaters, got 1."),
        (lambda: Loop(str, max_iterations=0), "max_iterations must be at least 1, got 0"),
        (lambda: PlanExecute(executor=str, tools=[len]), "Give them to your own"),
        (lambda: ReActAgent(len), "tools must be a list"),
        (lambda: ReActAgent([lambda: 1, lambda: 2]), "Two tools are named"),
        (lambda: RAGAgent("docs/"), "add_files"),
        (lambda: Agent(model="opnai:gpt"), 'Unknown provider.*"openai:NAME"'),
        (lambda: Agent(model=3), "model= takes a name"),
        (lambda: Agent(output=Do), "no JSON form"),
        (lambda: Runner(str, budget=5), "must be a Budget"),
        (lambda: Agent().run([1]), "task for Agent must be text, got list"),
        (lambda: Agent().run(PatternResult()), r"Pass its \.answer"),
        (lambda: Runner(Wrong(None)).run("x"), r"Wrong.run\(\) must return a PatternResult"),
        (lambda: Async(None).run("x"), "arun"),
        (lambda: Parallel([len, str]).run("x"), "step len must return text"),
        (lambda: Do(lambda task: PatternResult(3)).run("x"), "value="),
    ],
)
def test_the_message_names_the_cause(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()


@pytest.mark.parametrize("pattern", [Agent(), ReActAgent(), Runner(Parallel([Ask()]))])
def test_with_no_model_the_error_gives_the_ways_to_set_one(pattern, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"model=.*BRAIN_MODEL.*\[local\]"):
        pattern.run("x")


def test_importing_the_patterns_loads_nothing_heavy():
    code = "import sys; from brain.patterns import Agent, ReActAgent, Runner; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = "requests tenacity structlog msgspec sqlite3 asyncio numpy tqdm click rich json_repair"
    assert loaded & set(heavy.split()) == set()


def test_a_runners_settings_given_to_run_are_not_ignored_in_silence(caplog):
    with pytest.raises(ConfigError, match=r"Runner\(pattern, budget="):
        Runner(Do(str)).run("x", budget=Budget(model_calls=0))
    Do(str).run("x", budget=100, model="T", store="corner shop")
    assert caplog.records == []
    settings = {"model": "openai:gpt", "store": "runs.db", "permit": lambda name, given: "deny"}
    for name, value in settings.items():
        with pytest.raises(ConfigError, match=rf"Runner\(pattern, {name}="):
            Do(str).run("x", **{name: value})


def test_a_wrong_set_up_shows_the_users_frames_and_few_of_ours():
    with pytest.raises(ConfigError) as caught:
        Runner(PatternChain([Parallel([Do(lambda task: Loop([]))])])).run("x")
    names = [entry.name for entry in caught.traceback]
    assert names[-2:] == ["run", "<lambda>"] and len(names) <= 6
