"""Pages that show what a run learnt, and comparisons of runs. They only read folders, and need no torch."""

from anabranch.report.comparison import Comparison, GroupScore
from anabranch.report.comparison_page import compare
from anabranch.report.run_page import write_report

__all__ = ["Comparison", "GroupScore", "compare", "write_report"]
