"""How much the picks of `tune` save, and how often its promise is broken.

    python benchmarks/tuning.py FOLDER [--seeds 20] [--rows 0 1 2]    # real models' answers
    python benchmarks/tuning.py --promises [--seeds 100]              # models that are just too bad

FOLDER has zeroeval_gsm8k.jsonl.gz, zeroeval_math5.jsonl.gz, cruxeval_samples.jsonl.gz and
prices.json; docs/reference/tuning.md says where they come from. Each seed draws its cases from the
table with replacement, so the pick's results on the whole table are the truth about it.

Tokens are estimated, at the list prices of December 2024. Yours is claude-3-5-sonnet, or gpt-4 on
CRUXEval. The best in hindsight is chosen among models, votes and cascades.

With --promises, each model is wrong on 5.1% of tasks where 5% is allowed. There are seven settings,
from 20 to 1,000 cases and from 1 to 20 models.
"""

import argparse
import functools
import gzip
import itertools
import json
import operator
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from brain.evals import Case, run_batch, tune
from brain.models import Reply, Usage
from brain.patterns import Agent

SONNET = "claude-3-5-sonnet-20241022"
ROWS = [  # data, baseline, cases, and the tolerance if they have labels
    ("zeroeval_gsm8k", SONNET, 300, None),
    ("zeroeval_gsm8k", SONNET, 1000, None),
    ("zeroeval_math5", SONNET, 1000, None),
    ("cruxeval_samples", "gpt-4-0613", 1000, None),
    ("zeroeval_math5", SONNET, 300, 0.01),
    ("zeroeval_gsm8k", SONNET, 300, 0.03),
]
PROMISES = [
    (20, 20),
    (60, 4),
    (100, 1),
    (100, 20),
    (300, 4),
    (1000, 1),
    (1000, 20),
]  # cases, models


class Replayed:
    """Gives a model's recorded answer to each task, at its recorded cost."""

    def __init__(self, name, replies):
        self.name, self.replies = name, replies

    def complete(self, request):
        answer, usd = self.replies[request.messages[-1].text]
        return Reply(answer, usage=Usage(input_tokens=1, output_tokens=1, usd=usd))


def as_written(answer):
    return answer or None


@functools.cache
def recorded(folder, data):
    """The models, each with its first sample, and the right answers."""
    prices = json.loads((folder / "prices.json").read_text())["models"]
    with gzip.open(folder / f"{data}.jsonl.gz", "rt") as lines:
        rows = {str(row["id"]): row for row in map(json.loads, lines)}

    def reply(name, record):
        price = prices[name.split("+")[0]]
        usd = record["input_tokens"] * price["input"] + record["output_tokens"] * price["output"]
        return record["answers"][0], usd / 1e6

    models = {
        name: Replayed(name, {task: reply(name, row["models"][name]) for task, row in rows.items()})
        for name in next(iter(rows.values()))["models"]
    }
    return models, {task: row["expected"] for task, row in rows.items()}


def just_too_bad(count, seed):
    """Yours is always right. Each other model is wrong on 51 of 1,000 tasks, all in one way.

    They are wrong on the same 40, so that votes and cascades of them are near the limit too.
    """
    right = {str(n): "yes" for n in range(1000)}
    models = {"large": Replayed("large", dict.fromkeys(right, ("yes", 1.0)))}
    choose = random.Random(seed).sample
    for number in range(count):
        wrong = {*range(40), *choose(range(40, 1000), 11)}
        replies = {t: ("no" if int(t) in wrong else "yes", 0.02 + number / 100) for t in right}
        models[f"small {number}"] = Replayed(f"small {number}", replies)
    return models, right


