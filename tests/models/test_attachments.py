"""Images, PDFs and audio in the three wire formats, in recordings, and out of errors."""

import base64
import json
import logging
import re

import pytest

from brain.display import OpenTelemetry
from brain.errors import ModelError, ReplayError, WrongTypeError
from brain.models import Anthropic, Message, OpenAIChat, OpenAIResponses, Recorded, Request
from brain.patterns import Agent, Attachment, ReActAgent, Runner, ask_model
from brain.testing import ScriptedModel
from tests.display.test_otel import Collector
from tests.models.sdk_types import check_request
from tests.pictures import MP3, PDF, image, wav
from tests.stub_server import Raw, Say

PICTURE, REPORT, SOUND = Attachment(image(), name="a.png"), Attachment(PDF), Attachment(wav())
PICTURE_URL, REPORT_URL, SOUND_URL = (
    Attachment(f"https://example.com/a.{ending}") for ending in ("png", "pdf", "wav")
)
FORMATS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": Anthropic}
MEDIA = {"image", "image_url", "input_image", "document", "file", "input_file", "input_audio"}
TAKES = {
    OpenAIChat: [PICTURE, PICTURE_URL, REPORT, SOUND, Attachment(MP3)],
    OpenAIResponses: [PICTURE, PICTURE_URL, REPORT, REPORT_URL, SOUND, Attachment(MP3)],
    Anthropic: [PICTURE, PICTURE_URL, REPORT, REPORT_URL],
}


def model_at(server, Format, provider=None):
    return Format("m", base_url=server.url, provider=provider, api_key="key", max_retries=0)


def on_the_wire(file):
    return file.url or base64.b64encode(file.data).decode()


def media_in(data):
    if isinstance(data, dict) and str(data.get("type")) in MEDIA:
        return [data]
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [part for item in items for part in media_in(item)]


def test_an_attachment_with_no_text_is_a_message_that_the_sdks_describe(serve, Format):
    server = serve()
    for file in TAKES[Format]:
        ask_model(file, model=model_at(server, Format))
        check_request(seen := server.requests[-1])
        [part] = (seen.body.get("messages") or seen.body["input"])[0]["content"]
        assert on_the_wire(file) in json.dumps(part)


def test_the_attachments_of_parallel_tools_all_arrive(serve, Format):
    server, files = serve([Say(calls=[("look", {})] * 2), "Seen."]), TAKES[Format]
    agent = ReActAgent({"look": lambda: ["Here", *files]}, model=model_at(server, Format))
    assert agent.run("Look").answer == "Seen."
    check_request(seen := server.requests[-1])
    for part, file in zip(media_in(seen.body), files * 2, strict=True):
        assert on_the_wire(file) in json.dumps(part)
    assert '"a.png:"' in json.dumps(seen.body)
    if Format is OpenAIChat:
        assert [m["role"] for m in seen.body["messages"]][-3:] == ["tool", "tool", "user"]


def test_each_part_is_as_in_a_request_that_a_provider_accepted(serve, shared_data):
    def essentials(part):
        part = {k: v for k, v in part.items() if k not in ("detail", "title", "citations")}
        url = part.get("image_url")
        return part | {"image_url": url["url"]} if isinstance(url, dict) else part

    server, count = serve(), 0
    for case in shared_data("wire_features.jsonl"):
        for part in media_in(case["request"]) if case["status"] == 200 else ():
            text = json.dumps(part)
            name = re.search(r'"filename": "(.*?)"', text)
            if url := re.search(r'"(https://.*?)"', text):
                file = Attachment(url[1], "image/png")
            else:
                data = base64.b64decode(re.search(r'[",]([\w+/]{40,}=*)"', text)[1])
                file = Attachment(data, name=name and name[1])
            ask_model(file, model=model_at(server, FORMATS[case["api"]], case["vendor"]))
            [sent] = media_in(server.requests[-1].body)
            assert essentials(sent) == essentials(part), case["name"]
            count += 1
    assert count >= 18


@pytest.mark.parametrize(
    ("provider", "file", "kind"),
    [
        ("gemini", REPORT, "image_url"),
        ("mistral", REPORT, "document_url"),
        ("openrouter", REPORT_URL, "file"),
    ],
)
def test_a_pdf_goes_as_its_provider_wants_it(serve, provider, file, kind):
    ask_model(file, model=model_at(server := serve(), OpenAIChat, provider))
    [part] = server.requests[0].body["messages"][0]["content"]
    assert part["type"] == kind
    assert on_the_wire(file) in json.dumps(part[kind])


def padded(data, megabytes):
    return Attachment(data + bytes(megabytes * 2**20) + b"%%EOF")


