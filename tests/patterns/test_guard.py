import pytest

from brain.errors import ConfigError, RateLimitError, RefusalError, ServerError
from brain.memory import Conversation
from brain.models import OpenAIChat
from brain.patterns import (
    HITL,
    Agent,
    BasePattern,
    Budget,
    Critique,
    Fallback,
    Guard,
    Parallel,
    PatternChain,
    PatternResult,
    Retry,
    Runner,
    Step,
    StepLog,
)
from brain.testing import ScriptedModel
from tests.parts import Ask, Calls, Do, boom, echo_model
from tests.stub_server import Raw, StubServer

SECRET = "the code is ZEBRA"


def leak(task):
    return PatternResult(SECRET, [Step(0, text=SECRET)], 1, metadata={"raw": SECRET}, value=SECRET)


def clean(result):
    return "ZEBRA" not in result.answer


def shown(result):
    """All of a result but its trace."""
    return f"{result.to_dict() | {'trace': None}} {result.explain()} {result.exception!r}"


async def refuse(task):
    return False


@pytest.mark.parametrize(
    ("check", "reason"),
    [
        (lambda task: False, "the check <lambda> failed"),
        (lambda task: "too rude", "too rude"),
        (boom, "the check boom raised RuntimeError: boom"),
        (refuse, "the check refuse failed"),
        ([lambda task: None, lambda task: True, lambda task: "third", boom], "third"),
    ],
)
def test_a_refused_task_never_reaches_the_child(check, reason):
    child = Calls()
    result = Guard(child.step, before=check).run("x")
    assert (result.ok, result.metadata["violations"], child) == (False, [reason], [])
    assert reason in result.error


def test_a_result_that_passes_is_the_childs():
    result = Guard(leak, after=lambda result: result.value == SECRET).run("x")
    assert (result.answer, result.value, result.metadata["raw"]) == (SECRET,) * 3
    assert result.steps[0].text == result.children[0].answer == SECRET


def test_warn_reports_every_violation_and_keeps_the_answer():
    inner = Guard(leak, before=lambda task: "one", after=lambda r: "two", on_violation="warn")
    result = Guard(inner, after=[lambda r: "three", lambda r: "four"], on_violation="warn").run("x")
    assert (result.ok, result.answer) == (True, SECRET)
    assert result.metadata["violations"] == ["one", "two", "three", "four"]


@pytest.mark.parametrize("check", [clean, lambda r: int(r.answer), lambda r: f"Said {r.answer}"])
@pytest.mark.parametrize(
    "around",
    [
        lambda guard: guard,
        Runner,
        lambda guard: PatternChain([guard, str], stop_on_failure=False),
        lambda guard: Fallback([guard, str]),
    ],
)
def test_a_withheld_answer_is_only_in_the_trace(around, check):
    result = around(Guard(leak, after=check)).run("x")
    assert "ZEBRA" not in shown(result)
    assert SECRET in [span.answer for span in result.trace.walk()]


def test_a_withheld_result_is_a_failure_with_nothing_in_it():
    result = Guard(leak, after=clean).run("x")
    assert (result.ok, result.answer, result.value) == (False, "", None)
    assert (result.steps, result.children) == ([], [])
    assert set(result.metadata) == {"guard_steps", "violations"}


def test_the_answer_of_a_failed_child_is_checked_too():
    result = Guard(lambda task: PatternResult(SECRET, ok=False, error=SECRET), after=clean).run("x")
    assert not result.ok and "ZEBRA" not in shown(result)


def typed():
    return Agent(output=int, model=ScriptedModel(lambda messages: SECRET))


def limited():
    return Agent(model=ScriptedModel([RateLimitError("Slow down.", 429)]))


@pytest.mark.parametrize(
    "child",
    [
        typed,
        lambda: lambda task: int(SECRET),
        lambda: PatternChain([leak, lambda text: int(text)]),
        lambda: Do(lambda task: typed().run(task).raise_for_error()),
        lambda: Retry(typed(), backoff=0),
        lambda: Fallback([typed(), limited()]),
        lambda: Parallel([typed(), limited()]),
        lambda: Parallel([typed(), Guard(str, before=lambda task: False)]),
        lambda: Guard(typed(), after=lambda result: True),
        lambda: Guard(typed(), after=lambda result: True, on_violation="warn"),
        lambda: HITL(leak, reviewer=lambda *_: "reject"),
        lambda: PatternChain([leak, Guard(str, before=int)]),
        lambda: Guard(lambda task: int(SECRET), after=lambda result: True),
        lambda: Guard(leak, after=lambda result: f"It says {result.answer[-5:]}."),
        lambda: Agent(model=[ScriptedModel([ServerError(SECRET, 500)]), limited().model]),
        lambda: Runner(
            PatternChain([leak, Ask()]), model=echo_model(), budget=Budget(model_calls=0)
        ),
    ],
)
@pytest.mark.parametrize("around", [Runner, lambda guard: Fallback([guard, str])])
def test_the_work_of_a_child_that_fails_with_no_answer_is_only_in_the_trace(child, around):
    result = around(Guard(child(), after=clean)).run("x")
    assert "ZEBRA" not in shown(result)
    assert "ZEBRA" in str(result.trace.to_dict())


