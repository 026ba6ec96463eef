"""Makes the samples. It must run on the `brain` of commit b310709, which is release 0.2:

    mkdir release && git archive b310709 brain | tar x -C release
    PYTHONPATH=release:. python -P tests/released/v0_2/make.py

A sample is a folder of SQLite files. Each `.tar.xz` holds those of one kind, and the `.json` beside
it says how the release itself goes on with them. An archive that exists is left alone. Each Python
adds its own archive of batches, because a batch is found by the compiled code of its functions.
"""

import contextlib
import functools
import json
import socket
import sqlite3
import sys
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

from starlette.testclient import TestClient

from brain import patterns as p
from brain.evals import run_batch
from brain.memory import Conversation, SemanticMemory
from brain.retrieval import Index
from brain.serving import app
from tests.released import make as first
from tests.released.v0_2 import trees

SAMPLES = Path(__file__).resolve().with_name("samples")
BATCHES = first.batches_file().name.removesuffix(".db.xz")  # this Python's archive
CHAT_STORES = ["runs.db", "chats.db"]  # the Runner's, and one for conversations alone
REVIEWER = {"Authorization": "Bearer boss"}


@functools.cache
def archive(kind):
    with tarfile.open(SAMPLES / f"{kind}.tar.xz") as tar:
        return {Path(member.name): tar.extractfile(member).read() for member in tar}


@contextlib.contextmanager
def folder_with(files):
    """Work in a new folder that has these files."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        for name, data in files.items():
            Path(name).write_bytes(data)
        yield


def opened(kind, sample):
    """Work in a copy of a sample."""
    files = {path.name: data for path, data in archive(kind).items() if path.parent.name == sample}
    assert files, f"{kind} has no sample {sample!r}"
    return folder_with(files)


@contextlib.contextmanager
def noted_calls():
    """As the first release's. `trees.requests` then has the block's requests."""
    trees.requests.clear()
    with first.noted_calls() as calls:
        yield calls


def told(request):
    """The hashtags of each message that is the user's, or a summary."""
    texts = (m.text for m in request.messages if m.role in ("user", "system"))
    return " | ".join(" ".join(tags) for text in texts if (tags := trees.hashtags(text)))


def runner_for(pattern, **settings):
    return p.Runner(pattern, model=trees.Model(), store="runs.db", **settings)


# Runs


def start(case, runner, run_id="run"):
    return runner.run(case.task, run_id=run_id, context=case.context, **case.keywords)


def answer(case, runner, question_id, answered):
    decision = case.decisions[answered] if answered < len(case.decisions) else "approve"
    answers = {question_id: decision} if question_id else None
    return runner.resume("run", answers=answers, context=case.context)


def approve_all(runner, result):
    while result.suspended:
        result = runner.resume(result, answers={result.waiting_for["id"]: "approve"})
    return result


def finish_run(sample, questions):
    """Answer the first of these question ids, and then one at a time. Gives how the run ended."""
    name, _, number = sample.rpartition(" ")
    case, answered, asked = trees.CASES[name], int(number), 0
    runner = runner_for(case.tree())
    with noted_calls() as calls:
        result = answer(case, runner, questions[0] if questions else None, answered)
        while result.suspended and asked < 50:
            asked += 1
            result = answer(case, runner, result.waiting_for["id"], answered + asked)
    outcome = first.outcome(result, calls) | {"later_questions": asked}
    if case.earlier or "history" in case.keywords:
        kept = {
            f"{id} in {store}": [m["text"] for m in messages(store, id) if m["role"] != "tool"]
            for store in CHAT_STORES
            for id in ("ada", "default")
        }
        outcome["conversations"] = {name: texts for name, texts in kept.items() if texts}
        outcome["sent"] = sorted(map(told, trees.requests))
    return outcome


