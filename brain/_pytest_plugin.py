"""The `brain_replay` fixture. pytest loads this everywhere, so it imports the rest only on use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--brain-record",
        action="store_true",
        help="call the real models in tests that use brain_replay, and record their replies anew",
    )


@pytest.fixture
def brain_replay(request: pytest.FixtureRequest) -> Iterator[Callable[..., Any]]:
    """Every model call in this test is replayed from `recordings/<module>/<test>.json`.

    `pytest --brain-record` records it. `brain_replay(model)` gives the `Recorded` model itself.
    """
    from brain._values.plain import digest
    from brain.models import Recorded, _choice

    test = request.node.nodeid.partition("::")[2].replace("::", ".")
    name = re.sub(r"[^\w.-]", "_", test, flags=re.ASCII)[:100]
    if name != test:  # two tests must not come to share a file
        name += f"-{digest(test)[:6]}"
    path = request.path.parent / "recordings" / request.path.stem / f"{name}.json"
    mode = "record" if request.config.getoption("--brain-record") else "replay"
    made: dict[str, Recorded] = {}

    def recorded(model: Any = None) -> Recorded:
        if isinstance(model, Recorded):
            return model
        key = _choice.model_name(model)
        return (made.get(key) or made.setdefault(key, Recorded(model, path, mode)))._around(model)

    with _choice.standing_in(_choice.StandIn(recorded)):
        yield recorded