def trial(models, right, baseline, count, tolerance, seed):
    """Tune on a sample, and find the truth about the pick on the whole table."""
    base = models[baseline].replies
    others = [model for name, model in models.items() if name != baseline]
    tasks = random.Random(seed).choices(list(right), k=count)
    yours, start = Agent(model=models[baseline]), time.process_time()
    if tolerance is None:
        tuned = tune(yours, tasks, models=others, key=as_written)
        right = {task: answer for task, (answer, _) in base.items() if answer}
    else:
        cases = [Case(task, right[task]) for task in tasks]
        tuned = tune(yours, cases, operator.eq, models=others, key=as_written, tolerance=tolerance)
    found = {"seconds": time.process_time() - start, "kept": tuned.pattern is yours}
    found["spent"] = tuned.usage.usd / sum(base[task][1] for task in tasks)

    def gain_of(answers):
        """The mean score of these answers to all the tasks, less that of yours."""
        pairs = zip(answers, right.items(), strict=True)
        return statistics.fmean((own == a) - (base[task][0] == a) for own, (task, a) in pairs)

    # Every bound on a single model is checked, and that on the pick.
    truths = {name: gain_of(m.replies[task][0] for task in right) for name, m in models.items()}
    found |= {"gain": 0, "cost": 1}
    if tuned.pattern is not yours:
        results = run_batch(tuned.pattern, list(right), workers=1)
        found["gain"] = gain_of(result.ok and result.answer for result in results)
        found["cost"] = results.usage.usd / sum(base[task][1] for task in right)
        truths[tuned.candidates[0]["description"]] = found["gain"]  # the pick comes first
    bounds = {row["description"]: row["at_least"] for row in tuned.candidates}
    claims = [(bounds[name], gain) for name, gain in truths.items() if bounds.get(name) is not None]
    level = tolerance is None  # an agreement is 1 plus the gain
    return found | {"broken": any(bound > level + gain + 1e-9 for bound, gain in claims)}


def real_trial(folder, data, baseline, count, tolerance, seed):
    return trial(*recorded(folder, data), baseline, count, tolerance, seed)


def promise_trial(count, models, seed):
    """Every other seed has labels, and the tolerance that makes the same models too bad."""
    return trial(*just_too_bad(models, seed), "large", count, 0.05 if seed % 2 else None, seed)


def in_hindsight(folder, data, baseline):
    """The least cost of any model, vote or cascade that agrees on 95% of the table."""
    models = dict(recorded(folder, data)[0])
    base = {task: reply for task, reply in models.pop(baseline).replies.items() if reply[0]}
    columns = [[model.replies[task] for task in base] for model in models.values()]
    columns.sort(key=lambda column: sum(usd for _, usd in column))
    least = whole = sum(usd for _, usd in base.values())
    for size, agree in ((1, 1), (2, 2), (3, 1), (3, 2), (3, 3)):
        for group in itertools.combinations(columns, size):
            cost = wrong = 0
            for (own, own_usd), *votes in zip(base.values(), *group, strict=True):
                if size == 3 and agree < 3 and votes[0][0] and votes[0][0] == votes[1][0]:
                    votes = votes[:2]
                answers = [answer for answer, _ in votes if answer]
                won = max(answers, key=answers.count, default=None)
                won = won if answers.count(won) >= agree else None
                cost += sum(usd for _, usd in votes) + (0 if won else own_usd)
                wrong += won not in (None, own)
            least = min(least, cost) if wrong <= 0.05 * len(base) else least
    return least / whole


def summary(trials):
    column = {name: [each[name] for each in trials] for name in trials[0]}
    mean = {name: statistics.fmean(values) for name, values in column.items()}
    return (
        f"{100 * mean['gain']:+.2f} points at {mean['cost']:.3f} of the cost; "
        f"of {len(trials)} seeds, yours kept in {sum(column['kept'])} "
        f"and the promise broken in {sum(column['broken'])}; "
        f"at most {max(column['spent']):.1f} evaluations; {mean['seconds']:.1f} s of CPU"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--promises", action="store_true")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--rows", type=int, nargs="+")
    given = parser.parse_args()
    if not (given.folder or given.promises):
        parser.error("Give a FOLDER, or --promises.")
    rows = PROMISES if given.promises else ROWS
    seeds = range(given.seeds or (100 if given.promises else 20))
    work = promise_trial if given.promises else functools.partial(real_trial, given.folder)
    with ProcessPoolExecutor() as pool:
        for row in (rows[n] for n in given.rows or range(len(rows))):
            print(row, summary(list(pool.map(functools.partial(work, *row), seeds))), flush=True)
            if not given.promises and row[3] is None:
                print(f"  in hindsight {in_hindsight(given.folder, *row[:2]):.3f}", flush=True)
