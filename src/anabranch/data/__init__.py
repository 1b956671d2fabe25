"""Problems and demonstrations, from files, folders, the Hub or memory, whatever their columns are called."""

from anabranch.data.inspection import Inspection, inspect
from anabranch.data.loading import convert, load_demonstrations, load_problems, read_problems, stream_demonstrations
from anabranch.data.row import Row
from anabranch.data.settings import Data, Source
from anabranch.data.sources import read_rows

__all__ = [
    "Data",
    "Inspection",
    "Row",
    "Source",
    "convert",
    "inspect",
    "load_demonstrations",
    "load_problems",
    "read_problems",
    "read_rows",
    "stream_demonstrations",
]
