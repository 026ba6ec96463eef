"""A run that 0.2 paused after it had recorded `{1: "a", "1": "b"}` as one item.

Run this file to make its sample, as `handovers.py` says.
"""

import lzma
import tempfile
from pathlib import Path

from brain import patterns as p

SAMPLE = Path(__file__).with_name("samples") / "alike_keys.db.xz"
ROWS = {1: "a", "1": "b"}


def runner(store, paid):
    @p.tool(approval=True)
    def pay(rows: dict) -> str:
        paid.append(rows)
        return "paid"

    return p.Runner(lambda task: f"{pay(ROWS)} {p.ask_human('Fine?', ROWS)}", store=store)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        first = runner(f"{folder}/runs.db", [])
        assert first.resume(first.run("Go", run_id="r"), "approve").suspended
        first.store.close()
        SAMPLE.write_bytes(lzma.compress(Path(folder, "runs.db").read_bytes()))
