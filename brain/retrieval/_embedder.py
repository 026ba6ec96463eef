"""An index's embedder: calling it, and making sure that it is the one the index was built with."""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any

import attrs

from brain._values import checks
from brain.errors import ConfigError, WrongTypeError
from brain.retrieval._vectors import WIDTH, pack, unpack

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
            from brain.retrieval._minilm import embed

            self.name, self._function = "local", embed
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
