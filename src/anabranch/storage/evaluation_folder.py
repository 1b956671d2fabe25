"""An evaluation's folder: its traces, its scores, and the identity of what made them."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError, check_version
from anabranch.storage import files, outputs
from anabranch.storage.identity import Identity
from anabranch.storage.log import Log

VERSION = 1
_OWN_FILES = re.compile(r"evaluation\.json|results\.json|(traces|unscored)\.jsonl|report\.html|\.lock|\..*\.part")


class EvaluationFolder:
    """Reading it changes nothing, and is safe while another process writes there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.traces = Log(path / "traces.jsonl")
        self._unscored = Log(path / "unscored.jsonl")
        self._header = path / "evaluation.json"
        self._results = path / "results.json"

    def exists(self) -> bool:
        return self._header.exists()

    def header(self) -> dict[str, Any]:
        """The `model`, `prompt` and `sampling` that made the traces, without the settings that had their defaults."""
        header = files.read_json(self._header)
        check_version(header.pop("version", None), VERSION, self._header)
        return header

    def results(self) -> list[dict[str, Any]]:
        """A row for each benchmark, or none while the evaluation is unfinished."""
        return files.read_json(self._results) if self._results.exists() else []

    def scored_rows(self) -> Iterator[dict[str, Any]]:
        """The traces that the results were computed from. The earliest folders have others after them."""
        return islice(self.traces, sum(row["responses"] for row in self.results()))

    def date(self) -> str | None:
        """When the evaluation began, if its prompts hold the date."""
        return self.header().get("date") if self.exists() else None

    def note(self, **facts: str) -> None:
        files.write_json(self._header, {"version": VERSION, **self.header(), **facts})

    def claim(self, identity: Identity, *, replace: bool = False) -> None:
        """Mark the folder as this evaluation's. Traces that something else made are refused, or else replaced."""
        if replace and self.exists():
            stored = self.header()
            if isinstance(stored.get("model"), str):
                # One rank cannot check the earliest digest of sharded weights. A run removes a finished evaluation
                # when its weights change, so that one stands, and an unfinished one starts again.
                stored["model"] = identity.values["model"] if self.results() else None
            if identity.differences(stored):
                self.remove()
        elif self.exists():
            if any(self.recover()):  # A first attempt with a mistyped name leaves nothing to protect.
                identity.check(self.header(), f"{self.path} holds an evaluation", "Use a new folder.")
        elif self.traces.path.exists() or self._results.exists() or self._unscored.path.exists():
            raise AnabranchError(f"{self.path} holds results that are not an evaluation's. Use a new folder.")
        stored = self.header() if self.exists() else {}
        files.write_json(self._header, {"version": VERSION, **stored, **identity.values})

    def copy_from(self, other: "EvaluationFolder") -> None:
        """Start with the traces of another evaluation. `claim` then tells whether they are this one's too."""
        if other.exists() and not self.path.exists():
            with files.atomic(self.path) as temporary:
                temporary.mkdir()
                for file in (other._header, other.traces.path):
                    shutil.copy(file, temporary)

    def recover(self) -> Iterator[dict[str, Any]]:
        """Every trace that was ever sampled here, scored or not."""
        return chain(self._unscored, self.traces.recover())

    def finish(
        self,
        results: list[dict[str, Any]],
        scored: Iterable[Mapping[str, Any]],
        unscored: Sequence[dict[str, Any]],
        scored_by: Mapping[str, Any],
    ) -> None:
        """Store the scores with exactly their traces. The other traces are set aside for a later call."""
        self._results.unlink(missing_ok=True)
        header = {"version": VERSION, **self.header(), **scored_by}
        files.write_json(self._header, {key: value for key, value in header.items() if value is not None})
        if unscored:  # Until the scored rows are written, some of them may exist only in that file.
            files.write_lines(self._unscored.path, [*self._unscored, *unscored])
        files.write_lines(self.traces.path, scored)
        if unscored:
            files.write_lines(self._unscored.path, unscored)
        else:
            self._unscored.path.unlink(missing_ok=True)
        files.write_json(self._results, results)

    def remove(self) -> None:
        outputs.remove_own(self.path, _OWN_FILES)
