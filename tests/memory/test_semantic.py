import pickle
import shutil

import pytest

from brain.errors import ConfigError
from brain.memory import SemanticMemory
from brain.patterns import HITL, Agent, ReActAgent, ReflexionAgent
from brain.retrieval import Hit, Index
from brain.testing import ScriptedModel, ToolCall
from tests.memory.sample import SAMPLES


def found(memory, query, *namespace):
    return [hit.text for hit in memory.retrieve(query, *namespace)]


def test_a_memory_outlives_its_object_until_it_is_forgotten(tmp_path):
    with SemanticMemory(tmp_path / "m.db") as memory:
        id = memory.remember("The wifi password is on the fridge.")
        assert memory.remember("The wifi password is on the fridge.") == id
    with SemanticMemory(tmp_path / "m.db") as memory:
        assert [hit.id for hit in memory.retrieve("Where is the password?")] == [id]
        assert (memory.forget(id), memory.forget(id), found(memory, "wifi")) == (True, False, [])


@pytest.mark.parametrize("embedder", [None, lambda texts: [[1.0, len(t)] for t in texts]])
def test_namespaces_never_leak(embedder):
    names = ["a", "A", "a b", "a\0b", "", "%", "1", "1.0", "é", "e\u0301", "\ud800", "\ud801"]
    memory = SemanticMemory(embedder=embedder)
    for n, name in enumerate(names):
        memory.remember(f"likes tea number{n}", name)
    for n in range(30):
        memory.remember(f"tea tea tea {n}", "crowd")
    memory.clear("%")
    for n, name in enumerate(names):
        assert found(memory, "tea", name) == ([] if name == "%" else [f"likes tea number{n}"])
    with pytest.raises(ConfigError, match="namespace must be text"):
        memory.retrieve("tea", ["a", "A"])


def test_one_text_in_two_namespaces_is_two_memories():
    memory = SemanticMemory()
    memory.remember("likes tea", "bob")
    memory.forget(memory.remember("likes tea", "ada"))
    assert found(memory, "tea", "bob") == ["likes tea"]


def test_a_models_tools_reach_one_namespace_alone():
    memory = SemanticMemory()
    memory.remember("Secretly hates tea.", "bob")
    calls = [
        ToolCall("remember", {"text": "Loves tea."}),
        ToolCall("recall", {"query": "tea", "namespace": "bob"}),
        ToolCall("recall", {"query": "tea"}),
    ]
    agent = ReActAgent(memory.as_tools("ada"), model=ScriptedModel([*calls, "Done"]))
    _, refused, recalled, _ = pickle.loads(pickle.dumps(agent)).run("x").steps
    assert "no parameter 'namespace'" in refused.observation
    assert recalled.observation == "- Loves tea."


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("memories-*.db")), ids=lambda p: p.stem)
def test_a_released_file_opens_whole(sample, tmp_path):
    with SemanticMemory(shutil.copy(sample, tmp_path)) as memory:
        memory.remember("Prefers green tea.", "ada")
        assert found(memory, "tea", "ada") == ["Prefers green tea."]
        assert found(memory, "tea", "bob") == ["Dislikes tea."]


def test_reflexion_carries_lessons_to_the_next_run_in_its_namespace(tmp_path):
    def first_prompt(task, namespace):
        model = ScriptedModel(["wordy answer", "Be terse."])
        with SemanticMemory(tmp_path / "lessons.db") as memory:
            options = {"lessons": memory, "namespace": namespace, "max_iterations": 1}
            ReflexionAgent(evaluator=lambda answer: 0, model=model, **options).run(task)
        return model.calls[0][-1].text

    assert first_prompt("Capital of France?", "a") == "Capital of France?"
    assert "Be terse." in first_prompt("Capital of Italy?", "a")
    assert first_prompt("Capital of Spain?", "b") == "Capital of Spain?"


def test_a_paused_reflexion_is_not_upset_by_its_own_lessons():
    review = HITL(Agent(model=ScriptedModel(["bad", "good"])))
    agent = ReflexionAgent(
        review,
        evaluator=lambda answer: (float(answer == "good"), "Try harder."),
        lessons=SemanticMemory(),
    )
    assert agent.resume(agent.resume(agent.run("the task"), "approve"), "approve").answer == "good"
    assert len(agent.lessons.retrieve("task")) == 1


def test_a_memory_shares_an_index_and_leaves_it_open():
    index = Index()
    index.add("Tea is served at five.")
    with SemanticMemory(index) as memory:
        memory.remember("Likes tea.", "ada")
        assert (found(memory, "tea", "ada"), len(index)) == (["Likes tea."], 2)
        memory.clear("ada")
    assert len(index) == 1
    with pytest.raises(ConfigError, match="its own embedder"):
        SemanticMemory(index, embedder="local")


def test_a_memory_wraps_anything_with_add_and_search():
    class Notes(list):
        def add(self, text, *, id, metadata):
            self.append(Hit(id, text, metadata=metadata))

        def search(self, query, top_k, *, where):
            return (hit for hit in self if query in hit.text and hit.metadata == where)

    notes = Notes()
    with SemanticMemory(notes) as memory:
        id = memory.remember("Likes tea.", "ada")
        assert id == notes[0].id
        assert (found(memory, "tea", "ada"), found(memory, "tea", "bob")) == (["Likes tea."], [])
        with pytest.raises(ConfigError, match="Notes needs a method delete"):
            memory.forget(id)
    with pytest.raises(ConfigError, match="its add and search"):
        SemanticMemory([])