def make_runs():
    """A sample for each pause of each case."""
    for name, case in trees.CASES.items():
        with folder_with({}):
            runner = runner_for(case.tree(), budget=case.budget)
            for task in case.earlier:
                approve_all(runner, runner.run(task, context=case.context, **case.keywords))
            if case.fork_at:
                spans = approve_all(runner, start(case, runner, "first")).trace.walk()
                at = next(span for span in spans if span.name == case.fork_at)
                result = runner.fork("first", at, "run")
            else:
                result = start(case, runner)
            assert result.stop_reason == ("budget" if case.budget else "suspended"), (name, result)
            for answered in range(50):
                sample, questions = f"{name} {answered}", [each["id"] for each in result.pending]
                files = snapshot()
                with folder_with(files):
                    outcome = finish_run(sample, questions)
                yield sample, files, {"questions": questions, "outcome": outcome}
                if not questions:
                    break
                if not (result := answer(case, runner, questions[0], answered)).suspended:
                    break


# Served runs


def server(case):
    def tenant(request):
        run = request.state.run  # set when a reviewer resumes a run
        return run.tags["tenant"] if run else request.headers["x-tenant"]

    tags = (lambda tenant: {"tenant": tenant}) if case.tenant else None
    served = app(
        runner_for(case.tree(), tags=tags),
        token="client",
        reviewer_token="boss",
        context=tenant if case.tenant else None,
        user=(lambda request: case.user) if case.user else None,
    )
    return TestClient(served, "http://localhost")


def ask(http, case):
    given = {"Authorization": "Bearer client", "X-Tenant": case.tenant, "Idempotency-Key": case.key}
    headers = {name: text for name, text in given.items() if text}
    body = {"model": "brain", "messages": [*case.history, {"role": "user", "content": "#rice"}]}
    return http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status().json()


def finish_served(http, run_id, questions):
    """Approve through the review route until the run ends. Gives how it ended."""
    with noted_calls() as calls:
        for _ in range(50):
            body = {"answers": {questions[0]: "approve"}, "by": "ada"}
            reply = http.post(f"/runs/{run_id}/answers", json=body, headers=REVIEWER)
            run = reply.raise_for_status().json()
            if not (questions := [question["id"] for question in run["pending"]]):
                break
    return {
        **{key: run[key] for key in ("answer", "stop_reason", "tags")},
        "calls": ", ".join(calls),
        "usage": "{model_calls} model calls, {tool_calls} tool calls".format(**run["usage"]),
        "sent": sorted(map(told, trees.requests)),
    }


def make_served():
    for name, case in trees.SERVED.items():
        with folder_with({}), server(case) as http:
            run_id = ask(http, case)["id"]
            pending = http.get(f"/runs/{run_id}", headers=REVIEWER).json()["pending"]
            files, questions = snapshot(), [question["id"] for question in pending]
        with folder_with(files), server(case) as http:
            outcome = finish_served(http, run_id, questions)
        yield name, files, {"id": run_id, "questions": questions, "outcome": outcome}


# Batches


def batch(name):
    pattern, model = trees.BATCHES[name](), first.trees.Model()
    return run_batch(pattern, first.TASKS, model=model, store="runs.db", workers=1)


def finish_row(name, row):
    runner = p.Runner(trees.BATCHES[name](), model=first.trees.Model(), store="runs.db")
    return first.answer(name, runner, row)


def make_batches():
    for name in trees.BATCHES:
        with folder_with({}):
            row, waiting, _ = batch(name)
            finished, files = finish_row(name, row).answer, snapshot()
            with noted_calls() as calls:
                ended = finish_row(name, waiting)
        yield name, files, {"finished": finished, "outcome": first.outcome(ended, calls)}


# Conversations, memories and the cache


def chat(pattern, store, **settings):
    return runner_for(p.Chat(pattern, store=None if store == "runs.db" else store, **settings))


def messages(store, id):
    """All that a conversation's messages hold, as JSON data."""
    return [
        {
            "role": message.role,
            "text": message.text,
            "calls": [[call.id, call.name, call.arguments] for call in message.tool_calls],
            "result_of": message.tool_call_id,
            "attachments": [attachment.name for attachment in message.attachments],
        }
        for message in Conversation(store, id=id).messages
    ]


