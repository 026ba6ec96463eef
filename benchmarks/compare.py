"""Compare five compositions on the embedded model, on the first 100 questions of XQuAD.

    python benchmarks/compare.py DATA --store compare.db --plot docs/images/evals.svg

DATA is a folder with XQuAD, as docs/reference/performance.md describes.
With --store it can be interrupted, and goes on where it was.

It takes about 16 minutes on two cores of an Intel Xeon, with SmolLM2-360M-Instruct (Q8_0, seed 1,
at most 96 tokens a reply). The seconds are medians, and the three RAG rows share a prompt cache.
Replies are sampled, so scores differ by a few points from other benchmarks'. No run failed.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from brain.evals import compare, load_cases
from brain.models import Local
from brain.patterns import Agent, Index, RAGAgent, Vote

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def compositions(data: Path) -> dict[str, object]:
    index = Index()
    for line in (data / "xquad_docs.jsonl").read_text(encoding="utf-8").splitlines():
        doc = json.loads(line)
        index.add(doc["text"], id=doc["id"], metadata={"title": doc["title"]})
    alone, rag = Agent("Answer in one short sentence."), RAGAgent(index)
    return {
        "model alone": alone,
        "Vote of 3 models": Vote(alone, n=3, max_workers=1),
        "RAG, one passage": RAGAgent(index, top_k=1),
        "RAG": rag,
        "Vote of 3 RAGs": Vote(rag, n=3, max_workers=1),
    }


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--store")
    parser.add_argument("--html", type=Path, help="write the whole comparison as a page")
    parser.add_argument("--plot", type=Path, help="write the plot alone, as SVG")
    given = parser.parse_args()
    table = compare(
        compositions(given.data),
        load_cases(given.data / "xquad_questions.jsonl")[: given.limit],
        "contains",
        model=Local(MODEL, seed=1, max_tokens=96),
        store=given.store,
        workers=1,  # the embedded model takes one call at a time, and waiting would count as time
    )
    print(table)
    if given.html:
        table.save_html(given.html)
    if given.plot:
        given.plot.write_text(table.to_svg(), encoding="utf-8")


if __name__ == "__main__":
    main()
