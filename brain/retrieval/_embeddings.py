"""Embeddings: making them with an index's embedder, and finding those nearest to a query's.

Vectors from different embedders cannot be compared, so an index remembers its embedder and refuses
any other. A vector is stored scaled to length 1, in little-endian 32-bit floats, so a dot product
is a cosine. numpy and the local model are imported only when they are needed.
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
from typing import Any, NamedTuple

from brain._values import checks
from brain._values.checks import import_extra, name_of, without_partial
from brain._values.plain import is_subclass
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval._database import Database, set_setting, setting
from brain.retrieval._documents import Filter

_BATCH = 64
_DRIFT = 0.3  # how far apart two vectors of one text may be, owing to hardware or batching

_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
_EXTRA = "embeddings"
_LOCAL_TOKENS = 256  # what the model was made for
_loading = threading.Lock()

_WIDTH = 4  # the bytes of one number in a stored vector

_MOST_FILTERS = 8  # whose matching rows are cached, at one byte a passage
_CHANGE_TRACKING = (
    "CREATE TEMP TABLE IF NOT EXISTS loaded (version INTEGER)",
    "CREATE TEMP TABLE IF NOT EXISTS changed (passage INTEGER PRIMARY KEY)",
    *(
        f"CREATE TEMP TRIGGER IF NOT EXISTS on_{change} AFTER {change} ON vectors"
        f" BEGIN INSERT OR IGNORE INTO changed VALUES ({row}.passage); END"
        for change, row in (("insert", "new"), ("delete", "old"))
    ),
)


class Origin(NamedTuple):
    """What made an index's vectors. A `name` of None means that it has none.

    `size` is how many numbers a vector has.
    """

    name: str | None
    size: int


def origin_of(db: Connection) -> Origin | None:
    """What made this index's vectors. None until something has been added."""
    stored = setting(db, "embedder")
    return Origin(**json.loads(stored)) if stored else None


