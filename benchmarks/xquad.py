"""Answer XQuAD questions with a model alone, with RAG, and with RAG then Reflexion.

    python benchmarks/xquad.py DATA                  # the first 100 questions
    python benchmarks/xquad.py DATA --sample 40      # others, to tune on

DATA is a folder with XQuAD, as docs/reference/performance.md describes.
The RAG row is the chain's own first step, so the last two rows differ by Reflexion alone.

Both patterns have their defaults, and search all 240 passages. Sampling is the model's default.
An answer is right if it contains an accepted answer as whole words, apart from case, punctuation,
articles and citation marks. Alone, the model is told to answer in one short sentence. The prompts
were tuned on other questions than the first 100.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import statistics
import string
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from brain.models import Local
from brain.patterns import Agent, Index, PatternChain, PatternResult, RAGAgent, ReflexionAgent

MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT = 100  # the first questions are for reporting, and no sample has any of them
ALONE = "Answer in one short sentence."

_CITATION = re.compile(r"\[[\d, ]+\]")
_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "–—‘’“”", " "))


def normalised(text: str) -> str:
    words = text.casefold().translate(_PUNCTUATION).split()
    return f" {' '.join(word for word in words if word not in ('a', 'an', 'the'))} "


def contains(answer: str, accepted: list[str]) -> bool:
    """Whether a right answer is in it as whole words. The citation `[1]` is not the answer 1."""
    said = normalised(_CITATION.sub(" ", answer))
    return any(normalised(right) in said for right in accepted)


def graded(result: PatternResult, accepted: list[str]) -> dict[str, Any]:
    return {
        "answer": result.answer,
        "ok": result.ok,
        "right": result.ok and contains(result.answer, accepted),
        "words": len(result.answer.split()),
        "calls": result.usage.model_calls,
        "output_tokens": result.usage.output_tokens,
    }


def table(by_method: dict[str, list[dict[str, Any]]]) -> str:
    lines = ["| method | right | mean words | model calls | failed runs |", "|---" * 5 + "|"]
    for method, runs in by_method.items():
        right, words = (statistics.fmean(run[key] for run in runs) for key in ("right", "words"))
        calls, failed = sum(run["calls"] for run in runs), sum(not run["ok"] for run in runs)
        lines.append(f"| {method} | {right:.0%} | {words:.1f} | {calls} | {failed} |")
    return "\n".join(lines)


def read(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        sys.exit(
            f"There is no {path}. docs/reference/performance.md says where the data comes from."
        )
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=1, help="of the sample and the embedded model")
    parser.add_argument("--sample", type=int, help="this many questions from after the first 100")
    parser.add_argument("--skip-alone", action="store_true", help="leave out the model alone")
    parser.add_argument("--answers", type=Path, help="write every answer to this JSON Lines file")
    return parser.parse_args()


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    given = arguments()
    index = Index()
    for doc in read(given.data / "xquad_docs.jsonl"):
        index.add(doc["text"], id=doc["id"], metadata={"title": doc["title"]})
    every = read(given.data / "xquad_questions.jsonl")
    questions = every[:HELD_OUT]
    if given.sample:
        questions = random.Random(given.seed).sample(every[HELD_OUT:], given.sample)
    provider, _, name = given.model.partition(":")
    model = Local(name or None, seed=given.seed) if provider == "local" else given.model
    alone = Agent(ALONE, model=model)
    chain = PatternChain([RAGAgent(index), ReflexionAgent()], model=model)

    runs: dict[str, list[dict[str, Any]]] = {}
    with open(given.answers or os.devnull, "w", encoding="utf-8") as log:
        for pattern in [chain] if given.skip_alone else [chain, alone]:
            for question in tqdm(questions, disable=None):
                result = pattern.run(question["task"])
                results = {"model alone": result}
                if pattern is chain:
                    results = {"RAG": result.children[0], "RAG, then Reflexion": result}
                for method, each in results.items():
                    runs.setdefault(method, []).append(row := graded(each, question["answers"]))
                    print(json.dumps({"method": method, **question, **row}), file=log, flush=True)
    print(f"{given.model}, {len(questions)} questions, seed {given.seed}\n")
    print(table(runs))


if __name__ == "__main__":
    main()
