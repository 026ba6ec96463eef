import base64
import itertools
import threading
from pathlib import Path

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from brain.patterns import (
    HITL,
    Agent,
    Chat,
    Parallel,
    PatternChain,
    ReActAgent,
    Runner,
    ask_human,
    tool,
)
from brain.serving import app
from brain.testing import ScriptedModel, ToolCall
from tests.browser import HOSTILE
from tests.pictures import image
from tests.serving.servers import command, free_port, until
from tests.stub_server import Say, StubServer

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "support.py"
PHONE = {"width": 360, "height": 640}
expect.set_options(timeout=15_000)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def press(within, name):
    button(within, name).first.click()


def sign_in(page, token):
    page.get_by_label("Reviewer token").fill(token)
    press(page, "Sign in")


def open_inbox(page, site, name="Ada"):
    page.goto(site.link)
    page.get_by_label("Your name").fill(name)


def payments(paid, *calls, together=False):
    """An agent that asks to pay these amounts, at once or one after the other."""

    @tool(approval=True)
    def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    asked = [ToolCall("pay", {"amount": amount}) for amount in calls]
    return ReActAgent([pay], model=ScriptedModel([*([asked] if together else asked), "Done."]))


def test_a_reviewer_signs_in_edits_and_rejects_under_a_prefix(serve, desk, paid, page):
    api = FastAPI()
    api.mount("/help", app(desk(), reviewer_token="boss"))
    site = serve(asgi=api)
    site.url += "/help"
    site.chat("First"), site.chat("Second")
    page.goto(site.url)
    for wrong in ("wrong", "b€ss"):
        sign_in(page, wrong)
        expect(page.locator("#problem")).to_contain_text("not the reviewer token")
    sign_in(page, "boss")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("Fill in your name")
    page.keyboard.type("Ada")
    press(page, "Edit")
    order = page.get_by_role("textbox", name="order")
    expect(order).to_have_value(str(2**60 + 1))
    order.fill("1,5")
    press(page, "Approve with changes")
    expect(page.get_by_role("alert")).to_contain_text("order is not valid")
    order.fill(str(2**60 + 3))
    press(page, "Approve with changes")
    expect(page.locator(".happened")).to_contain_text(f"order: {2**60 + 1} → {2**60 + 3}")
    page.get_by_role("option").filter(has_text="Second").click()
    press(page, "Reject")
    page.get_by_label("Reason").fill("No receipt")
    press(page, "Send the rejection")
    expect(page.locator(".answer")).to_contain_text("No receipt")
    page.get_by_text("Nothing needs a person.").wait_for()
    assert paid == [(2**60 + 3, None)]

    page.get_by_label("All runs").check()
    expect(page.locator(".row")).to_contain_text(["Rejected by Ada", "Edited by Ada"])
    press(page, "Sign out")
    page.get_by_label("Reviewer token").wait_for()
    assert "Second" not in page.content()


@pytest.mark.parametrize("is_open", [False, True])
def test_a_link_signs_in_and_its_token_leaves_the_address(serve, desk, paid, page, is_open):
    site = serve(desk())
    site.chat("Refund")
    if is_open:  # then only the fragment changes, and the page is not loaded again
        page.goto(site.url)
        page.get_by_label("Reviewer token").wait_for()
    open_inbox(page, site)
    expect(page.locator("h2")).to_have_text("Refund")
    assert "boss" not in page.url
    page.reload()
    press(page, "Approve")
    page.get_by_text("Nothing needs a person.").wait_for()
    until(lambda: len(paid) == 1)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("by", ["mouse", "keyboard"])
def test_pressing_approve_again_and_again_approves_only_the_first(serve, paid, page, together, by):
    (site := serve(payments(paid, 5, 9000, together=together))).chat("Pay")
    open_inbox(page, site)
    expect(first := button(page, "Approve").first).to_be_enabled()
    first.focus()
    box = first.bounding_box()
    for _ in range(10):
        page.mouse.click(box["x"] + 9, box["y"] + 9) if by == "mouse" else page.keyboard.press(
            "Enter"
        )
        page.wait_for_timeout(200)
    expect(page.locator(".card:not(.aside)")).to_contain_text(["Approvedby Ada", "9000"])
    [run] = site.review("/runs")[1]["runs"]
    assert (paid, len(run["pending"])) == ([5], 1)


