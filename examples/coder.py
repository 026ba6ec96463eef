"""A coding agent for the current folder: `brain run coder.py:coder "Make the tests pass"`.

Type while it works to steer it. If you reject its result, every edit is taken back.
"""

import os
import subprocess
import sys

from brain.patterns import HITL, Budget, ReActAgent, Runner, Saga, tool
from brain.tools import files, todo


@tool(idempotent=True)
def run_tests() -> str:
    """Run the project's tests."""
    # This runs code that the model has written, with your rights. It leaves no caches behind.
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    return done.stdout + done.stderr


agent = ReActAgent(
    [*files(".", write=True), *todo(), run_tests],
    instructions="You work on the code in this folder. Read before you edit, and run the tests.",
    max_steps=100,
)
coder = Runner(
    Saga(HITL(agent, question="Keep these changes?")),
    budget=Budget(model_calls=300),
    store=os.path.expanduser("~/.coder.db"),  # outside the folder, so the agent cannot read it
)
