"""An index's embedder: calling it, and making sure that it is the one the index was built with.

The embedder called "local": all-MiniLM-L6-v2 on ONNX Runtime, loaded once per process.

Embeddings as they are stored: of length 1, in little-endian 32-bit floats.

An index's vectors as one numpy array, which stays in memory from one search to the next.

What has changed since is noted in temporary tables. Those are no part of the file, are rolled
back with a failed transaction, and end with their connection.
"""

from __future__ import annotations

import functools
import heapq
import inspect
import json
import math
import operator
import os
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from sqlite3 import Connection, Cursor
from typing import Any, Protocol

import attrs

from brain._values import checks
from brain._values.checks import import_extra
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval._documents import Filter

_BATCH = 64
_DRIFT = 0.3  # the distance of two vectors of one text that hardware and batching may explain


@attrs.frozen
class Origin:
    """What made an index's vectors. A `name` of None means that it has none.

    `size` is how many numbers a vector has.
    """

    name: str | None
    size: int = 0

    @staticmethod
    def read(db: Connection) -> Origin | None:
        """None until something has been added."""
        row = db.execute("SELECT value FROM settings WHERE name = 'embedder'").fetchone()
        return Origin(**json.loads(row[0])) if row else None

    def write(self, db: Connection) -> None:
        db.execute("INSERT INTO settings VALUES ('embedder', ?)", (json.dumps(attrs.asdict(self)),))


