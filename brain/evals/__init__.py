"""Running a pattern on many tasks, scoring it, and comparing it with others."""

from brain.evals._batch.run import iter_batch, run_batch
from brain.evals._cases import Case, load_cases
from brain.evals._diff import diff
from brain.evals._score.evaluate import Comparison, compare, evaluate
from brain.evals._score.report import Report
from brain.evals._score.scorers import final_number, judge
from brain.evals._tune.main import tune
from brain.evals._tune.result import Tuned

__all__ = [
    "Case",
    "Comparison",
    "Report",
    "Tuned",
    "compare",
    "diff",
    "evaluate",
    "final_number",
    "iter_batch",
    "judge",
    "load_cases",
    "run_batch",
    "tune",
]
