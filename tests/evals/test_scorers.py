from dataclasses import dataclass
from typing import NamedTuple

import pytest

from brain.errors import ConfigError
from brain.evals import evaluate, final_number, judge
from brain.patterns import Agent
from brain.testing import ScriptedModel


def score(scorer, answer, expected):
    return evaluate(lambda task: answer, [("?", expected)], scorer).mean


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("The total is 1,234.50.", 1234.5, 50),
        ("She makes $18 every day.", "18", 1),
        ("About 3/4 of them.", 0.75, 4),
        ("0.75", "3/4", 3),
        ("It takes 2 1/2 hours", 2.5, 0.5),
        ("6½ sacks", 6.5, 6),
        ("9 * 2 = <<9*2=18>>18\nA: 18", 18, 2),
        ("#### 18\nThat took 3 steps.", "16 - 3 - 4 = 9, and 9 * 2 = 18\n#### 18", 3),
        ("#### 1. Add them up\nThat makes 7.", 7, 1),
        ("The answer is **42**, as 6 times 7 shows.", 42, 7),
        ("Answer: 9 * 2 = 18", 18, 9),
        ("Answer: 5. No, wait.\nFinal answer:\n6", 6, 5),
        (r"So \boxed{\frac{1}{3}} of 9", "0.333333", 0.33),
        (r"$\boxed{1{,}200}$", 1200, 200),
        ("It fell to −5 degrees", -5, 5),
        ("A loss of -$20", -20, 20),
        ("10-4", 4, -4),
        ("50%", 50, 5),
        ("50 percent", 0.5, 5),
        ("$1.2 million", 1_200_000, 1200),
        ("1.5e3", 1500, 3),
        ("12,5 Euro", 12.5, 125),
        ("0,125 kg", 0.125, 125),
        ("Two, as no one doubts", 2, 1),
        ("1.234,56 €", 1234.56, 56),
        ("1 000 000", 1e6, 0),
        ("1,000,001", 1_000_001, 1_000_000),
        ("Take 1,2,3", 3, 123),
        ("24 m²", 24, 2),
        ("In 1889 [1].", 1889, 1),
        ("Four balls [2].", 4, 2),
        ("two hundred and twenty-one", 221, 1),
        ("007", 7, 0),
        ("5 million", "5,000 thousand", "5 billion"),
        ("$5M", "5 million", "5bn"),
        ("5 hundred thousand", "500k", "5 million"),
        ("5万", 50_000, "5亿"),
        ("5%", "5 per cent", "5 million"),
        ("USD500", 500, 0),
        ("-EUR1,200.50", -1200.5, 1200.5),
        ("Rs.500", 500, 0.5),
        ("5 km by GPT4", 5, 5000),
        ("０．５", ".5", 5),
    ],
)
def test_number_reads_the_final_number(answer, right, wrong):
    assert (score("number", answer, right), score("number", answer, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("minus five", "-5", 5),
        ("Negative 5", "-5", 5),
        ("It's minus 5.", "-5", 5),
        ("The night reached minus twenty-one degrees", "-21", 21),
        ("Five minus ten is minus five", "-5", 5),
        ("5 minus 10 equals minus **5**", "-5", 5),
        ("A balance of minus $1,200", "-1200", 1200),
        ("minus a hundred", "-100", 100),
        ("Answer: minus five, since 3 - 8", "-5", 3),
        ("#### minus 3/4", "-3/4", 0.75),
        ("ten minus five", "5", -5),
        ("10 minus 5", "5", -5),
        ("x minus 5", "5", -5),
        ("ten cats minus five", "5", -5),
        ("the price minus $5", "5", -5),
        ("plus or minus 5", "5", -5),
        ("It is not negative: 5", "5", -5),
        ("two point five", "5/2", 5),
        ("2 point 5", "5/2", 5),
        ("minus zero point zero five", "-1/20", 5),
        ("one point oh five", "21/20", 5),
        ("two point twenty-five", "9/4", 25),
        ("It is point five", "1/2", 5),
        ("At this point five are left", "5", 0.5),
        ("two point five million", "2500000", 5_000_000),
        ("two and a half", "5/2", 2),
        ("Two-thirds of them", "2/3", 2),
        ("Answer: one fifth", "1/5", 1),
        ("minus three tenths", "-3/10", -3),
        ("one and two thirds", "5/3", 2),
        ("two and a quarter million", "2250000", 1_000_000),
        ("half a million", "500000", 1_000_000),
        ("three quarters of a million", "750000", 1_000_000),
        ("He has three quarters left", "3", 0.75),
        ("She has one quarter", "1", 0.25),
        ("twenty-one third graders", "21", 7),
        ("It took two seconds", "2", 1),
        ("There are five third graders", "5", 5 / 3),
        ("Ten, and half of them left", "10", 0.5),
        ("There is one fifth grader.", "1", 0.2),
        ("She has one half-sister.", "1", 0.5),
        ("Answer: one third-party library", "1", 1 / 3),
        ("One third of them", "1/3", 1),
        ("Add one-third cup", "1/3", 1),
        ("minus half a million", "-500000", 500_000),
        ("a quarter million", "250000", 1_000_000),
        ("a million and a half", "1500000", 1_000_000.5),
        ("2 and a half million", "2500000", 2),
        ("five twelfths", "5/12", 5),
        ("He ate two halves.", "2", 1),
        ("Eggs cost three dollars a dozen.", "3", 12),
        ("Page 12 and a half-empty glass", "12", 12.5),
        ("Answer: 3 × 10^8", "300000000", "3 × 10^5"),
        ("It is 3 x 10³ m²", "3000", 10),
        (r"\boxed{1.5 \times 10^{-3}}", "3/2000", 1.5),
        ("Answer: $5m", "5000000", "$5b"),
        ("It is 5m long", "5", 5_000_000),
        ("Answer: **5** million", "5000000", "**5** billion"),
        (r"\boxed{5 \text{ million}}", "5000000", "5 billion"),
        ("5 million", "5000000", "5 billion"),
        ("-$5k", "-5000", "-5M"),
        ("seven and ten", "10", 17),
        ("one lakh", "100000", 1),
        ("two lakhs fifty thousand and one", "250001", 50_001),
        ("two thousand crore", "20000000000", 10_002_000),
        ("1,00,000", "100000", 0),
        ("Rs. 12,34,567.50", "2469135/2", 34_567.5),
        ("minus ₹1,23,45,678, in all", "-12345678", 12_345_678),
        ("1,22,333", "122333", 22_333),
        (r"\boxed{1,22,333}", "122333", 333),
        ("A lot (1,00,000)", "100000", 0),
        ("[1,22,333]", "333", 122_333),
        ("5,1,22,333", "333", 122_333),
        ("1,22,333,4444", "4444", 122_333),
        ("10,20,30", "30", 102_030),
        ("In 2020,1,500 people came", "1500", 500),
        ("1,000,2,000", "2000", 0),
        ("She tested negative three times", "3", -3),
        ("True positive 9, false negative 4", "4", -4),
    ],
)
def test_number_reads_words_signs_and_indian_grouping(answer, right, wrong):
    assert (score("number", answer, right), score("number", answer, wrong)) == (1, 0)
    assert (score("number", right, answer), final_number(answer)) == (1, right)


