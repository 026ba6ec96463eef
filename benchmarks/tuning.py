"""How good the picks of `tune` are, on recorded answers of real models.

    python benchmarks/tuning.py FOLDER [--seeds 20] [--rows 0 1 2 3]

FOLDER has zeroeval_gsm8k.jsonl.gz, zeroeval_math5.jsonl.gz, cruxeval_samples.jsonl.gz and
prices.json; docs/reference/tuning.md says where they come from. Each seed gives `tune` 429
cases, of which it holds 129 out. The pick is then run on every case but the 300 that it was chosen
on.
"""

import argparse
import gzip
import itertools
import json
import operator
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from brain.evals import Case, evaluate, tune
from brain.models import Reply, Usage
from brain.patterns import Agent, Vote

ROWS = [  # data, baseline, how many of it vote, max_cost
    ("zeroeval_gsm8k", "claude-3-5-sonnet-20241022", 1, None),
    ("zeroeval_math5", "claude-3-5-sonnet-20241022", 1, None),
    ("zeroeval_math5", "qwen2.5-72b", 1, None),
    ("cruxeval_samples", "gpt-4-0613+cot", 9, 0.5),
]
GIVEN = 429


class Replayed:
    """Gives a model's recorded answers to a question in turn, at its list price."""

    def __init__(self, name, rows, price):
        self.name, self.price = name, price
        self.records = {row["id"]: row["models"][name] for row in rows}
        self.turns = defaultdict(itertools.count)

    def complete(self, request):
        question = request.messages[-1].text
        record = self.records[question]
        sent, written = record["input_tokens"], record["output_tokens"]
        usd = (sent * self.price["input"] + written * self.price["output"]) / 1e6
        answer = record["answers"][next(self.turns[question]) % len(record["answers"])]
        return Reply(answer, usage=Usage(input_tokens=sent, output_tokens=written, usd=usd))


def as_written(answer):
    return answer or None


def by_case(pattern, cases):
    """Each case's score and cost."""
    report = evaluate(pattern, cases, operator.eq)
    runs = zip(cases, report.scores, report.results, strict=True)
    return {case.task: (score, result.usage.usd) for case, score, result in runs}


def means(runs, cases):
    return map(statistics.fmean, zip(*(runs[case.task] for case in cases), strict=True))


def trial(yours, base, models, cases, max_cost, seed):
    given = random.Random(seed).sample(cases, GIVEN)
    start = time.process_time()
    tuned = tune(yours, given, operator.eq, models=models, max_cost=max_cost, key=as_written)
    seconds, table = time.process_time() - start, tuned.comparison
    seen = {case.task for case in given} - {case.task for case in table.reports["yours"].cases}
    others = [case for case in cases if case.task not in seen]
    own = base if tuned.pattern is yours else by_case(tuned.pattern, others)
    (score, cost), (base_score, base_cost) = means(own, others), means(base, others)
    truths = [(table.reports["yours"].interval, base_score)]
    if tuned.pattern is not yours:
        truths.append((table.reports[tuned.name].interval, score))
        truths.append((table.differences[tuned.name].interval, score - base_score))
    evaluation = sum(base[task][1] for task in seen)
    return {
        "points": 100 * (score - base_score),
        "cost": cost / base_cost,
        "worse": score - base_score < -0.01,
        "kept": tuned.pattern is yours,
        "spend": tuned.usage.usd / evaluation,
        "seconds": seconds,
        "held": sum(low <= truth <= high for (low, high), truth in truths),
        "intervals": len(truths),
    }


def measure(folder, data, baseline, votes, max_cost, seeds):
    prices = json.loads((folder / "prices.json").read_text())["models"]
    with gzip.open(folder / f"{data}.jsonl.gz", "rt") as lines:
        rows = [row | {"id": str(row["id"])} for row in map(json.loads, lines)]
    models = {name: Replayed(name, rows, prices[name.split("+")[0]]) for name in rows[0]["models"]}
    yours = Agent(model=models.pop(baseline))
    yours = Vote(yours, n=votes, key=as_written) if votes > 1 else yours
    cases = [Case(row["id"], row["expected"]) for row in rows]
    base = by_case(yours, cases)
    trials = []
    for seed in range(seeds):
        trials.append(trial(yours, base, [*models.values()], cases, max_cost, seed))
        print(json.dumps(trials[-1]), file=sys.stderr, flush=True)
    column = {name: [each[name] for each in trials] for name in trials[0]}
    mean = {name: statistics.fmean(values) for name, values in column.items()}
    print(
        f"{data}, {votes} of {baseline}: {mean['points']:+.2f} points at {mean['cost']:.3f} of the "
        f"cost; over a point worse in {sum(column['worse'])} of {seeds}, yours kept in "
        f"{sum(column['kept'])}; {mean['spend']:.1f} evaluations (at most "
        f"{max(column['spend']):.1f}); {mean['seconds']:.0f} s of CPU (at most "
        f"{max(column['seconds']):.0f}); {sum(column['held'])} of {sum(column['intervals'])} "
        "intervals held the truth",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)))
    arguments = parser.parse_args()
    for row in arguments.rows:
        measure(arguments.folder, *ROWS[row], arguments.seeds)