def test_a_click_on_a_question_that_has_only_just_appeared_decides_nothing(serve, paid, page):
    (site := serve(payments(paid, 9000))).chat("Pay")
    page.add_init_script(
        """localStorage.reviewer = "Ada";
        new MutationObserver(() => {
            if (!window.clicked) document.querySelector(".decides")?.click();
            window.clicked ||= document.querySelector(".decides");
        }).observe(document, {childList: true, subtree: true})"""
    )
    page.goto(site.link)
    expect(button(page, "Approve")).to_be_enabled()
    assert page.evaluate("Boolean(window.clicked)") and not paid


def test_always_needs_a_confirmation_and_explains_the_later_calls(serve, paid, page):
    (site := serve(payments(paid, 5, 9000))).chat("Pay")
    open_inbox(page, site)
    button(page, "Always allow").dblclick()
    expect(page.locator(".card:not(.aside)")).to_contain_text("every later call of pay")
    assert not paid
    press(page, "Allow all of them")
    expect(page.locator(".happened li").last).to_contain_text("since Ada chose Always allow")
    assert paid == [5, 9000]


def test_a_run_opens_with_its_conversation_and_its_pictures(serve, paid, page):
    look = tool(lambda: "A red kettle.", name="look_up")
    pay = tool(lambda amount: "Paid.", name="pay", approval=True)
    script = ["Shall I refund it?", ToolCall("look_up", {}), ToolCall("pay", {"amount": 5})]
    api = (site := serve(ReActAgent([look, pay], model=ScriptedModel(script)))).client().responses
    url = f"data:image/png;base64,{base64.b64encode(image(size=(900, 600))).decode()}"
    parts = [{"type": "input_text", "text": "It broke"}, {"type": "input_image", "image_url": url}]
    first = api.create(model="m", input=[{"role": "user", "content": parts}], instructions="Hi")
    api.create(model="m", input="yes please", previous_response_id=first.id)
    open_inbox(page, site)
    expect(page.locator(".before")).to_have_text("In reply to: Shall I refund it?")
    said = ["sent by the client", "It broke", "Shall I refund it?", "yes please"]
    expect(page.locator(".message")).to_contain_text(said)
    expect(page.locator(".happened li")).to_contain_text(["A red kettle."])
    press(page, "Picture")
    until(lambda: page.locator("dialog img").bounding_box()["width"] == 900)


def test_a_refund_of_an_earlier_turn_shows_beside_the_next(serve, desk, page):
    api = (site := serve(desk())).client().responses
    first = api.create(model="m", input="Refund")
    site.decide(first.id, "approve")
    api.create(model="m", input="Where is it?", previous_response_id=first.id)
    open_inbox(page, site)
    expect(page.locator(".happened li")).to_contain_text(["Approvedby ada", "Donerefund"])
    page.get_by_role("link", name="In an earlier turn").first.click()
    expect(page.locator("h2")).to_have_text("Refund")


def test_an_edit_that_does_not_fit_is_marked_and_can_be_mended(serve, paid, page):
    (site := serve(payments(paid, 9000))).chat("Pay")
    open_inbox(page, site)
    press(page, "Edit")
    (amount := page.get_by_role("textbox", name="amount")).fill("90.5")
    press(page, "Approve with changes")
    expect(page.locator(".card").first).to_contain_text("Edit not used")
    expect(amount).to_have_value("90.5")
    expect(button(page, "Approve")).to_have_count(0)
    amount.fill("90")
    amount.press("Enter")
    expect(amount).to_have_value("90")
    press(page, "Approve with changes")
    assert until(lambda: paid) == [90]


def test_values_and_choices_show_as_they_are_and_stay_in_the_history(serve, page):
    draft = {"account": "\u200f12 34 56", "payee": "ac\u00adme\U000e0041", "family": "👩\u200d👧"}
    site = serve(lambda task: str(ask_human("Pay?", draft, choices=["100", "50", "eBay"])))
    site.chat("Pay")
    open_inbox(page, site)
    shown = [r"\u200f12 34 56", r"ac\u00adme\ue0041", "👩\u200d👧"]
    expect(page.locator(".card dd")).to_have_text(shown)
    expect(page.locator(".decides")).to_have_text(["100", "50", "eBay"])
    press(page, "eBay")
    expect(page.locator(".happened dd")).to_have_text(shown)


def test_a_run_is_ended_without_a_decision_and_an_erased_one_leaves_the_page(serve, desk, page):
    (site := serve(runner := desk(tags={"user": "ada"}))).chat("Card 4111")
    open_inbox(page, site)
    press(page, "End this run without deciding")
    press(page, "Dismiss it")
    expect(page.locator(".card").first).to_contain_text("no longer open")
    assert [run.status for run in runner.store.runs()] == ["cancelled"]
    runner.store.erase(tags={"user": "ada"})
    expect(page.locator("body")).not_to_contain_text("4111")


