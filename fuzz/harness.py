"""What the fuzz targets share: starting atheris, and damaging JSON without breaking its syntax."""

import json
import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import atheris

ROOT = Path(__file__).resolve().parent.parent
_DEEP = "[" * 5000 + "]" * 5000
_ODD = [
    *("null", "true", "0", "1", "-1", "7", "1.5", "1e999", "NaN", "9" * 30, "9" * 400, "[]", "{}"),
    *('""', '"x"', '"@0"', '"@-1"', r'"\ud800"', '["x"]', "[[]]", "[{}]", '{"x":1}', '{"$":"x"}'),
    *(_DEEP[5000 - depth : 5000 + depth] for depth in (150, 400, 900, 5000)),
    json.dumps(_DEEP),
]
_GAP = "the gap to fill"


def fuzz(target, seeds=()):
    """Call `target(data)` until it raises or is slow. The command line takes libFuzzer's flags."""
    logging.disable()
    corpus = scratch()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed if isinstance(seed, bytes) else seed.encode())
    flags = ["-max_total_time=45", "-timeout=10", "-print_final_stats=1"]
    flags.append(f"-artifact_prefix={scratch()}/")
    atheris.Setup([sys.argv[0], *flags, *sys.argv[1:], str(corpus)], target)
    atheris.Fuzz()


def scratch():
    return Path(tempfile.mkdtemp(prefix="brain-fuzz-"))


def damaged(text, source):
    """The JSON `text` with one value replaced, moved or dropped, or else with its bytes changed.

    Random bytes alone would seldom get past the JSON decoder to the code that trusts its shape.
    """
    try:
        top = [json.loads(text)]
        places = list(_places(top))
    except (ValueError, RecursionError):
        return text
    how = source.ConsumeIntInRange(0, 7)
    holder, key = source.PickValueInList(places)
    if how == 0:
        at = source.ConsumeIntInRange(0, len(text))
        return text[:at] + source.ConsumeUnicodeNoSurrogates(4) + text[at + 1 :]
    if how == 1 and holder is not top:
        del holder[key]
        return json.dumps(top[0])
    other, its_key = source.PickValueInList(places)
    filling = json.dumps(other[its_key]) if how == 2 else source.PickValueInList(_ODD)
    holder[key] = _GAP
    return json.dumps(top[0]).replace(f'"{_GAP}"', filling)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def spliced(data, source):
    """The bytes, with up to eight of them replaced by up to eight others."""
    at, gone, new = (source.ConsumeIntInRange(0, most) for most in (len(data), 8, 8))
    return data[:at] + source.ConsumeBytes(new) + data[at + gone :]


def indexed(name, content):
    """Add a file to a new index and search it. Gives the reason if it is unreadable, else ""."""
    from brain.retrieval import Index

    with tempfile.TemporaryDirectory() as folder, Index() as index:
        (path := Path(folder, name)).write_bytes(content)
        with mock.patch("brain.retrieval._files._TICK", 0):  # or it waits for a new file to settle
            report = index.add_files(path)
        assert len(report.added) + len(report.unreadable) == 1, report
        assert all(hit.text.encode() for hit in index.search("tea")), "a passage is empty"
        return "".join(report.unreadable.values())
