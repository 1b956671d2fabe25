"""The resumable log: rows are appended as they are made, so a process that is killed loses at most the last one."""

import glob
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from anabranch.storage import files, outputs
from anabranch.storage.outputs import KIND, FileKind

_BEGINNINGS_IN_VERSION_1 = (b'{"version": 1, "id": "', b'{"version": 1, "key": "', b'{"version": 1, "teacher": {')


class Log:
    """A JSON Lines file that grows. Where the user chose the path, `kind` guards what may already be there.

    Several processes can append at once, each under its own number. All but writer 0 write to hidden parts beside the
    file, which `recover` folds into it.
    """

    def __init__(self, path: Path, kind: FileKind | None = None) -> None:
        self.path = path
        self._kind = kind

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the rows so far. It changes nothing, so another process may be appending."""
        return files.read_lines(self.path) if self.path.exists() else iter(())

    def check(self, *sources: object) -> None:
        """Refuse a path that would cost the user something, before the work whose rows go there."""
        if self._kind and not self._is_first_row_torn():
            outputs.check_output(self.path, self._kind, *sources)

    def recover(self) -> Iterator[dict[str, Any]]:
        """Make the log whole, so that appending can go on, and yield its rows. Nobody else may be appending."""
        if self._kind and not self._is_first_row_torn():
            outputs.check_kind(self.path, self._kind)
        if self.path.exists():
            _cut_torn_line(self.path)
        if parts := sorted(self.path.parent.glob(f".{glob.escape(self.path.name)}.*.part")):
            self._fold_in(parts)
        return iter(self)

    def append(self, row: Mapping[str, Any], writer: int = 0) -> None:
        path = self.path.with_name(f".{self.path.name}.{writer}.part") if writer else self.path
        line = files.encode_line({KIND: self._kind.name, **row} if self._kind else row)
        with path.open("ab") as file:
            file.write(line)

    def sort(self, key: Callable[[dict[str, Any]], Any]) -> None:
        """Put the rows in the order of their keys, with each key once and no None. Only keys are held in memory."""
        offsets, offset = {}, 0
        with self.path.open("rb") as file:
            for line in file:
                offsets[key(json.loads(line))] = offset
                offset += len(line)
            with files.atomic(self.path) as temporary, temporary.open("wb") as ordered:
                for place in sorted(offsets.keys() - {None}):
                    file.seek(offsets[place])
                    ordered.write(file.readline())

    def _is_first_row_torn(self) -> bool:
        """Whether the file is only a piece of a row of ours. `append` writes the kind first, so that a piece has it."""
        if not (self._kind and self.path.is_file()):
            return False
        with self.path.open("rb") as file:
            line = file.readline(2**27)
        beginnings = (files.encode_line({KIND: self._kind.name})[:-2], *_BEGINNINGS_IN_VERSION_1)
        begins_so = bool(line) and any(each.startswith(line[: len(each)]) for each in beginnings)
        return begins_so and not line.endswith(b"\n") and not any(self)

    def _fold_in(self, parts: list[Path]) -> None:
        """A kill may leave a part's rows both here and in the part, so a reader must take each key once."""
        for part in parts:
            _cut_torn_line(part)
            with self.path.open("ab") as file, part.open("rb") as rows:
                file.writelines(rows)
            part.unlink()


def _cut_torn_line(path: Path) -> None:
    with path.open("r+b") as file:
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
