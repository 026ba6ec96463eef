"""Running llama.cpp on threads of its own.

A call into the engine cannot be interrupted. So callers queue jobs and wait for the results, which
lets them stop waiting at a deadline, a cancel or Ctrl-C.

The engine has a slot for each call, and one pool of tokens for them all. If the pool runs out,
every running call fails. So a call starts only when its prompt and its longest reply fit.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import http.client
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, ClassVar

import attrs

from brain._runtime.frame import current_frame
from brain._values.checks import import_extra
from brain.errors import ConfigError, ModelError
from brain.models._local_weights import find_projector, find_weights
from brain.models._wire import Json, decode, encode

_SLOTS = 8
_EXTRA_TOKENS = 2048  # in the pool beyond one context, so that eight default replies have room
_SHORT_START = 32  # tokens that are quick to compute again, such as a chat template's opening
# Computing a longer start in one more slot pays off only in a long job. So calls first wait for a
# slot that has it, until this many tokens have been generated for each one to be computed again.
_PATIENCE = 4
_END = object()


@attrs.frozen
class Setup:
    """The settings for loading a model. Models with equal ones share one loaded copy."""

    source: str | None
    context_size: int
    threads: int | None
    has_seed: ClassVar[bool] = False


class SeededSetup(Setup):
    """Models with a seed share a separate copy, which runs one call at a time.

    Calls in a batch change each other's rounding, and with it the replies and the prompt cache.
    """

    has_seed = True


@attrs.frozen
class Abilities:
    """Whether a model's own chat template handles tools, and what its projector reads."""

    tools: bool = False
    images: bool = False
    audio: bool = False


def generate(setup: Setup, body: Json, on_chunk: Callable[[Json], None]) -> None:
    """Run a Chat Completions request. `on_chunk` is called on this thread, and may raise."""
    # The engine can be stopped only when it sends something, so have it report on a long prompt.
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
    _run(_Job(setup, decode(encode({**body, **streamed}))), on_chunk)


def abilities(setup: Setup, *, with_projector: bool = False) -> Abilities:
    """Load the model, and tell what it can do. A projector, once loaded, stays."""
    answers: list[Abilities] = []
    _run(_Job(setup, None, with_projector), answers.append)
    return answers[0]


def _run(job: _Job, on_result: Callable[[Any], None]) -> None:
    """Queue a job, and pass on its results until it ends. Any error here abandons the job."""
    frame, asked = current_frame(), time.perf_counter()
    _worker().jobs.put(job)
    try:
        while True:
            if frame is not None:
                frame.check(in_flight=True)
            try:
                result = job.results.get(timeout=0.05)
            except queue.Empty:
                continue
            if result is _END:
                return
            if isinstance(result, BaseException):
                raise result
            on_result(result)
    finally:
        job.abandoned = True
        if frame is not None and frame.span.kind == "model":
            frame.span._add_queued((job.taken or time.perf_counter()) - asked)


@attrs.frozen(slots=False)
class _Loaded:
    server: Any
    api_key: str
    projector: Path | None

    def ask(self, path: str, body: Json | None = None) -> Any:
        """Ask the engine's HTTP server for what its Python API does not tell."""
        link = http.client.HTTPConnection(self.server.listening_address.split("//")[1], timeout=30)
        with contextlib.closing(link):
            method, data = ("GET", None) if body is None else ("POST", encode(body))
            link.request(method, path, data, {"Authorization": f"Bearer {self.api_key}"})
            return decode(link.getresponse().read())

    @functools.cached_property
    def abilities(self) -> Abilities:
        try:
            facts = self.ask("/props")
            template, media = facts["chat_template_caps"], facts["modalities"]
        except (OSError, ValueError, KeyError):
            return Abilities()  # calls through a schema work with any template
        tools = template.get("supports_tools") and template.get("supports_tool_calls")
        return Abilities(bool(tools), bool(media.get("vision")), bool(media.get("audio")))

    def prompt_tokens(self, body: Json) -> list[int]:
        """The tokens of a request's prompt, or none if it must run alone."""
        if any(isinstance(message.get("content"), list) for message in body["messages"]):
            return []  # an attachment's tokens are not in the prompt's text
        try:
            text = self.ask("/apply-template", body)["prompt"]
            return list(self.ask("/tokenize", {"content": text, "add_special": True})["tokens"])
        except (OSError, ValueError, KeyError):
            return []  # if the request is at fault, running it will say how