@pytest.mark.parametrize(
    ("Format", "provider", "files", "words"),
    [
        (Anthropic, None, lambda: [SOUND], "no audio.*transcript"),
        (OpenAIResponses, None, lambda: [SOUND_URL], "by URL.*Download"),
        (OpenAIResponses, None, lambda: [padded(wav(), 38)], "over 50 MB.*Split"),
        (OpenAIChat, None, lambda: [SOUND_URL], "by URL.*Download"),
        (OpenAIChat, None, lambda: [REPORT_URL], "by URL.*Download"),
        (OpenAIChat, "ollama", lambda: [PICTURE_URL], "by URL.*Download"),
        (OpenAIChat, "ollama", lambda: [REPORT], "no PDF.*as images"),
        (OpenAIChat, "azure", lambda: [REPORT], "no PDF.*OpenAIResponses"),
        (OpenAIChat, "openai", lambda: [PICTURE] * 1501, "1500 images.*1501"),
        (OpenAIResponses, "openai", lambda: [padded(PDF, 1)] * 51, "50 MB of PDFs.*51"),
        (Anthropic, "anthropic", lambda: [padded(PDF, 1)] * 25, "32 MB.*33.3"),
        (Anthropic, "anthropic", lambda: [padded(image(), 10)], "10 MB.*Scale"),
        (Anthropic, "anthropic", lambda: [Attachment(image(size=(8001, 1)))], "8000 pixels"),
        (Anthropic, "anthropic", lambda: [Attachment(image(size=(2001, 1)))] * 21, "2000 pixels"),
    ],
)
def test_what_a_provider_cannot_take_is_not_sent(serve, Format, provider, files, words):
    model = model_at(server := serve(), Format, provider)
    with pytest.raises(ModelError, match=words):
        ask_model([Message("user", attachments=files())], model=model)
    assert not server.requests


def test_a_list_goes_on_to_a_model_that_takes_it(serve):
    server = serve(["Heard."])
    models = [model_at(server, Anthropic), model_at(server, OpenAIChat)]
    assert Agent(model=models).run(["Listen", SOUND]).answer == "Heard."
    assert [seen.api for seen in server.requests] == ["completions"]


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_an_attachment_on_another_role_is_refused(serve, Format, role):
    messages = [Message(role, "See", attachments=[PICTURE]), Message("user", "Well?")]
    with pytest.raises(ModelError, match="Put it in a user's message"):
        model_at(serve(), Format).complete(Request(messages))


def test_a_dict_loses_no_attachment():
    model = ScriptedModel(["Yes"])
    ask_model([{"role": "user", "content": "See", "attachments": [PICTURE]}], model=model)
    assert model.calls[0][0].attachments == (PICTURE,)
    with pytest.raises(WrongTypeError, match=r"list of parts.*attachments="):
        ask_model([{"role": "user", "content": [{"type": "image_url"}]}], model=model)


def test_only_an_error_about_media_names_the_attachment(serve):
    said = ["Content blocks are expected to be either text or image_url type.", "Bad temperature."]
    model = model_at(serve([Raw({"error": {"message": s}}, 400) for s in said]), OpenAIChat)
    about_media, other = (Agent(model=model).run(["Listen", SOUND]).error for _ in said)
    assert re.search("image_url type.*audio/wav.*choose one that can", about_media)
    assert "audio/wav" not in other


@pytest.mark.parametrize("status", [200, 400, 500])
def test_no_bytes_reach_an_error_a_log_or_a_span(serve, Format, status, caplog, capsys):
    def echo(seen):
        return Raw(json.dumps({"detail": seen.body}).replace("/", r"\/"), status)

    caplog.set_level(logging.DEBUG)
    otel, model = Collector(), model_at(serve(echo), Format)
    agent = Agent(model=[model, model])
    result = Runner(agent, on_event=OpenTelemetry(otel, content=True)).run(["See", PICTURE])
    spans = "".join(span.to_json() for span in otel.exporter.get_finished_spans())
    assert "[data]" in result.error
    assert "a.png" in spans
    everything = f"{result.error}{spans}{caplog.text}{capsys.readouterr()}"
    assert not any(piece in everything for piece in re.findall(r"\w{16}", on_the_wire(PICTURE)))


def test_a_recording_tells_attachments_apart_and_holds_none(tmp_path):
    path = tmp_path / "replies.json"
    signed = Attachment("https://example.com/a.png?key=secret")
    files = [PICTURE, Attachment(image(seed=1), name="a.png"), PICTURE_URL, signed]
    recorder = Recorded(ScriptedModel(list("0123")), path)
    for file in files:
        ask_model(["See", file], model=recorder)
    player = Recorded(ScriptedModel([]), path, mode="replay")
    assert [ask_model(["See", file], model=player).text for file in files[::-1]] == list("3210")
    with pytest.raises(ReplayError, match="sha256"):
        ask_model(["See", Attachment(image(seed=2))], model=player)
    assert "secret" not in path.read_text()
    assert path.stat().st_size < len(PICTURE.data)
