"""Conversations on a server whose chat template demands that the roles alternate."""

import pytest

from brain.models import Local, Message, OpenAIChat, Request, ToolCall
from brain.patterns import Agent, Attachment, Chat, ReActAgent, Runner
from tests.catalogue import AGENTS, COMBINATORS, every_pattern
from tests.models.tiny_model import CHATML, write_checkpoint
from tests.pictures import image
from tests.strict_vendors import alternating

OPENING = "user:(The conversation begins.)"
CALLS = [ToolCall("look", {}, id="a"), ToolCall("look", {}, id="b")]
RESULTS = [Message("tool", "Sun", tool_call_id=call.id) for call in CALLS]


def said(*turns):
    return [Message(*turn.split(":")) for turn in turns]


@pytest.fixture
def send(serve):
    """Gives the messages that arrive at the server."""

    def sent(messages, name="m", **settings):
        server = serve(alternating)
        OpenAIChat(name, base_url=server.url, **settings).complete(Request(messages))
        return server.requests[0].body["messages"]

    return sent


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (["user:a", "user:b", "user:c"], ["user:a\n\nb\n\nc"]),
        (
            ["user:a", "assistant:b", "assistant:c", "user:d"],
            ["user:a", "assistant:b\n\nc", "user:d"],
        ),
        (["assistant:Hi", "user:a"], [OPENING, "assistant:Hi", "user:a"]),
        (["system:s", "assistant:Hi", "user:a"], ["system:s", OPENING, "assistant:Hi", "user:a"]),
        (["system:s", "user:a", "system:t", "user:b"], ["system:s\n\nt", "user:a\n\nb"]),
        (["assistant:", "user:a", "assistant: ", "user:b"], ["user:a\n\nb"]),
        (["user:", "user:a", "user:"], ["user:a"]),
        (["user:"], ["user:"]),
    ],
)
def test_the_roles_alternate(send, given, sent):
    assert [f"{turn['role']}:{turn['content']}" for turn in send(said(*given))] == sent


def test_joined_messages_keep_their_attachments_in_place(send):
    shown = Message("user", "b", attachments=[Attachment(image())])
    [turn] = send([*said("user:a"), shown, *said("user:", "user:c")])
    assert [part.get("text", part["type"]) for part in turn["content"]] == [
        "a",
        "b",
        "image_url",
        "c",
    ]


def test_joined_messages_keep_their_calls_and_reasoning(send):
    def echo(thought, **more):
        return {"ollama": {"message": {"reasoning": thought}, **more}}

    remark = Message("assistant", "I will look.", echo=echo("One."))
    calls = Message("assistant", "", CALLS, echo=echo("Two.", calls=[None, {"signed": 1}]))
    _, turn, *results = send([*said("user:a"), remark, calls, *RESULTS], provider="ollama")
    assert (turn["content"], turn["reasoning"]) == ("I will look.", "One.\n\nTwo.")
    assert [call.get("extra_content") for call in turn["tool_calls"]] == [None, {"signed": 1}]
    assert [result["tool_call_id"] for result in results] == ["a", "b"]


@pytest.mark.parametrize("name", ["Mistral-Small-3.2", "devstral", "google/gemma-3-4b-it"])
def test_the_assistant_has_a_turn_between_a_tool_and_the_user(send, name):
    sent = send([*said("user:a"), Message("assistant", "", CALLS), *RESULTS, *said("user:b")], name)
    assert [turn["role"] for turn in sent[-3:]] == ["tool", "assistant", "user"]


def test_the_trace_has_the_messages_as_they_were_given(serve):
    history = said("assistant:Hi", "user:a")
    model = OpenAIChat("m", base_url=serve(alternating).url)
    result = Chat(Agent(model=model)).run("b", history=history)
    [call] = [span for span in result.trace.walk() if span.kind == "model"]
    assert result.ok
    assert list(call.messages[-3:]) == [*history, *said("user:b")]


def test_every_pattern_alternates(serve):
    server = serve(alternating)
    model = OpenAIChat("mistral", base_url=server.url)
    for name in [*AGENTS, *COMBINATORS]:
        Runner(every_pattern(name, ReActAgent({"look": lambda: "Sun"})), model=model).run("Go")
    assert server.requests
    assert not [seen.body for seen in server.requests if getattr(alternating(seen), "status", 0)]


def test_the_embedded_model_alternates_too(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAIN_CACHE_DIR", str(tmp_path / "cache"))
    check = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Conversation roles must alternate') }}{% endif %}{% endfor %}"
    )
    model = Local(write_checkpoint(tmp_path / "tiny", check + CHATML), max_tokens=4, threads=1)
    assert model.complete(Request(said("assistant:Hi", "user:a", "user:b"))).text