@attrs.define
class _Job:
    """One request to the worker. With no `body`, it asks only for the model's `Abilities`."""

    setup: Setup
    body: Json | None
    wants_projector: bool = False
    results: queue.SimpleQueue[Any] = attrs.Factory(queue.SimpleQueue)
    abandoned: bool = False
    taken: float | None = None  # when its turn came


@attrs.define(eq=False)
class Call:
    """What a call needs of the engine. One with no `prompt` tokens runs alone."""

    model: Hashable
    context_size: int
    body: Json
    prompt: list[int]
    has_read_prompt: bool = False

    @property
    def most_tokens(self) -> int:
        return min(len(self.prompt) + int(self.body["max_tokens"]), self.context_size)

    def shared_start(self, other: list[int]) -> int:
        """How many tokens this prompt and the other begin with in common."""
        differences = (
            n for n, (a, b) in enumerate(zip(self.prompt, other, strict=False)) if a != b
        )
        return next(differences, min(len(self.prompt), len(other)))


class Slots:
    """The running calls, and the prompts that idle slots still hold. It has no lock of its own."""

    def __init__(self) -> None:
        self.running: list[Call] = []
        self._idle: list[list[int]] = [[] for _ in range(_SLOTS)]
        self._waits_to_reuse = False  # whether the next call waits for a slot that has its start
        self._tokens_waited = 0

    def can_start(self, call: Call) -> bool:
        if not self.running:
            return True
        # Two models would only compete for the cores. And a slot holds its last prompt, which is
        # not counted here, until it begins to read the new one. So prompts are read one at a time.
        if not all(
            call.prompt and each.prompt and each.model == call.model and each.has_read_prompt
            for each in self.running
        ):
            return False
        needed = sum(each.most_tokens for each in [call, *self.running])
        self._waits_to_reuse = self._tokens_waited < self._repeated(call) * _PATIENCE
        return needed <= call.context_size + _EXTRA_TOKENS and not self._waits_to_reuse

    def start(self, call: Call) -> None:
        if self._repeated(call):
            self._tokens_waited = 0
        self._waits_to_reuse = False
        self._idle.remove(max(self._idle, key=call.shared_start))
        self.running.append(call)

    def note(self, call: Call, chunk: Json) -> None:
        """Follow a running call by what the engine sends for it."""
        if progress := chunk.get("prompt_progress"):
            call.has_read_prompt = progress["processed"] == progress["total"]
        elif self._waits_to_reuse:
            self._tokens_waited += 1

    def end(self, call: Call) -> None:
        self.running.remove(call)
        self._idle.append(call.prompt)

    def _repeated(self, call: Call) -> int:
        """The tokens that a call would compute again by not waiting for a running call's slot.

        The engine reuses the start of a prompt only from a slot that is idle.
        """
        if not call.body["cache_prompt"]:
            return 0
        later = max((call.shared_start(each.prompt) for each in self.running), default=0)
        return max(0, later - max(map(call.shared_start, self._idle)) - _SHORT_START)


