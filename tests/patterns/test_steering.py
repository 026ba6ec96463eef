import threading

import pytest

from brain.errors import ConfigError, ContextOverflowError, ModelError, UnknownRunError
from brain.memory import Conversation
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    Chat,
    CodeAgent,
    Critique,
    Fallback,
    Guard,
    Parallel,
    PatternChain,
    PatternResult,
    Race,
    ReActAgent,
    Retry,
    Runner,
    Supervisor,
    current_run,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import in_turn
from tests.stores.raw import forked

B = "Do B instead."


def from_outside(runner, text=B, run_id="r"):
    thread = threading.Thread(target=runner.steer, args=(run_id, text))
    thread.start()
    thread.join()


def said(call):
    """What the user has said in a prompt, after the task."""
    return [m.text for m in call if m.role == "user" and not m.text.startswith("Output")][1:]


def noop():
    return "ok"


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", ["react", "code", "supervisor"])
def test_an_agent_reads_it_before_its_next_turn(kind, stored, tmp_path):
    def work(task=""):
        from_outside(runner)
        from_outside(runner, "And hurry.")

    call = "```python\nwork()\n```" if kind == "code" else ToolCall("work", {"task": "x"})
    agent = {
        "react": lambda: ReActAgent([work]),
        "code": lambda: CodeAgent([work]),
        "supervisor": lambda: Supervisor({"work": lambda task: work() or "ok"}),
    }[kind]()
    events, model = [], ScriptedModel([call, "Did B."])
    store = tmp_path / "runs.db" if stored else None
    runner = Runner(agent, model=model, store=store, on_event=events.append)
    result = runner.run("Do A.", run_id="r")
    assert [message.text for message in model.calls[1][-2:]] == [B, "And hurry."]
    assert "Do A." in [message.text for message in model.calls[1]]
    assert [s.task for s in result.trace.walk() if s.kind == "steering"] == [B, "And hurry."]
    assert [event.data for event in events if event.kind == "steered"] == [B, "And hurry."]
    assert B in result.explain() and B in result._repr_html_()
    assert "unread_steering" not in result.metadata


def test_it_comes_from_another_process_and_is_recorded(store):
    def work():
        with forked(lambda: Runner(ReActAgent(), store=store).steer("r", B)):
            pass

    runner = Runner(
        ReActAgent([work]), model=(model := in_turn(ToolCall("work"), "B")), store=store
    )
    runner.run("Do A.", run_id="r")
    assert said(model.calls[1]) == [B]
    assert [e["text"] for e in runner.store.audit("r") if e["event"] == "steering"] == [B]
    assert [event.data for event in runner.follow("r") if event.kind == "steered"] == [B]


def test_an_answer_that_was_written_meanwhile_is_not_the_last_word():
    def reply(messages):
        return "Did B." if said(messages) else from_outside(runner) or "Did A."

    runner = Runner(ReActAgent(max_steps=1), model=(model := ScriptedModel(reply)))
    assert runner.run("Do A.", run_id="r").answer == "Did B."
    assert [message.text for message in model.calls[1]] == ["Do A.", "Did A.", B]


def test_an_inner_agent_or_a_check_does_not_read_it():
    inner = ScriptedModel(lambda messages: from_outside(runner) or "ok")
    judge = Agent(model=(judging := ScriptedModel(lambda messages: "fine")))
    outer = in_turn(ToolCall("helper", {"task": "x"}), "Done.")
    agent = Supervisor({"helper": ReActAgent(model=inner)}, model=outer)
    first = Guard(
        lambda task: from_outside(runner, "Early.") or task, after=lambda r: judge.run(r.answer).ok
    )
    runner = Runner(PatternChain([first, agent]))
    assert runner.run("Do A.", run_id="r").ok
    assert [said(call) for call in (*inner.calls, *judging.calls)] == [[], []]
    assert said(outer.calls[1]) == ["Early.", B]


def readers(build, store):
    """Which of three models are told of a message that is sent before the run begins."""
    models = [ScriptedModel(lambda messages: "ok") for _ in range(3)]
    runner = Runner(build(*models), store=store)
    runner.steer(runner.start("Do A."), B)
    runner.work(until_idle=True)
    return [[said(call) for call in model.calls] for model in models]


