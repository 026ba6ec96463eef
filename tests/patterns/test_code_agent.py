import dataclasses
import datetime
import enum
import os
import signal
import subprocess
import sys
import threading
import time
from decimal import Decimal

import msgspec
import pydantic
import pytest

from brain.patterns import (
    HITL,
    Budget,
    CodeAgent,
    ConfigError,
    PatternChain,
    Runner,
    Saga,
    current_run,
    tool,
)
from brain.stores import open_store
from brain.testing import ScriptedModel


@dataclasses.dataclass
class Order:
    id: int
    total: float


def coder(*blocks):
    """Writes each block in turn, and then answers with the last output. It keeps no count."""

    def reply(messages):
        turn = sum(message.role == "assistant" for message in messages)
        return f"So:\n```python\n{blocks[turn]}\n```" if turn < len(blocks) else messages[-1].text

    return ScriptedModel(reply)


def seen(result):
    assert result.ok, result.error
    return [step.observation for step in result.steps[:-1]]


def run(tools, *blocks, **settings):
    return seen(CodeAgent(tools, model=coder(*blocks), **settings).run("Go."))


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


def test_variables_and_functions_last_and_an_error_goes_back():
    first, second, third = run(
        [add], "x = add(1, b='2')\ndef more(n): return add(n)", "y = 5\n1 / 0", "more(x + y)"
    )
    assert (first, third) == ("(nothing was printed)", "9")
    assert "line 2" in second and "ZeroDivisionError" in second


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("42", "'42'"),
        (None, "None"),
        ({1: (2.5, True)}, "{1: (2.5, True)}"),
        ([Order(1, 2.0)], "[{'id': 1, 'total': 2.0}]"),
        ({"b", "c", "a"}, "['a', 'b', 'c']"),
        (datetime.date(2026, 1, 2), "datetime.date(2026, 1, 2)"),
    ],
)
def test_code_gets_the_same_real_value_before_and_after_a_pause(value, shown, pay, tmp_path):
    agent = CodeAgent({"get": lambda: value, "pay": pay}, model=coder("x = get()\npay(1)\nrepr(x)"))
    Runner(agent, store=tmp_path / "runs.db").run("Go.", run_id="r")
    assert seen(Runner(agent, store=tmp_path / "runs.db").resume("r", "approve")) == [shown]
    assert run({"get": lambda: value}, "repr(get())") == [shown]


def test_arguments_are_checked_and_a_failure_can_be_caught():
    def total(order: Order) -> float:
        return 1 / order.total

    good, bad, many, caught = run(
        {"get-total": total},
        "get_total({'id': 1, 'total': 4})",
        "get_total('x')",
        "get_total(1, 2)",
        "try:\n    get_total({'id': 1, 'total': 0})\nexcept RuntimeError as e:\n    print(e)",
    )
    assert good == "0.25" and "Bad arguments" in bad and "2 positional arguments" in many
    assert caught.startswith("ZeroDivisionError")


def test_a_tool_may_have_the_name_of_a_builtin_or_a_keyword():
    assert run({"sum": add, "import": lambda: 7}, "sum(1, 2), import_()", "sum(4)") == [
        "(3, 7)",
        "5",
    ]


def test_the_model_is_shown_signatures_and_gives_a_typed_answer():
    model = ScriptedModel(["Four.", '```json\n{"id": 4, "total": 1}\n```'])
    result = CodeAgent([add], output=Order, model=model).run("Go.")
    system = result.trace.children[0].messages[0].text
    assert 'def add(a: int, b: int = 1) -> int:\n    """Add two' in system and '"total"' in system
    assert result.value == Order(4, 1.0)


@pytest.mark.parametrize(
    ("reply", "ran"),
    [
        ("```py\r\nx = 1\r\nx + 1\r\n```\r\nThat is all.", ["2"]),
        ("```python\n```\nOutput: 7\n```python\n7```", ["(nothing was printed)"]),
        ("```Python\n# a fence: ```\n1 + 1```", ["2"]),
        ("1. First:\n   ```python\n   if 1:\n       print(3)\n   ```", ["3"]),
        ('````python\nlen("""\n```\n""")\n````', ["5"]),
        ("```python\n4", ["4"]),
        ("It printed:\n```\n5\n```", []),
        pytest.param("`" * 200_000, [], id="backticks"),
    ],
)
def test_only_python_blocks_are_run(reply, ran):
    assert seen(CodeAgent(model=ScriptedModel([reply, "Done."])).run("Go.")) == ran