class _Worker:
    """Starts jobs in the order that they came, each as soon as it can run beside the others."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._by_setup: dict[Setup, Path] = {}
        self._by_file: dict[Hashable, _Loaded] = {}
        self._slots = Slots()
        self._first_in_line = threading.Lock()
        self._changed = threading.Condition()  # guards the slots and the loaded models
        self._closed = False
        for _ in range(_SLOTS):  # a thread for each, so no more calls than that can start
            threading.Thread(target=self._work, name="brain-local-model", daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                with self._first_in_line:
                    job = self.jobs.get()
                    job.taken = time.perf_counter()
                    call = None if job.abandoned else self._start(job)
                if call:
                    self._generate(job, call)
            except BaseException as error:
                job.results.put(error)
            job.results.put(_END)

    def _start(self, job: _Job) -> Call | None:
        """Load the job's model. If it has a request, wait for a slot and take it."""
        setup = job.setup
        path = self._by_setup.get(setup) or find_weights(setup.source)[1].absolute()
        key = path.resolve(), setup.context_size, setup.threads, setup.has_seed
        # A projector is fetched and loaded for the first attachment, so text never waits for it.
        has_projector = key in self._by_file and self._by_file[key].projector is not None
        is_needed = job.wants_projector and not has_projector
        projector = find_projector(setup.source) if is_needed else None
        with self._changed:
            must_load = projector or key not in self._by_file
            self._wait(job, lambda: not (must_load and self._slots.running))
            if must_load:
                self._by_file.pop(key, None)  # two copies might not fit in memory
                self._by_file[key] = _load(path, projector, setup)
            self._by_setup[setup] = path
            if job.body is None:
                job.results.put(self._by_file[key].abilities)
                return None
            prompt = [] if setup.has_seed else self._by_file[key].prompt_tokens(job.body)
            call = Call(key, setup.context_size, job.body, prompt)
            self._wait(job, lambda: self._slots.can_start(call))
            self._slots.start(call)
            return call

    def _wait(self, job: _Job, is_ready: Callable[[], bool]) -> None:
        while not (self._closed or job.abandoned or is_ready()):
            job.taken = None
            self._changed.wait()
            job.taken = time.perf_counter()
        if self._closed or job.abandoned:  # nobody reads an abandoned job's error
            raise ModelError("The embedded model has shut down, as Python is exiting.")

    def _generate(self, job: _Job, call: Call) -> None:
        def pass_on(chunk: Json) -> bool:
            job.results.put(chunk)
            with self._changed:
                self._slots.note(call, chunk)
                self._changed.notify_all()
            return job.abandoned or self._closed

        try:
            self._by_file[call.model].server.handle_chat_completions(call.body, pass_on)
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"The embedded model refused the request: {error}") from None
        finally:
            with self._changed:
                self._slots.end(call)
                self._changed.notify_all()

    def close(self) -> None:
        """The engine's threads must be gone before the interpreter is, or the process aborts."""
        self._closed = True
        with self._changed:
            self._changed.wait_for(lambda: not self._slots.running)
            self._by_setup.clear()
            self._by_file.clear()


def _load(path: Path, projector: Path | None, setup: Setup) -> _Loaded:
    llama = import_extra("xllamacpp", "local")
    key = secrets.token_urlsafe(32)
    params = llama.CommonParams()
    params.model.path = str(path)
    params.mmproj.path = str(projector or "")
    params.n_parallel, params.n_ctx = 1, setup.context_size
    if not setup.has_seed:
        params.n_parallel, params.n_ctx = _SLOTS, setup.context_size + _EXTRA_TOKENS
        params.kv_unified, params.kv_unified_per_slot = True, setup.context_size
        # Prefer any used slot to an empty one. Its tokens then make room for a saved prompt's.
        params.slot_prompt_similarity = 1e-9
    params.ctx_shift = False  # it would drop the start of the prompt without a word
    params.cache_ram_mib = 512  # for the prompts of other conversations than the latest
    params.verbosity = -1
    params.warmup = False
    # The engine always listens on a loopback port, which any web page could otherwise call.
    params.api_keys = [key]
    params.ui = params.endpoint_slots = False
    # Some models must have all the tokens of an image in one batch.
    if not projector and not any("GPU" in str(each["type"]) for each in llama.get_device_info()):
        params.n_batch = params.n_ubatch = 128  # it can be stopped only between batches
    if setup.threads:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = setup.threads
    try:
        server = llama.Server(params)
    except RuntimeError as error:
        fix = "It must be a whole GGUF file of a chat model, and fit in memory. "
        fix += "If it is a damaged download, delete it."
        if projector:
            fix = "Both must be whole, and fit in memory. "
            fix += "Keep a model in a folder with only its own projector."
        files = f"{path} with the projector {projector}" if projector else path
        raise ConfigError(f"Could not load {files} ({error}). {fix}") from None
    return _Loaded(server, key, projector)


# By process id: a forked child has its parent's objects, but none of their threads.
_WORKERS: dict[int, _Worker] = {}
_STARTING = threading.Lock()


def _worker() -> _Worker:
    with _STARTING:
        if os.getpid() not in _WORKERS:
            _WORKERS[os.getpid()] = _Worker()
        return _WORKERS[os.getpid()]


@atexit.register
def _close() -> None:
    if _WORKERS.keys() - {os.getpid()}:
        # In a forked child, the engine's destructors would wait for ever for the parent's threads.
        # So never free a model, and once Python has finished, exit without running the others.
        models = [dict(each._by_file) for each in _WORKERS.values()]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(models))
        if hasattr(libc := ctypes.CDLL(None), "on_exit"):  # only Linux's usual C library has it
            libc.on_exit(libc._exit, None)
    if worker := _WORKERS.get(os.getpid()):
        worker.close()
