"""`override` puts one model in the place of every other."""

import asyncio
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from brain.errors import ConfigError, WrongTypeError
from brain.evals import evaluate, iter_batch, judge, run_batch
from brain.models import Recorded
from brain.patterns import Agent, Chat, Parallel, Runner, ask_model
from brain.testing import ScriptedModel, override
from tests.serving.servers import serve  # noqa: F401

NAME = "openai:gpt-6.1-terra"


@pytest.fixture(autouse=True)
def no_key(stubbed_providers, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    yield
    assert not stubbed_providers.requests


def saying(text):
    return ScriptedModel(lambda messages: text)


def test_it_serves_whatever_model_a_call_names(tmp_path):
    real = saying("real")
    named = [None, NAME, real, [NAME, real], Recorded(real, tmp_path / "replies.json")]
    with override(saying("fake")) as model:
        result = Parallel([Agent(model=each) for each in named]).run("Hi")
    assert [child.answer for child in result.children] == ["fake"] * 5
    assert (len(model.calls), real.calls, list(tmp_path.iterdir())) == (5, [], [])


def test_it_serves_a_judge():
    with override(saying('{"score": 0.5}')):
        assert evaluate(str.upper, [("a", "A")], judge("Good?", NAME)).scores == [0.5]


def test_it_serves_a_summariser():
    chat = Chat(Agent(model=NAME), max_tokens=200, summary_prompt="Shorten to {words}: {turns}")
    with override(saying("fake")) as model:
        assert all(chat.run("word " * 60, conversation="ada").ok for _ in range(5))
    assert any(call[-1].text.startswith("Shorten to") for call in model.calls)


def test_it_holds_in_streams_async_calls_batches_and_workers(tmp_path):
    agent = Agent(model=NAME)
    runner = Runner(agent, store=tmp_path / "runs.db")
    worker = threading.Thread(target=runner.work, kwargs={"until_idle": True})
    run_id = runner.start("Hi")
    with override(saying("fake")):
        results = [[*agent.stream("Hi")][-1].result, asyncio.run(agent.arun("Hi"))]
        results += run_batch(agent, ["a", "b"])
        worker.start()
        worker.join()
    assert [each.answer for each in (*results, runner.store.load(run_id))] == ["fake"] * 5


def test_it_holds_in_an_app_that_was_already_served(serve):  # noqa: F811
    site = serve(Agent(model=saying("real")))
    with override(saying("fake")):
        assert site.chat("Hi").choices[0].message.content == "fake"
    assert site.chat("Hi").choices[0].message.content == "real"


def test_it_nests_and_is_undone_after_an_exception():
    agent = Agent(model=saying("real"))
    with override(saying("outer")):
        with pytest.raises(KeyError), override(saying("inner")):
            assert agent.run("Hi").answer == "inner"
            raise KeyError
        assert agent.run("Hi").answer == "outer"
    assert agent.run("Hi").answer == "real"


def test_blocks_may_end_in_any_order():
    first, second = override(saying("first")), override(saying("second"))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    during = ask_model("Hi", model=saying("real")).text
    second.__exit__(None, None, None)
    assert (during, ask_model("Hi", model=saying("real")).text) == ("second", "real")


def test_a_stand_in_may_ask_another_model():
    inner = saying("inner")
    with override(ScriptedModel(lambda messages: ask_model(messages, model=inner).text)):
        assert Agent(model=NAME).run("Hi").answer == "inner"


@pytest.mark.parametrize("keeper", ["cache", "batch"])
def test_kept_replies_never_cross_between_a_block_and_the_rest(keeper, tmp_path):
    agent = Agent(model=(real := saying("real")))  # it has the same name as the stand-ins

    def answer(task):
        if keeper == "cache":
            return Runner(agent, cache=tmp_path / "kept.db").run(task).answer
        return run_batch(agent, [task], store=tmp_path / "kept.db")[0].answer

    assert answer("before") == "real"
    for text in "first", "second":
        with override(saying(text)) as model:
            assert [answer("before"), answer("after"), answer("after")] == [text] * 3
        assert len(model.calls) == 2
    assert (answer("before"), answer("after"), len(real.calls)) == ("real", "real", 2)


def test_a_batch_that_was_set_up_before_the_block_is_kept_apart_too(tmp_path):
    agent, store = Agent(model=saying("real")), tmp_path / "runs.db"
    lazy = iter_batch(agent, ["a"], store=store)
    with override(saying("fake")):
        assert [result.answer for result in lazy] == ["fake"]
    assert run_batch(agent, ["a"], store=store)[0].answer == "real"


def test_a_batch_refuses_processes_that_it_would_not_reach():
    refused = pytest.raises(ConfigError, match="only in this process")
    with ProcessPoolExecutor(1) as pool, override(saying("fake")), refused:
        run_batch(Agent(model=NAME), ["a"], executor=pool)


def test_it_wins_over_the_replay_fixture(brain_replay):
    with override(saying("fake")):
        assert Agent(model=NAME).run("Hi").answer == "fake"


@pytest.mark.parametrize("model", [None, 3, ScriptedModel, []])
def test_what_is_no_model_is_refused(model):
    with pytest.raises(WrongTypeError, match=r"override\(\) takes a model"), override(model):
        pass
