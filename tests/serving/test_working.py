"""The server's worker."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI

from brain.patterns import HITL, Runner, current_run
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
    with shop.server():
        until(lambda: shop.run().status == "done")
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
        [run] = until(lambda: site.review("/runs?needs=failure")[1]["runs"])
    assert "another context" in run["set_aside"]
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
