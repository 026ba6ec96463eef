"""Another try repeats no effect."""

import asyncio
import dataclasses
import decimal
import functools
import itertools
import threading
import uuid

import pytest
from pydantic import BaseModel, Field, SecretStr

from brain.authoring import StepLog
from brain.patterns import (
    HITL,
    Attachment,
    BasePattern,
    Budget,
    CodeAgent,
    Critique,
    Fallback,
    Loop,
    Map,
    PatternChain,
    PatternResult,
    Race,
    ReActAgent,
    ReflexionAgent,
    Retry,
    Runner,
    Vote,
    ask_human,
    current_run,
    once,
    tool,
)
from brain.testing import ScriptedModel, ToolCall
from tests.parts import boom
from tests.stores.victims import wait_for

retry = functools.partial(Retry, backoff=0)


class Bank:
    def __init__(self, name="bank"):
        self.name, self.charges, self.last = name, [], ""

    def charge(self, task):
        self.charges.append(task)
        self.last = f"{self.name} receipt {len(self.charges)}"
        return self.last


def failing(times):
    """A step that fails so often, and then passes its task on."""
    numbers = itertools.count()
    return lambda task: task if next(numbers) >= times else boom(task)


def never(result):
    return False


def poor(answer):
    return 0, "Do better."


def fussy(question):
    return {"decision": "revise", "text": "Again"} if "revise" in question["choices"] else "approve"


TRYING = {
    "Retry": lambda work, **options: retry(work, accept=never, **options),
    "Fallback": lambda work, **options: Fallback([work] * 3, never, **options),
    "Race": lambda work, **options: Race([work] * 3, never, **options),
    "Vote": lambda work, **options: Vote(work, score=len, **options),
    "Critique": lambda work, **options: Critique(work, lambda draft: "No.", **options),
    "Reflexion": lambda work, **options: ReflexionAgent(work, evaluator=poor, **options),
    "revise": lambda work, **options: HITL(work, reviewer=fussy, max_revisions=2, **options),
}


@pytest.mark.parametrize("name", TRYING)
@pytest.mark.parametrize("how", [tool, lambda charge: lambda task: once(charge, task)])
def test_three_tries_charge_once_or_with_repeat_tools_three_times(name, how):
    work = PatternChain([how((bank := Bank()).charge), str.upper])
    result = TRYING[name](work).run("order")
    assert bank.charges == ["order"] and "BANK RECEIPT 1" in result.answer
    TRYING[name](work, repeat_tools=True).run("again")
    assert [task[:5] for task in bank.charges[1:]] == ["again"] * 3


def test_the_nth_call_gets_the_result_of_the_nth():
    charge, seen = tool((bank := Bank()).charge), []

    def work(task):
        seen.append([charge("a") for _ in range(len(seen) + 2)] + [charge("b")])
        return boom(task)

    retry(work, attempts=2).run("x")
    assert bank.charges == ["a", "a", "b", "a"]
    assert [[receipt[-1] for receipt in each] for each in seen] == [list("123"), list("1243")]


def test_nested_tries_share_and_separate_ones_do_not():
    charge = tool((bank := Bank()).charge)
    inner = retry(PatternChain([lambda task: charge("x") and task, failing(1)]))
    result = retry(PatternChain([inner, inner, failing(2)])).run("x")
    assert result.ok and bank.charges == ["x", "x"]


def test_the_items_of_a_map_and_the_rounds_of_a_loop_are_no_tries():
    charge = tool((bank := Bank()).charge)
    retry(Map(retry(charge), str.split), accept=never).run("a a b")
    assert sorted(bank.charges) == ["a", "a", "b"]
    retry(Loop(lambda task: charge("c") and task, max_iterations=2), accept=never).run("x")
    assert bank.charges[3:] == ["c", "c"]


