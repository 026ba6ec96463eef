"""Results that are too large for a prompt are set aside, and the run goes on."""

import pytest

from brain.errors import ContextOverflowError
from brain.patterns import Attachment, CodeAgent, ReActAgent, Runner, tool
from brain.testing import ScriptedModel, ToolCall
from tests import pictures


def within(most, replies):
    """A model that refuses a prompt of over `most` characters, where a file counts by its bytes."""
    left = list(replies)

    def reply(messages):
        files = [file for message in messages for file in message.attachments]
        if sum(len(m.text) for m in messages) + sum(len(file.data) for file in files) > most:
            return ContextOverflowError("too long")
        return left.pop(0)

    return ScriptedModel(reply)


def code(text):
    return f"```python\n{text}\n```"


@pytest.mark.parametrize("window", [None, 3000])
def test_a_code_agents_output_can_be_read_again(window):
    long = code("print('a' * 9000, 'the key is 7431', 'b' * 9000)")
    model = within(12_000, [long, code("read_result(find='the key')"), "Done."])
    model.context_window = window
    result = CodeAgent(model=model).run("Go.")
    assert result.ok and "the key is 7431" in result.steps[1].observation
    prompt = " ".join(message.text for message in model.calls[-1])
    assert "read_result(number=1)" in prompt and "def read_result(" in prompt


def pdf(name):
    return Attachment(b"%PDF-1.4\n" + name.encode() * 20_000 + b"\n%%EOF", name=f"{name}.pdf")


def fetch(names: str):
    return ["Here.", *map(pdf, names)]


def shown(model):
    return "".join(file.name[0] for message in model.calls[-1] for file in message.attachments)


@pytest.mark.parametrize("kind", [ReActAgent, CodeAgent])
@pytest.mark.parametrize(("turns", "most", "kept"), [("a b c", 50_000, "bc"), ("abc", 50_000, "c")])
def test_the_older_files_of_tools_make_room(kind, turns, most, kept):
    calls = [ToolCall("fetch", {"names": names}) for names in turns.split()]
    calls = calls if kind is ReActAgent else [code(f"fetch(**{c.arguments})") for c in calls]
    model = within(most, [*calls, "Done."])
    assert kind([fetch], model=model).run("Go.").ok
    assert shown(model) == kept and "a.pdf is set aside" in str(list(model.calls[-1]))


def test_a_file_that_was_set_aside_can_be_read_by_itself_after_a_resume(tmp_path):
    calls = [ToolCall("fetch", "abc"), ToolCall("wait"), ToolCall("read_result", {"number": 2})]
    model = within(30_000, [*calls, "Done."])

    def runner():
        agent = ReActAgent([fetch, tool(lambda: "", name="wait", approval=True)])
        return Runner(agent, model=model, store=tmp_path / "runs.db")

    assert runner().resume(runner().run("Go.").run_id, "approve").ok
    assert shown(model) == "a"


def test_a_file_that_no_prompt_can_hold_is_named_to_the_model():
    model = within(10_000, [ToolCall("fetch", "a"), "It is too large."])
    assert ReActAgent([fetch], model=model).run("Go.").ok
    assert shown(model) == "" and "a.pdf is set aside" in model.calls[-1][-1].text


def test_claude_is_sent_no_more_large_screenshots_than_it_takes(stubbed_providers):
    from brain.models import Anthropic

    def screenshot(number: int):
        return Attachment(pictures.image(size=(2100, 2), seed=number), name=f"{number}.png")

    class Clicking:
        context_window, sent = 1_000_000, []

        def complete(self, request):
            Anthropic("claude-sonnet-5").complete(request)
            self.sent.append([file.name for m in request.messages for file in m.attachments])
            call = ToolCall("screenshot", {"number": len(self.sent)})
            return ScriptedModel([call if len(self.sent) < 35 else "Done."]).complete(request)

    assert ReActAgent([screenshot], max_steps=50, model=(model := Clicking())).run("Go.").ok
    assert max(map(len, model.sent)) == 20
    assert [names[-1] for names in model.sent[1:]] == [f"{n}.png" for n in range(1, 35)]