def test_typing_outlasts_another_answer_another_run_and_another_reviewer(serve, page):
    asks = [lambda task, n=n: ask_human(f"Question {n}?") for n in range(3)]
    site = serve(Parallel(asks))
    id = site.chat("First").id
    site.chat("Second")
    open_inbox(page, site)
    cards, boxes = page.locator(".card:not(.aside)"), page.get_by_label("Your answer")
    press(cards.first, "Send")
    expect(page.get_by_role("alert")).to_contain_text("Write something first")
    for number, text in enumerate(["red", "green", "blue"]):
        boxes.nth(number).fill(text)
    press(cards.first, "Send")
    expect(cards.first).to_contain_text("Answeredby Ada")
    for task in ("Second", "First"):
        page.get_by_role("option").filter(has_text=task).click()
        expect(page.locator("h2")).to_have_text(task)
    expect(boxes.first).to_have_value("green")
    question = site.review(f"/runs/{id}")[1]["pending"][0]["id"]
    boxes.last.focus()
    site.review(f"/runs/{id}/answers", {"answers": {question: "pink"}, "by": "Bob"})
    expect(cards.first).to_contain_text("Answeredby Bob")
    expect(cards.first.get_by_label("Not sent")).to_have_value("green")
    expect(boxes).to_have_value("blue")
    expect(boxes).to_be_focused()
    [last] = site.review(f"/runs/{id}")[1]["pending"]
    site.review(f"/runs/{id}/answers", {"answers": {last["id"]: "grey"}, "by": "Bob"})
    expect(page.get_by_label("Not sent")).to_have_count(2)
    page.keyboard.type("just joking")  # no letter of it may move to another run
    expect(page.locator("h2")).to_have_text("First")


def test_the_slower_of_two_reviewers_is_told_who_decided(serve, desk, paid, page):
    id = (site := serve(desk())).chat("Refund").id
    page.set_viewport_size(PHONE)
    open_inbox(page, site, "Bob")
    page.get_by_role("option").click()
    page.route("**/answers*", lambda route: (site.decide(id, "reject"), route.continue_()))
    press(page, "Approve")
    expect(page.locator(".card:not(.aside)")).to_contain_text("Rejectedby ada")
    expect(page.get_by_role("alert")).to_contain_text("too late")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert not paid


