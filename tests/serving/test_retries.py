"""A request that is sent again, on each route, and a client that leaves."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from brain.errors import ServerError
from brain.patterns import (
    HITL,
    Agent,
    Budget,
    Guard,
    Parallel,
    PatternChain,
    Runner,
    Saga,
    current_run,
    tool,
)
from brain.testing import ScriptedModel
from tests.serving.servers import until

BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Order"}]},
    "/v1/responses": {"input": "Order"},
}
RETRY = {"x_stainless_retry_count": "1"}


@pytest.fixture(params=BODIES)
def order(request):
    """Sends the same request each time, and gives the status and the run's id."""

    def send(site, *, user=None, **headers):
        status, reply = site.send(request.param, BODIES[request.param] | {"user": user}, **headers)
        return status, reply.get("id")

    return send


class Shop:
    """It charges, and then asks a model that fails while `is_down`."""

    def __init__(self, is_down=False):
        self.charges, self.is_down = [], is_down

        def reply(messages):
            if self.is_down:
                raise ServerError("down")
            return "Charged."

        self.charge = tool(lambda task: self.charges.append(task) or task, name="charge")
        self.agent = Agent(model=ScriptedModel(reply))
        self.pattern = PatternChain([self.charge, self.agent])


@pytest.mark.parametrize("sender", [{"user": "ada"}, {"idempotency_key": "k"}])
def test_a_run_that_failed_after_an_effect_goes_on_for_its_sender(serve, order, sender, store):
    site = serve(Runner((shop := Shop(is_down=True)).pattern, store=store))
    assert [order(site, **sender)[0] for _ in range(2)] == [500, 500]
    shop.is_down = False
    assert order(site, **sender)[0] == 200
    assert len(shop.charges) == len(site.review("/runs")[1]["runs"]) == 1


def test_for_an_unnamed_sender_it_is_refused_for_an_hour(serve, order, clock):
    site = serve((shop := Shop(is_down=True)).pattern)
    assert order(site)[0] == 500
    shop.is_down = False
    assert (order(site)[0], order(site, user="bob")[0], len(shop.charges)) == (409, 200, 2)
    clock.shift(3700)
    assert order(site)[0] == 200


@pytest.mark.parametrize("sender", [{}, {"user": "ada"}, {"idempotency_key": "k"}])
def test_a_model_that_failed_once_is_asked_again(serve, order, sender):
    site = serve((shop := Shop(is_down=True)).agent)
    assert order(site, **sender)[0] == 500
    shop.is_down = False
    assert order(site, **sender)[0] == order(site, **sender, **RETRY)[0] == 200


@pytest.mark.parametrize("sender", [{}, {"user": "ada"}])
def test_a_finished_run_answers_no_request_that_has_no_key(serve, order, sender):
    site = serve((shop := Shop()).pattern)
    assert len({order(site, **sender)[1] for _ in range(2)}) == len(shop.charges) == 2
    assert order(site, **sender, **RETRY)[0] == 409  # its first try may have been either of those
    assert len(shop.charges) == 2


def test_a_run_that_waits_is_its_senders_alone(serve, desk, order):
    site = serve(desk())
    assert order(site, user="ada") == order(site, user="ada")
    assert [order(site)[0] for _ in range(2)] == [200, 409]
    assert site.review("/runs")[1]["counts"]["question"] == 2


@pytest.mark.parametrize("user", ["ada", None])
def test_equal_requests_at_once_make_one_effect(serve, order, user, store):
    go, shop = threading.Event(), Shop()
    site = serve(Runner(PatternChain([shop.charge, lambda task: str(go.wait(30))]), store=store))
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(order, site, user=user) for _ in range(8)]
        threading.Timer(1.5, go.set).start()
        statuses = sorted(reply.result()[0] for reply in replies)
    assert statuses == [200] + [200 if user else 409] * 7
    assert len(shop.charges) == len(site.review("/runs")[1]["runs"]) == 1


def test_a_run_that_a_limit_stopped_before_any_effect_is_begun_anew(serve, order):
    limits = iter([0, 1])
    site = serve(Runner(Shop().agent, budget=lambda _: Budget(model_calls=next(limits))))
    assert [order(site, user="ada")[0] for _ in range(2)] == [429, 200]
    assert len(site.review("/runs")[1]["runs"]) == 2


def test_a_run_that_a_reviewer_dismissed_is_not_gone_on_with(serve, order):
    site = serve((shop := Shop(is_down=True)).pattern)
    order(site, idempotency_key="k")
    [run] = site.review("/runs?needs=failure")[1]["runs"]
    assert site.review(f"/runs/{run['id']}/dismiss", {"by": "ada"})[0] == 200
    shop.is_down = False
    assert order(site, idempotency_key="k")[0] == 500