def test_a_reused_call_is_marked_not_counted_and_told_to_the_model(store):
    call = ToolCall("charge", {"task": "x"})
    model = ScriptedModel([call, ConnectionError(), call, call, "Paid."])
    agent = ReActAgent([(bank := Bank()).charge], model=model)
    runner = Runner(retry(agent), store=store, budget=Budget(tool_calls=2))
    result = runner.run("x")
    told, again = model.calls[3][-1].text, model.calls[4][-1].text
    assert "earlier try" in told and told.endswith("receipt 1") and again == "bank receipt 2"
    for trace in result.trace, runner.store.load(result.run_id).trace:
        assert [span.reused for span in trace.walk() if span.kind == "tool"] == [False, True, False]
    assert result._repr_html_().count("the tool did not run") == 1
    outcomes = [event["outcome"] for event in runner.store.audit(result.run_id)]
    assert outcomes == ["ran", "reused", "ran"] and len(bank.charges) == 2


def test_a_models_code_gets_the_earlier_data_and_the_model_is_told():
    code = "```python\nprint(order()['id'] + 1)\n```"
    model, made = ScriptedModel([code, ConnectionError(), code, "Done."]), []
    order = tool(lambda: made.append(1) or {"id": 7}, name="order")
    assert retry(CodeAgent([order], model=model)).run("x").ok and made == [1]
    assert "earlier try" in model.calls[3][-1].text and "8" in model.calls[3][-1].text


def test_a_critic_checks_each_draft_anew():
    verdicts = iter(["No.", "APPROVED"])
    run_tests = tool(lambda: next(verdicts), name="run_tests")
    assert Critique(str.upper, lambda draft: run_tests()).run("x").ok


def test_a_call_by_a_model_serves_python_code_and_a_default_equals_its_value():
    made = []

    @tool
    def order(item: str, count: int = 1) -> dict:
        made.append(item)
        return {"id": 7}

    model = ScriptedModel([ToolCall("order", {"item": "tea"}), ConnectionError()])
    tree = Fallback([ReActAgent([order], model=model), lambda _: str(order("tea", 1)["id"])])
    assert tree.run("x").answer == "7" and made == ["tea"]


def test_a_call_that_failed_runs_again_and_one_that_then_worked_does_not():
    flaky, keys = failing(1), []

    @tool
    def charge(task):
        keys.append(current_run().idempotency_key)
        return flaky(task)

    call = ToolCall("charge", {"task": "x"})
    model = ScriptedModel([call, call, ConnectionError(), call, "Paid."])
    assert retry(ReActAgent([charge], model=model)).run("x").ok
    assert len(keys) == 2 and len(set(keys)) == 1


def test_an_idempotent_tool_and_a_function_step_run_again_with_the_same_key():
    keys = []

    def pay(task):
        keys.append(current_run().idempotency_key)
        return task

    work = PatternChain([pay, tool(pay, idempotent=True), pay, failing(1)])
    assert retry(work).run("x").ok
    assert keys[:3] == keys[3:] and len(set(keys)) == 3


def test_a_call_that_timed_out_is_asked_about(store):
    charges, release = [], threading.Event()

    @tool(timeout=0.01)
    def charge(task):
        charges.append(task)
        release.wait()

    runner = Runner(retry(charge), store=store)
    paused = runner.run("x")
    assert "charge(task='x') was started" in paused.waiting_for["question"] and len(charges) == 1
    paused = runner.resume(paused, "retry")
    assert paused.suspended and len(charges) == 2
    done = runner.resume(paused, {"decision": "done", "text": "paid"})
    release.set()
    assert done.answer == "paid" and len(charges) == 2


def test_a_try_that_can_only_replay_fails_at_once_and_says_how_to_poll():
    states = iter(["busy", "busy", "busy", "ready"])
    status = tool(lambda task: next(states), name="status")
    options = {"attempts": 50, "accept": lambda result: result.answer == "ready"}
    result = retry(status, **options).run("x")
    assert "idempotent=True" in result.error and len(result.children) == 2
    assert "idempotent=True" in retry(lambda task: status(task), accept=never).run("x").error
    assert retry(tool(status, idempotent=True), **options).run("x").answer == "ready"


