"""Any bytes as a file of cases. It gives cases or a ConfigError."""

import contextlib

import atheris
from harness import damaged, fuzz, scratch

with atheris.instrument_imports(include=["brain.evals", "brain.retrieval._readers"]):
    from brain.errors import ConfigError
    from brain.evals import load_cases

FOLDER = scratch()
SEEDS = [
    'task,expected,id\n"Add 1, 2",3,a\n',
    "question;answers\nCapital?;['Paris']\n".encode("utf-16"),
    '{"task": "a", "expected": 1, "metadata": {"b": 2}}\n{"task": "b", "id": 3}\n',
    '{"data": [{"question": "a", "answers": ["b"], "id": "c", "metadata": {"d": 1}}]}',
    '{"input": {"0": "a"}, "output": {"0": "b"}}',
]


def target(data):
    mended = damaged(data.decode(errors="replace"), atheris.FuzzedDataProvider(data[::-1]))
    for name, content in ("cases.csv", data), ("cases.json", mended.encode()):
        (FOLDER / name).write_bytes(content)
        with contextlib.suppress(ConfigError):
            assert all(isinstance(case.task, str) for case in load_cases(FOLDER / name))


if __name__ == "__main__":
    fuzz(target, SEEDS)