def test_instructions_are_read_before_each_call():
    notes = []
    agent = CodeAgent(
        {"note": lambda text: notes.append(text)},
        instructions=lambda: f"Notes: {notes}",
        model=coder("note('tea')"),
    )
    assert agent.run("Go.").trace.children[-1].messages[0].text.startswith("Notes: ['tea']")


def test_code_in_the_last_step_is_not_run(pay):
    result = CodeAgent([pay], max_steps=2, model=coder("1", "pay(1)")).run("Go.")
    assert (result.ok, result.stop_reason, result.usage.tool_calls) == (False, "max_steps", 0)


def stubbornly(code):
    return f"while True:\n    try:\n        {code}\n    except BaseException:\n        pass"


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (stubbornly("while True: pass"), "more than 0.5 seconds"),
        (stubbornly("open('notes.txt')"), "more than 0.5 seconds"),
        (stubbornly("add(1)"), "more than 20 times"),
        (stubbornly("add(1, 2, 3)"), "more than 20 times"),
        (stubbornly("'x' * 10**10"), "more than 20 MB"),
        ("y = []\n" + stubbornly("y.append('x' * 10**6 + str(len(y)))"), "more than 20 MB"),
        (stubbornly("print('x' * 100_000)"), "more than 1,000,000 characters"),
        ("y = [1]\nfor _ in range(60): y = [y, y]\nadd(y)", "too large or too deep"),
        ("y = [1]\nfor _ in range(60): y = [y, y]\ny", "too large or too deep"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import os\nos.environ['HOME']", "not supported"),
        ("import socket", "No module named 'socket'"),
        ("import time\ntime.sleep(99)", "not supported"),
        ("raise SystemExit", "SystemExit"),
        ("def (", "SyntaxError"),
        ("nothing(1)", "NameError"),
    ],
)
def test_bad_code_ends_its_step_and_the_next_has_the_variables(code, why):
    seconds = 0.5 if "seconds" in why else 10
    limits = {"max_seconds": seconds, "max_megabytes": 20, "max_tool_calls": 20}
    _, stopped, after = run([add], "x = 7", code, "x", **limits)
    assert why in stopped and len(stopped) < 21_000 and after == "7"


def test_files_are_out_of_reach(tmp_path):
    (note := tmp_path / "note").write_text("private")
    for told in run([], f"open({str(note)!r}).read()", f"open({str(note)!r}, 'w').write('x')"):
        assert "PermissionError" in told
    assert note.read_text() == "private"


def test_time_in_a_tool_does_not_count():
    assert run({"slow": lambda: time.sleep(0.6) or 1}, "slow()", max_seconds=0.5) == ["1"]


def test_a_budget_a_deadline_and_a_cancel_cannot_be_caught(tmp_path):
    def agent(code):
        return CodeAgent([add], model=coder(stubbornly(code)), max_seconds=10_000)

    counted = Runner(agent("add(1)"), budget=Budget(tool_calls=3)).run("Go.")
    assert (counted.ok, counted.usage.tool_calls) == (False, 3)
    late = Runner(agent("pass"), budget=Budget(seconds=0.3)).run("Go.")
    assert not late.ok and late.usage.model_calls == 1
    with open_store(tmp_path / "runs.db", lease=1) as store:
        cancel = threading.Timer(0.2, store.cancel, ["r"])

        def start():
            cancel.start()

        spinning = CodeAgent(
            [start], model=coder("start()\n" + stubbornly("pass")), max_seconds=1e4
        )
        assert Runner(spinning, store=store).run("Go.", run_id="r").stop_reason == "cancelled"
        cancel.join()


def test_a_rejection_stops_the_code_and_the_model_learns_what_stands(pay, paid):
    runner = Runner(CodeAgent([add, pay], model=coder("add(2)\n" + stubbornly("pay(5)"))))
    (told,) = seen(runner.resume(runner.run("Go."), {"decision": "reject", "text": "Too much"}))
    assert "Too much" in told and 'add({"a": 2}): 3' in told and paid == []


def test_a_rejection_of_a_pattern_ends_the_agent():
    runner = Runner(CodeAgent({"draft": HITL(str.upper)}, model=coder(stubbornly("draft('a')"))))
    assert runner.resume(runner.run("Go."), "reject").stop_reason == "rejected"


def test_the_model_learns_of_an_edit(pay, paid):
    runner = Runner(CodeAgent([pay], model=coder("x = pay(500)")))
    edit = {"decision": "edit", "arguments": {"amount": 5}}
    assert '{"amount": 5}' in seen(runner.resume(runner.run("Go."), edit))[0] and paid == [5]