def test_functions_of_one_name_are_told_apart_by_what_they_hold():
    def searcher(engine):
        return tool(lambda task: engine, name="search")

    def maker(engine):
        def search(task):
            return engine

        return tool(search)

    for tools in (
        [tool(Bank("a").charge), tool(Bank("b").charge)],
        [searcher("a"), searcher("b")],
        [maker("a"), maker("b")],
        [tool(functools.partial(lambda who, task: who, who), name="who") for who in "ab"],
        [lambda task: once(lambda: "a"), lambda task: once(lambda: "b")],
    ):
        assert Fallback(tools, lambda result: result.answer.startswith("b")).run("x").ok


def test_a_function_made_anew_in_each_try_is_the_same_one():
    bank, amounts = Bank(), iter([5, 5, 7])

    def work(task):
        amount = next(amounts)
        return once(lambda: bank.charge(amount)) + tool(bank.charge)("fee")

    retry(work, accept=never).run("x")
    assert bank.charges == [5, "fee", 7]


def test_an_argument_that_the_call_changes_is_still_the_same_and_an_id_is_made_once():
    outbox = []
    retry(lambda task: str(once(list.append, outbox, once(uuid.uuid4))), accept=never).run("x")
    assert len(outbox) == 1


def test_a_call_under_another_context_or_a_denying_permit_gets_no_result():
    whose = tool(lambda task: current_run().context, name="whose")
    users = [lambda task, user=user: Runner(whose).run(task, context=user) for user in "ab"]
    assert Fallback(users, lambda result: result.answer == "b").run("x").ok
    charge = tool(Bank().charge)
    denied = Runner(charge, permit=lambda name, arguments: "deny")
    assert "denied" in Fallback([PatternChain([charge, boom]), denied]).run("x").error


def test_parallel_tries_ask_one_question_and_charge_once(store):
    charge = tool((bank := Bank()).charge, approval=True)
    runner = Runner(Race([PatternChain([charge, str.upper])] * 3, never), store=store)
    paused = runner.run("x")
    assert len(paused.pending) == len(runner.store.load(paused.run_id).pending) == 1
    assert not runner.resume(paused, "approve").suspended and bank.charges == ["x"]


def test_a_parallel_try_waits_for_a_tool_that_asks_a_person_itself(store):
    bank = Bank()

    @tool
    def charge(task):
        return bank.charge(ask_human("How much?"))

    runner = Runner(Race([PatternChain([charge, str.upper])] * 3, never), store=store)
    paused = runner.run("x")
    assert [question["question"] for question in paused.pending] == ["How much?"]
    assert not runner.resume(paused, 5).suspended and bank.charges == [5]


def test_a_try_after_a_pause_reuses_what_another_process_did(store):
    def runner(bank):
        work = PatternChain([tool(bank.charge), HITL()])
        return Runner(retry(work, accept=lambda result: result.answer == "fine"), store=store)

    paused = runner(first := Bank("session 1")).run("x")
    paused = runner(second := Bank("session 2")).resume(paused, "approve")
    assert paused.waiting_for["draft"] == "session 1 receipt 1"
    assert (first.charges, second.charges) == (["x"], [])


def test_a_combinator_of_your_own_has_tries_and_feedback_is_no_other_argument():
    class Insist(BasePattern):
        def __init__(self, work):
            self.work = work

        def run(self, task, **kwargs):
            steps = StepLog("insist_steps", **kwargs)
            steps.as_tries(self.work)
            answers = [steps.need(self.work, task + "!" * n).answer for n in range(3)]
            return PatternResult(", ".join(answers))

    result = Insist(PatternChain([tool((bank := Bank()).charge)])).run("pay")
    assert bank.charges == ["pay"] and result.answer.count("receipt 1") == 3


@dataclasses.dataclass
class Invoice:
    amount: float


