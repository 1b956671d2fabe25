"""Find a response's final answer and judge it against the gold. Importing this loads neither SymPy nor torch."""

from anabranch.grading.extraction import extract
from anabranch.grading.grader import Grade, Grader, Verdict, grade
from anabranch.grading.rules import canonical, gold_fault

__all__ = ["Grade", "Grader", "Verdict", "canonical", "extract", "gold_fault", "grade"]
