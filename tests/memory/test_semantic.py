import pickle
import shutil

import pytest

from brain.errors import ConfigError
from brain.memory import SemanticMemory
from brain.patterns import ReActAgent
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
