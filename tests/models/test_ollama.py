"""A prompt that Ollama cuts in silence is an overflow, and one that it reads whole is not."""

import pytest

from brain.errors import ContextOverflowError
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses
from brain.patterns import Agent, Chat, ask_model
from tests.stub_server import Raw

RUSSIAN = "Правительство рассмотрело предложение относительно строительства аэропорта. "


def reply(counted, **more):
    usage = {"prompt_tokens": counted, "completion_tokens": 1, **more}
    return Raw({"choices": [{"message": {"content": "Hi"}}], "usage": usage})


@pytest.fixture
def ollama(serve):
    def build(script, Format=OpenAIChat, name="qwen3"):
        return Format(name, provider="ollama", base_url=serve(script).url, max_retries=0)

    return build


@pytest.mark.parametrize(
    ("prompt", "counted"),
    [
        ("word " * 9000, 4096),
        ("word " * 9000, 40),
        ("word " * 4000, 4090),
        ("word " * 5000, 2050),
        ("word " * 7000, 6000),
        ("政府正在考虑建设新的机场。" * 2000, 6000),
    ],
    ids=range(6),
)
def test_a_cut_prompt_is_an_overflow_that_counts_its_tokens(ollama, prompt, counted):
    result = Agent(model=ollama([reply(counted)])).run(prompt)
    assert isinstance(result.exception, ContextOverflowError)
    assert "OLLAMA_CONTEXT_LENGTH" in result.error
    assert result.usage.input_tokens == result.exception.usage.input_tokens == counted


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("word " * 9000, reply(9020)),
        ("word " * 9000, reply(0)),
        ("word " * 9000, reply(40, prompt_tokens_details={"cached_tokens": 8980})),
        ("information " * 3950, reply(3970)),
        (RUSSIAN * 300, reply(3300)),
        (f"| a{' ' * 60}|\n" * 500, reply(2520)),
        ("word " * 9, reply(5)),
    ],
    ids=range(7),
)
def test_a_prompt_that_was_read_whole_is_answered(ollama, prompt, answer):
    assert ask_model(prompt, model=ollama([answer])).text == "Hi"


@pytest.mark.parametrize("first", [500, 9000])
def test_a_server_that_leaves_its_cache_out_of_the_count_raises_no_false_alarm(ollama, first):
    model = ollama([reply(first + 20), reply(9), reply(3010), reply(4096)])
    messages = [Message("user", "word " * first)]
    for more in "And?", "word " * 3000, "word " * 9000:
        messages += [ask_model(messages, model=model).message, Message("user", more)]
    with pytest.raises(ContextOverflowError):
        ask_model(messages, model=model)


def test_a_chat_is_summarised_when_ollama_drops_its_first_message(ollama):
    read = []

    def cutting(seen):
        kept = [message["content"] for message in seen.body["messages"]]
        while len(kept) > 1 and len(" ".join(kept).split()) > 4096:
            del kept[0]
        read.append(words := " ".join(kept).split()[-4096:])
        usage = {"prompt_tokens": len(words) + 4 * len(kept)}
        is_summary = "summar" in kept[-1].lower()
        said = "Allergic to peanuts." if is_summary and "peanuts." in words else "Hi"
        return Raw({"choices": [{"message": {"content": said}}], "usage": usage})

    chat = Chat(Agent(model=ollama(cutting)))
    for message in "Allergic to peanuts. " + "word " * 3000, "word " * 900, "word " * 400:
        assert chat.run(message, conversation="ada").ok
    assert "Allergic to peanuts." in " ".join(read[-1])


def test_a_small_cut_shows_against_the_count_of_the_turn_before(ollama):
    model = ollama([reply(4000), reply(4050)])
    messages = [Message("user", "No nuts. " * 30), Message("user", "information " * 3000)]
    messages += [ask_model(messages, model=model).message, Message("user", "word " * 130)]
    with pytest.raises(ContextOverflowError):
        ask_model(messages, model=model)


def test_reasoning_that_the_template_leaves_out_is_no_cut(ollama):
    model, thought = (
        ollama([reply(5000), reply(3200)]),
        {"ollama": {"message": {"reasoning": "Hm"}}},
    )
    messages = [Message("user", "word " * 3000), Message("assistant", "So", echo=thought)]
    messages += [ask_model(messages, model=model).message, Message("user", "word " * 130)]
    assert ask_model(messages, model=model).text == "Hi"


@pytest.mark.parametrize("Format", [OpenAIResponses, Anthropic])
def test_a_cut_is_noticed_on_ollamas_other_formats(ollama, Format):
    text = {"type": "output_text", "text": "Hi"}
    body = {
        "output": [{"type": "message", "content": [text]}],
        "content": [{**text, "type": "text"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 4096, "output_tokens": 1},
    }
    with pytest.raises(ContextOverflowError):
        ask_model("word " * 9000, model=ollama([Raw(body)], Format))


def test_ollamas_cloud_refuses_by_itself_so_its_count_is_not_checked(ollama):
    assert ask_model("word " * 9000, model=ollama([reply(40)], name="gpt-oss:120b-cloud")).text
