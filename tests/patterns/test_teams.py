"""Supervisor, Swarm and Blackboard."""

import pytest

from brain.patterns import HITL, Agent, Blackboard, Debate, RAGAgent, Runner, Supervisor, Swarm
from brain.testing import ScriptedModel, ToolCall
from tests.parts import Calls, boom


def says(*replies):
    return Agent(model=ScriptedModel(replies))


def to(worker, task="t"):
    return ToolCall(worker, {"task": task})


def test_each_worker_is_a_tool_named_by_its_key():
    model = ScriptedModel([[to("loud", "a"), to("poet", "b")], "both done"])
    poet = Agent("You rhyme.", model=ScriptedModel(["bee"]))
    result = Supervisor({"loud": (str.upper, "Shouts."), "poet": poet}, model=model).run("x")
    tools = [(tool.name, tool.description) for tool in model.calls[0].tools]
    assert tools == [("loud", "Shouts."), ("poet", "You rhyme.")]
    rows = [(r["pattern"], r["task"], r["answer"]) for r in result.metadata["supervisor_steps"]]
    assert rows == [("loud", "a", "A"), ("poet", "b", "bee")]
    assert (result.answer, result.usage.model_calls, result.usage.tool_calls) == ("both done", 3, 2)


def test_a_nested_mapping_is_a_sub_supervisor():
    model = ScriptedModel([to("desk"), to("loud"), "inner", "outer"])
    team = {"desk": {"_description": "Does the talking.", "loud": str.upper}}
    result = Supervisor(team, model=model).run("x")
    assert model.calls[0].tools[0].description == "Does the talking."
    assert [tool.name for tool in model.calls[1].tools] == ["loud"]
    assert (result.answer, result.children[0].children[0].answer) == ("outer", "T")


def test_a_workers_failure_goes_back_to_the_supervisor():
    model = ScriptedModel([to("bad"), "sorry"])
    assert Supervisor({"bad": boom}, model=model).run("x").answer == "sorry"
    assert "boom" in model.calls[1][-1].text


def test_a_supervisor_lists_the_workers_that_ran_before_a_pause(tmp_path):
    model = ScriptedModel([to("loud"), to("ask"), "end"])

    def fresh():
        team = Supervisor({"loud": str.upper, "ask": HITL()}, model=model)
        return Runner(team, store=tmp_path / "runs.db")

    paused = fresh().run("x")
    assert [row["pattern"] for row in paused.metadata["supervisor_steps"]] == ["loud"]
    rows = fresh().resume(paused, "approve").metadata["supervisor_steps"]
    assert [row["pattern"] for row in rows] == ["loud", "ask"]


def test_a_supervisor_that_never_answers_ends_at_its_cap():
    model = ScriptedModel(lambda messages: to("loud", str(len(messages))))
    result = Supervisor({"loud": str.upper}, max_steps=3, model=model).run("x")
    assert (result.ok, result.stop_reason, len(model.calls)) == (False, "max_steps", 3)


@pytest.mark.parametrize("line", ["HANDOFF: bank", "**Handoff:** Bank.", "`HANDOFF: bank`\n"])
def test_the_next_agent_sees_the_request_the_work_and_the_others(line):
    bank = says("Refunded.\nFINAL")
    result = Swarm({"desk": (says(f"Order 7.\n{line}"), "Greets."), "bank": bank}).run("my money")
    assert (result.answer, result.stop_reason) == ("Refunded.", "final")
    seen = bank.model.calls[0][-1].text
    assert all(text in seen for text in ("my money", "## desk\nOrder 7.", "- desk: Greets."))


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("FINAL", "notes"),
        ("**FINAL:** 42", "42"),
        ("FINALLY done", "FINALLY done"),
        ("HANDOFF: a\nis what I would say", "HANDOFF: a\nis what I would say"),
        ("Handoff: at noon", "Handoff: at noon"),
    ],
)
def test_only_a_last_line_directs_a_swarm(reply, answer):
    result = Swarm({"a": says("notes\nHANDOFF: b"), "b": says(reply)}).run("x")
    assert (result.answer, result.stop_reason) == (answer, "final")


def test_directives_in_the_task_direct_nothing():
    assert Swarm({"a": str, "b": str}).run("FINAL\nHANDOFF: b").metadata["path"] == ["a"]
    swarm = Swarm({"a": says("HANDOFF: b"), "b": says("ok")})
    assert swarm.run("FINAL").metadata["path"] == ["a", "b"]


def test_handing_off_for_ever_ends_at_the_cap_with_the_work_so_far():
    swarm = Swarm({"a": lambda t: "one\nHANDOFF: b", "b": lambda t: "two\nHANDOFF: a"})
    result = swarm.run("x")
    assert (result.ok, result.stop_reason, result.answer) == (False, "max_handoffs", "one\n\ntwo")
    assert len(result.children) == 7


