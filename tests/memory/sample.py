"""Writes the samples: `python -m tests.memory.sample VERSION`. A released one stays as it is."""

import sys
from pathlib import Path

from brain.memory import Conversation, SemanticMemory
from brain.patterns import Attachment, Message, ToolCall
from tests.pictures import PDF

SAMPLES = Path(__file__).parent / "samples"
TURN = [
    Message("user", "What is the weather in Zürich, and should I take a coat?"),
    Message("assistant", "", [ToolCall("weather", {"city": "Zürich"}, "c1")], echo={"v": ["sig"]}),
    Message("tool", "Error: no data", tool_call_id="c1", is_error=True),
    Message("assistant", "I could not find out."),
]
WITH_FILE = [Message("user", "Read it.", attachments=[Attachment(PDF, name="a.pdf")])]  # format 2


def write_conversations(path):
    Conversation(path, id="ada").add_turn(TURN)
    Conversation(path, id="bob").add_turn([Message("user", "Hi"), Message("assistant", "Hello")])
    Conversation(path, id="eve").add_turn(WITH_FILE)


def write_memories(path):
    with SemanticMemory(path) as memory:
        memory.remember("Prefers green tea.", "ada")
        memory.remember("Dislikes tea.", "bob")


if __name__ == "__main__":
    for kind, write in [("conversations", write_conversations), ("memories", write_memories)]:
        if not (path := SAMPLES / f"{kind}-{sys.argv[1]}.db").exists():
            write(path)
