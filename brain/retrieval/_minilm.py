"""The embedder called "local": all-MiniLM-L6-v2 on ONNX Runtime, loaded once per process."""

from __future__ import annotations

import functools
import json
import os
import threading
from pathlib import Path
from typing import Any

from brain._values.checks import import_extra
from brain.errors import ConfigError

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_EXTRA = "embeddings"
_TOKENS = 256  # what the model was made for
_loading = threading.Lock()


def embed(texts: list[str]) -> list[list[float]]:
    with _loading:
        tokenizer, session = _load()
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
def _load() -> tuple[Any, Any]:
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
    spec["truncation"]["max_length"] = _TOKENS
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _fetch(name: str) -> str:
    """A file's path. The hub is asked only if the file is not yet here."""
    hub = import_extra("huggingface_hub", _EXTRA)
    cached = hub.try_to_load_from_cache(REPOSITORY, name)
    if isinstance(cached, str):
        return cached
    try:
        return str(hub.hf_hub_download(REPOSITORY, name))
    except Exception as error:
        raise ConfigError(
            f'embedder="local" could not download {REPOSITORY} from huggingface.co ({error}).'
            " It needs the network once. Try again, or give another embedder."
        ) from error