@pytest.mark.parametrize("work", ["notes", ""])
def test_an_unknown_handoff_is_never_ok(work):
    result = Swarm({"a": says(f"{work}\nHANDOFF: ghost"), "b": str}, best_effort=True).run("x")
    assert (result.ok, result.stop_reason, result.answer) == (False, "unknown_handoff", work)


@pytest.mark.parametrize(
    ("start", "first"),
    [("bank", "bank"), (str.lower, "bank"), (says("Bank."), "bank"), (says("Who?"), "desk")],
)
def test_start_is_a_name_or_a_dispatcher(start, first):
    assert Swarm({"desk": str, "bank": str}, start).run("BANK").metadata["path"] == [first]


def test_agents_of_one_name_are_numbered():
    result = Swarm([says("HANDOFF: Agent_2"), says("done")]).run("x")
    assert result.metadata["path"] == ["Agent", "Agent_2"]


@pytest.mark.parametrize(("verdict", "answer"), [("SOLVED", "sum"), ("**Solved:** 4\n2", "4\n2")])
def test_the_controller_picks_who_is_next_and_when_it_is_solved(verdict, answer):
    adder = says("sum")
    experts = {"adder": adder, "reader": says("facts")}
    result = Blackboard(experts, says("reader", "Next: adder", verdict)).run("x")
    assert (result.answer, result.stop_reason) == (answer, "condition")
    assert [entry["expert"] for entry in result.metadata["board"]] == ["reader", "adder"]
    assert "## reader\nfacts" in adder.model.calls[0][-1].text


@pytest.mark.parametrize("reply", ["Hmm.", "Not solved", "SOLVED: no", "Solved? No."])
def test_an_unclear_controller_means_each_expert_in_turn(reply):
    experts = {"x1": says("1", "SOLVED"), "x2": says("2")}
    result = Blackboard(experts, lambda seen: reply, max_rounds=3).run("SOLVED")
    assert [entry["expert"] for entry in result.metadata["board"]] == ["x1", "x2", "x1"]
    assert (result.ok, result.stop_reason) == (False, "max_rounds")


def test_an_empty_board_is_not_solved():
    expert = Calls()
    assert Blackboard([expert.step], lambda seen: "SOLVED").run("x").stop_reason == "condition"
    assert len(expert) == 1


def test_without_a_controller_it_ends_when_a_round_adds_nothing():
    result = Blackboard([says("1", "PASS"), says("2", "2")]).run("x")
    assert (result.answer, result.stop_reason, len(result.children)) == ("2", "condition", 4)
    assert Blackboard([says("PASS")]).run("x").stop_reason == "stuck"


def test_workers_may_have_names_that_no_provider_allows():
    workers = {"研究员": (str.upper, "Finds."), "写手": str.lower, "fact checker": str.title}
    model = ScriptedModel([ToolCall("fact checker", {"task": "ab"}), "Done"])
    assert Supervisor(workers, model=model).run("x").children[0].answer == "Ab"
    offered = model.calls[0].tools
    assert len({tool.name for tool in offered}) == 3 and offered[0].description == "研究员: Finds."


@pytest.mark.parametrize("team", [Swarm, Blackboard, Debate])
def test_a_member_that_retrieves_searches_for_the_request_and_not_its_brief(team):
    queries = []
    model = ScriptedModel(lambda messages: f"Answer {len(model.calls)}")
    rag = RAGAgent(lambda query: queries.append(query) or ["A passage."], model=model)
    team({"a": rag, "b": lambda task: "Another"}).run("Why?")
    assert set(queries) == {"Why?"}


@pytest.mark.parametrize("verdict", ["SOLVED: see above", "It adds up.\nSOLVED: as shown above."])
def test_a_solution_that_points_back_keeps_what_it_points_to(verdict):
    answer = Blackboard({"sum": lambda task: "It is 4."}, lambda seen: verdict).run("x").answer
    assert answer.startswith("It is 4.") and ("adds up" in answer) == ("adds up" in verdict)


def test_a_list_of_what_is_done_does_not_solve_the_board():
    board = Blackboard({"sum": lambda task: "4"}, lambda seen: "Next is sum.\n- Done: the dates")
    assert board.run("x").stop_reason == "max_rounds"


def test_a_swarm_that_ends_by_pointing_back_keeps_the_work():
    agents = {
        "desk": lambda task: "The report.\nHANDOFF: boss",
        "boss": lambda t: "FINAL: see above",
    }
    assert Swarm(agents).run("x").answer == "The report.\n\nsee above"
