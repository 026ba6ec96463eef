"""A model whose replies are kept in a file, and come from there the next time."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Any

from brain._runtime.frame import current_frame
from brain._runtime.record import Record
from brain._values import notebook
from brain._values.checks import check_model, describe
from brain._values.messages import ModelLike, Reply, Request
from brain._values.plain import digest
from brain._values.recipe import Remembered
from brain._values.usage import Usage
from brain.errors import ConfigError, ReplayError, WrongTypeError
from brain.models._choice import as_model, default_model
from brain.models._recording import LASTING, LOCK, Recording, Sample, as_data, as_reply, as_sample
from brain.models._traits import model_name, usd_for

_MODES = ("auto", "replay", "record")
_IN_RUN: weakref.WeakKeyDictionary[Record, dict[tuple[Path, str], set[str]]] = (
    weakref.WeakKeyDictionary()
)


class Recorded(Remembered):
    """Record each reply once, and replay it for free.

    Each time this object is asked the same thing, it gives a different sample. In a notebook it
    starts over with each cell that is run. A replayed reply has the usage that was recorded.

    Args:
        model: The model to record, or None for the default one. A replay does not touch it.
        path: The JSON file. Several models may share one.
        mode: `"auto"` calls the model for what is not in the file. `"replay"` never does, and
            raises `ReplayError` with a diff. `"record"` drops this model's replies and starts anew.

    >>> import tempfile
    >>> from brain.patterns import Agent
    >>> from brain.testing import ScriptedModel
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for model in (ScriptedModel(["Paris"]), ScriptedModel([])):
    ...         print(Agent(model=Recorded(model, f"{folder}/replies.json")).run("Capital?"))
    Paris
    Paris
    """

    def __init__(
        self, model: ModelLike | None, path: str | os.PathLike[str], mode: str = "auto"
    ) -> None:
        if mode not in _MODES:
            raise ConfigError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}.")
        if not isinstance(path, str | os.PathLike):
            raise WrongTypeError(f"path must be text or a Path, got {describe(path)}.")
        self.model = check_model(model)
        self.path = Path(path).expanduser().resolve()
        self.mode = mode
        self.name = model_name(model)
        self._file = Recording(self.path)
        self._progress = _Progress(must_drop=mode == "record")
        with LOCK:
            self._file.refresh()  # a file that is no recording is refused now

    @property
    def priced(self) -> bool:
        if self.mode == "replay" or self.model is None or isinstance(self.model, str):
            return True  # a name is not looked up until it is needed; the reply's price then tells
        return bool(getattr(as_model(self.model), "priced", True))

    def usd_for(self, usage: Usage) -> float | None:
        if self.mode == "replay":
            return 0.0
        return usd_for(default_model() if self.model is None else as_model(self.model), usage)

    def complete(self, request: Request) -> Reply:
        """The recorded reply, or else a new one."""
        asked, place = as_data(self.name, _settings(self.model), request), _place()
        with LOCK:
            if self.mode == "replay":
                asked = self._file.as_recorded(asked)
            key = digest(asked)
            sample = self._take(key, place)
            if sample is None and self.mode == "replay":
                raise ReplayError(self._file.why_missing(key, asked))
        if sample is not None:
            return as_reply(sample)
        model = default_model() if self.model is None else as_model(self.model)
        try:
            reply = model.complete(request)
        except LASTING as error:
            self._keep(key, asked, as_sample(place, error))
            raise
        if isinstance(reply, Reply):
            self._keep(key, asked, as_sample(place, reply))
        return reply

    def _take(self, key: str, place: str) -> Sample | None:
        """A sample not yet handed out. One from the same place in the run comes first, so that
        each branch gets its own whichever thread is quicker."""
        self._file.refresh()
        used = self._progress.used(key) | _used_in_run(self.path, key)
        free = [s for s in self._file.samples(key) if s["id"] not in used]
        if self._progress.must_drop or not free:
            return None
        sample = next((s for s in free if s["place"] == place), free[0])
        self._hand_out(key, sample["id"])
        if sample["place"] != place and self.mode != "replay":
            sample["place"] = place
            self._file.save(key)
        return sample

    def _keep(self, key: str, asked: dict[str, Any], sample: Sample) -> None:
        with LOCK:
            self._file.refresh()
            # Drop the old recording only after a reply, in case the model is down.
            if self._progress.must_drop:
                self._file.drop(self.name)
                self._progress.must_drop = False
            self._hand_out(key, self._file.add(key, asked, sample))

    def _hand_out(self, key: str, sample_id: str) -> None:
        self._progress.used(key).add(sample_id)
        _used_in_run(self.path, key).add(sample_id)

    def _around(self, model: ModelLike | None) -> Recorded:
        """The same recording, at the same point, for another model object of this name."""
        other = Recorded.__new__(Recorded)
        vars(other).update(vars(self), model=model)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy in another process must not drop what this one has recorded.
        return Recorded, (self.model, self.path, "auto" if self.mode == "record" else self.mode)

    def __repr__(self) -> str:
        return f"Recorded({self.name!r}, {str(self.path)!r}, mode={self.mode!r})"


class _Progress:
    def __init__(self, *, must_drop: bool) -> None:
        self.must_drop = must_drop
        self._used: dict[str, set[str]] = {}
        self._cell = _cell()

    def used(self, key: str) -> set[str]:
        """The ids of a request's samples that were handed out, in this notebook cell."""
        if (cell := _cell()) != self._cell:
            self._cell, self._used = cell, {}
        return self._used.setdefault(key, set())


def _settings(model: Any) -> dict[str, Any]:
    """Those that change a reply. One that is off is left out, so older recordings still match."""
    names = ["temperature", "max_tokens", "seed", "extra"]
    names += [name for name in ("logprobs", "web_search") if getattr(model, name, None) is True]
    names += ["reasoning"] if isinstance(getattr(model, "reasoning", None), str) else []
    return {
        name: value for name in names if (value := getattr(model, name, None)) not in (None, {})
    }


def _place() -> str:
    if (frame := current_frame()) is None:
        return ""
    task = frame.scope.variant + frame.run.record.task
    return digest(task, frame.parent.place, frame.span.occurrence)[:8]


def _used_in_run(path: Path, key: str) -> set[str]:
    """As `_Progress.used`, for all the objects that one run has on one file."""
    if (frame := current_frame()) is None:
        return set()
    return _IN_RUN.setdefault(frame.run.record, {}).setdefault((path, key), set())


def _cell() -> int | None:
    """The number of the notebook cell that is running, if one is."""
    return getattr(notebook.shell(), "execution_count", None)
