"""Measure how fast PDFs are indexed, beside an earlier commit and PDFium's bare text.

    python benchmarks/pdfs.py [FILE_OR_FOLDER ...] [--against b310709]

With no path it takes the tests' samples. The default commit is version 0.2.0, which reads with
pypdf. Exits with 1 if all the files together are not three times as fast as there.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET, ROUNDS = 3, 3


def index(file: str) -> None:
    from brain.retrieval import Index

    with Index() as index:
        if reasons := index.add_files(file).unreadable:
            sys.exit(str(reasons))


def bare_text(file: str) -> None:
    import pypdfium2

    with pypdfium2.PdfDocument(file) as document:
        for page in document:
            page.get_textpage().get_text_range()


def time_each(job: str, files: list[str]) -> None:
    """Print the seconds of CPU for each file, after a round that loads the modules."""
    logging.disable()
    work, seconds = {"index": index, "bare": bare_text}[job], []
    for file in files * 2:
        start = time.process_time()
        work(file)
        seconds.append(time.process_time() - start)
    print(json.dumps(seconds[len(files) :]))


def in_process(job: str, code: Path | str, files: list[str]) -> list[float]:
    command = [sys.executable, __file__, "--job", job, *files]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT / "tests/retrieval/samples"])
    parser.add_argument("--against", default="b310709", help="the commit to compare with")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    found = (sorted(path.rglob("*.pdf")) if path.is_dir() else [path] for path in options.paths)
    files = [str(file) for each in found for file in each]
    if not files:
        parser.error("there is no PDF at those paths")
    if options.job:
        time_each(options.job, files)
        return 0
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.against, "brain"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        jobs = ("index", ROOT), ("index", earlier), ("bare", ROOT)
        rounds = [[in_process(job, code, files) for job, code in jobs] for _ in range(ROUNDS)]
    rows = {
        Path(file).name: [statistics.median(each[job][at] for each in rounds) for job in range(3)]
        for at, file in enumerate(files)
    }
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for name, (now, before, bare) in rows.items():
        print(
            f"{name}: {now:.3f} s, {before / now:.1f} x as fast as {options.against},"
            f" {now / bare:.1f} x the time of the bare text"
        )
    return 0 if rows["all"][1] >= TARGET * rows["all"][0] else 1


if __name__ == "__main__":
    sys.exit(main())
