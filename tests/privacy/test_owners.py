"""What outlives a run has an owner, and nobody is shown another's."""

import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
from starlette.testclient import TestClient

from brain import patterns as p
from brain.errors import ConfigError
from brain.evals import compare, evaluate, iter_batch, run_batch, tune
from brain.memory import Conversation, SemanticMemory
from brain.patterns import HITL, Agent, Chat, Index, Message, ReActAgent, ReflexionAgent, Runner
from brain.serving import app
from brain.testing import ScriptedModel, ToolCall
from tests.parts import echo_model

KNOWN = [Message("user", "before"), Message("assistant", "Noted.")]


def texts(messages):
    return [message.text for message in messages]


def recalling():
    """Answers with the user's messages that it is sent."""
    return ScriptedModel(lambda messages: " ".join(m.text for m in messages if m.role == "user"))


def known(store=None):
    conversation = Conversation(store, id="shared")
    conversation.add_turn(KNOWN)
    return conversation


def learner(lessons, **options):
    return ReflexionAgent(
        evaluator=lambda a: (0, "Shorter."), lessons=lessons, best_effort=True, **options
    )


def client(pattern, **options):
    http = TestClient(app(pattern, token="t", **options), "http://localhost")

    def post(text, **headers):
        body = {"messages": [{"role": "user", "content": text}]}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["authorization"] = "Bearer t"
        return http.post("/v1/chat/completions", json=body, headers=headers)

    return post


def tenant(request):
    return request.headers["x-tenant"]


def content(reply):
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("keywords", [{}, {"conversation": None}, {"conversaton": "ada"}])
def test_a_chat_refuses_a_message_that_is_nobodys(keywords):
    with pytest.raises(ConfigError, match="conversation="):
        Chat(Agent(model=(model := echo_model()))).run("x", **keywords)
    assert model.calls == []


@pytest.mark.parametrize("timeout", [None, 30])
def test_the_id_reaches_a_chat_that_is_a_node(timeout):
    flow = p.Workflow().add_node("talk", Chat(Agent(model=recalling())), timeout=timeout)
    said = [("a", "ada"), ("b", "bob"), ("c", "ada")]
    assert [flow.run(text, conversation=id).answer for text, id in said] == ["a", "b", "a c"]


@pytest.mark.parametrize("workers", [1, 4])
def test_the_rows_of_a_batch_start_alike_and_are_kept(store, workers):
    agent = Agent(memory=known(store), model=recalling())
    results = run_batch(p.PatternChain([agent, str.upper, agent]), list("abc"), workers=workers)
    assert [each.answer for each in results] == [f"before {c} BEFORE {c.upper()}" for c in "abc"]
    assert len(agent.memory.messages) == 2 + 3 * 4
    assert {"a", "b", "c"} < set(run_batch(agent, ["later"])[0].answer.split())


def test_so_do_rows_in_other_processes(tmp_path):
    agent = Agent(memory=known(tmp_path / "chats.db"), model=recalling())
    with ProcessPoolExecutor(1) as pool:
        results = run_batch(agent, list("abc"), executor=pool)
    assert [each.answer for each in results] == ["before a", "before b", "before c"]


def test_a_row_that_is_resumed_later_still_sees_no_other(store):
    def runner():
        agent = Agent(memory=Conversation(store, id="shared"), model=recalling())
        return Runner(p.PatternChain([agent, HITL(), agent]), store=store)

    known(store)
    rows = run_batch(runner(), ["a", "b"], workers=1)
    answers = [runner().resume(row.run_id, "approve").answer for row in rows]
    assert answers == ["before a before a", "before b before b"]


def test_each_row_of_a_chat_with_no_id_is_a_new_conversation():
    chat = Chat(Agent(model=recalling()))
    assert [each.answer for each in run_batch(chat, list("ab"), workers=1)] == ["a", "b"]
    assert p.Map(chat, str.split, max_workers=1).run("a b").answer == "a\n\nb"
    assert chat.conversation().messages == []


def test_the_items_of_a_map_start_alike():
    agent, chat = Agent(memory=known(), model=recalling()), Chat(Agent(model=recalling()))
    assert p.Map(agent, str.split, max_workers=1).run("a b").answer == "before a\n\nbefore b"
    chat.run("before", conversation="u")
    each = p.Map(chat, str.split, max_workers=1)
    assert each.run("a b", conversation="u").answer == "before a\n\nbefore b"


