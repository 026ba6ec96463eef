"""What all tests share."""

import json
import os
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("BRAIN_MODEL", None)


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
def stubbed_providers():
    pass
