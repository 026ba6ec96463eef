"""The embedded model's speed beside the bare engine, and how often it calls the right tool.

python benchmarks/local_speed.py                      # tokens a second
python benchmarks/local_speed.py --together           # 8 calls at once, and one at a time
python benchmarks/local_speed.py --data DATA          # tool calls, on DATA/bfcl.jsonl

It needs an otherwise idle machine. By default it prints the time to the first token and the tokens
a second, beside those of the bare engine in the same run. `--together` sends eight short prompts
both ways in each round, stops each reply at 128 tokens, and compares the medians. Its time includes
reading the prompts.
"""

import argparse
import contextlib
import json
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xllamacpp

from brain.models import Local, Message, Request, ToolSpec
from brain.models._local_weights import FALLBACK, find_weights

TASK = "The river rose in spring, and the town moved its market up the hill. " * 16
TASK += "Write a long story about this town."
TOKENS = 48
TOPICS = ["Rivers", "Bread", "Trains", "Bees", "Chess", "Glass", "Maps", "Tea"]
TOKENS_TOGETHER = 128


def bare_engine(name, threads):
    params = xllamacpp.CommonParams()
    params.model.path = str(find_weights(name)[1])
    params.n_ctx, params.verbosity = 8192, -1
    params.api_keys = [secrets.token_hex()]
    if threads:
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    server = xllamacpp.Server(params)

    def ask(prompt, on_token):
        def on_chunk(chunk):
            if any(choice["delta"].get("content") for choice in chunk["choices"]):
                on_token("")

        body = {"messages": [{"role": "user", "content": prompt}], "stream": True}
        server.handle_chat_completions({**body, "temperature": 0, "max_tokens": TOKENS}, on_chunk)

    return ask


def our_model(name, threads):
    model = Local(name, temperature=0, max_tokens=TOKENS, threads=threads)
    return lambda prompt, show: model.complete(Request([Message("user", prompt)], on_token=show))


def timed(ask, prompt):
    """Seconds to the first token, and tokens a second after it."""
    start, times = time.perf_counter(), []
    ask(prompt, lambda _: times.append(time.perf_counter()))
    return times[0] - start, (len(times) - 1) / (times[-1] - times[0])


def speed(name, threads, rounds):
    sides = {"bare": bare_engine(name, threads), "ours": our_model(name, threads)}
    samples = {side: [] for side in sides}
    for ask in sides.values():
        ask("Say hello.", lambda _: None)
    for round in range(rounds):
        for side in sorted(sides, reverse=round % 2):
            # A new first word each round, so that nothing comes from the prompt cache.
            samples[side].append(timed(sides[side], f"{round}. {TASK}"))
    for column, label in enumerate(["seconds to the first token", "tokens a second"]):
        bare, ours = (statistics.median(row[column] for row in samples[side]) for side in sides)
        print(f"{label}: bare {bare:.2f}, ours {ours:.2f}, ratio {ours / bare:.2f}")


class EnoughTokensError(Exception):
    """Ends a reply, since a lower `max_tokens` than the default would let more calls fit."""


def together(name, threads, rounds):
    """Tokens a second over eight whole calls, with the time for their prompts."""
    model = Local(name, threads=threads)

    def count_tokens(topic):
        tokens = []

        def on_token(token):
            tokens.append(token)
            if len(tokens) == TOKENS_TOGETHER:
                raise EnoughTokensError

        prompt = Message("user", f"{topic}: write a long essay on this subject.")
        with contextlib.suppress(EnoughTokensError):
            model.complete(Request([prompt], on_token=on_token))
        return len(tokens)

    model.complete(Request([Message("user", "Say hello.")]))
    samples = {1: [], len(TOPICS): []}
    for round in range(rounds):
        for width in sorted(samples, reverse=round % 2):
            start = time.perf_counter()
            with ThreadPoolExecutor(width) as pool:
                # New prompts each time, so that only their start can be in the prompt cache.
                tokens = sum(pool.map(count_tokens, [f"{t} ({round}{width})" for t in TOPICS]))
            samples[width].append(tokens / (time.perf_counter() - start))
    alone, at_once = map(statistics.median, samples.values())
    print(
        f"tokens a second: one at a time {alone:.1f}, {len(TOPICS)} at once {at_once:.1f}, "
        f"ratio {at_once / alone:.2f} (target 1.4)"
    )


def is_accepted(value, options):
    """The leaderboard lists the accepted values. An empty text means that it may be left out."""

    def same(given, wanted):
        if isinstance(given, dict) and isinstance(wanted, dict):
            return has_accepted_arguments(given, wanted)
        if isinstance(given, list) and isinstance(wanted, list):
            return len(given) == len(wanted) and all(map(same, given, wanted))
        if isinstance(given, str) and isinstance(wanted, str):
            return given.casefold().strip() == wanted.casefold().strip()
        return given == wanted

    return any(same(value, option) for option in options)


def has_accepted_arguments(given, accepted):
    return given.keys() <= accepted.keys() and all(
        is_accepted(given.get(name, ""), options) for name, options in accepted.items()
    )


def tool_calls(name, threads, folder, every):
    model = Local(name, temperature=0, max_tokens=128, threads=threads)
    lines = (folder / "bfcl.jsonl").read_text(encoding="utf-8").splitlines()
    marks = {"one function on offer": [], "several on offer": []}
    for case in map(json.loads, lines[::every]):
        tools = [ToolSpec(f["name"], f["description"], f["parameters"]) for f in case["functions"]]
        calls = model.complete(Request([Message("user", case["task"])], tools)).tool_calls
        named = [call.name for call in calls] == [case["answer"]["name"]]
        right = named and has_accepted_arguments(calls[0].arguments, case["answer"]["arguments"])
        marks["several on offer" if tools[1:] else "one function on offer"].append((named, right))
    for group, rows in marks.items():
        named, right = sum(row[0] for row in rows), sum(row[1] for row in rows)
        print(f"{group}: {len(rows)} cases, right function {named}, right arguments too {right}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=FALLBACK)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--together", action="store_true", help="measure concurrent calls")
    parser.add_argument("--data", type=Path, help="the folder that has bfcl.jsonl")
    parser.add_argument("--every", type=int, default=1, help="take every Nth case")
    given = parser.parse_args()
    print(given.model)
    if given.data:
        tool_calls(given.model, given.threads, given.data, given.every)
    elif given.together:
        together(given.model, given.threads, given.rounds)
    else:
        speed(given.model, given.threads, given.rounds)