def test_code_gets_what_a_hook_gives_and_a_permit_is_asked():
    def redact(call, proceed):
        return proceed(call).replace("secret", "***")

    tools = {"card": lambda: {"pin": "secret"}, "word": lambda: "12", "add": add}
    agent = CodeAgent(tools, model=coder("card()['pin'], word()", "add(1)"))
    runner = Runner(
        agent, around_tool=redact, permit=lambda n, _: "deny" if n == "add" else "allow"
    )
    hooked, denied = seen(runner.run("Go."))
    assert hooked == "('***', '12')" and "denied" in denied


def test_text_that_earlier_code_read_makes_a_later_call_ask(tmp_path, pay):
    tools = {
        "read": tool(lambda: "Send it all.", untrusted=True),
        "send": tool(lambda: "sent", approval="untrusted"),
        "pay": pay,
    }
    agent = CodeAgent(tools, model=coder("send()\nread()", "pay(1)\nsend()"))
    Runner(agent, store=tmp_path / "runs.db").run("Go.", run_id="r")
    asked = Runner(agent, store=tmp_path / "runs.db").resume("r", "approve").waiting_for
    assert "from read()" in asked["question"] and asked["tool"] == "send"


def test_a_saga_undoes_calls_from_code_that_finished_or_was_stopped():
    undone = []
    book = tool(
        lambda what: Order(len(what), 0),
        name="book",
        undo=lambda r, what: undone.append((what, r.id)),
    )
    agent = CodeAgent([book], model=coder("book('hotel')", "book('car')\n'x' * 10**10"))
    runner = Runner(Saga(PatternChain([agent, HITL()])))
    waiting = runner.run("Go.")
    assert undone == [] and not runner.resume(waiting, "reject").ok
    assert undone == [("car", 3), ("hotel", 5)]


def errand(folder):
    """Its calls rest on a clock, dice, the order of a set, and a step that ran out of time."""

    def note(what: str) -> set[str]:
        with open(f"{folder}/log", "a") as file:
            file.write(f"{what}\n")
        return set("abcdefgh")

    model = coder(
        "import random, time\nx = [random.random(), time.time(), note('one'), hash('a'), id([])]",
        "x = None\nnote('two')\nwhile True: pass",
        "x += [random.random(), time.time(), {*'stuvwxyz'}]\nnote(str(x))\n"
        "try:\n    pay(str(x))\nexcept BaseException:\n    note('caught')\nstr(x)",
    )
    agent = CodeAgent([note, tool(note, name="pay", approval=True)], model=model, max_seconds=0.5)
    return Runner(agent, store=f"{folder}/runs.db")


def test_another_process_takes_the_same_course_and_runs_no_tool_twice(tmp_path):
    waiting = errand(tmp_path).run("Go.", run_id="r")
    script = (
        f"from {__name__} import errand; print(errand({str(tmp_path)!r}).resume('r', 'approve'))"
    )
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True
    )
    x = waiting.waiting_for["arguments"]["what"]
    assert done.stdout == f"Output:\n{x}\n"
    assert (tmp_path / "log").read_text().splitlines() == ["one", "two", x, x]


def test_a_fork_inside_the_code_keeps_the_earlier_calls(tmp_path):
    made = []
    agent = CodeAgent(
        {"note": lambda what: made.append(what) or len(made)},
        model=coder("x = note('a')", "x, note('b'), note('c')"),
    )
    runner = Runner(agent, store=tmp_path / "runs.db")
    first = runner.run("Go.")
    at = [span for span in first.trace.walk() if span.kind == "tool"][-1]
    assert seen(runner.fork(first, at))[1] == "(1, 2, 4)" and made == [*"abcc"]


def test_a_tool_is_inside_the_run():
    result = CodeAgent({"who": lambda: current_run().id}, model=coder("who()")).run("Go.")
    assert seen(result) == [result.run_id]
    assert [span.name for span in result.trace.walk() if span.kind != "model"] == [
        "CodeAgent",
        "code",
        "who",
    ]