@pytest.mark.parametrize(
    "reply",
    [
        Raw({"error": {"message": f"Cannot parse: {SECRET}"}}, 500),
        Raw({"error": {"message": f"Cannot parse: {SECRET}"}}, 200),
        Raw({"error": {"message": "Bad call.", "failed_generation": SECRET}}, 400),
        Raw({"text": SECRET}, 200),
    ],
)
def test_a_servers_error_that_quotes_the_reply_is_withheld(reply):
    with StubServer([reply]) as server:
        model = OpenAIChat("m", base_url=server.url, api_key="k", max_retries=0)
        result = Guard(Agent(model=model), after=clean).run("x")
    assert (
        not result.ok and "ZEBRA" not in shown(result) and "which is in the trace" in result.error
    )
    assert isinstance(result.exception, ServerError) == (reply.status != 400)


@pytest.mark.parametrize(
    ("child", "stop_reason", "error"),
    [
        (limited, "error", "Slow down."),
        (lambda: Fallback([typed(), limited()]), "error", "Slow down."),
        (typed, "error", "Agent failed with OutputError."),
        (lambda: Guard(str, before=lambda task: "rude"), "error", "Guard ended as error"),
        (
            lambda: HITL(leak, reviewer=lambda *_: {"decision": "reject", "text": "No."}),
            "rejected",
            "No.",
        ),
        (
            lambda: Runner(Ask(), model=echo_model(), budget=Budget(model_calls=0)),
            "budget",
            "ended as budget",
        ),
    ],
)
def test_a_failure_with_no_answer_still_says_how_it_ended(child, stop_reason, error):
    result = Guard(child(), after=lambda result: False).run("x")
    assert (result.stop_reason, result.metadata["unchecked"]) == (stop_reason, True)
    assert error in result.error
    assert isinstance(result.exception, RateLimitError) == ("Slow" in error)


def test_an_inner_guards_refusal_stays_one():
    inner = Guard(str, before=lambda task: "rude")
    result = Guard(inner, after=clean).run("x")
    assert (result.error, result.metadata["violations"]) == (inner.run("x").error, ["rude"])
    assert Guard(inner, after=lambda result: False).run("x").metadata["violations"] == [
        "[withheld]"
    ]


@pytest.mark.parametrize(
    "child",
    [
        lambda: Critique(lambda task: "A draft.", typed()),
        lambda: Retry(lambda task: "A draft.", accept=lambda result: int(SECRET)),
        lambda: Fallback(
            [
                lambda task: PatternResult(ok=False, error="no"),
                lambda task: PatternResult(ok=False, error=f"no {SECRET}"),
                lambda task: PatternResult("A draft.", ok=False, error="not good"),
            ]
        ),
        lambda: Fallback([typed(), lambda task: PatternResult("A draft.", ok=False, error="no")]),
    ],
)
def test_the_error_beside_an_answer_that_passes_quotes_no_unchecked_reply(child):
    assert "ZEBRA" in child().run("x").error
    result = Guard(child(), after=clean).run("x")
    assert (result.ok, result.answer) == (False, "A draft.")
    assert "[withheld]" in result.error and "ZEBRA" not in f"{result} {result.exception!r}"


@pytest.mark.parametrize(
    "child",
    [
        lambda: Parallel([boom, Guard(str, before=lambda task: False)]),
        lambda: Do(lambda task: boom(Guard(str, before=lambda task: False).run(task).answer)),
        lambda: Do(lambda task: boom(limited().run(task).answer)),
    ],
)
def test_a_crash_is_not_taken_for_another_failure_beside_it(child):
    result = Guard(child(), after=clean).run("x")
    assert "boom" in result.error and result.metadata["violations"] == []
    assert isinstance(result.exception, RuntimeError)


