"""Several users take turns on random trees, and nothing reaches a model or a user that must not.

`--rounds N` tries N trees for each way in.
"""

import asyncio
import contextlib
import json
import os
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.privacy import trials
from tests.privacy.trees import USERS, markers, users_in
from tests.tools.mcp_parts import BRAIN

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(0)


@pytest.fixture
def rounds(request):
    return request.config.getoption("--rounds") or 25


@pytest.mark.parametrize(
    "kind",
    [
        *(trials.Directly, trials.WithHistories, trials.InBatches),
        *(trials.Served, trials.AsResponses, trials.OverAgUi),
    ],
)
def test_no_marker_leaks_and_no_turn_is_lost(kind, rounds, tmp_path):
    faults, checked, first = {}, 0, len(kind.__name__) * 100_000
    for seed in range(first, first + rounds):
        trial = kind(seed, tmp_path)
        if found := trial.play():
            faults[seed] = found[0]
        checked += trial.checked
    assert faults == {}
    assert checked > rounds


def test_nor_over_mcp(rounds, tmp_path):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    args = [*BRAIN[1:], "mcp", "tests.privacy.trials:dispatch"]
    server = StdioServerParameters(command=BRAIN[0], args=args, env={"PYTHONPATH": path})
    faults, checked = {}, {}

    async def play(client, seed, user, text):
        heard = []

        async def hear(progress, total, message):
            heard.append(message or "")

        task = json.dumps([seed, str(tmp_path), user, text])
        reply = await client.call_tool("dispatch", {"task": task}, None, hear)
        told = f"{''.join(heard)} {reply.content[0].text}"
        found, checked[seed, user], withheld = json.loads(
            (tmp_path / f"{seed} {user}.json").read_text()
        )
        if found or users_in(told) - {user} or set(withheld) & set(markers(told)):
            faults[seed] = found or told

    async def main(log):
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            clients = {user: await enter(Client(stdio_client(server, log))) for user in USERS}
            for seed in range(rounds):
                for user, text in trials.OverMCP(seed, tmp_path).messages():
                    await play(clients[user], seed, user, text)

    with open(tmp_path / "log", "w") as log:
        asyncio.run(main(log))
    assert (faults, markers((tmp_path / "log").read_text())) == ({}, [])
    assert sum(checked.values()) > rounds
