"""The files in which the library keeps users' text are readable by their owner alone."""

import os
import sys

import pytest

from brain.memory import Conversation, SemanticMemory
from brain.models import Recorded
from brain.patterns import Agent, Runner
from brain.retrieval import Index
from brain.testing import ScriptedModel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="reads POSIX modes")


def agent(**options):
    return Agent(model=ScriptedModel(lambda messages: "Hi"), **options)


# What makes a file, and the method that writes to it.
KEEPERS = {
    "index": (Index, "add"),
    "semantic memory": (lambda path: SemanticMemory(path, embedder=None), "remember"),
    "conversation": (lambda path: agent(memory=Conversation(path, id="ada")), "run"),
    "store": (lambda path: Runner(agent(), store=path), "run"),
    "cache": (lambda path: Runner(agent(), cache=path), "run"),
    "recording": (lambda path: Agent(model=Recorded(agent().model, path, "auto")), "run"),
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {file.stat().st_mode & 0o777 for file in folder.iterdir()}


@pytest.mark.parametrize("name", KEEPERS)
def test_a_new_file_is_private_and_a_mode_that_was_chosen_stays(name, tmp_path):
    make, method = KEEPERS[name]
    write = getattr(make(path := tmp_path / "kept"), method)
    write("My card is 4111")
    assert modes(tmp_path) == {0o600}  # while it is open, so with any -wal and -shm
    path.chmod(0o640)
    write("It ends in May")
    assert path.stat().st_mode & 0o777 == 0o640


def test_so_is_one_that_a_link_names(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    Index(tmp_path / "link").add("My card is 4111")
    assert modes(tmp_path) == {0o600}
