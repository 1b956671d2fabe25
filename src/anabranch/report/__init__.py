"""Pages that show what a run learnt, and comparisons of runs. They only read folders, and need no torch."""

from anabranch.report.run_page import write_report

__all__ = ["write_report"]
