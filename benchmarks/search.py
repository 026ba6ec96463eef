"""Measure Index: its ranking on XQuAD, and its speed beside plain SQLite FTS5 and numpy.

    python benchmarks/search.py DATA [--passages 100000] [--embedder local] [--rerank MODULE:NAME]

DATA is a folder with XQuAD, as docs/reference/performance.md describes. Exits with 1 if a
figure misses its target.

For long queries, each English paragraph is a query, and the other four of its article are the
relevant documents. Languages other than English and Chinese are tested only on single sentences,
in the test suite.

Search by meaning is timed in a file, with random vectors of 384 numbers, so the embedder's own time
is not counted. A time is the mean of 50 queries. Peak memory is by `tracemalloc`, and includes
loading the vectors. An index in memory would also hold them in its database.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import pkgutil
import random
import re
import sqlite3
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from brain.evals import evaluate
from brain.patterns import RAGAgent
from brain.retrieval import Index
from brain.retrieval._search import STOP_WORDS
from brain.testing import ScriptedModel

RECALL, QUERY_RATIO, GROWTH, MEANING_RATIO, MEMORY = 0.98, 1.5, 1.5, 1.5, 1.3
NUMBERS = 384  # in a vector


def load(data: Path, name: str) -> list[dict[str, Any]]:
    with (data / f"xquad_{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def recall(data: Path, ending: str, embedder: str | None = None) -> tuple[float, float]:
    """The share of questions whose document is in the top 5, and first."""
    index = Index(embedder=embedder)
    for document in load(data, f"docs{ending}"):
        index.add(document["text"], id=document["id"])
    questions = load(data, f"questions{ending}")
    found = [(each["doc"], [hit.id for hit in index.search(each["task"])]) for each in questions]
    return (
        sum(right in ids for right, ids in found) / len(found),
        sum(ids[:1] == [right] for right, ids in found) / len(found),
    )


def long_queries(data: Path, embedder: str | None = None) -> float:
    """nDCG@10, where a paragraph is the query and the others of its article are relevant."""
    index, documents = Index(embedder=embedder), load(data, "docs")
    for document in documents:
        index.add(document["text"], id=document["id"])
    total = 0.0
    for query in documents:
        relevant = {each["id"] for each in documents if each["title"] == query["title"]}
        ids = dict.fromkeys(hit.id for hit in index.search(query["text"], 12))
        others = [id for id in ids if id != query["id"]][:10]
        gains = [1 / math.log2(place + 2) for place in range(10)]
        gained = sum(gains[place] for place, id in enumerate(others) if id in relevant)
        total += gained / sum(gains[: len(relevant) - 1])
    return total / len(documents)


def reranking(data: Path, rerank: Callable[[str, list[str]], Any], count: int) -> None:
    """Print how often the answer is in the best passages, without and with a reranker."""
    index = Index()
    for document in load(data, "docs"):
        index.add(document["text"], id=document["id"])
    questions = random.Random(0).sample(load(data, "questions"), count)
    cases = [(each["task"], each["answers"]) for each in questions]
    once = functools.cache(lambda query, passage: rerank(query, [passage])[0])

    def cached(query: str, passages: list[str]) -> list[float]:
        return [once(query, passage) for passage in passages]

    model = ScriptedModel(lambda messages: "-")
    for top_k in (5, 1):
        for name, each in {"words alone": None, "reranked": cached}.items():
            rag = RAGAgent(index, top_k=top_k, cutoff=0, rerank=each, model=model)
            report = evaluate(rag, cases, "retrieved", workers=1)
            took = f", {report.median_seconds:.2f} s" if top_k == 5 else ""  # later it is cached
            print(f"{name}: {report.mean:.1%} in the top {top_k}{took}")


def seconds(function: Callable[[Any], object], argument: Any) -> float:
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def made_up(data: Path, count: int, rng: random.Random) -> list[str]:
    """Passages of 80 words, drawn from XQuAD's with their real frequencies."""
    words = " ".join(document["text"] for document in load(data, "docs")).split()
    return [" ".join(rng.choices(words, k=80)) for _ in range(count)]


