import base64
from pathlib import Path

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from brain.patterns import HITL, ask_human
from brain.serving import app
from tests.browser import HOSTILE
from tests.pictures import image
from tests.serving.servers import command, free_port
from tests.stub_server import Say, StubServer

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "support.py"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign_in(page, token):
    page.get_by_label("Reviewer token").fill(token)
    press(page, "Sign in")


def test_a_reviewer_signs_in_edits_and_rejects_under_a_prefix(serve, desk, paid, page):
    api = FastAPI()
    api.mount("/help", app(desk(), reviewer_token="boss"))
    site = serve(asgi=api)
    site.url += "/help"
    site.chat("First"), site.chat("Second")
    page.goto(site.url)
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not the reviewer token")
    sign_in(page, "boss")
    press(page, "Edit")
    box = page.get_by_label("Arguments")
    arguments = box.input_value()
    box.fill("{")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("not JSON")
    box.fill(arguments.replace(str(2**60 + 1), str(2**60 + 3)))
    press(page, "Send")
    expect(page.locator("nav span")).to_have_text(["First"])
    page.locator("nav span").click()
    press(page, "Reject")
    page.get_by_text("Nothing waits.").wait_for()
    assert paid == [(2**60 + 3, None)]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_link_signs_in_and_its_token_leaves_the_address(serve, desk, paid, page, is_open):
    site = serve(desk())
    site.chat("Refund")
    if is_open:  # then only the fragment changes, and the page is not loaded again
        page.goto(site.url)
        page.get_by_label("Reviewer token").wait_for()
    page.goto(site.link)
    expect(page.locator("h2")).to_have_text("Refund")
    assert "boss" not in page.url
    page.reload()
    press(page, "Approve")
    page.get_by_text("Nothing waits.").wait_for()
    assert len(paid) == 1


def test_a_draft_is_edited_and_an_open_question_answered(serve, page):
    def colour(task):
        return ask_human("Which colour?")

    site = serve(HITL(colour))
    site.chat("Paint it")
    page.goto(site.link)
    page.get_by_label("Your answer").fill("red")
    press(page, "Send")
    press(page, "Edit")
    page.get_by_role("textbox", name="Text").fill('dark "red"')
    press(page, "Send")
    expect(page.locator(".bp-answer")).to_have_text('dark "red"')


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_users_text_stays_text_in_both_themes(serve, desk, page, scheme):
    text = " ".join(HOSTILE) + "\u202e"
    site = serve(desk(tags={"who": HOSTILE[1]}))
    site.chat(text)
    page.emulate_media(color_scheme=scheme)
    page.goto(site.link)
    expect(page.locator("h2")).to_have_text(text.replace("\u202e", r"\u202e"))
    assert "\u202e" not in page.inner_text("body")
    assert page.locator("main img, main script, main a").count() == 0
    background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_support_example_survives_a_kill_while_a_refund_waits(tmp_path, page):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    script = ["questions", "For 30 days [1].", "errors", "Your card has expired.", "refunds"]
    script += [Say(calls=[("refund", {"order": "7", "amount": 25})]), "You have your refund."]
    port, options = free_port(), [f"{EXAMPLE}:support", "--context", f"{EXAMPLE}:tenant"]
    screenshot = f"data:image/png;base64,{base64.b64encode(image()).decode()}"
    with StubServer(script) as provider:
        environment = provider.environment() | {"BRAIN_MODEL": "openai:gpt-5-mini"}
        environment |= {"BRAIN_TOKEN": "client", "BRAIN_REVIEWER_TOKEN": "boss"}

        def chat(said, **more):
            client = site.client("client", default_headers={"X-Tenant": "acme"})
            return site.chat(said, client=client, **more).choices[0].message.content

        refund = {"said": "Refund order 7", "extra_headers": {"Idempotency-Key": "k"}}
        with command(tmp_path, port, *options, **environment) as site:
            assert chat("How long can I return an item?").startswith("For 30 days")
            assert "return an item for 30 days" in str(provider.requests[-1].body)
            assert "expired" in chat([{"type": "image_url", "image_url": {"url": screenshot}}])
            assert screenshot in str(provider.requests[-1].body)
            assert "waiting for a person" in chat(**refund)
        assert not (tmp_path / "payments.log").exists()
        with command(tmp_path, port, *options, **environment) as site:
            page.goto(site.url)
            sign_in(page, "boss")
            press(page, "Approve")
            expect(page.locator(".bp-answer")).to_have_text("You have your refund.", timeout=30_000)
            assert chat(**refund) == "You have your refund."
        assert len(provider.requests) == len(script)
    [payment] = (tmp_path / "payments.log").read_text().splitlines()
    assert payment.split()[1:3] == ["'acme'", "'7'"]