def test_the_first_agent_that_acts_takes_it(store):
    def chain(a, b, c):
        return PatternChain([Agent(model=a), ReActAgent(model=b), ReActAgent(model=c)])

    assert readers(chain, store) == [[[B]], [[B]], [[]]]


def test_every_branch_and_every_try_reads_it(tmp_path):
    def tree(a, b, c):
        tries = Retry(ReActAgent(model=b), accept=lambda _: len(b.calls) > 1, backoff=0)
        return PatternChain([Parallel([ReActAgent(model=a), tries]), Agent(model=c)])

    assert readers(tree, tmp_path / "runs.db") == [[[B]], [[B], [B]], [[]]]


def test_a_resume_reads_each_message_where_it_was_first_read(store):
    def runner():
        agent = ReActAgent([noop, tool(noop, name="ask", approval=True)])
        return Runner(agent, model=model, store=store)

    model = in_turn(ToolCall("ask"), ToolCall("noop"), ToolCall("ask"), "Done.")
    runner().run("Do A.", run_id="r")
    runner().steer("r", B)
    runner().resume("r", "approve")
    runner().steer("r", "Then C.")
    assert runner().check() == []
    assert runner().resume("r", "approve").ok
    assert len(model.calls) == 4 and list(model.calls[3][:7]) == list(model.calls[2])
    assert [(n, m.text) for n, m in enumerate(model.calls[3]) if m.role == "user"][1:] == [
        (4, B),
        (9, "Then C."),
    ]


def test_a_call_that_is_tried_again_has_what_was_said_since(store):
    replies = [ToolCall("noop"), ModelError("down"), ModelError("down"), "Done."]
    model = ScriptedModel(replies)
    runner = Runner(ReActAgent([noop]), model=model, store=store, budget=Budget(model_calls=1))
    assert runner.run("Do A.", run_id="r").stop_reason == "budget"
    runner.steer("r", B)
    runner.budget = None
    assert not runner.resume("r").ok and not runner.resume("r", retry_failed=True).ok
    assert runner.resume("r", retry_failed=True).ok
    assert [said(call) for call in model.calls] == [[], [B], [B], [B]]


@pytest.mark.parametrize("policy", ["default", "none", "drops all"])
def test_it_outlasts_the_shortening_of_the_context(policy):
    def read(page: int):
        if page == 1:
            from_outside(runner)
        return "all quiet " * 400

    def reply(messages):
        if sum(message.estimated_tokens() for message in messages) > 4000:
            return ContextOverflowError("too long")
        if "Write notes" in messages[-1].text:
            return "Notes."
        turns.append("".join(message.text for message in messages).count(B))
        return ToolCall("read", {"page": len(turns)}) if len(turns) < 40 else "Done."

    settings = {"context_tokens": 4000, "max_steps": 50}
    settings |= {"none": {"context_policy": None, "context_tokens": None}}.get(policy, {})
    settings |= {"context_policy": lambda transcript: []} if policy == "drops all" else {}
    turns, runner = [], Runner(ReActAgent([read], **settings), model=ScriptedModel(reply))
    assert runner.run("Do A.", run_id="r").ok
    assert turns == [0] + [1] * 39


def test_one_that_no_agent_reads_is_in_the_result(store):
    runner = Runner(HITL(ReActAgent()), model=in_turn("Did A."), store=store)
    runner.steer(waiting := runner.run("Do A."), B)
    assert "unread_steering" not in runner.store.load(waiting.run_id).metadata
    for result in runner.resume(waiting, "approve"), runner.store.load(waiting.run_id):
        assert result.metadata["unread_steering"] == [B]
        assert result.explain().count(f"No agent read this message: {B}") == 1


@pytest.mark.parametrize("stored", [False, True])
def test_so_is_one_that_comes_in_the_last_step(stored, tmp_path):
    store = tmp_path / "runs.db" if stored else None
    runner = Runner(lambda task: from_outside(runner) or task, store=store)
    assert runner.run("Do A.", run_id="r").metadata["unread_steering"] == [B]


def test_it_is_refused_if_it_cannot_be_read(store):
    runner = Runner(str.upper, store=store)
    runner.run("a", run_id="over")
    with pytest.raises(ConfigError, match="is over, so it cannot take the message"):
        runner.steer("over", B)
    with pytest.raises(UnknownRunError):
        runner.steer("unknown", B)
    with pytest.raises(ConfigError, match="text is empty"):
        runner.steer(runner.start("a"), " ")


