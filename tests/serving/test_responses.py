import itertools
import json
import threading

import openai
import pytest

from brain.patterns import (
    Agent,
    Chat,
    Guard,
    PatternChain,
    RAGAgent,
    ReActAgent,
    Reply,
    Runner,
    Saga,
    tool,
    wait_for,
)
from brain.testing import ScriptedModel, ToolCall
from tests.serving.servers import until


def echo():
    return Agent(model=ScriptedModel(lambda messages: "|".join(m.text for m in messages)))


def responses(site, **options):
    return site.client(_strict_response_validation=True, max_retries=0, **options).responses


def text_in(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def ended(api, id):
    return until(lambda: (now := api.retrieve(id)).status not in ("queued", "in_progress") and now)


class Slow:
    """A model that writes two words, and the rest once `go` is set."""

    def __init__(self):
        self.go = threading.Event()

    def complete(self, request):
        for word in ("One", " two", None, " three"):
            request.on_token(word) if word else self.go.wait(30)
        return Reply("One two three")


class OwnChat(Chat):
    pass


@pytest.mark.parametrize("wrap", [Chat, OwnChat])
def test_a_conversation_goes_on_from_any_earlier_response(serve, wrap, store):
    api = responses(serve(Runner(wrap(echo()), store=store)))

    def after(previous, text, instructions="Be brief"):
        id = previous and previous.id
        return api.create(model="m", input=text, instructions=instructions, previous_response_id=id)

    first = after(None, "a")
    assert after(first, "b").output_text == "Be brief|a|Be brief|a|b"
    assert after(after(first, "c"), "d").output_text.endswith("|c|Be brief|a|Be brief|a|c|d")
    assert after(first, "b", "Be kind").output_text == "Be brief|a|Be brief|a|Be kind|b"


def test_what_a_step_kept_from_the_model_stays_kept_in_a_later_response(serve):
    api = responses(serve(PatternChain([lambda task: task.replace("4111", "X"), echo()])))
    first = api.create(model="m", input="Card 4111")
    second = api.create(model="m", input="Thanks", previous_response_id=first.id)
    assert second.output_text == "Card X|Card X|Thanks"


def test_a_turn_that_was_had_here_does_not_mark_the_next_as_untrusted(serve):
    model = ScriptedModel(["Hello.", ToolCall("send", {}), "Sent."])
    send = tool(lambda: "ok", name="send", approval="untrusted")
    api = responses(serve(ReActAgent([send], model=model)))
    first = api.create(model="m", input="Hi")
    assert api.create(model="m", input="Go", previous_response_id=first.id).output_text == "Sent."


@pytest.mark.parametrize("by", ["context", "user"])
def test_only_its_sender_reads_continues_or_cancels_a_response(serve, desk, by):
    site = serve(desk(), **{by: lambda request: request.headers["x-user"]})
    ada, bob = (responses(site, default_headers={"x-user": name}) for name in ("ada", "bob"))
    own = ada.create(model="m", input="Refund")
    more = [{"type": "item_reference", "id": own.output[0].id}, {"role": "user", "content": "b"}]
    for attempt in (
        lambda: bob.retrieve(own.id),
        lambda: bob.retrieve(own.id, stream=True),
        lambda: bob.cancel(own.id),
        lambda: bob.create(model="m", input="b", previous_response_id=own.id),
        lambda: bob.create(model="m", input=more),
        lambda: ada.create(model="m", input="b", previous_response_id=own.id, user="eve"),
        lambda: ada.retrieve(site.chat("Refund", extra_headers={"x-user": "ada"}).id),
    ):
        with pytest.raises(openai.NotFoundError, match="Nothing that you have sent"):
            attempt()
    assert ada.retrieve(own.id).run_status == "suspended"


def test_a_run_that_another_program_began_is_no_response(serve, desk):
    desk().run("Refund", run_id="resp_1")
    assert serve(desk()).send("/v1/responses/resp_1")[0] == 404


def test_a_response_that_waited_later_has_its_answer(serve, desk):
    api = responses(site := serve(desk()))
    first = api.create(model="m", input="Refund")
    assert (first.status, first.run_status) == ("completed", "suspended")
    assert "waiting for a person" in first.output_text
    site.decide(first.id, "approve")
    assert api.retrieve(first.id).output_text.startswith("Refunded")
    assert text_in(api.retrieve(first.id, stream=True)).startswith("Refunded")
    with pytest.raises(openai.BadRequestError, match="background=true"):
        api.retrieve(first.id, stream=True, starting_after=4)


def test_a_wait_for_an_event_is_not_told_as_one_for_a_person(serve, store):
    def later(task):
        return wait_for("paid") if task == "Pay" else echo().run(task)

    api = responses(serve(Runner(later, store=store)))
    first = api.create(model="m", input="Pay")
    assert first.output_text == "(This request is waiting, and will go on later.)"
    second = api.create(model="m", input="Well?", previous_response_id=first.id)
    said = serve(Runner(later, store=store)).review(f"/runs/{second.id}")[1]["conversation"]
    assert (said[1]["text"], said[1]["is_foreign"]) == (first.output_text, False)


def test_a_background_stream_is_rejoined_at_any_event_in_any_server(serve, store):
    runner = Runner(Agent(model=(model := Slow())), store=store)
    api, other = responses(serve(runner)), responses(serve(runner))
    with api.create(model="m", input="Go", background=True, stream=True) as stream:
        seen = list(itertools.islice(stream, 6))
    id = seen[0].response.id
    assert (text_in(seen), other.retrieve(id).status) == ("One two", "in_progress")
    with pytest.raises(openai.ConflictError, match="in progress"):
        api.create(model="m", input="More", previous_response_id=id)
    with other.retrieve(id, stream=True, starting_after=5) as stream:
        model.go.set()
        seen += stream
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert text_in(seen) == seen[-1].response.output_text == "One two three"
    for after in range(len(seen)):
        assert list(api.retrieve(id, stream=True, starting_after=after)) == seen[after + 1 :]


@pytest.mark.parametrize("second", ["One two three", "Another answer", "One"])
def test_an_answer_that_is_written_again_is_never_spliced(serve, second):
    class Model:
        calls = 0

        def complete(self, request):
            self.calls += 1
            for letter in "One tw" if self.calls == 1 else second:
                request.on_token(letter)
            if self.calls == 1:
                raise RuntimeError
            return Reply(second)

    api = responses(site := serve(Agent(model=Model())))
    id = api.create(model="m", input="Go", background=True).id
    assert ended(api, id).status == "failed"
    site.review(f"/runs/{id}/answers", {"retry_failed": True})
    events = list(api.retrieve(id, stream=True))
    items = [event.item for event in events if event.type == "response.output_item.done"]
    is_new = not second.startswith("One tw")
    assert [item.status for item in items] == ["incomplete"] * is_new + ["completed"]
    assert text_in(e for e in events if getattr(e, "item_id", "") == items[-1].id) == second
    assert events[-1].response.output_text == second


def test_a_background_response_is_in_progress_until_its_event_comes(serve, store):
    runner = Runner(lambda task: f"Paid {wait_for('paid')}", store=store)
    api, key = responses(serve(runner)), {"extra_headers": {"Idempotency-Key": "k"}}
    id = api.create(model="m", input="Go", background=True, **key).id
    until(lambda: api.retrieve(id).run_status == "suspended")
    assert api.create(model="m", input="Go", background=True, **key).id == id
    with api.retrieve(id, stream=True) as stream:
        assert next(stream).response.status == "in_progress"
        runner.send(id, "paid", 5)
        assert text_in(stream) == "Paid 5"


def test_a_cancelled_response_is_undone(serve):
    booked = []
    book = tool(lambda task: booked.append(1) or task, name="b", undo=lambda *_, **__: booked.pop())
    api = responses(site := serve(Saga(PatternChain([book, lambda task: wait_for("never")]))))
    id = api.create(model="m", input="Go", background=True).id
    until(lambda: api.retrieve(id).run_status == "suspended")
    assert booked == [1]
    assert api.cancel(id).status == "cancelled"
    until(lambda: not booked)
    assert list(api.retrieve(id, stream=True))[-1].response.status == "cancelled"
    until(lambda: not site.review("/runs?needs=any")[1]["runs"])


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream": True, "background": True}])
def test_no_argument_error_or_withheld_text_reaches_the_client(serve, caplog, options):
    def fail(task):
        raise RuntimeError("hunter2")

    look = tool(lambda word: "hunter2", name="look", approval=True)
    calls = ScriptedModel(lambda messages: ToolCall("look", {"word": "hunter2"}))
    held = Guard(Agent(model=ScriptedModel(["hunter2 it is"])), after=lambda result: False)
    for pattern, status in (
        (fail, "failed"),
        (held, "incomplete"),
        (ReActAgent([look], model=calls), ""),
    ):
        if not status and options.get("background"):
            continue  # its stream stays open
        site = serve(pattern)
        sent = site.send("/v1/responses", {"input": "Go", **options})[1]
        [run] = site.review("/runs")[1]["runs"]
        stored = site.send(f"/v1/responses/{run['id']}")[1]
        assert stored["status"] == (status or "completed")
        assert "hunter2" in json.dumps(site.review(f"/runs/{run['id']}")[1])
        assert "hunter2" not in f"{sent} {stored} {caplog.text}"


def test_a_bad_request_gets_a_clear_4xx_and_starts_nothing(serve):
    site, user = serve(echo()), {"role": "user", "content": "Hi"}
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": "/etc/hostname"}]}
    for body, status, words in [
        ({}, 400, "input"),
        ({"input": " "}, 400, "empty"),
        ({"input": []}, 400, "must end"),
        ({"input": [7]}, 400, "not valid"),
        ({"input": [{"type": ["x"]}]}, 400, "not valid"),
        ({"input": [picture], "background": True}, 400, "image"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "input_file"),
        ({"input": [user] * 10_001}, 400, "10,000"),
        ({"input": "Hi", "tool_choice": "required"}, 400, "tool_choice"),
        ({"input": "Hi", "conversation": "other"}, 400, "conversation"),
        ({"input": "Hi", "text": {"format": {"type": "json_object"}}}, 400, "text.format"),
        ({"input": "Hi", "previous_response_id": "resp_\0", "stream": True}, 404, "Nothing"),
    ]:
        got, data = site.send("/v1/responses", body)
        assert (got, words in data["error"]["message"]) == (status, True), data
    assert site.review("/runs")[1]["runs"] == []
    id = site.send("/v1/responses", {"input": "Hi"})[1]["id"]
    assert site.send(f"/v1/responses/{id}?stream=true&starting_after=x")[0] == 400


def test_what_a_request_refers_to_counts_towards_its_size(serve):
    site = serve(lambda task: "x" * 1000, max_body_bytes=5000)
    [said] = site.send("/v1/responses", {"input": "Hi"})[1]["output"]
    items = [{"id": said["id"]}] * 6 + [{"role": "user", "content": "Hi"}]
    assert site.send("/v1/responses", {"input": items})[0] == 413


def test_a_cancelled_response_whose_payment_stands_is_listed(serve):
    site = serve(
        PatternChain([tool(lambda task: task, name="pay"), lambda task: wait_for("never")])
    )
    responses(site).cancel(responses(site).create(model="m", input="Go").id)
    assert site.review("/runs")[1]["counts"]["failure"] == 1


@pytest.mark.parametrize("background", [False, True])
def test_repeats_that_were_cut_from_the_answer_are_not_in_the_completed_message(serve, background):
    rambling = Reply("It is tea [1]. " + "Again and again. " * 30, cut_off=True)
    api = responses(serve(RAGAgent(lambda query: ["Tea"], model=ScriptedModel([rambling]))))
    events = list(api.create(model="m", input="What?", stream=True, background=background))
    items = [event.item for event in events if event.type == "response.output_item.done"]
    completed = [item.content[0].text for item in items if item.status == "completed"]
    assert completed == [events[-1].response.output_text] == ["It is tea [1]. Again and again."]
