"""Runs in which a step is given less, or more, than 0.2 gave it. They must go on as they began.

Run this file to make their sample. It must run on the `brain` of commit b310709, release 0.2:

    mkdir release && git archive b310709 brain | tar x -C release
    PYTHONPATH=release:. python -P tests/released/v0_2/handovers.py
"""

import contextlib
import lzma
import tempfile
from pathlib import Path

from brain import patterns as p
from brain.testing import ScriptedModel, ToolCall

SAMPLE = Path(__file__).with_name("samples") / "handovers.db.xz"


def says(text):
    return ScriptedModel(lambda messages: text)


def trees(last_words):
    """Each tree has one model call that gives `last_words`. In the sample that was Ctrl-C."""

    def rag(model):
        return p.RAGAgent(lambda query: ["Ada was born in 1815."], model=model)

    def lead(messages):
        if messages[-1].role == "tool" or messages[-1].text == "Hello":
            return messages[-1].text
        return ToolCall("finder", {"task": "When?"})

    def check(pattern):
        return p.ReflexionAgent(pattern, model=says("Score: 0.1"), max_iterations=2)

    found, last = rag(says("In 1815 [1].")), says(last_words)
    finder = rag(ScriptedModel(lambda m: last_words if "Question:" in m[-1].text else "When?"))
    inside = p.Loop([str.strip, check(p.Agent(model=last))], max_iterations=1)
    before = p.Loop([found, p.Agent(model=last)], max_iterations=1)
    return {
        "a check in a loop": p.PatternChain([found, inside]),
        "a check after a loop": p.PatternChain([before, check(p.Agent(model=says("Anew.")))]),
        "a worker in a chat": p.Chat(p.Supervisor({"finder": finder}, model=ScriptedModel(lead))),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, tree in trees(KeyboardInterrupt()).items():
            runner = p.Runner(tree, store=f"{folder}/runs.db")
            chat = {"conversation": "c"} if isinstance(tree, p.Chat) else {}
            if chat:
                runner.run("Hello", **chat)
            with contextlib.suppress(KeyboardInterrupt):
                runner.run("When was Ada born?", run_id=name, **chat)
            runner.store.close()
        SAMPLE.write_bytes(lzma.compress(Path(folder, "runs.db").read_bytes()))