CASES = [(f"case {n}", f"before case {n}") for n in range(30)]
MEASUREMENTS = {
    "evaluate": lambda pattern: evaluate(pattern, CASES, "exact", workers=1),
    "compare": lambda pattern: compare({"a": pattern, "b": Runner(pattern)}, CASES, "exact"),
    "tune": lambda pattern: tune(pattern, CASES, "exact", models=[recalling()]),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_a_measurement_starts_each_case_alike_and_writes_nothing(name, store):
    agent = Agent(memory=known(store), model=recalling())
    MEASUREMENTS[name](agent)
    assert {len(call) for call in agent.model.calls} == {3}
    assert agent.memory.messages == KNOWN


def test_a_case_sees_its_own_changes_and_no_others():
    facts, memory = SemanticMemory(), known()
    old = facts.remember("old tea", "u")

    def step(task):
        before = len(facts.retrieve("tea", "u")), len(memory.messages)
        facts.forget(old), facts.remember(f"{task} tea", "u")
        memory.clear(), memory.add_turn(KNOWN[:1])
        return f"{before} {texts(facts.retrieve('tea', 'u'))} {len(memory.messages)}"

    cases = [(name, f"(1, 2) ['{name} tea'] 1") for name in ("green", "black")]
    assert evaluate(step, cases, lambda answer, right: answer == right, workers=1).mean == 1
    assert (texts(facts.retrieve("tea", "u")), memory.messages) == (["old tea"], KNOWN)


def unowned():
    remembers = ScriptedModel([ToolCall("remember", {"text": "tea"}), "Saved."])
    agent = Agent(memory=Conversation())
    return [
        agent,
        agent.run,
        lambda task: agent.run(task),
        learner(SemanticMemory()),
        ReActAgent(SemanticMemory().as_tools(), model=remembers),
        lambda task: str(SemanticMemory().retrieve(task)),
    ]


@pytest.mark.parametrize("number", range(6))
def test_a_memory_with_no_owner_is_refused_in_a_run_that_has_a_context(number):
    with pytest.raises(ConfigError, match=r"names no owner.*lambda context"):
        Runner(unowned()[number], model=echo_model()).run("tea", context="ada")
    assert Runner(unowned()[number], model=echo_model()).run("tea").ok


@pytest.mark.parametrize("number", range(1, 6))
def test_and_in_a_served_run(number, caplog):
    assert client(Runner(unowned()[number], model=echo_model()))("tea").status_code == 500
    assert "OwnerError" in caplog.text


def test_an_owner_may_be_a_function_of_the_context(store):
    agent = Agent(memory=Conversation(store, id=lambda user: user["id"]), model=recalling())
    said = [("a", "ada"), ("b", "bob"), ("c", "ada")]
    answers = [Runner(agent).run(text, context={"id": id}).answer for text, id in said]
    assert (answers, len(agent.memory.sibling("bob").messages)) == (["a", "b", "a c"], 2)
    with pytest.raises(ConfigError, match="but here is none"):
        agent.run("x")
    with pytest.raises(ConfigError, match="must be text"):
        Runner(agent).run("x", context={"id": None})


def test_lessons_are_kept_apart_by_their_namespace():
    runner = Runner(learner(SemanticMemory(), namespace=str, max_iterations=1), model=echo_model())
    runner.run("tea for Ada", context="ada")
    assert "Ada" not in runner.run("tea", context="bob").answer
    assert "Ada" in runner.run("tea", context="ada").answer


def test_a_fixed_owner_says_that_sharing_is_meant_except_when_served(caplog):
    agent, chat = Agent(memory=known(), model=recalling()), Chat(str)
    assert Runner(agent).run("x", context="ada").answer == "before x"
    assert client(agent.run)("x").status_code == 500
    assert client(lambda task: chat.run(task, conversation="all"))("x").status_code == 500
    assert client(learner(SemanticMemory(), namespace="all", model=echo_model()))("x").is_success


def test_a_served_agent_may_have_a_memory_for_each_context():
    post = client(Agent(memory=Conversation(id=str), model=recalling()), context=tenant)
    said = [("a", "acme"), ("b", "zeta"), ("c", "acme")]
    assert [content(post(text, x_tenant=name)) for text, name in said] == ["a", "b", "a c"]


@pytest.mark.parametrize("embedder", [None, lambda texts: [[1.0, len(text)] for text in texts]])
def test_facts_are_no_passages_of_the_index_that_holds_them(embedder):
    index = Index(embedder=embedder)
    index.add("Tea is in aisle 4, beside many other things.", metadata={"namespace": "shop"})
    memory = SemanticMemory(index)
    for n in range(60):
        memory.remember(f"tea {n}", "ada")
    assert [hit.text[:6] for hit in index.search("tea")] == ["Tea is"]
    sources = p.RAGAgent(index, model=echo_model()).run("tea").metadata["sources"]
    assert (len(sources), len(memory.retrieve("tea", "ada"))) == (1, 5)
    assert "tea 1" not in index.as_tool().invoke({"query": "tea"})


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "k"}])
def test_one_login_under_two_tenants_gets_each_ones_answer(key):
    runs = []

    def whose(task):
        runs.append(p.current_run().context)
        return runs[-1]

    post = client(whose, context=tenant, user=lambda request: "ada")
    tries = [("acme", "0"), ("zeta", "1"), ("zeta", "2")]
    replies = [post("Hi", x_tenant=name, x_stainless_retry_count=n, **key) for name, n in tries]
    assert list(map(content, replies[:2])) == runs == ["acme", "zeta"]
    # Only a key shows that the last is a retry of the one before, and not a second request.
    assert content(replies[2]) == "zeta" if key else replies[2].status_code == 409


