"""What all tests share."""

import gc
import json
import os
import signal
import time
from pathlib import Path

import pytest
import time_machine

from tests.postgres_server import PostgresServer
from tests.stub_server import StubServer

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("BRAIN_MODEL", None)
# A shell's background job ignores Ctrl-C, and so would the processes that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, help="how many cases each random test tries")
    parser.addoption("--seed", type=int, default=0, help="the simulation's first tree")


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all the libraries that the tests have imported


@pytest.fixture(scope="session")
def shared_data():
    """Reads a JSON Lines file of the public data that is kept outside the project."""

    def read(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is outside data, and is not in ../shared/data")
        with (DATA / name).open(encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return read


@pytest.fixture
def stubbed_providers(monkeypatch):
    """Every provider's name, and the default model, reach a server on loopback."""
    with StubServer() as server:
        for name, value in {**server.environment(), "BRAIN_MODEL": "openai:gpt-6.1-terra"}.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def clock():
    """`clock.shift(seconds)` moves this process's time on. It also goes on by itself."""
    with time_machine.travel(time.time()) as traveller:
        yield traveller


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """The place of an empty store, of each kind in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_database()
