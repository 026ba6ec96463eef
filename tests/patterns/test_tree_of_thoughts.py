import pytest

from brain.patterns import Budget, Reply, Runner, TreeOfThoughts, ask_model
from brain.testing import ScriptedModel
from tests.parts import echo_model


def letters(task, thoughts):
    return ["a", "a", "b", "c", "d"]


def even(task, thoughts):
    return 0


def broken(task, thoughts):
    return 1 / (2 - len(thoughts)) < 0


def test_duplicates_are_scored_once_breadth_caps_and_ties_keep_their_order():
    scored = []
    search = TreeOfThoughts(letters, lambda task, path: scored.append(path) or 1, depth=1, beam=9)
    assert search.run("x").metadata["beam"] == [["a"], ["b"], ["c"]]
    assert sorted(scored) == [("a",), ("b",), ("c",)]


def test_a_level_with_no_proposals_ends_the_search():
    result = TreeOfThoughts(lambda task, path: [] if path else ["a"], even).run("x")
    assert (result.ok, result.answer, result.metadata["beam"]) == (True, "a", [["a"]])
    result = TreeOfThoughts(lambda task, path: [], even).run("x")
    assert (result.ok, result.stop_reason) == (False, "stuck")


def test_a_solution_ends_the_search_whatever_its_score():
    search = TreeOfThoughts(letters, even, solved=lambda task, path: "".join(path) == task)
    result = search.run("bc")
    assert (result.answer, result.stop_reason) == ("b\nc", "condition")
    assert search.run("zz").stop_reason == "max_steps"


@pytest.mark.parametrize("reply", ['{"thoughts": ["p", "q", "r"]}', "1. p\n2. q\n3. r", "p\nq\nr"])
def test_models_propose_and_score_and_no_score_is_not_a_zero(reply):
    judge = ScriptedModel(["Score: 0.1", "Hard to say.", '{"score": 0.9}'])
    result = TreeOfThoughts(ScriptedModel([reply]), judge, depth=1, max_workers=1).run("x")
    assert (result.metadata["beam"], result.metadata["scores"]) == ([["r"], ["q"]], [0.9, None])


@pytest.mark.parametrize("options", [{"evaluator": broken}, {"evaluator": even, "solved": broken}])
def test_a_function_that_raises_keeps_the_beam(options):
    result = TreeOfThoughts(letters, **options).run("x")
    assert not result.ok and "division by zero" in result.error
    assert result.metadata["beam"] == [["a"], ["b"]]


@pytest.mark.parametrize("text", ['{"thoughts": ["p", "q", "half a th', "1. p\n2. q\n3. half a th"])
def test_a_reply_that_is_cut_off_gives_its_whole_thoughts(text):
    search = TreeOfThoughts(ScriptedModel([Reply(text, cut_off=True)]), even, depth=1, beam=3)
    assert search.run("x").metadata["beam"] == [["p"], ["q"]]


def test_functions_are_not_called_again_on_a_resume(tmp_path):
    asked = []

    def propose(task, path):
        asked.append(path)
        return ["a\nb", "c"]

    def fresh(calls):
        search = TreeOfThoughts(propose, lambda task, path: len(ask_model(path[-1]).text), depth=2)
        budget = Budget(model_calls=calls)
        return Runner(search, model=echo_model(), budget=budget, store=tmp_path / "runs.db")

    assert fresh(3).run("x", run_id="r").stop_reason == "budget"
    assert fresh(6).resume("r").metadata["beam"][0] == ["a\nb", "a\nb"]
    assert len(asked) == 3


def test_it_solves_69_of_the_recorded_games_of_24_as_their_log_does(shared_data):
    games = {game["task"]: game for game in shared_data("game24.jsonl")}

    def after(task, thoughts):
        return games[task]["proposals"].get("\n".join(thoughts), {})

    search = TreeOfThoughts(
        lambda task, thoughts: list(after(task, thoughts)),
        lambda task, thoughts: after(task, thoughts[:-1])[thoughts[-1]],
        breadth=50,
        beam=5,
        depth=4,
    )
    solved = sum(
        any("\n".join(path) in game["solutions"] for path in search.run(task).metadata["beam"])
        for task, game in games.items()
    )
    assert (solved, len(games)) == (69, 100)
