"""Reading scores. The cases are model-labelled."""

import pytest

from brain.parsing import parse_score

SEVEN_TENTHS = [
    "Score：７／１０",
    "评分：7分",
    "## Score\r\n\r\n7\r\n",
    "<score>0.7</score>",
    "Rating: [[7]]",
    "\\boxed{0.7}",
    "| Clarity | 9 |\n| **Overall** | 7 |",
    "Clarity: 9/10\nAccuracy: 5/10\nOverall: 7/10",
    "Overall score: 7\nClarity score: 9",
    "Score: 7\nClarity score: 9",
    "Overall: (8 + 6) / 2 = 7",
    "Score: 0.2\nOn reflection that is harsh.\nScore: 0.7",
    "Score: 0.7\nWith sources it would get a score of 0.9.",
    "I give it a 7. If it had sources I would give it 9.",
    "Give a score between 0 and 1.\n0.7",
    "On a scale of 1 to 10, where 10 is best, I'd rate this answer a 7.",
    "On a scale from 1 (poor) to 5 (great): 3.5",
    "Score (out of 20): 14",
    "Score: 3.5 (out of 5)",
    "Score: 3.5 (1-5 scale)",
    "3.5 stars",
    "seven out of ten",
    "0.7 - it misses 1 of 3 facts",
    "0.7\n\n1. Clear\n2. Short",
    "Steps 1-3 are right. Score: 7",
    "Score: 7. It covers 50% of the points.",
    "The score is 70 percent.",
    "A solid 7/10, with 2 typos.",
    "Score - 7",
    "Score: 7 Good answer",
    "7/10 good answer",
    "70 points",
    "Total errors: 3\nScore: 0.7",
    "The total is 100, but it should be 90.\nScore: 0.7",
    "The final answer is 18, which is correct.\n\n**Score: 7/10**",
    "The final answer is 3/4. Score: 7",
    "The average is 85, so it is close. Score: 7",
    "Score: 7\nFinal answer: 18",
    "Score: 7\nTotal: $120",
    "Final answer: 7/10",
    "Clarity: 8/10\nFacts: 6/10\nThe average is 7.",
    "Score: 8\nScore: 6\nAverage: 7",
    "Clarity: 16/20\nFacts: 12/20\nTotal: 28/40",
    "Total: 7",
    "The example is good, score: 7",
    "It could be better, so I give it 7/10",
    "Score: 7. Between 1 and 5 errors remain.",
    "Score: 0.7\nThe text rates hotels on a scale of 1 to 5.",
    "Clarity (0-5): 4\nScore (0-10): 7",
    "Score: 7e-1",
    "Quality score: 0.7",
    "{'Score': 7}",
    '{"score": 3.5, "max_score": 5}',
    '{"scores": {"a": 1}, "score": 0.1, "overallScore": 0.7}',
    '{"evaluation": {"score": 0.7}}',
    '{"feedback": "Score: 2 is too low", "score": 0.7}',
    '{"score": 0.7, "feedback": "It is cut o',
    "score: 0.1</think>0.7",
]


@pytest.mark.parametrize("text", SEVEN_TENTHS)
def test_the_score_is_told_from_other_numbers(text):
    assert parse_score(text) == 0.7


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Score: 1/10", 0.1),
        ("Score (0-10): 1", 0.1),
        ("Score (0-100): 7", 0.07),
        ("Score: 10", 1.0),
        ("Score: 0/10", 0.0),
        ("1%", 0.01),
        ("★★★★☆", 0.8),
    ],
)
def test_a_stated_scale_is_used(text, score):
    assert parse_score(text, None) == score


@pytest.mark.parametrize(
    "text",
    [
        "Sales grew 40% last year.",
        "It gets 2 out of 3 facts right.",
        "Written on 12/05/2024.",
        "Give a score from 0 to 10.",
        "Score: N/A. There are 3 errors.",
        "Score:\n1. It is unclear\n2. It is long",
        "Clarity: 9/10\nAccuracy: 5/10",
        "GPT-4 wrote version 1.2.3",
        "Score: 5/0",
        '{"score": null, "feedback": "rating: 3"}',
        '{"score": true}',
        '{"score": 1',
        "<think>score: 0.9",
        "The final answer is 18.",
        "The event happened on 9/11.",
    ],
)
def test_no_score_gives_the_default(text):
    assert (parse_score(text), parse_score(text, None), parse_score(text, 0.5)) == (0, None, 0.5)


def test_a_score_at_either_end_of_a_very_long_reply_is_read():
    filler = "Some words. " * 10_000
    assert parse_score(f"Score: 7\n{filler}") == parse_score(f"{filler}\nScore: 7") == 0.7