def test_a_retry_whose_context_cannot_be_compared_is_refused():
    post = client(str, context=lambda request: object(), user=lambda request: "ada")
    assert [post("Hi", x_stainless_retry_count=n).status_code for n in "01"] == [200, 409]


@pytest.mark.parametrize("stored", [True, False])
def test_a_known_run_is_refused_to_another_context_or_keyword(store, stored):
    runner = Runner(Chat(str if stored else HITL()), store=store if stored else None)
    ada = {"run_id": "r", "context": {"user": "ada"}, "conversation": "ada"}
    first = runner.run("x", **ada)
    for other in ({"context": {"user": "bob"}}, {"context": None}, {"conversation": "bob"}):
        with pytest.raises(ConfigError, match=r"another (context|keyword)|was given a context"):
            runner.run("x", **ada | other)
    assert runner.run("x", **ada | {"context": {"user": "ada"}}).stop_reason == first.stop_reason


def test_so_is_one_with_another_history(store):
    runner = Runner(Chat(str), store=store)
    assert runner.run("x", run_id="r", history=KNOWN).ok
    assert runner.run("x", run_id="r", history=[*KNOWN]).ok
    with pytest.raises(ConfigError, match="another keyword"):
        runner.run("x", run_id="r", history=[])


class Account:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize("name", ["user_id", "user", "tenant", "account_number"])
def test_a_known_run_is_refused_to_another_object_with_another_id(name, store):
    runner = Runner(str, store=store)
    runner.run("x", run_id="r", context=Account(**{name: 1}, calls=0))
    assert runner.run("x", run_id="r", context=Account(**{name: 1}, calls=5)).ok
    with pytest.raises(ConfigError, match="another context"):
        runner.run("x", run_id="r", context=Account(**{name: 2}, calls=0))


def test_an_empty_id_names_nobody():
    with pytest.raises(ConfigError, match="conversation= is empty"):
        Chat(str).run("Hi", conversation="")


def test_a_context_may_be_circular(tmp_path):
    team = [{"name": n} for n in range(30)]
    for member in team:
        member["team"] = team
    assert Runner(Chat(str), store=tmp_path / "runs.db").run("x", history=[], context=team[0]).ok


class Adding(p.BasePattern):
    def __init__(self, agent):
        self.agent = agent

    def run(self, task, user=None):
        return self.agent.run(f"{task}, from {user or p.current_run().context.number}")


