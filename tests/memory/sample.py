"""Writes a sample: `python -m tests.memory.sample KIND VERSION`. A released one stays as it is."""

import sys
from pathlib import Path

from brain.memory import Conversation, SemanticMemory
from brain.patterns import (
    Agent,
    Attachment,
    Chat,
    Guard,
    Message,
    PatternChain,
    Runner,
    ToolCall,
    ask_human,
)
from brain.testing import ScriptedModel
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
    write_chats(path)


def desk(store, sent=None):
    """Since format 3. A guard, a step that redacts, a summary and a person."""

    def reply(messages):
        (sent if sent is not None else []).append([message.text for message in messages])
        return "The gist." if "Summarise" in messages[-1].text else "Noted."

    def review(text):
        return ask_human("Go on?") if text == "Wait" else text

    def redact(text):
        return text.replace("4111", "[card]")

    chain = PatternChain([review, redact, Agent(model=ScriptedModel(reply))])
    guard = Guard(chain, before=lambda text: "bomb" not in text)
    return Runner(Chat(guard, max_tokens=80), store=store)


HISTORY = [Message("user", "Card 4111"), Message("assistant", "Noted.")]


def write_chats(path):
    runner = desk(path)
    for text in (*(f"Order {n} is on card 4111" for n in range(8)), "A bomb"):
        runner.run(text, conversation="zoe")
    runner.run("Card 4111", history=[], context="zoe")
    runner.run("Wait", history=HISTORY, context="zoe", run_id="waiting")


def write_memories(path):
    with SemanticMemory(path) as memory:
        memory.remember("Prefers green tea.", "ada")
        memory.remember("Dislikes tea.", "bob")


if __name__ == "__main__":
    if not (path := SAMPLES / f"{sys.argv[1]}-{sys.argv[2]}.db").exists():
        {"conversations": write_conversations, "memories": write_memories}[sys.argv[1]](path)
