"""One pass over a data set, which every use of it starts from."""

import hashlib
from collections.abc import Iterator

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.data.columns import Columns
from anabranch.data.row import Row, counted, warn_of
from anabranch.data.settings import Data
from anabranch.data.sources import Purpose, Source, open_source
from anabranch.errors import AnabranchError
from anabranch.grading import canonical

Located = tuple[Problem, str]


class Reader:
    """Yields each row's problem, and where the row is."""

    def __init__(self, data: Data | Source, purpose: Purpose | None = None) -> None:
        self.data = data = Data.parse(data)
        self.purpose = purpose
        self.columns = Columns(
            {role: getattr(data, f"{role}_column") for role in ("problem", "answer", "response", "id")}
        )
        # Both sides of a holdout come from the same split.
        self.rows, self.costly = open_source(
            data.source,
            "train" if data.holdout else purpose,
            limited=data.limit is not None,
            columns=list(self.columns.named.values()),
        )
        self.count = 0
        self.empty: list[str] = []
        self.dialogues: list[str] = []
        self.other_side = 0

    def __iter__(self) -> Iterator[Located]:
        return ((problem, row.where) for row, problem in self.with_rows())

    def with_rows(self) -> Iterator[tuple[Row, Problem]]:
        for row in self.rows:
            problem = self.columns.problem(row, self.count)
            self.count += 1
            if not problem.text:
                self.empty.append(row.where)
            elif self._on_this_side(problem):
                if has_earlier_turns(problem):
                    self.dialogues.append(row.where)
                yield row, problem
            else:
                self.other_side += 1

    def finish(self) -> None:
        """Say what only the end of the pass can tell."""
        label = self.data.label
        if not self.count:
            raise AnabranchError(
                f"{self.data.source if isinstance(self.data.source, str) else 'The list'} has no rows."
            )
        self.columns.check_named(label)
        warn_of(self.empty, f"{label}: left out", "row", "with an empty problem")
        warn_of(self.dialogues, f"{label} has", "row", 'with earlier turns, which only the "as-is" prompt sends')
        if len(self.empty) == self.count:
            raise AnabranchError(f"{label}: the problem is empty in every row.")
        if self.other_side:
            use = "left for training" if self.purpose == "eval" else "held out for evaluation"
            log.info(f"{label}: {counted(self.other_side, 'row')} of {self.count:,} {use}.")

    def lacks(self, role: str, what: str) -> AnabranchError:
        found = f" Its columns: {', '.join(self.columns.found)}." if self.columns.found else ""
        return AnabranchError(
            f"{self.data.label}: no row has {what}.{found} Name one with --{role}-column ({role}_column in a recipe)."
        )

    def _on_this_side(self, problem: Problem) -> bool:
        if not (self.data.holdout and self.purpose):
            return True
        # Two spacings of one problem count as two problems, but must not end up on two sides.
        held_out = int.from_bytes(fingerprint("".join(problem.text.split()))[:8]) < self.data.holdout * 2**64
        return held_out == (self.purpose == "eval")


def fingerprint(text: str) -> bytes:
    """Stands for a text in little memory. Changing it would move problems across every holdout."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def conflict(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other and canonical(one) != canonical(other)


def has_earlier_turns(problem: Problem) -> bool:
    return problem.messages is not None and sum(message["role"] == "user" for message in problem.messages) > 1