@dataclass
class Trip:
    to: dict
    days: int


class Stay(NamedTuple):
    to: dict
    days: int


PLACE = {"city": "Oslo", "land": "Norway"}


@pytest.mark.parametrize(
    "expected",
    [
        {"to": PLACE, "days": 2},
        Trip(PLACE, 2),
        Stay(PLACE, 2),
        '{"to": {"city": "Oslo", "land": "Norway"}, "days": 2}',
        [{"days": 3}, Trip(PLACE, 2)],
    ],
)
@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ({"days": 2, "to": {"land": "Norway", "city": "Oslo"}}, 1),
        (Trip({"land": "Norway", "city": "Oslo"}, 2), 1),
        (Stay({"land": "Norway", "city": "Oslo"}, 2), 1),
        ('```json\n{"Days": 2.0, "to": {"land": "norway.", "city": "OSLO"}}\n```', 1),
        ("{'days': 2, 'to': {'land': 'Norway', 'city': 'Oslo'}}", 1),
        ({"days": 2, "to": {"land": "Oslo", "city": "Norway"}}, 0),
        ({"days": -2, "to": PLACE}, 0),
        ({"to": {**PLACE, "days": 2}}, 0),
        ({"days": 2, "to": PLACE, "by": None}, 0),
        ({"to": PLACE}, 0),
        ('Not {"days": 2, "to": {"land": "Norway", "city": "Oslo"}}', 0),
        ('{"days": 2, "to": {"land": "Norway", "city": "Oslo"}} {"days": 4}', 0),
        ("2", 0),
    ],
)
def test_exact_takes_the_keys_of_a_record_in_any_order(answer, expected, value):
    def give(task) -> dict | Trip | Stay | str:
        return answer

    report = evaluate(give, [("?", expected)], "exact")
    assert (report.scores, report.failures) == ([value], [])


def test_exact_reads_the_value_of_a_typed_answer():
    model = ScriptedModel(['Here you are: {"days": 2, "to": {}}'])
    assert evaluate(Agent(output=Trip), [("?", Trip({}, 2))], "exact", model=model).mean == 1


@pytest.mark.parametrize(
    "answer", ["", "I cannot say.", "1/0", "9" * 100_000, "1," * 100_000], ids=len
)
def test_a_reply_with_no_usable_number_is_wrong_and_no_failure(answer):
    report = evaluate(lambda task: answer, [("?", 0)], "number")
    assert (report.mean, report.failures) == (0, [])


def test_number_agrees_with_the_published_grades_of_gsm8k_solutions(shared_data):
    rows = shared_data("gsm8k.jsonl")
    cases = [(sample, row["answer"]) for row in rows for sample in row["samples"]]
    grades = [float(grade) for row in rows for grade in row["correct"]]
    assert evaluate(str, cases, "number", workers=1).scores == grades


