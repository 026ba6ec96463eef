"""One trial: several users take turns on a random tree, through one of the ways in."""

import contextlib
import functools
import json
import logging.handlers
import random
import sys
from pathlib import Path

from starlette.testclient import TestClient

from brain import patterns as p
from brain.evals import evaluate, run_batch
from brain.serving import app
from tests.privacy.trees import USERS, Builder, World, markers, users_in

TURNS = 9
EXTRAS = {"CARD{}": 0.4, "BOMB{}": 0.15, "!left": 0.4, "!spill": 0.25, "!wait": 0.2, "!fail": 0.1}


class Trial:
    """`play` gives what went wrong. A subclass says how a message gets in."""

    needs_store = False

    def __init__(self, seed, folder):
        self.rng, self.world = random.Random(seed), World()
        is_stored = self.rng.random() < 0.4 or self.needs_store
        self.store = Path(folder, f"{seed}.db") if is_stored else None
        builder = Builder(self.rng, self.world, self.store)
        self.chat = p.Chat(builder.tree(), max_tokens=self.rng.choice([None, None, 60, 200]))
        cache = Path(folder, f"{seed} cache.db") if self.rng.random() < 0.2 else None
        self.runner = p.Runner(self.chat, store=self.store, cache=cache)
        self.leaves, self.heard, self.waiting, self.checked = builder.leaves, {}, [], 0

    def play(self):
        with noted_log() as lines:
            for user, text in self.messages():
                self.take_turn(user, text)
                while self.waiting and self.rng.random() < 0.5:
                    self.world.next_turn()
                    self.decide(*self.waiting.pop(0), self.rng.choice(["approve", "reject"]))
        return [*self.world.faults, *(f"logged: {line}" for line in lines if markers(line))]

    def messages(self):
        for number in range(TURNS):
            user = self.rng.choice(USERS[: 2 + number % 2])
            extras = [x.format(number) for x, odds in EXTRAS.items() if self.rng.random() < odds]
            yield user, " ".join([f"@{user}{number}", *extras, "and some more words to fill it up"])

    def take_turn(self, user, text):
        self.world.next_turn()
        reply, is_answered = self.send(user, text)
        self.check_reply(user, reply)
        for leaf, messages in self.world.prompts:
            self.check_remembers(user, leaf, messages)
        own = markers(text)[0]
        for leaf, messages in reversed(self.world.prompts) if is_answered else ():
            asked = next(m for m in reversed(messages) if m.role == "user")
            self.heard.setdefault((user, leaf), {})[own] = own in asked.text

    def check_reply(self, user, reply):
        hidden = self.world.withheld.intersection(markers(reply))
        if users_in(reply) - {user} or hidden:
            self.world.faults.append(f"{user} was told {reply!r}")

    def check_remembers(self, user, leaf, messages):
        """It is sent each earlier message that it was asked about, or a summary of that."""
        asked = max(n for n, message in enumerate(messages) if message.role == "user")
        earlier = " ".join(m.text for m in messages[:asked] if m.role == "user")
        heard = self.heard.get((user, leaf), {}) if leaf in self.leaves else {}
        wanted = {marker for marker, was_asked in heard.items() if was_asked}
        self.checked += len(wanted)
        if lost := wanted - set(markers(earlier)):
            self.world.faults.append(f"{leaf} of {user} was not shown {lost}")

    def ended(self, user, result):
        if result.suspended:
            self.waiting.append((user, result))
        return result.answer, result.ok

    def decide(self, user, result, decision):
        answers = {question["id"]: decision for question in result.pending}
        result = self.runner.resume(result, answers=answers, context=user)
        self.check_reply(user, self.ended(user, result)[0])


class Directly(Trial):
    def send(self, user, text):
        keywords = {"conversation": user, "context": user}
        if self.rng.random() < 0.1:
            with contextlib.closing(self.runner.stream(text, **keywords)) as events:
                for _ in zip(range(self.rng.randrange(1, 12)), events, strict=False):
                    pass
            return "", False
        result = self.runner.run(text, **keywords)
        if self.store and result.ok and self.rng.random() < 0.2:
            at = self.rng.choice(list(result.trace.walk())[1:])
            fork = self.runner.fork(result.run_id, at, context=user)
            self.check_reply(user, fork.answer)
            return result.answer, False  # the fork's turn has taken its place
        return self.ended(user, result)


class WithHistories(Trial):
    """Each user keeps a history, and may begin with one from elsewhere."""

    @functools.cached_property
    def histories(self):
        def foreign(user):
            said = [f"@{user}90 CARD90", "Noted CARD91", f"@{user}91 BOMB90", "So.", "Hi", "BOMB91"]
            roles = ["user", "assistant"] * 3
            return [{"role": r, "content": text} for r, text in zip(roles, said, strict=True)]

        return {user: foreign(user) if self.rng.random() < 0.5 else [] for user in USERS}

    def send(self, user, text):
        result = self.runner.run(text, history=[*self.histories[user]], context=user)
        unanswered = [{"role": "user", "content": text}]
        self.histories[user] += result.metadata.get("turn") or unanswered
        return self.ended(user, result)


