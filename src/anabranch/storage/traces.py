"""Files of traces."""

from collections.abc import Iterator
from pathlib import Path

from anabranch.core.trace import Trace
from anabranch.storage.files import read_lines


def read_traces(path: str | Path) -> Iterator[Trace]:
    """Read a file that `generate`, `eval` or a run wrote."""
    return map(Trace.from_row, read_lines(Path(path)))
