"""Runs that 0.2 paused on a course that a new run is refused. They must go on as they began.

Run this file to make their sample, as `handovers.py` says.
"""

import lzma
import tempfile
from pathlib import Path

from brain import patterns as p
from brain.testing import ScriptedModel

SAMPLE = Path(__file__).with_name("samples") / "unfinished.db.xz"


def down(task):
    raise OSError("down")


def trees():
    """Each tree asks a person, and gives "Done" if all is approved."""

    def done():
        return p.HITL(lambda task: "Done")

    def plan(reply, **settings):
        model = ScriptedModel(lambda messages: reply)
        return p.PlanExecute(executor=done(), synthesizer=done(), model=model, **settings)

    no = p.HITL(reviewer=lambda question: "reject")
    typed = p.Agent(output=str, model=ScriptedModel(lambda messages: "Done"))
    return {
        "a long plan": plan("1. One\n2. Two\n3. Three", max_steps=2),
        "a cut-off plan": plan(p.Reply("1. One\n2. Tw", cut_off=True)),
        "an outvoted rejection": p.Parallel([no, str], done(), min_ok=1),
        "a lone voter": p.Vote([down, down, done()]),
        "a typed start": p.Swarm({"desk": p.HITL(typed), "bank": str}),
        "an unapproved draft": p.Critique(done(), lambda case: "No.", max_rounds=1),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, tree in trees().items():
            runner = p.Runner(tree, store=f"{folder}/runs.db")
            assert runner.run("Go", run_id=name).suspended
            runner.store.close()
        SAMPLE.write_bytes(lzma.compress(Path(folder, "runs.db").read_bytes()))
