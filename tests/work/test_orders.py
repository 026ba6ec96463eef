"""`examples/orders.py`, by its routes and under `brain work`, through kills and a deploy."""

import os
import random
import runpy
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.stores.raw import needs_signals
from tests.stores.victims import wait_for as until
from tests.work.parts import DAY, info, worked

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "orders.py"
NEW_STEP = """
        from brain.patterns import changed
        if changed("screening"):
            screen = lambda order: print(f"Screened {order}", flush=True)
            tool(screen, name="screen", idempotent=True)(task)
        payment = wait_for("""


@pytest.fixture
def shop(store, monkeypatch):
    monkeypatch.setenv("ORDERS_STORE", store)
    example = runpy.run_path(str(EXAMPLE))
    with TestClient(example["app"]) as client:
        yield example["orders"], client


def test_an_order_that_nobody_decides_on_is_shipped_after_a_reminder(shop, clock, capsys):
    orders, client = shop
    assert client.post("/orders/7").status_code == 202 and info(orders, "7").status == "queued"
    client.post("/orders/7/paid", json={"amount": 40}).raise_for_status()
    for _ in range(3):
        assert worked(orders, "7").waiting_for["draft"][1] == {"amount": 40}
        clock.shift(DAY)
    assert worked(orders, "7").answer == "shipped"
    assert capsys.readouterr().out == "Charged order 7\nOrder 7 still needs a decision\n"
    assert len(EXAMPLE.read_text().splitlines()) < 60


class Workers:
    """Three processes of `brain work`, which all print to one file."""

    def __init__(self, folder):
        self.code, self.log = folder / "orders.py", folder / "log"
        self.code.write_text(EXAMPLE.read_text())
        self.processes = [self._new() for _ in range(3)]

    def _new(self):
        brain = Path(sys.executable).with_name("brain")
        # Unbuffered, a line and its end would be two writes, and lines would mix.
        env = {name: v for name, v in os.environ.items() if name != "PYTHONUNBUFFERED"}
        with self.log.open("a") as log:
            command = [brain, "work", f"{self.code}:orders"]
            return subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL, env=env)

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].wait()
        self.processes[index] = self._new()

    def printed(self, verb):
        lines = self.log.read_text().splitlines()
        return Counter(line.split()[-1] for line in lines if line.startswith(verb))


@needs_signals
def test_500_orders_outlive_killed_workers_and_a_deploy(shop, tmp_path):
    (orders, client), rng, workers = shop, random.Random(0), Workers(tmp_path)
    ids = [str(n) for n in range(500)]

    def decide(run, question):
        if question["question"] == "Ship it?":
            return "approve"
        assert "was started, but its outcome was not recorded" in question["question"]
        was_charged = workers.printed("Charged")[run.id]
        return {"decision": "done", "text": "the invoice"} if was_charged else "retry"

    def at_random_kill_one():
        if rng.random() < 0.025:
            workers.kill(rng.randrange(3))

    try:
        for id in ids:
            client.post(f"/orders/{id}").raise_for_status()
            at_random_kill_one()
            if id == "250":
                until(lambda: len(workers.printed("Charged")) > 150)
                workers.code.write_text(
                    EXAMPLE.read_text().replace("\n        payment = wait_for(", NEW_STEP)
                )
                workers.kill(0)  # for a while, old and new code work side by side
        for index in 1, 2:
            workers.kill(index)
        for id in rng.sample(ids, len(ids)):
            client.post(f"/orders/{id}/paid", json={"amount": 40}).raise_for_status()
            at_random_kill_one()
        give_up = time.monotonic() + 120
        while len(orders.store.runs("done")) < len(ids):
            assert time.monotonic() < give_up, Counter(run.status for run in orders.store.runs())
            for run in orders.store.runs("suspended"):
                orders.answer(run.id, {q["id"]: decide(run, q) for q in run.pending}, by="test")
                at_random_kill_one()
            time.sleep(0.5)  # a listing reads every waiting run, and takes CPU from the workers
    finally:
        for process in workers.processes:
            process.kill()
            process.wait()
    assert workers.printed("Charged") == Counter(ids)
    assert {orders.store.load(id).answer for id in ids} == {"shipped"}
    assert 0 < len(workers.printed("Screened")) < 400