def leave(site, when, **options):
    with site.chat("Go", stream=True, **options):
        until(when)


def held_until_stopped(task):
    """It goes on once its client has left."""
    if not held_until_stopped.has_held:
        held_until_stopped.has_held = True
        threading.Event().wait(1)
    return task


@pytest.mark.parametrize("ends_well", [True, False])
def test_a_saga_that_its_client_leaves_is_finished_or_undone(serve, ends_well, store):
    booked, held_until_stopped.has_held = [], False
    book = tool(
        lambda task: booked.append(1) or task, name="book", undo=lambda *_, **__: booked.pop()
    )
    work = Guard(PatternChain([book, held_until_stopped, str.upper]), after=lambda _: ends_well)
    site = serve(Runner(Saga(work), store=store))
    leave(site, lambda: held_until_stopped.has_held)
    until(lambda: site.review(f"/runs?status={'done' if ends_well else 'failed'}")[1]["runs"])
    assert booked == [1] * ends_well
    if ends_well:  # its client never had the answer, so this may be a retry
        with pytest.raises(openai.ConflictError):
            site.chat("Go")


def test_a_run_that_ends_just_after_its_client_has_left_is_not_done_again(serve):
    shop, held_until_stopped.has_held = Shop(), False
    site = serve(PatternChain([shop.charge, held_until_stopped]))
    leave(site, lambda: held_until_stopped.has_held)
    [run] = site.review("/runs")[1]["runs"]
    until(lambda: site.review(f"/runs/{run['id']}")[1]["audit"][-1]["event"] == "action")
    with pytest.raises(openai.ConflictError):
        site.chat("Go")


@pytest.mark.parametrize("beside", [str.strip, HITL(question="For a reviewer?")])
def test_approved_work_is_finished_though_the_client_that_went_on_with_it_leaves(serve, beside):
    shop, held_until_stopped.has_held = Shop(), False
    tree = Parallel([PatternChain([HITL(), held_until_stopped, shop.charge]), beside])
    site = serve(tree, client_may_answer=bool)
    body = {"threadId": "t", "runId": "r", "messages": [{"role": "user", "content": "Go"}]}
    last = json.loads(site.send("/ag-ui", body)[1].rpartition("data: ")[2])
    answer = {"interruptId": last["outcome"]["interrupts"][0]["id"], "status": "resolved"}
    body["resume"] = [{**answer, "payload": "approve"}]
    with site.http_client.stream("POST", f"{site.url}/ag-ui", json=body):
        until(lambda: held_until_stopped.has_held)
    assert until(lambda: shop.charges) == ["Go"]


def test_a_step_that_also_asks_a_model_counts_as_an_effect(serve, order):
    shop = Shop()

    def charge(task):
        shop.charges.append(task)
        return shop.agent.run(task)

    site = serve(PatternChain([charge, int]))
    assert [order(site, user="ada")[0] for _ in range(3)] == [500] * 3
    assert len(shop.charges) == 1


def test_two_runners_on_one_store_share_no_request(serve, desk, paid):
    ada = {"user": lambda request: uuid.UUID(int=1), "client_may_answer": bool}
    first, second = serve(desk(name="first"), **ada), serve(desk(name="second"), **ada)
    id = first.send("/v1/responses", {"input": "Refund"})[1]["id"]
    assert first.send(f"/v1/responses/{id}")[0] == 200
    assert second.send(f"/v1/responses/{id}")[0] == 404
    assert second.send("/v1/responses", {"input": "Refund"})[1]["id"] != id


def test_a_user_that_is_no_name_is_refused(serve, order):
    assert order(serve(str, user=lambda request: object()))[0] == 500


def test_any_other_run_that_is_left_after_an_effect_stops_and_is_shown(serve):
    shop, held_until_stopped.has_held = Shop(), False
    site = serve(PatternChain([shop.charge, held_until_stopped, shop.charge]))
    leave(site, lambda: held_until_stopped.has_held)
    [run] = until(lambda: site.review("/runs?needs=failure")[1]["runs"])
    assert (run["status"], len(shop.charges)) == ("stopped", 1)
    assert site.review(f"/runs/{run['id']}/answers", {"answers": {}})[1]["status"] == "done"


def test_an_answer_that_was_stopped_can_be_asked_for_again(serve):
    waits = iter([30, 0])

    def reply(messages):
        current_run().sleep(next(waits))
        return "Hello."

    site = serve(Agent(model=ScriptedModel(reply)))
    leave(site, lambda: waits.__length_hint__() == 1)
    until(lambda: site.review("/runs?status=stopped")[1]["runs"])
    assert site.chat("Go").choices[0].message.content == "Hello."
    assert site.review("/runs?needs=any")[1]["runs"] == []