def test_it_must_pass_the_guards_above_the_agent(tmp_path):
    model = in_turn("Done.")
    guarded = Guard(ReActAgent(model=model), before=lambda text: "4111" not in text)
    runner = Runner(guarded, store=tmp_path / "runs.db")
    runner.start("Do A.", run_id="r")
    runner.steer("r", "My card is 4111.")
    runner.steer("r", B)
    assert runner.resume("r").metadata["unread_steering"] == ["My card is 4111."]
    assert said(model.calls[0]) == [B]


@pytest.mark.parametrize("kept_by", ["chat", "memory"])
def test_the_agent_still_knows_of_it_in_the_next_turn_of_a_conversation(kept_by):
    model = ScriptedModel([ToolCall("work"), "Did B.", "Yes."])
    memory = Conversation() if kept_by == "memory" else None
    agent = ReActAgent({"work": lambda: from_outside(runner)}, memory=memory, model=model)
    runner = Runner(agent if memory is not None else Chat(agent))
    keywords = {"conversation": "ada"} if kept_by == "chat" else {}
    runner.run("Do A.", run_id="r", **keywords)
    runner.run("Is it done?", **keywords)
    prompt = "|".join(message.text for message in model.calls[2])
    assert prompt.index("Do A.") < prompt.index(B) < prompt.index("Did B.")


def test_an_agent_of_your_own_can_be_steered():
    class Own(BasePattern):
        def run(self, task, **kwargs):
            from_outside(runner)
            return PatternResult(repr([current_run().steering(), current_run().steering()]))

    runner = Runner(Own())
    assert runner.run("Do A.", run_id="r").answer == repr([[B], []])


def test_the_agents_of_a_race_read_it(tmp_path):
    def tree(a, b, c):
        both = Race([ReActAgent(model=a), ReActAgent(model=b)], accept=lambda result: False)
        return Fallback([both, Agent(model=c)])

    assert readers(tree, tmp_path / "runs.db")[:2] == [[[B]], [[B]]]


def test_it_goes_on_to_the_next_agent_if_its_reader_fails(tmp_path):
    def tree(a, b, c):
        stopped = Runner(ReActAgent(model=a), budget=Budget(model_calls=0))
        return PatternChain([Fallback([stopped, str]), ReActAgent(model=b), ReActAgent(model=c)])

    assert readers(tree, tmp_path / "runs.db") == [[], [[B]], [[]]]


def test_it_is_unread_if_no_model_has_replied_to_it(tmp_path):
    tree = Fallback([ReActAgent(model=ScriptedModel([ModelError("down")])), str])
    runner = Runner(tree, store=tmp_path / "runs.db")
    runner.steer(runner.start("Do A.", run_id="r"), B)
    assert runner.resume("r").metadata["unread_steering"] == [B]


@pytest.mark.parametrize("in_chat", [False, True])
def test_the_next_draft_has_what_was_said_while_the_critic_worked(in_chat):
    def review(messages):
        return "APPROVED" if len(writer.calls) > 1 else (said(messages) and "No.") or steer()

    def steer():
        return from_outside(runner) or "No."

    writer = ScriptedModel(lambda messages: "A draft.")
    tree = Critique(ReActAgent(model=writer), ReActAgent(model=ScriptedModel(review)))
    runner, keywords = (
        Runner(Chat(tree) if in_chat else tree),
        {"conversation": "ada"} if in_chat else {},
    )
    assert runner.run("Do A.", run_id="r", **keywords).ok and said(writer.calls[1]) == [B]
    runner.run("Go on.", **keywords)
    assert (B in writer.calls[2][0].text) == in_chat


def test_what_a_guard_has_refused_reaches_no_later_agent(tmp_path):
    def tree(a, b, c):
        return PatternChain([Guard(Agent(model=a), before=lambda text: text != B), Agent(model=b)])

    assert readers(tree, tmp_path / "runs.db") == [[[]], [[]], []]


def test_an_answer_that_was_overtaken_is_not_remembered():
    def reply(messages):
        return "Did B." if said(messages) else from_outside(runner) or "A secret."

    runner = Runner(ReActAgent(memory=Conversation()), model=(model := ScriptedModel(reply)))
    runner.run("Do A.", run_id="r"), runner.run("And now?")
    assert [message.text for message in model.calls[2]] == ["Do A.", B, "Did B.", "And now?"]