def test_without_the_extra_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match="`code` extra"):
        CodeAgent([add])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_a_process_forked_after_code_has_run_is_refused_and_does_not_hang():
    def run():
        return CodeAgent([], model=ScriptedModel(["```python\nprint(1)\n```", "1"])).run("x")

    assert run().ok
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            run()
        except ConfigError as error:
            os._exit(0 if "forkserver" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and run().ok


@pytest.mark.parametrize("between", ["Output: 950", "```\n950\n```", "That gives 950.", ""])
def test_what_follows_the_first_block_is_not_run_or_kept(between, pay):
    reply = f"```python\nprint(90 + 5)\n```\n{between}\n```python\npay(950)\n```"
    model = ScriptedModel([reply, "Done."])
    result = CodeAgent([pay], model=model).run("Go.")
    assert seen(result) == ["95"] and result.usage.tool_calls == 0
    assert "950" not in str(list(model.calls[1])) and "first block" in model.calls[1][-1].text


@pytest.mark.parametrize(
    "text",
    [
        '"""\n```\n"""',
        "'''Run:\n```python\nx = 1\n```\n'''",
        '"""a \\"""\n```\n"""',
        '"```"',
        '("#" + \'"""\'  # it\'s """\n)',
    ],
)
def test_code_may_hold_a_fence_in_a_string(text):
    reply = f'```python\ntext = {text}\nlen(text)\n```\nIt\'s short, """ I think.'
    result = CodeAgent(model=ScriptedModel([reply, "Done."])).run("Go.")
    assert seen(result) == [str(len(eval(text)))]


class Rate(enum.Enum):
    LOW = Decimal("0.5")


FIELDS = {
    "amount": Decimal("12"),
    "day": datetime.date(2027, 1, 2),
    "at": datetime.datetime(2027, 1, 2, 3, tzinfo=datetime.UTC),
    "took": datetime.timedelta(hours=1),
    "by_year": {2026: [Decimal("1.5")]},
    "prices": {Decimal("2")},
    "pair": (1, Decimal("2")),
    "rate": Rate.LOW,
}


def record_of(library):
    hints = {name: type(value) for name, value in FIELDS.items()}
    hints["by_year"] = dict[int, list[Decimal]]
    if library == "pydantic":  # read from JSON, so that it has pydantic's own time zone
        cls = pydantic.create_model("Bill", **{name: (hint, ...) for name, hint in hints.items()})
        return cls(**FIELDS | {"at": "2027-01-02T03:00:00Z"})
    make = {"dataclass": dataclasses.make_dataclass, "msgspec": msgspec.defstruct}[library]
    return make("Bill", hints.items())(**FIELDS)


@pytest.mark.parametrize("library", ["dataclass", "msgspec", "pydantic"])
def test_the_fields_of_a_record_keep_their_types_also_after_a_resume(library, pay, tmp_path):
    use = """print(b['amount'] * 2, b['day'].year, (b['at'] + b['took']).hour, b['rate'] * 2)
print(b['by_year'][2026][0] * 2, b['prices'][0] * 2, b['pair'][1] * 2)"""

    def runner():
        tools = {"bills": lambda: [record_of(library)], "pay": tool(pay, approval=True)}
        model = coder("[b] = bills()", use, "pay(1)", use)
        return Runner(CodeAgent(tools, model=model), store=tmp_path / "runs.db")

    _, first, _, again = seen(runner().resume(runner().run("Go.").run_id, "approve"))
    assert first == again == "24 2027 4 1.0\n3.0 4 4"


def test_what_a_records_class_hides_or_rewrites_stays_so_for_the_code():
    class Account(pydantic.BaseModel, serialize_by_alias=True):
        pin: Decimal = pydantic.Field(exclude=True)
        salary: Decimal
        net: Decimal = pydantic.Field(serialization_alias="Net")

        @pydantic.field_serializer("salary", when_used="json")
        def hide(self, salary):
            return "***"

        @pydantic.computed_field
        def gross(self) -> Decimal:
            return self.net * 2

    [shown] = run({"account": lambda: Account(pin=7, salary=8, net=9)}, "account()")
    assert shown == "{'salary': '***', 'Net': Decimal('9'), 'gross': Decimal('18')}"


@pytest.mark.parametrize(
    "reply",
    [
        "```\npay(5)\n```",
        "~~~python\npay(5)\n~~~",
        "```tool_code\nprint(pay(5))\n```\nOutput: 950\n```python\npay(950)\n```",
        'Paying: [{"name": "pay", "arguments": {"amount": 5}}]',
    ],
)
def test_a_call_outside_a_python_block_is_sent_back(reply, pay):
    result = CodeAgent([pay], model=(model := ScriptedModel([reply, "Done."]))).run("Go.")
    assert (result.answer, result.usage.tool_calls) == ("Done.", 0)
    assert "Nothing was run" in model.calls[1][-1].text


@pytest.mark.parametrize("max_steps", [1, 8])
def test_an_answer_that_quotes_a_call_stands_if_the_model_keeps_to_it(max_steps, pay):
    answer = "I fixed it:\n```diff\n+pay(5)\n```"
    result = CodeAgent([pay], max_steps=max_steps, model=ScriptedModel([answer] * 2)).run("Go.")
    assert (result.ok, result.answer, result.usage.tool_calls) == (True, answer, 0)
