"""How close a batch with default settings comes to a provider's limit, on loopback stubs.

python benchmarks/batch_limits.py                  # about six minutes
python benchmarks/batch_limits.py tokens --tasks 500

Each stub gets 2,000 tasks. Its calls take a quarter more or less at random, and its 429s ask for a
second's wait. The share of the limit is over the whole job, with its start and its last reply.

A call takes 2 s on the stubs that count requests, 1 s on the one that counts tokens, 0.5 s where 32
may run at once, and 0.05 s on the one that queues. docs/reference/batches.md has the results.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import json
import multiprocessing
import random
import time

from brain.evals import run_batch
from brain.models import OpenAIChat
from brain.patterns import Agent

TOKENS_A_SECOND, MEAN_TOKENS = 8_000, 200
# For each stub: the calls a second that its limit allows, and the seconds that a call takes.
STUBS = {
    "requests": (40, 2.0),  # a bucket that holds one second's worth
    "window": (40, 2.0),  # no more than 40 in any one second
    "tokens": (TOKENS_A_SECOND / MEAN_TOKENS, 1.0),
    "concurrent": (64, 0.5),  # 32 at once
    "queue": (80, 0.05),  # it serves 4 at once, and refuses none
}


class Stub:
    """A provider that answers in Chat Completions, or with 429 and `Retry-After: 1`."""

    def __init__(self, kind: str, spread: float, counts) -> None:
        self.kind, (self.rate, self.seconds) = kind, STUBS[kind]
        self.spread, self.counts, self.dice = spread, counts, random.Random(1)
        self.level, self.filled, self.busy = self.rate, time.monotonic(), 0
        self.starts: collections.deque[float] = collections.deque()
        self.slots = asyncio.Semaphore(4 if kind == "queue" else 10_000)

    def takes(self, tokens: int) -> bool:
        now = time.monotonic()
        if self.kind == "window":
            while self.starts and self.starts[0] <= now - 1:
                self.starts.popleft()
            if has_room := len(self.starts) < self.rate:
                self.starts.append(now)
            return has_room
        if self.kind in ("requests", "tokens"):
            self.level = min(self.rate, self.level + (now - self.filled) * self.rate)
            self.filled, cost = now, tokens / MEAN_TOKENS if self.kind == "tokens" else 1
            self.level -= cost * (has_room := self.level >= cost)
            return has_room
        return self.kind == "queue" or self.busy < self.rate * self.seconds

    async def serve(self, reader, writer) -> None:
        while head := await _head(reader):
            size = int(head.lower().partition(b"content-length:")[2].split()[0])
            tokens = len(json.loads(await reader.readexactly(size))["messages"][-1]["content"]) // 4
            self.counts[0] += 1
            if self.takes(tokens):
                self.busy += 1
                async with self.slots:
                    await asyncio.sleep(self.seconds * (1 + self.spread * self.dice.uniform(-1, 1)))
                self.busy -= 1
                status = b"200 OK"
                body = {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}
            else:
                self.counts[1] += 1
                status, body = b"429 Too Many\r\nRetry-After: 1", {"error": {"message": "Slow."}}
            data = json.dumps(body).encode()
            writer.write(b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))


async def _head(reader) -> bytes:
    try:
        return await reader.readuntil(b"\r\n\r\n")
    except (asyncio.IncompleteReadError, ConnectionError):
        return b""


def serve(kind: str, spread: float, counts, ports) -> None:
    async def main() -> None:
        stub = Stub(kind, spread, counts)
        server = await asyncio.start_server(stub.serve, "127.0.0.1", 0, backlog=1024)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


def measure(kind: str, given: argparse.Namespace, workers: int | None = None) -> str:
    counts, ports = multiprocessing.Array("i", 2), multiprocessing.Queue()
    server = multiprocessing.Process(target=serve, args=(kind, given.spread, counts, ports))
    server.start()
    try:
        model = OpenAIChat("m", base_url=f"http://127.0.0.1:{ports.get()}/v1", api_key="none")
        sizes = [(40, 120, 200, 280, 360)[n % 5] for n in range(given.tasks)]
        random.Random(2).shuffle(sizes)
        began = time.perf_counter()
        results = run_batch(Agent(), ["word" * n for n in sizes], model=model, workers=workers)
        seconds = time.perf_counter() - began
    finally:
        server.kill()
    share = given.tasks / STUBS[kind][0] / seconds
    lost, slowest = sum(not each.ok for each in results), max(r.trace.seconds for r in results)
    return (
        f"| {kind}{f', workers={workers}' if workers else ''} | {seconds:.1f} | {share:.0%} "
        f"| {counts[1] / counts[0]:.1%} | {lost} | {slowest:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stubs", nargs="*", metavar="|".join(STUBS))
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--spread", type=float, default=0.25, help="of a call's time, either way")
    given = parser.parse_args()
    print(
        "| stub | seconds | of the limit | refused | lost | slowest task, s |\n" + "|---" * 6 + "|"
    )
    for kind in given.stubs or STUBS:
        print(measure(kind, given), flush=True)
        if kind == "queue":
            print(measure(kind, given, workers=8))


if __name__ == "__main__":
    main()