@pytest.mark.parametrize(
    ("scorer", "answer", "expected", "value"),
    [
        ("exact", " The Eiffel tower. ", "eiffel tower", 1),
        ("exact", "In Paris", "Paris", 0),
        ("exact", "Paris [1].", ["Lyon", "Paris"], 1),
        ("exact", "A", "B", 0),
        ("exact", "(a)", "A", 1),
        ("exact", "-5", "5", 0),
        ("exact", "1.5", "15", 0),
        ("exact", "C++", "C#", 0),
        ("exact", "7", "007", 0),
        ("exact", "4", 4.0, 1),
        ("exact", "[2]", "[3]", 0),
        ("exact", "1,00,000", 100_000, 1),
        ("exact", '[{"b": 2, "a": 1}]', '[{"a": 1, "b": 2}]', 1),
        ("exact", '[{"a": 1}]', [{"a": 1}], 1),
        ("exact", '[{"a": 1}, {"a": 2}]', [{"a": 1}, {"a": 2}], 1),
        ("exact", '[{"a": 2}, {"a": 1}]', [{"a": 1}, {"a": 2}], 0),
        ("exact", '{"total": 1.50}', {"total": "1.50"}, 1),
        ("exact", '{"total": "1.50"}', '{"total": 1.50}', 1),
        ("exact", '{"total": 1.51}', {"total": "1.50"}, 0),
        ("exact", '{"version": "1.1"}', {"version": "1.10"}, 0),
        ("exact", '{"a": [2, 1]}', {"a": [1, 2]}, 0),
        ("exact", '{"a": [1]}', {"a": []}, 0),
        ("exact", '{"a": true}', {"a": 1}, 0),
        ("exact", '{"A": 1, "a": 2}', {"a": 1, "A": 2}, 0),
        ("exact", '[["a", 1]]', {"b": 1}, 0),
        ("exact", "?", "!", 0),
        ("exact", "$5", "-$5", 0),
        ("exact", "−€5", "€5", 0),
        ("exact", "$-5", "-$5", 1),
        ("exact", "-5", "-$5", 1),
        ("exact", "€5", "$5", 0),
        ("exact", "-.5", ".5", 0),
        ("exact", "5", ".5", 0),
        ("exact", ".5", "5", 0),
        ("exact", ".5", ".5", 1),
        ("exact", "-x", "x", 0),
        ("exact", "] >", ") >", 0),
        ("exact", ")>.", ") >", 1),
        ("exact", "[0, 1)", "(0, 1)", 0),
        ("exact", "[0, 1)", "(0, 1]", 0),
        ("exact", "(B) Paris", "(A) Paris", 0),
        ("contains", "It lost -$5.", "$5", 0),
        ("contains", "It ends with ] >", ") >", 0),
        ("contains", "It ends with ) >", ") >", 1),
        ("contains", "So the answer is (A).", "(A)", 1),
        ("contains", "So it is (a), I think.", "A.", 1),
        ("contains", "A is right.", "(A)", 1),
        ("contains", "A fair guess is (B), a city.", "(A)", 0),
        ("f1", "Answer: (A)", "(A)", 2 / 3),
        ("contains", "It was Kawann Short's year.", "Kawann Short", 1),
        ("contains", "It is 1,308 points", "308", 0),
        ("contains", "It is 1,308 points", 1308, 1),
        ("contains", "It is 3.5", "5", 0),
        ("contains", "I do not know", "no", 0),
        ("contains", "According to [1], two.", "1", 0),
        ("contains", "I pick A.", "A", 1),
        ("contains", "B is a fine pick.", "A", 0),
        ("contains", "黑豹队只丢了308分", "308分", 1),
        ("contains", "Vitamin C", "Vitamin A", 0),
        ("contains", "It is vitamin a, I think.", "Vitamin A", 1),
        ("contains", "답은 서울입니다", "서울", 1),
        ("contains", "", "x", 0),
        ("f1", "the red fox", ["red hen", "dog"], 0.5),
        ("f1", "北京大学", "北京", 2 / 3),
        ("f1", "", "fox", 0),
    ],
)
def test_text_scorers(scorer, answer, expected, value):
    assert score(scorer, answer, expected) == pytest.approx(value)


@pytest.mark.parametrize(
    ("scorer", "expected", "message"),
    [
        ("bleu", "x", "no scorer 'bleu'"),
        ("contains", "", "Case 1 .* has no answer"),
        ("exact", [], "has no answer"),
        ("number", "Paris", "'Paris', no number"),
        (judge("Good?", "openai-compatible:x"), "x", "needs a server"),
        (len, "x", r"f\(answer, expected\)"),
        (None, "x", r"f\(answer, expected\)"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_call(scorer, expected, message):
    model = ScriptedModel([])
    with pytest.raises(ConfigError, match=message):
        evaluate(Agent(), [("a", "1"), ("b", expected)], scorer, model=model)
    assert not model.calls