def make_conversations():
    for store in CHAT_STORES:
        with folder_with({}):
            plain, reviewed = chat(p.Agent(), store), chat(p.HITL(p.Agent()), store)
            summarising = chat(p.Agent(), store, max_tokens=200)
            for number in range(8):
                summarising.run(trees.wordy(number), conversation="summarised")
            plain.run("#tea", conversation="waiting")
            reviewed.run("#rice", conversation="waiting", run_id="run")
            plain.run("#milk", conversation="waiting")
            reviewed.resume(reviewed.run("#rice", conversation="rejected"), "reject")
            plain.run(
                ["#look", p.Attachment(trees.PICTURE, name="dot.png")], conversation="picture"
            )
            chat(p.ReActAgent([trees.read_page]), store).run("#news", conversation="untrusted")
            chat(trees.swarm(p.Agent()), store).run("#refund", conversation="swarm")
            for id, agent in {
                "agent": p.Agent,
                "agent with tools": functools.partial(p.ReActAgent, [trees.look_up]),
                "untrusted agent": functools.partial(p.ReActAgent, [trees.read_page]),
            }.items():
                for task in "#tea", "#milk":
                    runner_for(agent(memory=Conversation(store, id=id))).run(task)
            ids = ["summarised", "waiting", "rejected", "picture", "untrusted", "swarm"]
            ids += ["agent", "agent with tools", "untrusted agent"]
            yield store, snapshot(), {id: messages(store, id) for id in ids}


FACTS = {"ada": "Likes green tea.", "bob": "Likes black tea.", "default": "The shop sells tea."}
DOCUMENTS = {"returns": "Kettles can be returned for 30 days.", "post": "Parcels leave at noon."}


def one_word(answer):
    return float(" " not in answer), "Use one word."


def make_memories():
    """Gives the ids of the facts."""
    with folder_with({}), Index("index.db") as index, SemanticMemory("facts.db") as memory:
        for id, text in DOCUMENTS.items():
            index.add(text, id=id, metadata={"team": id})
        ids = {
            file: {namespace: each.remember(text, namespace) for namespace, text in FACTS.items()}
            for file, each in {"facts.db": memory, "index.db": SemanticMemory(index)}.items()
        }
        for namespace in "default", "ada":
            agent = p.ReflexionAgent(
                evaluator=one_word, lessons=memory, namespace=namespace, model=trees.Model()
            )
            agent.run(f"Capital of #{namespace}?")
        yield "memories", snapshot(), ids


def cached(name):
    return p.Runner(trees.CACHED[name](), model=trees.Model(), cache="cache.db").run("#rice")


def make_cache():
    """Gives the answers."""
    with folder_with({}):
        answers = {name: cached(name).answer for name in trees.CACHED}
        yield "cache", snapshot(), answers


# Writing the samples


def snapshot():
    """The SQLite files of the current folder, as they are now."""
    files = {}
    for path in sorted(Path().glob("*.db")):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("VACUUM")  # freed space still names the process that owned a run
            files[path.name] = data = db.serialize()
        for private in (socket.gethostname() + "/", Path.cwd(), SAMPLES.parents[3], sys.prefix):
            assert str(private).encode() not in data, private
    return files


def write(kind, make):
    """`make` yields each sample's name, its files, and what the JSON file says of it."""
    if (path := SAMPLES / f"{kind}.tar.xz").exists():
        return
    samples = list(make())
    with tarfile.open(path, "w:xz") as tar:
        for sample, files, _ in samples:
            for name, data in files.items():
                member = tarfile.TarInfo(f"{sample}/{name}")
                member.size = len(data)
                tar.addfile(member, BytesIO(data))
    lines = (f"{json.dumps(sample)}: {json.dumps(row)}" for sample, _, row in samples)
    (SAMPLES / f"{kind.partition('-')[0]}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write("runs", make_runs)
    write("served", make_served)
    write("conversations", make_conversations)
    write("memories", make_memories)
    write("cache", make_cache)
    write(BATCHES, make_batches)
