"""Parts that other processes can import."""

import os
import signal
import threading
import time
from dataclasses import dataclass

from brain.evals import run_batch
from brain.models import Reply, Usage
from brain.patterns import Agent, Loop, PatternResult


class Logged:
    """A model that writes each call to a file, and with `hang`, waits there while a file exists."""

    def __init__(self, log, hang=()):
        self.log, self.hang = str(log), hang

    def complete(self, request):
        text = request.messages[-1].text
        with open(self.log, "a") as log:
            log.write(f"{os.getpid()} {text}\n")
        while text in self.hang and not os.path.exists(f"{self.log}.go"):
            time.sleep(0.01)
        return Reply(text + "!")

    def calls(self):
        """Each as its process and its text."""
        if not os.path.exists(self.log):
            return []
        with open(self.log) as log:
            return [tuple(line.split()) for line in log if line.endswith("\n")]

    def release(self):
        open(f"{self.log}.go", "w").close()

    def wait_for(self, text):
        give_up = time.monotonic() + 120
        while not (found := [int(pid) for pid, said in self.calls() if said == text]):
            assert time.monotonic() < give_up, f"{text} was never asked"
            time.sleep(0.02)
        return found[0]

    def kill_at(self, text):
        os.kill(self.wait_for(text), signal.SIGKILL)
        self.release()


class Paid(Logged):
    """Each call costs eight cents, which only its reply tells."""

    def complete(self, request):
        time.sleep(0.02)
        return Reply(super().complete(request).text, usage=Usage(input_tokens=1, usd=0.08))


class Meeting(Paid):
    """Answers only once both "a" and "b" have been asked."""

    def complete(self, request):
        reply = super().complete(request)
        self.wait_for("a"), self.wait_for("b")
        return reply


def twice():
    return Loop(Agent(), max_iterations=2)


def numbered(count):
    return [f"t{number}" for number in range(count)]


def batch_of_forty(model, store):
    return run_batch(twice(), numbered(40), model=model, store=store, workers=1)


class Awkward(Exception):
    """Pickle can rebuild it neither from its arguments nor from its attributes."""

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.lock = code, threading.Lock()


def awkward(task):
    if task == "raise":
        raise Awkward(7, "no luck")
    return PatternResult(task, metadata={"lock": threading.Lock()} if task == "lock" else {})


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


class Seeing(Logged):
    """Answers with the size of what is attached."""

    def complete(self, request):
        super().complete(request)
        return Reply(str(sum(len(file.data) for file in request.messages[-1].attachments)))