@pytest.mark.parametrize("kind", [lambda n: {"n": n}, Invoice, decimal.Decimal, lambda n: [n]])
def test_the_data_that_a_lambda_uses_counts_as_its_arguments(kind):
    paid, amounts = [], iter([90.0, 90.0, 50.0])

    def work(task):
        order = kind(next(amounts))
        once(lambda: paid.append(order))
        return str(once(lambda: paid.append("fee")))

    retry(work, accept=never).run("x")
    assert paid == [kind(90.0), "fee", kind(50.0)]


def test_the_attributes_that_a_method_reads_count_and_no_others():
    class Document:
        def __init__(self):
            self.body, self.saved, self.tries = "", [], 0

        def text(self):
            return self.body

        def save(self):
            self.saved.append(self.text())

    document, bodies = Document(), iter("aab")

    def work(task):
        document.body, document.tries = next(bodies), document.tries + 1
        return str(once(document.save))

    retry(work, accept=never).run("x")
    assert document.saved == ["a", "b"]


def test_a_parallel_try_is_not_misled_by_a_list_that_the_call_under_way_has_changed():
    charges = []

    def charge(charges):
        charges.append(1)
        threading.Event().wait(0.1)

    def pay(task):
        return str(once(charge, charges))

    assert Vote([pay, lambda task: wait_for(lambda: charges) or pay(task)], agree=2).run("x").ok
    assert charges == [1]


def test_a_client_is_known_by_its_settings_and_not_by_its_session():
    class Client:
        def __init__(self, **config):
            self.config, self.session_id = config, uuid.uuid4().hex

        def send(self, task):
            sent.append(self.config["host"])

    sent = []
    Fallback([tool(Client(host=host).send) for host in "aab"], never).run("x")
    assert sent == ["a", "b"]


def test_secrets_differ_and_an_id_that_checking_makes_does_not():
    class Order(BaseModel):
        id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def place(order: Order):
        made.append(order.id)

    made, call = [], ToolCall("place", {"order": {}})
    retry(ReActAgent([place], model=ScriptedModel([call, OSError(), call, "Done."]))).run("x")
    assert len(made) == 1
    login = tool(lambda password: password.get_secret_value(), name="login")
    tries = [lambda _, word=word: login(SecretStr(word)) for word in "ab"]
    assert Fallback(tries, lambda result: result.answer == "b").run("x").ok


def test_a_new_picture_is_another_argument_and_the_tasks_own_is_not():
    urls, published = iter("aab"), []
    publish = tool(lambda task: published.append(current_run().attachments[0].url), name="publish")

    def draw(task):
        return ["chart", Attachment(f"https://acme.test/{next(urls)}.png")]

    retry(PatternChain([draw, publish]), accept=never).run("x")
    TRYING["revise"](PatternChain([publish])).run(["x", Attachment("https://acme.test/c.png")])
    assert [url[-5] for url in published] == ["a", "b", "c"]


def test_function_steps_of_one_name_have_their_own_keys():
    class Card:
        def __init__(self, number):
            self.number = number

        def pay(self, task):
            return current_run().idempotency_key

    result = Fallback([Card("1").pay, Card("2").pay, Card("1").pay], never).run("x")
    first, second, third = (child.answer for child in result.children)
    assert first == third != second


def test_raced_tools_that_call_each_other_do_not_hang():
    both = threading.Barrier(2)
    ping = tool(lambda task: both.wait() * "" + pong(task), name="ping")
    pong = tool(lambda task: both.wait() * "" + ping(task), name="pong")
    threading.Timer(2, both.abort).start()
    assert "wait for each other" in Race([ping, pong]).run("x").error


def test_a_race_sees_a_losers_async_tool_to_its_end():
    log = []

    @tool
    async def transfer(task):
        log.append("debit")
        await asyncio.sleep(0.3)
        log.append("credit")

    race = Race([transfer, lambda task: wait_for(lambda: log) or task])
    assert asyncio.run(race.arun("x")).ok and log == ["debit", "credit"]


def test_branches_may_fill_one_dict_through_once():
    found = dict.fromkeys(range(20_000))

    def note(task):
        return str(once(lambda: found.update({task: 1})))

    assert retry(Map(note, str.split), attempts=1).run(" ".join(map(str, range(20)))).ok