@pytest.mark.parametrize("whose", [lambda n: {"context": Account(number=n)}, lambda n: {"user": n}])
def test_two_users_with_the_same_history_are_each_shown_their_own_turn(whose, store):
    agent = Agent(model=ScriptedModel(lambda messages: "Hello!"))
    runner = Runner(Chat(Adding(agent)), store=store)
    turn, _ = (runner.run("Hi", history=[], **whose(n)).metadata["turn"] for n in (1, 2))
    runner.run("So?", history=turn, **whose(1))
    assert texts(agent.model.calls[-1]) == ["Hi, from 1", "Hello!", "So?, from 1"]


def test_two_strangers_with_the_same_history_are_shown_nothing_of_each_others():
    vouchers, agent = iter("123"), Agent(model=ScriptedModel(lambda messages: "Hello!"))
    chat = Chat(p.PatternChain([lambda task: f"voucher {next(vouchers)}", agent]))
    turn, _ = (chat.run("Hi", history=[]).metadata["turn"] for _ in "ab")
    chat.run("So?", history=turn)
    assert "left out" in agent.model.calls[-1][0].text and len(agent.model.calls[-1]) == 2


def test_a_conversation_that_a_function_names_is_the_same_after_a_resume(store):
    for user in ("ada", "bob"):
        runner = Runner(p.PatternChain([HITL(), Chat(Agent(model=recalling()))]), store=store)
        paused = runner.run(user, conversation=lambda context: context, context=user)
        assert runner.resume(paused.run_id, "approve").answer == user


def test_a_resume_with_another_context_cannot_give_the_run_another_owner(store):
    agent = Agent(memory=Conversation(store, id=lambda context: context["user"]), model=recalling())
    runner = Runner(p.PatternChain([agent, HITL(), agent]), store=store)
    paused = runner.run("x", context={"user": "ada"})
    with pytest.raises(ConfigError, match="began with another context"):
        runner.resume(paused, "approve", context={"user": "bob"})
    assert agent.memory.sibling("bob").messages == []
    assert runner.resume(paused, context={"user": "ada", "reviewer": "eve"}).ok


def test_a_wrong_owner_function_in_a_tool_is_no_message_for_the_model():
    model = ScriptedModel([ToolCall("remember", {"text": "tea"}), "Saved."])
    agent = ReActAgent(SemanticMemory().as_tools(lambda context: context["id"]), model=model)
    with pytest.raises(ConfigError, match="raised KeyError"):
        Runner(agent).run("x", context={})


def test_a_stored_batch_that_is_called_again_is_still_one_batch(store):
    agent = Agent(memory=known(store), model=recalling())
    run_batch(agent, ["a"], store=store)
    assert run_batch(agent, ["b", "a"], store=store)[0].answer == "before b"
    assert [each.answer for each in iter_batch(agent, iter("ac"), store=store, workers=1)][
        1
    ] == "before c"
    assert run_batch(agent, ["d", "c"], store=store)[0].answer == "before a b c d"


def test_cases_start_alike_though_the_conversation_goes_on():
    agent = Agent(memory=known(), model=recalling())

    def step(task):
        answer = agent.run(task)
        thread = threading.Thread(target=agent.memory.add_turn, args=(KNOWN,))  # outside the run
        thread.start(), thread.join()
        return answer

    assert evaluate(step, CASES[:3], "exact", workers=1).mean == 1


def test_a_document_that_only_looks_like_a_fact_is_found():
    index = Index()
    index.add("Restart the pod.", id="507f1f77bcf86cd799439011", metadata={"namespace": "prod"})
    assert len(index.search("pod")) == 1


def test_a_fact_stays_hidden_when_its_file_is_opened_as_an_index(tmp_path):
    with SemanticMemory(tmp_path / "both.db") as memory:
        memory.remember("# Tea\n\n* green\n* black", "ada")
    with Index(tmp_path / "both.db") as index:
        assert index.search("green") == []


def test_a_workflows_state_may_have_a_name_that_is_also_a_setting():
    flow = p.Workflow()
    flow.node(lambda store: store, name="where")
    assert flow.run(store="shop.db").answer == "shop.db"
    with pytest.raises(ConfigError, match="sets nothing"):
        flow.run(store="shop.db", cache="replies.db")