def speed(data: Path, count: int) -> bool:
    rng = random.Random(0)
    texts = made_up(data, count, rng)

    plain = sqlite3.connect(":memory:")
    plain.execute("CREATE VIRTUAL TABLE t USING fts5(text, tokenize='porter unicode61')")
    with plain:
        plain.executemany("INSERT INTO t VALUES (?)", ((text,) for text in texts))

    def plain_search(query: str) -> object:
        terms = {word for word in re.findall(r"\w+", query.lower()) if word not in STOP_WORDS}
        match = " OR ".join(f'"{term}"' for term in terms)
        return plain.execute("SELECT text FROM t(?) ORDER BY rank LIMIT 5", (match,)).fetchall()

    # Each pair is timed in turns, so that a busy machine slows both alike.
    index, empty, last = Index(), Index(), count // 20
    for text in texts[:-last]:
        index.add(text)
    pairs = [(seconds(index.add, text), seconds(empty.add, text)) for text in texts[-last:]]
    growth = sum(full for full, _ in pairs) / sum(new for _, new in pairs)

    ours = theirs = 0.0
    questions = rng.sample(load(data, "questions"), 100)
    for question in questions:
        ours += seconds(index.search, question["task"])
        theirs += seconds(plain_search, question["task"])
    ms = 1000 / len(questions)
    print(f"\n{count:,} passages")
    print(f"query: {ours / theirs:.2f} x plain FTS5 ({ours * ms:.1f} and {theirs * ms:.1f} ms)")
    print(f"adding: the last {last:,} take {growth:.2f} x as long as in an empty index")
    return ours / theirs <= QUERY_RATIO and growth <= GROWTH


def speed_with_meaning(data: Path, count: int, folder: Path) -> bool:
    """In a file, with random vectors, so that no model's time is counted."""
    import numpy

    rng, numbers = random.Random(0), numpy.random.default_rng(0)

    def embed(texts: list[str]) -> Any:
        return numbers.standard_normal((len(texts), NUMBERS), "float32")

    texts = made_up(data, count, rng)
    questions = [each["task"] for each in rng.sample(load(data, "questions"), 50)]
    with Index(folder / "words.db") as words, Index(folder / "both.db", embedder=embed) as both:
        for start in range(0, count, 10):
            about = {"half": start // 10 % 2, "source": f"{start // 10 % 100}/{start}.md"}
            for index in (words, both):
                index.add("\n\n".join(texts[start : start + 10]), metadata=about)
        matrix = embed(texts)
        tracemalloc.start()
        both.search(questions[0])
        both.search(questions[0], where={"half": 0})
        memory = tracemalloc.get_traced_memory()[1] / matrix.nbytes
        tracemalloc.stop()
        print(f"with an embedder, peak memory: {memory:.2f} x the vectors")
        met = memory <= MEMORY
        for where in (None, {"half": 0}, {"source": "7"}):
            ours = floor = 0.0
            for question in questions:
                ours += seconds(functools.partial(both.search, where=where), question)
                floor += seconds(functools.partial(words.search, where=where), question)
                floor += seconds(matrix.dot, matrix[0])
            ms = 1000 / len(questions)
            print(
                f"with an embedder, where={where}: {ours / floor:.2f} x words and one product"
                f" ({ours * ms:.1f} and {floor * ms:.1f} ms)"
            )
            met &= ours / floor <= MEANING_RATIO
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--passages", type=int, default=100_000, help="0 leaves speed out")
    parser.add_argument("--embedder", help="also measure hybrid search in English with this")
    parser.add_argument("--rerank", type=pkgutil.resolve_name, help="a reranker, as MODULE:NAME")
    parser.add_argument("--sample", type=int, default=150, help="how many questions to rerank")
    options = parser.parse_args()
    if not (options.data / "xquad_docs.jsonl").exists():
        parser.error(f"{options.data} has no xquad_docs.jsonl")

    rows = {"English": recall(options.data, ""), "Chinese": recall(options.data, "_zh")}
    met = all(top_5 >= RECALL for top_5, _ in rows.values())
    if options.embedder:
        rows["English, hybrid"] = recall(options.data, "", options.embedder)
        met &= rows["English, hybrid"][0] >= rows["English"][0]
    for name, (top_5, first) in rows.items():
        print(f"{name}: {top_5:.1%} in the top 5, {first:.1%} first")
    for embedder in dict.fromkeys([None, options.embedder]):
        print(f"long queries, {embedder=}: {long_queries(options.data, embedder):.3f} nDCG@10")
    if options.rerank:
        reranking(options.data, options.rerank, options.sample)
    if options.passages >= 20:
        met &= speed(options.data, options.passages)
        with tempfile.TemporaryDirectory() as folder:
            met &= speed_with_meaning(options.data, options.passages, Path(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