class Embedder:
    """What a user gave as `embedder=`, which may be None."""

    def __init__(self, given: str | Callable[[list[str]], Any] | None) -> None:
        self.given = given
        self.name: str | None = None
        self._function: Callable[[list[str]], Any] | None = None
        self.proven = not callable(given)  # a function may have changed under its name
        if given == "local":
            self.name, self._function = "local", _embed_locally
        elif isinstance(given, str):
            from brain.models._embeddings import ProviderEmbedder

            self.name, self._function = given, ProviderEmbedder(given)
        elif callable(given):
            self.name, self._function = f"the function {_name(given)}", given
        elif given is not None:
            raise WrongTypeError(
                'embedder must be "local", a name such as "openai:text-embedding-3-small", or a'
                f" function from a list of texts to their vectors, got {checks.describe(given)}."
            )

    def __call__(self, texts: list[str]) -> list[bytes]:
        if self._function is None:
            return []
        vectors: list[bytes] = []
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            vectors += _packed(self._function(list(batch)), len(batch))
        if len({len(vector) for vector in vectors}) > 1:
            raise ConfigError(
                "The embedder gave vectors of different lengths. Give all one length."
            )
        return vectors

    def understands(self, query: str) -> bool:
        """The local model knows only Latin letters: its guesses on others spoil the ranking."""
        letters = [character for character in query if character.isalnum()]
        if self.name == "local":
            return 2 * sum(letter < "\u0250" for letter in letters) > len(letters)
        return bool(self.name and letters)

    def check(self, origin: Origin | None, vectors: Sequence[bytes] = ()) -> None:
        """Refuse to mix our vectors with those of `origin`."""
        if origin and origin.name != self.name:
            raise _refusal(origin.name, _describe(self.name))
        if origin and vectors and (size := len(vectors[0]) // WIDTH) != origin.size:
            raise _refusal(origin.name, f"one whose vectors have {size} numbers, not {origin.size}")

    def prove(self, text: str, stored: bytes) -> None:
        """Refuse to go on unless we still give a stored text its stored vector."""
        (now,) = self([text])
        if len(now) != len(stored) or math.dist(unpack(now), unpack(stored)) > _DRIFT:
            raise _refusal(self.name, "one of that name which gives other vectors")
        self.proven = True

    def origin(self, vectors: Sequence[bytes]) -> Origin:
        return Origin(self.name, len(vectors[0]) // WIDTH if vectors else 0)


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _describe(name: str | None) -> str:
    if name is None:
        return "no embedder"
    return f"{name} as its embedder" if name.startswith("the ") else f"embedder={name!r}"


def _refusal(built: str | None, other: str) -> ConfigError:
    return ConfigError(
        f"This index was built with {_describe(built)}, and cannot be used with {other}."
        " Open it as it was built, or index the documents again in a new file."
    )


def _packed(result: Any, count: int) -> list[bytes]:
    if inspect.iscoroutine(result):
        result.close()
        raise WrongTypeError("The embedder is async. Give a plain function.")
    try:
        vectors = [[number + 0.0 for number in vector] for vector in _listed(result)]
        sound = all(vector and all(map(math.isfinite, vector)) for vector in vectors)
    except TypeError:
        vectors, sound = [], False
    if not sound or len(vectors) != count:
        raise ConfigError(
            f"The embedder must give one list of finite numbers for each text. For {count}"
            f" it gave {checks.describe(result)}."
        )
    return [pack(vector) for vector in vectors]


def _listed(result: Any) -> Any:
    return result.tolist() if hasattr(result, "tolist") else result


_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
_EXTRA = "embeddings"
_LOCAL_TOKENS = 256  # what the model was made for
_loading = threading.Lock()


def _embed_locally(texts: list[str]) -> list[list[float]]:
    with _loading:
        tokenizer, session = _load_local_model()
    numpy = import_extra("numpy", _EXTRA)
    vectors = []
    # One at a time: on a CPU, padding costs more than a batch saves.
    for encoding in map(tokenizer.encode, texts):
        ids = numpy.array([encoding.ids], dtype="int64")
        inputs = {
            "input_ids": ids,
            "attention_mask": numpy.ones_like(ids),
            "token_type_ids": numpy.zeros_like(ids),
        }
        vectors.append(session.run(None, inputs)[0][0].mean(axis=0).tolist())
    return vectors


@functools.cache
def _load_local_model() -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the library loads
    runtime = import_extra("onnxruntime", _EXTRA)
    runtime.disable_telemetry_events()
    tokenizer = _tokenizer()
    options = runtime.SessionOptions()
    # Idle threads would otherwise spin, and take the cores from the model that answers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = _fetch("onnx/model.onnx")
    return tokenizer, runtime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _tokenizer() -> Any:
    """Set up through its JSON, the one way that works both before and since tokenizers 1.0."""
    tokenizers = import_extra("tokenizers", _EXTRA)
    spec = json.loads(Path(_fetch("tokenizer.json")).read_bytes())
    spec["padding"] = None
    spec["truncation"]["max_length"] = _LOCAL_TOKENS
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _fetch(name: str) -> str:
    """A file's path. The hub is asked only if the file is not yet here."""
    hub = import_extra("huggingface_hub", _EXTRA)
    cached = hub.try_to_load_from_cache(_LOCAL_MODEL, name)
    if isinstance(cached, str):
        return cached
    try:
        return str(hub.hf_hub_download(_LOCAL_MODEL, name))
    except Exception as error:
        raise ConfigError(
            f'embedder="local" could not download {_LOCAL_MODEL} from huggingface.co ({error}).'
            " It needs the network once. Try again, or give another embedder."
        ) from error


WIDTH = 4  # bytes a number


def pack(vector: Sequence[float]) -> bytes:
    length = math.hypot(*vector) or 1.0
    return struct.pack(f"<{len(vector)}f", *(number / length for number in vector))


def unpack(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // WIDTH}f", vector)


class Similarities(Protocol):
    """The cosines of a query and the passages that a filter allows."""

    def best(self, count: int) -> list[int]:
        """The keys of the nearest, nearest first. Of equals, the older comes first."""

    def of(self, key: int) -> float: ...


class Vectors:
    """Compares queries with one index's vectors, inside a transaction of its database."""

    def __init__(self) -> None:
        self._matrix: Matrix | None = None

    def similarities(self, db: Connection, query: bytes, where: Filter) -> Similarities:
        try:
            import numpy  # noqa: F401
        except ImportError:  # much slower, but a provider's embeddings then need no extra
            return _WithoutNumpy(db, query, where)
        if self._matrix is None or not self._matrix.catch_up(db):
            self._matrix = None  # first, so that there are never two in memory
            self._matrix = Matrix(db, len(query) // WIDTH)
        return self._matrix.similarities(db, query, where)


class _WithoutNumpy:
    def __init__(self, db: Connection, query: bytes, where: Filter) -> None:
        numbers = unpack(query)
        rows = db.execute(f"SELECT passage, vector FROM vectors WHERE {where.allows('passage')}")
        self._cosines = {key: sum(map(operator.mul, unpack(each), numbers)) for key, each in rows}

    def best(self, count: int) -> list[int]:
        return heapq.nlargest(count, self._cosines, key=self.of)

    def of(self, key: int) -> float:
        return float(self._cosines[key])


_MOST_FILTERS = 8  # that are kept, at one byte a passage
_NOTES = (
    "CREATE TEMP TABLE IF NOT EXISTS loaded (version INTEGER)",
    "CREATE TEMP TABLE IF NOT EXISTS changed (passage INTEGER PRIMARY KEY)",
    *(
        f"CREATE TEMP TRIGGER IF NOT EXISTS on_{change} AFTER {change} ON vectors"
        f" BEGIN INSERT OR IGNORE INTO changed VALUES ({row}.passage); END"
        for change, row in (("insert", "new"), ("delete", "old"))
    ),
)


class Matrix:
    """A row for each vector, and some to spare. The keys of the rows that are `_live` ascend."""

    def __init__(self, db: Connection, numbers: int) -> None:
        import numpy

        for statement in (*_NOTES, "DELETE FROM changed", "DELETE FROM loaded"):
            db.execute(statement)
        db.execute("INSERT INTO loaded SELECT data_version FROM pragma_data_version")
        (count,) = db.execute("SELECT count(*) FROM passages").fetchone()
        room = count + count // 8 + 16
        self._vectors = numpy.empty((room, numbers), "<f4")
        self._keys, self._live = numpy.zeros(room, "int64"), numpy.zeros(room, bool)
        self._used = 0
        self._filters: dict[str, Any] = {}
        self._append(db.execute("SELECT passage, vector FROM vectors ORDER BY passage"))

    def catch_up(self, db: Connection) -> bool:
        """Take in this connection's writes. False if another has written, or there is no room."""
        import numpy

        current = "SELECT 1 FROM loaded JOIN pragma_data_version ON version = data_version"
        is_noted = db.execute("SELECT 1 FROM sqlite_temp_master WHERE name = 'loaded'").fetchone()
        if not is_noted or not db.execute(current).fetchone():
            return False
        changed = _keys(db, "SELECT passage FROM changed")
        if self._used + len(changed) > len(self._keys):
            return False
        if len(changed):
            self._filters.clear()
            self._live &= ~numpy.isin(self._keys, changed)
            new = "SELECT passage, vector FROM vectors WHERE passage IN changed ORDER BY passage"
            self._append(db.execute(new))
            db.execute("DELETE FROM changed")
        return True

    def similarities(self, db: Connection, query: bytes, where: Filter) -> _Cosines:
        import numpy

        allowed = self._live
        for passages in where.passages():
            allowed = allowed & self._rows_of(db, passages)
        (rows,), numbers = allowed.nonzero(), numpy.frombuffer(query, "<f4")
        if len(rows) < self._used // 16:  # few enough to copy
            return _Cosines(self._keys[rows], self._vectors[rows] @ numbers)
        return _Cosines(self._keys[rows], (self._vectors[: self._used] @ numbers)[rows])

    def _append(self, rows: Cursor) -> None:
        import numpy

        while batch := rows.fetchmany(64):
            keys, vectors = zip(*batch, strict=True)
            span = slice(self._used, self._used + len(keys))
            self._vectors[span] = numpy.frombuffer(b"".join(vectors), "<f4").reshape(len(keys), -1)
            self._keys[span], self._live[span], self._used = keys, True, span.stop

    def _rows_of(self, db: Connection, passages: str) -> Any:
        import numpy

        if passages not in self._filters:
            if len(self._filters) == _MOST_FILTERS:
                self._filters.clear()
            self._filters[passages] = numpy.isin(self._keys, _keys(db, passages))
        return self._filters[passages]


class _Cosines:
    def __init__(self, keys: Any, cosines: Any) -> None:
        self._keys, self._cosines = keys, cosines

    def best(self, count: int) -> list[int]:
        import numpy

        cosines = self._cosines
        least = numpy.partition(cosines, -count)[-count] if count < len(cosines) else -numpy.inf
        (places,) = numpy.nonzero(cosines >= least)
        places = places[numpy.argsort(-cosines[places], kind="stable")[:count]]
        return list(self._keys[places].tolist())

    def of(self, key: int) -> float:
        return float(self._cosines[self._keys.searchsorted(key)])


def _keys(db: Connection, passages: str) -> Any:
    import numpy

    # As one text, so that Python makes no object for each.
    (listed,) = db.execute(f"SELECT group_concat(passage) FROM ({passages})").fetchone()
    return numpy.fromstring(listed or "", "int64", sep=",")
