"""One pass over a data set, which every use of it starts from."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.wording import counted, first_few
from anabranch.data.columns import Columns
from anabranch.data.row import ReadOptions, Row
from anabranch.data.settings import Data, Source
from anabranch.data.sources import Purpose, open_source
from anabranch.errors import AnabranchError
from anabranch.grading import canonical

EMPTY = "{data}: left out {rows} with an empty problem"
_EARLIER_TURNS = '{data} has {rows} with earlier turns, which only the "as-is" prompt sends'
_SYSTEM = '{data} has {rows} with a system message, which only the "as-is" prompt sends'
_LABEL_ROW = "{data} has {rows} whose problem looks like a label, as in a row of totals or of units"
TOTAL = r"(?i:(?:grand |sub-?)?totals?)\b"
# Up to three words with no formula and no end of a sentence, such as "Average" or "(text)", or any total's title.
_LABEL = re.compile(r"(?=\D)[\w():\[\]%#,&-]{1,20}+(?: [\w():\[\]%#,&-]{1,20}+){0,2}|" + TOTAL + r"[^?.=]{0,40}")


class Reader:
    """Yields each row's problem and its place. Call `finish` afterwards, for the errors and the warnings."""

    def __init__(self, data: Data | Source, purpose: Purpose | None = None, *, strict_golds: bool = True) -> None:
        self.data = data = Data.parse(data)
        self.purpose = purpose
        self.warnings: defaultdict[str, list[str]] = defaultdict(list)
        """For each warning, the places that it is about. `finish` fills in `{data}`, `{rows}` and the like."""
        named = {role: getattr(data, f"{role}_column") for role in ("problem", "answer", "response", "id")}
        self.columns = Columns(self.warnings, **named)
        self.rows, self.on_demand = open_source(
            data.source,
            ReadOptions(list(self.columns.named.values()), data.answer_column, strict_golds),
            "train" if data.holdout else purpose,  # Both sides of a holdout come from the same split.
            limited=data.limit is not None,
        )
        self.count = 0
        self.other_side = 0

    def __iter__(self) -> Iterator[tuple[Problem, str]]:
        return ((problem, row.where) for row, problem in self.with_rows())

    def with_rows(self) -> Iterator[tuple[Row, Problem]]:
        for row in self.rows:
            problem = self.columns.problem(row, self.count)
            self.count += 1
            if not problem.text:
                self.warnings[EMPTY].append(row.where)
            elif self._on_this_side(problem):
                self._note_warnings(problem, row.where)
                yield row, problem
            else:
                self.other_side += 1

    def finish(self) -> None:
        label = self.data.label
        if not self.count:
            source = self.data.source if isinstance(self.data.source, str) else "The list"
            raise AnabranchError(f"{source} has no rows.")
        self.columns.check_named(label)
        if len(self.warnings[EMPTY]) == self.count:
            raise AnabranchError(f"{label}: the problem is empty in every row.")
        if len(self.warnings[_LABEL_ROW]) > (self.count - self.other_side) / 2:
            del self.warnings[_LABEL_ROW]  # Such short problems are usual in this data set.
        for warning, places in self.warnings.items():
            if places:
                counts = {f"{noun}s": counted(len(places), noun) for noun in ("row", "problem", "near-duplicate")}
                log.warning(f"{warning.format(data=label, **counts)}: {first_few(places)}")
        if self.other_side:
            use = "left for training" if self.purpose == "eval" else "held out for evaluation"
            log.info(f"{label}: {counted(self.other_side, 'row')} of {self.count:,} {use}.")

    def lacks(self, role: str, what: str) -> AnabranchError:
        """Return the error for a role that no row has. Any warning that may explain it is logged first."""
        self.finish()
        found = f" Its columns: {', '.join(self.columns.found)}." if self.columns.found else ""
        return AnabranchError(
            f"{self.data.label}: no row has {what}.{found} Name one with --{role}-column ({role}_column in a recipe)."
        )

    def _note_warnings(self, problem: Problem, where: str) -> None:
        if has_earlier_turns(problem):
            self.warnings[_EARLIER_TURNS].append(where)
        if any(message["role"] == "system" and message["content"].strip() for message in problem.messages or ()):
            self.warnings[_SYSTEM].append(where)
        if _LABEL.fullmatch(problem.text):
            self.warnings[_LABEL_ROW].append(f"{where} has {problem.text!r}")

    def _on_this_side(self, problem: Problem) -> bool:
        if not (self.data.holdout and self.purpose):
            return True
        # Two spacings of one problem count as two problems, but must not end up on two sides.
        digest = fingerprint("".join(problem.text.split()))
        held_out = int.from_bytes(digest[:8]) < self.data.holdout * 2**64
        return held_out == (self.purpose == "eval")


def fingerprint(text: str) -> bytes:
    """Return a short digest of a text. Changing it would move problems across every holdout."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def golds_conflict(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other and canonical(one) != canonical(other)


def has_earlier_turns(problem: Problem) -> bool:
    return sum(message["role"] == "user" for message in problem.messages or ()) > 1