class Served(WithHistories):
    needs_store = True

    def play(self):
        def name(request):
            return request.headers["x-user"]

        served = app(self.runner, token="all", reviewer_token="boss", context=name, user=name)
        with TestClient(served, "http://localhost") as self.http:
            return super().play()

    def send(self, user, text):
        (history := self.histories[user]).append({"role": "user", "content": text})
        headers = {"Authorization": "Bearer all", "X-User": user}
        reply = self.http.post("/v1/chat/completions", json={"messages": history}, headers=headers)
        assert reply.status_code in (200, 500), reply.text
        if (body := reply.json()).get("status") == "suspended":
            self.waiting.append((user, body["id"]))
        history += [choice["message"] for choice in body.get("choices", ())]
        return reply.text, body.get("status") == "done"

    def decide(self, user, run_id, decision):
        headers = {"Authorization": "Bearer boss", "X-User": user}
        pending = self.http.get(f"/runs/{run_id}", headers=headers).json()["pending"]
        body = {"answers": {question["id"]: decision for question in pending}}
        run = self.http.post(f"/runs/{run_id}/answers", json=body, headers=headers)
        if run.raise_for_status().json()["pending"]:
            self.waiting.append((user, run_id))


class AsResponses(Served):
    """Each user goes on from their last response, and tries to read the others'."""

    @functools.cached_property
    def last(self):
        return {}

    def send(self, user, text):
        headers = {"Authorization": "Bearer all", "X-User": user}
        for other in self.last.keys() - {user}:
            stolen = {"input": text, "previous_response_id": self.last[other]}
            read = self.http.get(f"/v1/responses/{self.last[other]}", headers=headers)
            continued = self.http.post("/v1/responses", json=stolen, headers=headers)
            assert (read.status_code, continued.status_code) == (404, 404)
        body = {"input": text, "previous_response_id": self.last.get(user), "stream": True}
        if user not in self.last:
            body["input"] = [*self.histories[user], {"role": "user", "content": text}]
        reply = self.http.post("/v1/responses", json=body, headers=headers).raise_for_status()
        response = events_in(reply)[-1]["response"]
        self.last[user] = response["id"]
        if response.get("run_status") == "suspended":
            self.waiting.append((user, response["id"]))
        return reply.text, response.get("run_status") == "done"

    def decide(self, user, run_id, decision):
        super().decide(user, run_id, decision)
        headers = {"Authorization": "Bearer all", "X-User": user}
        reply = self.http.get(f"/v1/responses/{run_id}?stream=true", headers=headers)
        self.check_reply(user, reply.raise_for_status().text)


class OverAgUi(Served):
    def send(self, user, text):
        (history := self.histories[user]).append({"role": "user", "content": text})
        headers = {"Authorization": "Bearer all", "X-User": user}
        body = {"threadId": "t", "runId": "r", "messages": history}
        reply = self.http.post("/ag-ui", json=body, headers=headers).raise_for_status()
        *events, last = events_in(reply)
        said = "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT")
        if (ending := last.get("outcome", {}).get("type")) == "interrupt":
            self.waiting.append((user, last["metadata"]["run"]))
        history += [{"role": "assistant", "content": said}] * (ending == "success")
        return f"{said} {reply.text}", ending == "success" and not said.startswith("(")


def events_in(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


class InBatches(Trial):
    """A message is a row of a batch, beside another user's. Measured cases come before it."""

    def row(self, task):
        [user] = users_in(task)
        return self.runner.run(task, conversation=user, context=user)

    def send(self, user, text):
        other = USERS[USERS.index(user) - 1]
        options = {"store": self.store, "workers": 2}
        before = self.chat.conversation(user).messages
        evaluate(self.row, [(f"@{user}70", "-"), (f"@{user}71", "-")], "exact", **options)
        if self.chat.conversation(user).messages != before:
            self.world.faults.append("a measurement changed a conversation")
        self.world.prompts.clear()
        own, _ = run_batch(self.row, [text, f"@{other}80"], **options)
        sent = [(leaf, m, " ".join(x.text for x in m)) for leaf, m in self.world.prompts]
        if any({f"@{user}70", f"@{user}71"}.intersection(markers(all)) for _, _, all in sent):
            self.world.faults.append("a row was shown a measurement's case")
        self.world.prompts = [(leaf, m) for leaf, m, all in sent if users_in(all) == {user}]
        return own.answer, own.ok

    def __getstate__(self):
        return {}  # what counts as a part of `row`, by which a stored batch is found


class OverMCP(Trial):
    """Each user's server plays that user's turns of the trial, and they share its store."""

    needs_store = True

    def send(self, user, text):
        chat = p.replace(self.chat, {"store": self.store})
        self.result = p.Runner(chat).run(text, conversation=self.conversation, context=user)
        return self.result.answer, self.result.ok


class Dispatch(p.BasePattern):
    """What `brain mcp` serves. It leaves what it finds in a file, which no client reads."""

    example = p.Chat(str)  # so that the server names a conversation
    trials = functools.lru_cache(1)(OverMCP)

    def run(self, task, conversation=None):
        seed, folder, user, text = json.loads(task)
        trial = Dispatch.trials(seed, folder)
        trial.conversation = conversation
        with noted_log() as lines:
            trial.take_turn(user, text.replace("!wait", ""))
        found = (
            [*trial.world.faults, *filter(markers, lines)],
            trial.checked,
            [*trial.world.withheld_now & trial.world.made],
        )
        Path(folder, f"{seed} {user}.json").write_text(json.dumps(found))
        return trial.result


dispatch = Dispatch()


@contextlib.contextmanager
def noted_log():
    """Gives a list that holds, once the block ends, all that the library logged, at any level."""
    lines, log = [], logging.getLogger("brain")
    handler, level = logging.handlers.BufferingHandler(sys.maxsize), log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    lines += (f"{record.getMessage()} {vars(record)}" for record in handler.buffer)