class Embedder:
    """What a user gave as `embedder=`, which may be None. Calling it gives packed vectors.

    Attributes:
        name: What the index remembers it by.
        proven: Whether it is known to give the vectors that the index has. A name such as
            "local" is proof enough, but a function may have been changed.
    """

    def __init__(self, given: str | Callable[[list[str]], Any] | None) -> None:
        self.given = given
        self.name: str | None = None
        self._function: Callable[[list[str]], Any] | None = None
        self.proven = not callable(given)
        if given == "local":
            self.name, self._function = "local", _embed_locally
        elif isinstance(given, str):
            from brain.models._embeddings import ProviderEmbedder

            self.name, self._function = given, ProviderEmbedder(given)
        elif is_subclass(type(given), "brain.models._embeddings", "ProviderEmbedder"):
            self.name, self._function = vars(given)["name"], given
        elif callable(given):
            self.name, self._function = f"the function {name_of(without_partial(given))}", given
        elif given is not None:
            names = '"local", a name such as "openai:text-embedding-3-small"'
            rule = f"embedder must be {names}, or a function from a list of texts to their vectors"
            raise checks.wrong_type(rule, given)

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
        """Whether it is worth searching for this query by meaning.

        The local model knows only Latin letters, and its guesses on others would spoil the ranking.
        """
        letters = [character for character in query if character.isalnum()]
        if self.name == "local":
            return 2 * sum(letter < "\u0250" for letter in letters) > len(letters)
        return bool(self.name and letters)

    def check(self, origin: Origin | None, vectors: Sequence[bytes] = ()) -> None:
        """Raise if this embedder's name, or the size of its `vectors`, is not that of `origin`."""
        if origin and origin.name != self.name:
            raise _refusal(origin.name, _describe(self.name))
        if origin and vectors and (size := len(vectors[0]) // _WIDTH) != origin.size:
            raise _refusal(origin.name, f"one whose vectors have {size} numbers, not {origin.size}")

    def prove(self, database: Database) -> None:
        """Unless `proven`, check that this embedder still gives a stored text its stored vector."""

        def example(db: Connection) -> Any:
            self.check(origin_of(db))
            query = "SELECT above, text, vector FROM vectors JOIN passages ON key = passage LIMIT 1"
            return db.execute(query).fetchone()

        if not self.proven and (row := database.read(example)):
            above, text, stored = row
            (now,) = self([above + text])
            if len(now) != len(stored) or math.dist(_unpack(now), _unpack(stored)) > _DRIFT:
                raise _refusal(self.name, "one of that name which gives other vectors")
            self.proven = True

    def record(self, db: Connection, vectors: Sequence[bytes]) -> None:
        """Store that this embedder made the index's first vectors."""
        size = len(vectors[0]) // _WIDTH if vectors else 0
        set_setting(db, "embedder", json.dumps({"name": self.name, "size": size}))
        self.proven = True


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
    """Check what an embedder gave for `count` texts, and pack it for storing."""
    if inspect.iscoroutine(result):
        result.close()
        raise WrongTypeError("The embedder is async. Give a plain function.")
    try:
        listed = result.tolist() if hasattr(result, "tolist") else result
        vectors = [[number + 0.0 for number in vector] for vector in listed]
        is_valid = all(vector and all(map(math.isfinite, vector)) for vector in vectors)
    except TypeError:
        vectors, is_valid = [], False
    if not is_valid or len(vectors) != count:
        raise ConfigError(
            f"The embedder must give one list of finite numbers for each text. For {count}"
            f" it gave {checks.describe(result)}."
        )
    return [_pack(vector) for vector in vectors]


def _pack(vector: Sequence[float]) -> bytes:
    length = math.hypot(*vector) or 1.0
    return struct.pack(f"<{len(vector)}f", *(number / length for number in vector))


def _unpack(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // _WIDTH}f", vector)


def _embed_locally(texts: list[str]) -> list[list[float]]:
    """The embedder called "local": all-MiniLM-L6-v2 on ONNX Runtime, loaded once a process."""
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
    """The local model's tokenizer, set up through JSON, which works before and since 1.0."""
    tokenizers = import_extra("tokenizers", _EXTRA)
    spec = json.loads(Path(_fetch("tokenizer.json")).read_bytes())
    spec["padding"] = None
    spec["truncation"]["max_length"] = _LOCAL_TOKENS
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _fetch(name: str) -> str:
    """The path of one of the local model's files, which is downloaded only if it is missing."""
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


class Vectors:
    """Compares queries with one index's vectors, inside a transaction of its database."""

    _matrix: _Matrix | None = None

    def similarities(self, db: Connection, query: bytes, where: Filter) -> Similarities:
        try:
            import numpy  # noqa: F401
        except ImportError:  # much slower, but a provider's embeddings then need no extra
            return _WithoutNumpy(db, query, where)
        if self._matrix is None or not self._matrix.catch_up(db):
            self._matrix = None  # first, so that there are never two in memory
            self._matrix = _Matrix(db, len(query) // _WIDTH)
        return self._matrix.similarities(db, query, where)


class _Matrix:
    """An index's vectors as one numpy array, which stays in memory between searches.

    It has spare rows for new vectors, and a deleted one is only marked as not `_live`. The keys of
    the live rows ascend, so a row is found by bisection.

    Triggers note this connection's changes in temporary tables. Those are no part of the file, are
    rolled back with a failed transaction, and end with their connection.
    """

    def __init__(self, db: Connection, numbers: int) -> None:
        import numpy

        for statement in (*_CHANGE_TRACKING, "DELETE FROM changed", "DELETE FROM loaded"):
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
        """Apply this connection's writes since the last search.

        False if the matrix must be loaded again: another connection has written, or it is full.
        """
        import numpy

        current = "SELECT 1 FROM loaded JOIN pragma_data_version ON version = data_version"
        is_tracked = db.execute("SELECT 1 FROM sqlite_temp_master WHERE name = 'loaded'").fetchone()
        if not is_tracked or not db.execute(current).fetchone():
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
        """A mask of the rows that the SQL query `passages` selects."""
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


class _WithoutNumpy:
    def __init__(self, db: Connection, query: bytes, where: Filter) -> None:
        numbers = _unpack(query)
        rows = db.execute(f"SELECT passage, vector FROM vectors WHERE {where.allows('passage')}")
        self._cosines = {key: sum(map(operator.mul, _unpack(each), numbers)) for key, each in rows}

    def best(self, count: int) -> list[int]:
        return heapq.nlargest(count, self._cosines, key=self.of)

    def of(self, key: int) -> float:
        return float(self._cosines[key])


# The cosines of a query and the passages that a filter allows. `of(key)` gives one, and
# `best(count)` gives the keys of the nearest, nearest first, and of equals the older first.
Similarities = _Cosines | _WithoutNumpy


def _keys(db: Connection, passages: str) -> Any:
    """The keys that the SQL query `passages` selects, as an array."""
    import numpy

    # Fetched as one text, so that Python makes no object for each key.
    (listed,) = db.execute(f"SELECT group_concat(passage) FROM ({passages})").fetchone()
    return numpy.fromstring(listed or "", "int64", sep=",")
