"""One pass over a data set, which every use of it starts from."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby, islice

from anabranch.core.progress import log
from anabranch.core.wording import counted, first_few
from anabranch.data.cells import is_blank, scalar
from anabranch.data.chats import ROLES, Chat
from anabranch.data.columns import Columns
from anabranch.data.decimal_commas import DecimalCommas
from anabranch.data.entry import Entry, is_own
from anabranch.data.left_out import columns_left_out
from anabranch.data.problems import problem_of, split
from anabranch.data.settings import Data, Source
from anabranch.data.sources import Purpose, open_source
from anabranch.errors import AnabranchError

EMPTY = "{data}: left out {rows} with an empty problem"
_LABEL_ROW = "{data} has {rows} whose problem looks like a label, as in a row of totals or of units"
_OTHER_ROLE = "{data} has {rows} with a message whose role is unknown, and which is therefore no reply"
_NEGATIVE = "{data} has {rows} whose gold is not read as negative, since no minus sign comes first"
_NO_OPTIONS = "{data} has {rows} whose options cannot be read, and so are not shown to the model"
_NO_SUCH_OPTION = "{data} has {rows} whose gold is not clearly one option's letter, text or index from 0"
_TEXT_LEFT_OUT = "{data} has text that may belong to its problems in a column that the model is not shown"
TOTAL = r"(?i:(?:grand |sub-?)?totals?)\b"
# Up to three words with no formula and no end of a sentence, such as "Average" or "(text)", or any total's title.
_LABEL = re.compile(r"(?=\D)[\w():\[\]%#,&`-]{1,20}+(?: [\w():\[\]%#,&`-]{1,20}+){0,2}|" + TOTAL + r"[^?.=]{0,40}")
_ACCOUNTANTS_MINUS = re.compile(r"\([\d.]+\)|[\d.]+-")
_BATCH_ROWS = 256
_ROWS_TO_CHOOSE_SIDES = 4096


class Reader:
    """Yields the rows that have a problem. Call `finish` afterwards, for the errors and the warnings.

    Without `strict_golds`, an ambiguous gold is no error, since a user's own grader may read it in its own way.
    """

    def __init__(self, data: Data | Source, purpose: Purpose | None = None, *, strict_golds: bool = True) -> None:
        self.data = data = Data.parse(data)
        self.purpose = purpose
        self.strict_golds = strict_golds
        self.warnings: defaultdict[str, list[str]] = defaultdict(list)
        """For each warning, the places that it is about. `finish` fills in `{data}`, `{rows}` and the like."""
        self.used: dict[tuple[str, str], None] = {}
        """Each role with a column that had it. The dict serves as a set that keeps its order."""
        self.count = self.other_side = 0
        self._named = data.named_columns
        split = "train" if data.holdout else purpose  # Both sides of a holdout come from the same split.
        self._rows, self.on_demand = open_source(data.source, self._named.values(), split, limited=bool(data.limit))
        self._layouts: dict[frozenset[str], Columns] = {}
        self._commas = DecimalCommas()
        self._first: list[Entry] = []

    def __iter__(self) -> Iterator[Entry]:
        holdout = self.purpose and self.data.holdout
        entries, same_if = self.every_row(), self.data.same_if
        if holdout and same_if == "columns":
            first = list(islice(entries, _ROWS_TO_CHOOSE_SIDES))
            entries, same_if = chain(first, entries), "columns" if _have_hidden_state(first) else "prompt"
        for entry in entries:
            if not entry.problem.text:
                self._note_empty(entry)
            elif holdout and entry.is_held_out(holdout, same_if) != (self.purpose == "eval"):
                self.other_side += 1
            else:
                self._note_warnings(entry)
                yield entry

    def up_to_limit(self) -> Iterator[Entry]:
        """Yield the rows up to `limit`, for a use that leaves out no others, and then `finish`."""
        yield from islice(self, self.data.limit)
        self.finish()

    def every_row(self, *, grading: bool = False) -> Iterator[Entry]:
        """The files of a folder that have the same columns are one source, and any other file is settled apart."""
        for (_, own), rows in groupby(self._rows, lambda row: (row.file, is_own(row))):
            columns = None
            while batch := list(islice(rows, 1 if own else _BATCH_ROWS)):
                if own:
                    yield self._counted(Entry.of_own(batch[0], self._named))
                    continue
                names = frozenset(name for row in batch for name in row.values)
                columns = columns or self._layouts.setdefault(names, Columns(self._named, grading=grading))
                for record in columns.read(batch):
                    problem = problem_of(record, self.count, is_named="problem" in self._named)
                    yield self._counted(Entry(record, problem))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for layout in self._layouts.values() for name in layout.names))

    def finish(self) -> None:
        label = self.data.label
        if not self.count:
            source = self.data.source if isinstance(self.data.source, str) else "The list"
            raise AnabranchError(f"{source} has no rows.")
        for role, column in self._named.items():  # Any one row may lack it.
            if (role, column) != ("options", "none") and not any(role == used for used, _ in self.used):
                raise AnabranchError(f"{label} has no column '{column}'. Its columns: {', '.join(self.columns)}.")
        if len(self.warnings[EMPTY]) == self.count:
            raise AnabranchError(f"{label}: the problem is empty in every row.")
        self._commas.finish(strict=self.strict_golds)
        if len(self.warnings[_LABEL_ROW]) > (self.count - self.other_side) / 2:
            del self.warnings[_LABEL_ROW]  # Such short problems are usual in this data set.
        self.warnings[_TEXT_LEFT_OUT] = list(columns_left_out(self._first, is_guessed="response" not in self._named))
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
        found = f" Its columns: {', '.join(self.columns)}." if self.columns else ""
        return AnabranchError(
            f"{self.data.label}: no row has {what}.{found} Name one with --{role}-column ({role}_column in a recipe)."
        )

    def _counted(self, entry: Entry) -> Entry:
        self.count += 1
        self.used |= dict.fromkeys(entry.record.columns.items())
        self._commas.look_at(entry.row, entry.problem.answer)
        if entry.row.delimiter and _ACCOUNTANTS_MINUS.fullmatch(entry.problem.answer or ""):
            self.warnings[_NEGATIVE].append(f"{entry.row.where} has {entry.problem.answer}")
        return entry

    def _note_empty(self, entry: Entry) -> None:
        value = entry.record.cells.get("problem")
        if not (is_blank(value) or split(value)[0]):
            column = entry.record.columns["problem"]
            raise AnabranchError(f"{entry.row.where}: the column '{column}' holds neither text nor a user's message.")
        self.warnings[EMPTY].append(entry.row.where)

    def _note_warnings(self, entry: Entry) -> None:
        record, problem, where = entry.record, entry.problem, entry.row.where
        if record.cells and len(self._first) < _BATCH_ROWS:
            self._first.append(entry)
        if _LABEL.fullmatch(asked := scalar(record.cells.get("problem")) or ""):
            self.warnings[_LABEL_ROW].append(f"{where} has {asked!r}")
        turns = (turn for value in record.cells.values() if isinstance(value, Chat) for turn in value)
        if role := next((turn["role"] for turn in turns if turn["role"] not in ROLES), None):
            self.warnings[_OTHER_ROLE].append(f"{where} has {role!r}")
        if record.options and record.gold and not problem.answer:
            self.warnings[_NO_SUCH_OPTION].append(f"{where} has {record.gold:.40}")
        if not record.options and not is_blank(record.cells.get("options")):
            self.warnings[_NO_OPTIONS].append(f"{where}, in '{record.columns['options']}'")


def _have_hidden_state(entries: list[Entry]) -> bool:
    """Whether the prompts are too few to divide the problems. Otherwise no side depends on who reads the columns."""
    return len({entry.key("columns") for entry in entries}) > 2 * len({entry.key("prompt") for entry in entries})