@pytest.mark.parametrize("check", [lambda r: "ZEBRA" not in str(r.value), lambda r: r.value.text])
@pytest.mark.parametrize("child", [typed, lambda: Parallel([boom, typed()])])
def test_a_check_of_the_value_lets_no_bad_reply_through_in_the_error(child, check):
    assert "ZEBRA" not in shown(Guard(child(), after=check).run("x"))


def test_a_providers_error_keeps_its_class_and_status():
    model = ScriptedModel([RefusalError(SECRET, 400)])
    result = Guard(Agent(model=model), after=clean).run("x")
    assert (type(result.exception), result.exception.status) == (RefusalError, 400)
    assert "ZEBRA" not in shown(result)


def test_a_warning_is_not_told_as_the_cause_of_a_failure():
    inner = Guard(
        Do(lambda task: PatternResult(ok=False, error="down")), before=str, on_violation="warn"
    )
    assert Guard(inner, after=clean).run("long").error == "down"


@pytest.mark.parametrize("guards", [1, 2])
def test_a_rejection_keeps_its_reason_and_its_note_in_the_conversation(guards):
    agent = Agent(model=(model := ScriptedModel([SECRET, "Fine."])), memory=Conversation())
    tree = HITL(agent, reviewer=lambda *_: {"decision": "reject", "text": "Not today."})
    for _ in range(guards):
        tree = Guard(tree, after=clean)
    assert tree.run("x").error == "Not today."
    agent.run("So?")
    told = [message.text for message in model.calls[-1]]
    assert told == ["x", "(A person turned this request down.)", "So?"]


def test_an_inner_guard_that_a_budget_stopped_is_a_stop():
    inner = Runner(Guard(Ask(), after=clean), model=echo_model(), budget=Budget(model_calls=0))
    assert Guard(inner, after=clean).run("x").stop_reason == "budget"


def test_a_failure_takes_no_turn_from_before_the_guard():
    agent = Agent(model=(model := ScriptedModel(["First.", "Fine."])), memory=Conversation())
    PatternChain([agent, lambda text: "", Guard(limited(), after=clean)]).run("x")
    agent.run("So?")
    assert [message.text for message in model.calls[-1]] == ["x", "First.", "So?"]


def test_an_answer_that_a_later_failure_left_unchecked_is_not_remembered():
    model = ScriptedModel([SECRET, "Fine."])
    agent = Agent(model=model, memory=Conversation())
    Guard(PatternChain([agent, boom]), after=clean).run("x")
    agent.run("So?")
    assert "ZEBRA" not in str(model.calls[-1])


def test_a_stop_before_the_checks_shows_nothing():
    guard = Guard(PatternChain([leak, Ask()]), after=clean)
    result = Runner(guard, model=echo_model(), budget=Budget(model_calls=0)).run("x")
    assert result.stop_reason == "budget" and "ZEBRA" not in shown(result)


def test_it_stays_withheld_after_a_resume_from_a_store(tmp_path):
    def fresh():
        pattern = Fallback([Guard(leak, after=clean), HITL()])
        return Runner(pattern, store=tmp_path / "runs.db")

    results = [fresh().run("x", run_id="r"), fresh().resume("r", "approve")]
    results.append(fresh().run("x", run_id="r"))
    assert [result.stop_reason for result in results] == ["suspended", "approved", "approved"]
    assert not any("ZEBRA" in shown(result) for result in results)


def test_a_config_error_in_a_check_reaches_the_caller():
    with pytest.raises(ConfigError, match="must be text"):
        Guard(str, after=lambda result: Do(str).run(result)).run("x")


def test_any_subclass_can_withhold_its_childrens_work():
    class Redact(BasePattern):
        def run(self, task, **kwargs):
            steps = StepLog("redact_steps")
            steps.withheld = True
            return steps.finish(steps.run(leak, task).answer.replace("ZEBRA", "****"))

    result = Redact().run("x")
    assert result.answer == "the code is ****" and "ZEBRA" not in shown(result)


@pytest.mark.parametrize("verdict", [(False, "why"), PatternResult(ok=False, error="why")])
def test_a_verdict_that_is_truthy_but_says_no_is_a_no(verdict):
    assert Guard(str.upper, after=lambda result: verdict).run("x").metadata["violations"] == ["why"]
    assert not Fallback([str.upper], lambda result: verdict).run("x").ok
    assert Guard(str.upper, after=lambda result: (True, "fine")).run("x").ok
