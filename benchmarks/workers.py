"""Queued runs on PostgreSQL, beside DBOS: throughput, the delay of an event, and an idle worker.

    .venv-bench/bin/python -m benchmarks.workers [--quick]

It starts a server of its own on loopback, with `fsync` on.

- Throughput: 300 runs of ten steps of 1 kB, 16 at a time in one process, timed from the first
  `start` to the last end. DBOS polls every 50 ms. It is the median of 7 rounds, and the ratio
  varies by about a tenth between runs.
- Delay: 100 events to an idle worker in another process.
- An idle worker's CPU: over 15 seconds, with the server's process for its connection.
- `store.due()`: the median of 200 calls, with one run due.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import statistics
import string
import tempfile
import time

import psutil
import psycopg

from brain.patterns import PatternChain, Runner, wait_for
from tests.postgres_server import PostgresServer

STEPS, AT_ONCE = 10, 16


def step(text):
    """1 kB of new text."""
    rng = random.Random(text[:40])
    return rng.randbytes(500).hex()


def expected(task):
    for _ in range(STEPS):
        task = step(task)
    return task


def ours(url, tasks):
    runner = Runner(PatternChain([step] * STEPS), store=url)
    runner.run("warm up")
    began = time.perf_counter()
    ids = [runner.start(task) for task in tasks]
    runner.work(workers=AT_ONCE, until_idle=True)
    seconds = time.perf_counter() - began
    return seconds, [runner.store.load(id).answer for id in ids]


def dbos(url, tasks):
    from dbos import DBOS

    quiet = {"enable_otlp": False, "auto_upgrade": False, "log_level": "ERROR"}
    DBOS(config={"name": "bench", "system_database_url": url, **quiet})
    durable = DBOS.step()(step)

    @DBOS.workflow()
    def chain(text):
        for _ in range(STEPS):
            text = durable(text)
        return text

    DBOS.launch()
    queue = DBOS.register_queue("runs", worker_concurrency=AT_ONCE, polling_interval_sec=0.05)
    queue.enqueue(chain, "warm up").get_result()
    began = time.perf_counter()
    handles = [queue.enqueue(chain, task) for task in tasks]
    with psycopg.connect(url, autocommit=True) as watcher:
        left = "SELECT 1 FROM dbos.workflow_status WHERE status <> 'SUCCESS' LIMIT 1"
        while watcher.execute(left).fetchone():
            time.sleep(0.05)
    seconds = time.perf_counter() - began
    answers = [handle.get_result() for handle in handles]
    DBOS.destroy()
    return seconds, answers


def new_database(server):
    url, name = server.new_database().partition("?")[0], f"bench{os.urandom(4).hex()}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"


def throughput(server, runs, rounds):
    rates = {ours: [], dbos: []}
    for _ in range(rounds):
        for contender, found in rates.items():
            tasks = ["".join(random.choices(string.ascii_letters, k=40)) for _ in range(runs)]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, answers = pool.apply(contender, (new_database(server), tasks))
            assert answers == list(map(expected, tasks)), contender.__name__
            found.append(runs / seconds)
    mine, theirs = map(statistics.median, rates.values())
    print(f"runs a second: ours {mine:.0f}, DBOS {theirs:.0f}, ratio {mine / theirs:.2f}")


def delay(task):
    return str(-wait_for("now") + time.time())


def work(store):
    Runner(delay, store=store).work()


@contextlib.contextmanager
def worker(store):
    process = multiprocessing.get_context("spawn").Process(target=work, args=[store])
    process.start()
    time.sleep(3)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.join()


def latency(url, count):
    runner = Runner(delay, store=url)
    ids = [runner.run("x").run_id for _ in range(count)]
    with worker(url):
        for id in ids:
            runner.send(id, "now", time.time())
            time.sleep(random.uniform(0.06, 0.1))
    ms = sorted(1e3 * float(runner.store.load(id).answer) for id in ids)
    print(f"from send to the next step: median {ms[count // 2]:.0f} ms, worst {ms[-1]:.0f} ms")


def waiting(store, count):
    """A store with so many runs that wait, half of them with a timer. They are copies of one."""
    runner = Runner(delay, store=store)
    runner.run("x", run_id="first")
    query = runner.store._tables.db.query
    query(
        "WITH RECURSIVE n (i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
        "INSERT INTO brain_runs "
        "(id, status, finished, summary, created, updated, owner, lease_end, runner, due) "
        "SELECT 'run' || i, status, finished, summary, created, updated, owner, lease_end, runner, "
        "CASE WHEN i / 2 * 2 = i THEN created + 86400 + i END FROM brain_runs, n",
        count,
    )
    query(
        "INSERT INTO brain_entries SELECT r.number, position, body "
        "FROM brain_runs r, brain_entries WHERE r.id <> 'first'"
    )
    return runner


def backends(store):
    """The server's processes that serve this database, whose CPU counts too."""
    if "://" not in store:
        return []
    with psycopg.connect(store) as connection:
        sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND usename > ''"
        pids = {pid for (pid,) in connection.execute(sql)} - {connection.info.backend_pid}
    return list(map(psutil.Process, pids))


def idle(name, stores, seconds):
    found = []
    for count, store in zip((1000, 100_000), stores, strict=True):
        runner = waiting(store, count)
        with worker(store) as process:
            busy = [process, *backends(store)]
            before = sum(sum(each.cpu_times()[:2]) for each in busy)
            time.sleep(seconds)
            cpu = (sum(sum(each.cpu_times()[:2]) for each in busy) - before) / seconds
        runner.send("run7", "now", 0.0)
        times = []
        for _ in range(200):
            began = time.perf_counter()
            assert runner.store.due() == ["run7"]
            times.append(time.perf_counter() - began)
        found.append((cpu, statistics.median(times)))
        print(f"{name}, {count:,} waiting: idle CPU {cpu:.1%}, due() {1e3 * found[-1][1]:.2f} ms")
        runner.store.close()
    (cpu, due), (many_cpu, many_due) = found
    print(f"{name}, 100,000 over 1,000: idle CPU {many_cpu / cpu:.2f}, due() {many_due / due:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    with PostgresServer(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        throughput(server, 300, 3 if quick else 7)
        latency(new_database(server), 20 if quick else 100)
        seconds = 3 if quick else 15
        idle("PostgreSQL", [new_database(server) for _ in range(2)], seconds)
        idle("SQLite", [f"{folder}/few.db", f"{folder}/many.db"], seconds)


if __name__ == "__main__":
    main()
