"""Problems and demonstrations, from files, folders, the Hub or memory, whatever their columns are called."""

from anabranch.data.inspection import Inspection, inspect
from anabranch.data.loading import convert, load_demonstrations, load_problems, read_problems
from anabranch.data.row import Row
from anabranch.data.settings import Data
from anabranch.data.sources import read_rows

__all__ = [
    "Data",
    "Inspection",
    "Row",
    "convert",
    "inspect",
    "load_demonstrations",
    "load_problems",
    "read_problems",
    "read_rows",
]