def test_300_runs_are_counted_searched_and_worked_through_by_keyboard(serve, desk, paid, page):
    for number in range(300):
        desk(tags={"team": "ab"[number % 3 == 0]}).run(f"Order {number}.", run_id=str(number))
    open_inbox(page, site := serve(desk()))
    rows = page.locator(".row")
    expect(page.locator("#groups")).to_contain_text("Questions 300")
    expect(rows.first).to_contain_text("Order 0.")
    press(page, "Show more")
    expect(rows).to_have_count(100)
    rows.nth(80).click()
    expect(button(page, "Approve")).to_be_in_viewport()
    site.chat("A new one")
    expect(page.locator("#groups")).to_contain_text("Questions 301")
    expect(rows.nth(80)).to_be_focused()
    expect(rows.nth(80)).to_be_in_viewport()

    page.keyboard.press("Enter")
    expect(page.locator(".card:not(.aside)")).to_be_focused()
    page.keyboard.press("Tab")
    expect(button(page, "Approve")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(page.locator("#groups")).to_contain_text("Questions 300")
    page.keyboard.press("j")
    expect(page.locator("h2")).to_have_text("Order 81.")

    press(page, "team=b")
    expect(page.locator("#groups")).to_contain_text("Questions 100")
    page.keyboard.press("/")
    page.keyboard.type("ORDER 297.")
    expect(rows).to_have_count(1)
    assert len(paid) == 1


def test_a_run_that_failed_after_paying_is_tried_again_and_another_is_dismissed(
    serve, paid, page, tmp_path
):
    is_up, pay = threading.Event(), tool(lambda task: paid.append(task) or task, name="pay")
    mail = Agent(model=ScriptedModel(lambda messages: "2*3*4" if is_up.is_set() else 1 / 0))
    runner = Runner(Chat(PatternChain([pay, mail])), store=tmp_path / "runs.db")
    for task in ("First", "Second"):
        runner.run(task, conversation=task)
    open_inbox(page, serve(runner))
    expect(page.locator("#groups")).to_contain_text("Failures 2")
    expect(page.locator(".card:not(.aside)")).to_contain_text("division by zero")
    expect(page.locator(".happened")).to_contain_text("Donepay")
    is_up.set()
    press(page, "Try again")
    expect(page.locator(".answer")).to_have_text("2*3*4")
    expect(page.locator(".happened")).to_contain_text("Tried againby Ada")
    page.keyboard.press("j")
    press(page, "Dismiss")
    page.get_by_label("Note").fill("Mailed by hand")
    for group in ("All runs", "Needs a person"):  # the note outlasts a look at another run
        page.get_by_label(group).check()
        page.locator(".row").filter(has_text="First" if group == "All runs" else "Second").click()
    press(page, "Dismiss it")
    expect(page.locator(".happened")).to_contain_text("Mailed by hand")
    page.get_by_text("Nothing needs a person.").wait_for()
    assert paid == ["First", "Second"]


def test_a_deadline_shows_and_an_expired_question_offers_nothing(serve, page, tmp_path):
    Runner(HITL(expires=5, name="other"), store=tmp_path / "runs.db").run(
        "Soon"
    )  # no worker is for this one
    open_inbox(page, serve(Runner(str, store=tmp_path / "runs.db")))
    expect(page.locator(".card:not(.aside)")).to_contain_text("Expires in under a minute")
    expect(page.locator(".card:not(.aside)")).to_contain_text("It expired on")
    expect(button(page, "Approve")).to_have_count(0)


def test_an_error_clears_when_the_server_is_back(serve, desk, page):
    open_inbox(page, serve(desk()))
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_draft_is_edited(serve, page):
    (site := serve(HITL(str.upper))).chat("red")
    open_inbox(page, site)
    press(page, "Edit")
    expect(box := page.get_by_role("textbox", name="Text")).to_have_value("RED")
    box.fill('dark "red"')
    press(page, "Send")
    expect(page.locator(".answer")).to_have_text('dark "red"')


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_users_text_stays_text_and_fits_a_phone_in_both_themes(serve, desk, page, scheme):
    text = " ".join(HOSTILE) + "\u202e" + "x" * 200
    site = serve(desk(tags={"who": HOSTILE[1]}))
    site.chat([{"role": role, "content": text} for role in ("user", "assistant", "user")])
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size(PHONE)
    open_inbox(page, site, HOSTILE[0])
    page.get_by_role("option").click()
    expect(page.locator("h2")).to_have_text(text.replace("\u202e", r"\u202e"))
    press(page, "Approve")
    expect(page.locator(".answer")).to_be_visible()
    page.get_by_text("Trace", exact=True).click()
    expect(page.locator(".bp-card")).to_be_visible()
    assert "\u202e" not in page.inner_text("body")
    assert page.locator("main img, main script, main a").count() == 0
    background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (scheme == "light")
    for part in ("html", "#run", ".bp", "#scroller"):
        assert page.eval_on_selector(part, "each => each.scrollWidth <= each.clientWidth"), part
    page.go_back()
    expect(page.get_by_label("Search")).to_be_visible()


def test_a_background_response_outlives_its_stream_and_its_server(tmp_path, page):
    script = ["refunds", Say(calls=[("refund", {"order": "7", "amount": 25})]), "It is paid back."]
    port, options = free_port(), [f"{EXAMPLE}:support", "--context", f"{EXAMPLE}:tenant"]
    with StubServer(script) as provider:
        environment = provider.environment() | {"BRAIN_MODEL": "openai:gpt-5-mini"}
        environment |= {"BRAIN_TOKEN": "client", "BRAIN_REVIEWER_TOKEN": "boss"}
        with command(tmp_path, port, *options, **environment) as site:
            api = site.client("client", default_headers={"X-Tenant": "acme"}).responses
            with api.create(model="m", input="Refund 7", background=True, stream=True) as stream:
                seen = list(itertools.islice(stream, 2))
            id = seen[0].response.id
            until(lambda: api.retrieve(id).run_status == "suspended")
        with command(tmp_path, port, *options, **environment) as site:
            site.reviewer_token = "boss"
            open_inbox(page, site)
            press(page, "Approve")
            seen += api.retrieve(id, stream=True, starting_after=seen[-1].sequence_number)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    text = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert text == seen[-1].response.output_text == "It is paid back."
    [payment] = (tmp_path / "payments.log").read_text().splitlines()
    assert payment.split()[1:3] == ["'acme'", "'7'"]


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
            page.get_by_label("Your name").fill("Ada")
            press(page, "Approve")
            expect(page.locator(".answer")).to_have_text("You have your refund.", timeout=30_000)
            assert chat(**refund) == "You have your refund."
        assert len(provider.requests) == len(script)
    [payment] = (tmp_path / "payments.log").read_text().splitlines()
    assert payment.split()[1:3] == ["'acme'", "'7'"]
