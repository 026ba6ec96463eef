"""Any two texts as an answer and the right one, through the named scorers and the number reader."""

import atheris
from harness import fuzz

with atheris.instrument_imports(include=["brain.evals._score.scorers"]):
    from brain.evals._score.scorers import NAMED, final_number

SEEDS = [
    "The answer is -$1,234.50 [1].|1.234,5",
    "\\boxed{\\frac{1}{3}}|0.333333",
    "#### 2 1/2 million|two hundred and five thousand",
    "A: 1.5e-3 %|٣½ 万",
    "9" + ",999" * 40 + "e99 trillion trillion trillion|0.5",
    "Vitamin A, in [0, 1)|(a)",
    "USD 5k|１.０００.０００ 茶",
]


def target(data):
    answer, _, right = data.decode(errors="surrogateescape").partition("|")
    for name, score in NAMED.items():
        assert 0 <= score(answer, right) <= 1, name
    assert NAMED["exact"](right, right) == NAMED["f1"](right, right) == 1, "it is not itself"
    assert NAMED["number"](right, right) == bool(final_number(right)), "a number is not itself"


if __name__ == "__main__":
    fuzz(target, SEEDS)
