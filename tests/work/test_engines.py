"""Work on other engines: a pool of processes, a Dask cluster, and Celery with Redis."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from brain.errors import ConfigError
from brain.patterns import Runner
from brain.stores import open_store
from tests.stores.raw import needs_signals, processes
from tests.stores.victims import wait_for as until
from tests.work.apps import App, owner_of
from tests.work.parts import info

pytestmark = needs_signals
RECIPE = Path(__file__).resolve().parents[2] / "docs" / "recipes" / "celery.md"


def test_runs_on_a_pool_of_processes_stop_at_their_next_step_too(store, tmp_path):
    app = App(tmp_path, pause_at="charge")
    (runner := app.runner(store)).start("x", run_id="r")

    def stop():
        until(lambda: "charge" in app.names())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1.5)
        app.go()

    with ProcessPoolExecutor(2, mp_context=processes()) as pool:
        threading.Thread(target=stop).start()
        runner.work(executor=pool, context=owner_of)
        assert (app.names(), info(runner).status) == (["first", "charge"], "queued")
        runner.work(executor=pool, context=owner_of, until_idle=True)
    assert runner.store.load("r").answer == "x for R"
    assert os.getpid() not in dict(app.calls()).values()


def test_a_pattern_that_cannot_be_sent_is_refused_at_once(store):
    lock = threading.Lock()
    with ProcessPoolExecutor(1) as pool, pytest.raises(ConfigError, match="cannot be sent"):
        Runner(lambda task: str(lock), store=store).work(executor=pool)


def test_a_dask_cluster_finishes_the_runs_of_a_killed_worker(postgres, tmp_path):
    app = App(tmp_path, pause_at="last")
    runner = app.runner(postgres.new_database())
    tasks = [runner.start(f"t{n}", run_id=f"t{n}") for n in range(10)]

    def kill_one():
        until(lambda: app.names().count("last") >= 2)
        os.kill(dict(app.calls())["last"], signal.SIGKILL)
        app.go()

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options |= {"n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        threading.Thread(target=kill_one).start()
        runner.work(executor=client, context=owner_of, until_idle=True)
    assert [runner.store.load(id).answer for id in tasks] == [f"{t} for {t.upper()}" for t in tasks]
    assert (app.names().count("charge"), app.names().count("last")) == (10, 11)


@pytest.fixture
def redis(tmp_path):
    if shutil.which("redis-server") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        yield f"redis://127.0.0.1:{port}"
        server.kill()


def test_the_manuals_recipe_for_celery(redis, postgres, tmp_path):
    page, store = RECIPE.read_text("utf-8"), postgres.new_database()
    for name, code in re.findall(r'```python title="(.+?)"\n(.*?)```', page, re.S):
        (tmp_path / name).write_text(code)
    env = os.environ | {"BROKER_URL": redis, "STORE_URL": store}
    celery = re.search(r"^\$ (celery .*)", page, re.M)[1].split()

    def python(code):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)

    command = [sys.executable, "-m", *celery, "--concurrency=2", "--loglevel=ERROR"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL) as worker:
        try:
            python("from jobs import *\nfor n in 'abcde': orders.start(n, run_id=n)")
            until(lambda: len(open_store(store).runs("suspended")) == 5)
            python("from jobs import *\nfor n in 'abcde': orders.send(n, 'paid', 40)")
            until(lambda: len(open_store(store).runs("done")) == 5)
        finally:
            worker.terminate()
    assert open_store(store).load("c").answer == "c: paid 40"
