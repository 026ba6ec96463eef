"""The server's worker."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from brain.patterns import HITL, PatternChain, Runner, current_run
from brain.serving import app
from brain.stores import open_store
from tests.serving.servers import command, free_port, until

APP = """
import os, time
from brain.patterns import PatternChain, Runner, current_run, tool

def log(text):
    with open("log", "a") as file:
        print(text, current_run().context, file=file)

def hold(name):
    log(name)
    while os.path.exists(name):
        time.sleep(0.02)

@tool
def pay(task: str) -> str:
    hold("pay")
    return task

def pack(task):
    hold("pack")
    return task

def ship(task):
    log("ship")
    return "Shipped."

def tenant(request):
    return request.state.run.tags["tenant"] if request.state.run else request.headers["x-tenant"]

def careless(request):
    return request.headers.get("x-tenant", "public")

shop = Runner(PatternChain([pay, pack, ship]), store="runs.db", tags=lambda name: {"tenant": name})
"""
ORDER = {"messages": [{"role": "user", "content": "Order"}]}


class Shop:
    def __init__(self, folder):
        (folder / "app.py").write_text(APP)
        self.folder = folder

    def server(self, context="tenant"):
        options = "app.py:shop", "--context", f"app.py:{context}", "--reviewer-token", "boss"
        return command(self.folder, free_port(), *options)

    def log(self):
        log = self.folder / "log"
        return log.read_text().splitlines() if log.exists() else []

    def killed_in(self, step, context="tenant"):
        (self.folder / step).touch()
        with ThreadPoolExecutor() as pool, self.server(context) as site:
            pool.submit(site.send, "/v1/chat/completions", ORDER, x_tenant="acme")
            until(lambda: f"{step} acme" in self.log())
        (self.folder / step).unlink()

    def run(self):
        with open_store(self.folder / "runs.db") as store:
            return store.runs()[0]


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def test_a_killed_servers_run_is_finished_by_the_next_with_no_request(shop):
    shop.killed_in("pack")
    with shop.server() as site:
        until(lambda: shop.run().status == "done")
        assert site.send("/v1/chat/completions", ORDER, x_tenant="acme")[0] == 409  # a late retry
    assert shop.log() == ["pay acme", "pack acme", "pack acme", "ship acme"]


def test_one_that_was_killed_in_a_payment_is_listed_for_a_person(shop):
    shop.killed_in("pay")
    with shop.server() as site:
        site.reviewer_token = "boss"
        until(lambda: shop.run().pending)
        [run] = site.review("/runs?needs=outcome")[1]["runs"]
        assert site.decide(run["id"], {"decision": "done", "text": "ok"})[1]["status"] == "done"
    assert shop.log() == ["pay acme", "pack acme", "ship acme"]


def test_it_never_goes_on_under_another_context(shop):
    shop.killed_in("pack", "careless")
    with shop.server("careless") as site:
        site.reviewer_token = "boss"
        assert "another context" in until(lambda: shop.run().set_aside)
        [run] = site.review("/runs?needs=failure")[1]["runs"]
        status, refusal = site.review(f"/runs/{run['id']}/answers", {"answers": {}})
        assert (status, "another context" in refusal["error"]["message"]) == (400, True)
    assert shop.log() == ["pay acme", "pack acme"]


def test_a_server_that_is_told_to_stop_ends_its_streams_and_leaves_its_runs_due(shop):
    (shop.folder / "pay").touch()
    with shop.server() as site:
        api = site.client(default_headers={"x-tenant": "acme"}).responses
        stream = api.create(model="m", input="Order", background=True, stream=True)
        until(shop.log)
        os.kill(site.process.pid, signal.SIGTERM)
        assert [event.type for event in stream] == ["response.created", "response.in_progress"]
        time.sleep(0.5)
        (shop.folder / "pay").unlink()
        site.process.wait(30)
    assert (shop.run().status, shop.log()) == ("queued", ["pay acme"])
    with shop.server():
        until(lambda: shop.run().status == "done")
    assert shop.log() == ["pay acme", "pack acme", "ship acme"]


@pytest.mark.parametrize(
    ("made", "answer"), [("acme", "acme"), ("acme 2", "acme 2"), ("other", "")]
)
def test_a_worker_beside_the_server_needs_a_context_with_the_same_tags(store, made, answer):
    tree = PatternChain([HITL(), lambda task: current_run().context])
    runner = Runner(tree, store=store, tags=lambda name: {"tenant": name.split()[0]})
    http = TestClient(app(runner, token="t", context=lambda request: "acme"))
    id = http.post(
        "/v1/chat/completions", json=ORDER, headers={"Authorization": "Bearer t"}
    ).json()["id"]
    runner.answer(id, {runner.store.load(id).waiting_for["id"]: "approve"})
    runner.work(context=lambda run: made, until_idle=True)
    assert runner.store.load(id).answer == answer


def test_a_question_expires_on_time_in_an_app_that_is_mounted(serve):
    api = FastAPI()
    api.mount("/help", app(HITL(expires=0.3, default="approve"), reviewer_token="boss"))
    site = serve(asgi=api)
    site.url += "/help"
    id = site.chat("Hi").id
    until(lambda: site.review(f"/runs/{id}")[1]["status"] == "done")


def test_queued_runs_are_done_with_async_functions_on_the_servers_loop(serve, store):
    loops = set()

    async def tenant(request):
        loops.add(asyncio.get_running_loop())
        return "acme"

    async def greet(task):
        loops.add(asyncio.get_running_loop())
        return f"{task}, {current_run().context}"

    serve(runner := Runner(greet, store=store), context=tenant).chat("Hi")
    id = runner.start("Later")
    assert until(lambda: runner.store.load(id).answer) == "Later, acme"
    assert len(loops) == 1
