"""The embedded model beside the bare engine, and how much of a prompt its next turn reuses."""

from brain.models import Local, Message, Request

from . import report, scripts
from .sampling import process

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def reused_share():
    model = Local(MODEL, temperature=0, max_tokens=8)
    opening = Message("user", "The river rose in spring. " * 20 + "When did the river rise?")
    first = model.complete(Request([opening]))
    second = model.complete(Request([opening, first.message, Message("user", "What rose?")]))
    return second.usage.cached_tokens / first.usage.input_tokens


def rows(options):
    threads, rounds = None, 1 if options.quick else 5
    printed = r"tokens a second: bare (?P<bare>[\d.]+), ours (?P<ours>[\d.]+)"
    speed = scripts.figures("local_speed", [MODEL, threads, rounds], printed)
    with process() as pool:
        share = pool.submit(reused_share).result()
    reuse = report.verdict(share, at_least=0.9)
    return [
        report.row("SmolLM2-360M, tokens a second", speed, ("ours", "bare", "≥", 0.9)),
        report.row("tokens reused, per token of the last prompt", {"ours": share}) | reuse,
    ]
