import itertools
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from brain.errors import ConfigError, ContextOverflowError, ReplayError
from brain.evals import compare
from brain.models import OpenAIChat, Recorded
from brain.patterns import (
    Agent,
    Budget,
    Parallel,
    PatternChain,
    RAGAgent,
    ReActAgent,
    Runner,
    Vote,
    ask_model,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, Do

SAMPLES = sorted((Path(__file__).parent / "samples").glob("recording-*.json"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kept" / "replies.json"


def counting():
    numbers = itertools.count()
    return ScriptedModel(lambda messages: f"sample {next(numbers)}", usd=0.5)


def test_a_second_run_calls_nothing_and_gives_the_same(path):
    def run(replies):
        model = Recorded(ScriptedModel(replies, usd=0.5), path)
        return ReActAgent([Calls().step], model=model).run("two\nlines \ud800")

    first = run([ToolCall("step", {"task": "a"}), "é\ndone"])
    again = run([])
    assert (again, again.usage) == (first, first.usage)


def test_repeated_samples_stay_distinct_and_in_order(path):
    def three(model):
        agent = Agent(model=model)
        return [agent.run("A joke").answer for _ in range(3)]

    assert three(Recorded(counting(), path)) == ["sample 0", "sample 1", "sample 2"]
    replay = Recorded(counting(), path, mode="replay")
    assert three(replay) == ["sample 0", "sample 1", "sample 2"]
    with pytest.raises(ReplayError, match="more often than the 3"):
        three(replay)


def test_each_branch_gets_its_own_sample_whatever_the_thread_order(path):
    def run(seed, branches=6):
        delays = random.Random(seed).sample(range(branches), branches)
        late = [Do(lambda t, d=d: time.sleep(d / 100) or ask_model(t).text) for d in delays]
        return Runner(Parallel(late), model=Recorded(model, path)).run("x").answer

    model = counting()
    first, saved = run(0), path.read_bytes()
    assert (run(1), run(2), path.read_bytes(), len(model.calls)) == (first, first, saved, 6)
    assert run(3, branches=8) == run(4, branches=8) and len(model.calls) == 8


def test_moving_a_call_within_the_run_still_replays(path):
    Agent(model=Recorded(counting(), path)).run("x")
    moved = PatternChain([str.lower, Agent()], model=Recorded(counting(), path, mode="replay"))
    assert moved.run("X").answer == "sample 0"


def test_a_changed_prompt_fails_with_a_diff_against_the_nearest(path):
    for instructions in ("You sing.", "You are a lawyer.\nBe brief.\nCite cases."):
        Agent(instructions, model=Recorded(counting(), path)).run("Help")
    model = counting()
    changed = Agent("You are a lawyer.\nBe thorough.\nCite cases.")
    with pytest.raises(ReplayError) as caught:
        Parallel([changed, str], min_ok=1, model=Recorded(model, path, mode="replay")).run("Help")
    changes = [line.split() for line in str(caught.value).splitlines() if line[:2] in ("- ", "+ ")]
    assert changes == [["-", '"Be', 'brief.",'], ["+", '"Be', 'thorough.",']]
    assert model.calls == []


def test_a_replay_needs_no_key_and_the_file_has_none(path, stubbed_providers, monkeypatch):
    secret = OpenAIChat("m", base_url=os.environ["OPENAI_BASE_URL"], api_key="sk-very-secret")
    for model in ("anthropic:claude-x", secret):
        answer = Agent(model=Recorded(model, path)).run("Hi").raise_for_error().answer
    assert "very-secret" not in path.read_text()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert Agent(model=Recorded("anthropic:claude-x", path, "replay")).run("Hi").ok
    copy = pickle.loads(pickle.dumps(Recorded(secret, path, "replay")))
    assert Agent(model=copy).run("Hi").answer == answer


def test_an_overflow_is_replayed_and_an_outage_is_not_recorded(path):
    def run(replies):
        rag = RAGAgent(lambda query: ["a", "b"], model=Recorded(ScriptedModel(replies), path))
        return rag.run("Which?")

    assert not run([ContextOverflowError("too long"), OSError("down")]).ok
    assert run(["a [1]"]).answer == run([]).answer == "a [1]"


def test_record_mode_starts_anew_for_its_model_alone(path):
    Agent(model=Recorded(ScriptedModel(["kept"], name="other"), path)).run("x")
    Agent(model=Recorded(ScriptedModel(["stale"]), path)).run("old")
    Agent(model=Recorded(ScriptedModel(["fresh"]), path, mode="record")).run("new")
    calls = json.loads(path.read_text())["calls"]
    assert sorted(call["replies"][0]["text"] for call in calls) == ["fresh", "kept"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "not a recording"),
        ('{"calls": []}', "not a recording"),
        ('{"format": "brain-patterns recording", "version": 1, "calls": [{}]}', "damaged"),
        ('{"format": "brain-patterns recording", "version": 2}', "Upgrade"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, content, message):
    (path := tmp_path / "other.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        Recorded(counting(), path, mode="record")
    assert path.read_text() == content


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_released_recording_replays(sample, tmp_path):
    model = Recorded(ScriptedModel([]), shutil.copy(sample, tmp_path), mode="replay")
    asked = ask_model("Weather in\nZürich?", model=model, tools={"weather": lambda city: ""})
    assert (asked.tool_calls[0].arguments, asked.usage.usd) == ({"city": "Zürich"}, 0.5)
    assert [ask_model("Primes", model=model, output=list[int]).value for _ in "ab"] == [[2], [3]]


def test_the_plugin_records_a_test_and_then_replays_it(tmp_path, stubbed_providers):
    def pytest_run(question, *flags, autoload=False, **environment):
        (tmp_path / "test_app.py").write_text(
            "import pytest\nfrom brain.patterns import Agent\n"
            "@pytest.mark.parametrize('n', ['a/b', 'a:b'])\n"
            "def test_it(brain_replay, n):\n"
            f"    assert Agent().run({question!r} + n).ok\n"
            "    assert Agent(model=brain_replay('openai:other')).run('Bye').ok\n"
        )
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", *flags]
        env = {**os.environ, **environment}
        if not autoload:  # other packages' plugins are slow to load
            command, env = [*command, "-p", "brain"], env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    assert "--brain-record" in pytest_run("Hi", autoload=True)
    assert "2 passed" in pytest_run("Hi", "--brain-record")
    assert len(list((tmp_path / "recordings" / "test_app").iterdir())) == 2
    assert "2 passed" in pytest_run("Hi", OPENAI_API_KEY="", BRAIN_MODEL="no-such")
    assert '+   "user": "Hello' in pytest_run("Hello")


def test_loading_the_plugin_imports_almost_nothing():
    code = "import sys, pytest; old = {*sys.modules}; import brain._pytest_plugin; "
    new = subprocess.check_output([sys.executable, "-c", code + "print(*{*sys.modules} - old)"])
    assert sorted(new.split()) == [b"brain", b"brain._pytest_plugin"]


def test_other_settings_are_another_request_and_a_stand_in_replays(path, stubbed_providers):
    def client(max_tokens):
        return OpenAIChat("m", base_url=os.environ["OPENAI_BASE_URL"], max_tokens=max_tokens)

    for max_tokens in (5, 5, 500):
        Agent(model=Recorded(client(max_tokens), path)).run("Hi")
    assert len(stubbed_providers.requests) == 2
    assert Agent(model=Recorded(ScriptedModel([]), path, "replay")).run("Hi").ok
    with pytest.raises(ConfigError, match="price"):
        Runner(Agent(), model=Recorded(client(1), path), budget=Budget(usd=1)).run("Hi")
    assert len(stubbed_providers.requests) == 2


def test_repeats_and_rivals_in_a_comparison_each_get_their_own_samples(path):
    def reply(messages):
        time.sleep(rng.random() / 500)
        return rng.choice(["yes", "no"])

    def answers(mode):
        rivals = {"a": Vote(Agent()), "b": Vote(Agent())}
        model = Recorded(ScriptedModel(reply), path, mode)
        table = compare(rivals, [("1", "yes"), ("2", "yes")], "exact", repeats=5, model=model)
        runs = [result for report in table.reports.values() for result in report.results]
        return [[child.answer for child in run.children[0].children] for run in runs]

    rng = random.Random(0)
    assert answers("auto") == answers("replay") == answers("replay")


def test_objects_that_share_a_file_in_one_run_give_distinct_samples(path):
    model = counting()

    def answers():
        agents = Parallel([Agent(model=Recorded(model, path)) for _ in range(3)], max_workers=1)
        return [child.answer for child in agents.run("x").children]

    assert answers() == answers() == ["sample 0", "sample 1", "sample 2"]
