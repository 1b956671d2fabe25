"""Which columns of a source hold the problem, the gold, the response and the rest.

A role goes to the first of its usual columns. A later one stands in for blank cells only if no row gives the two
different values: they are then one column under two names, as in files that were joined.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from anabranch.data import choices
from anabranch.data.cells import MISSING, cell, fold, is_blank, mostly, parsed, scalar
from anabranch.data.chats import REASONING, Chat, is_reply, read_chat, roles_in
from anabranch.data.row import MAX_CELL_CHARACTERS, Row
from anabranch.errors import AnabranchError
from anabranch.grading.gold import is_solution, read_gold

_PROMPTS = ("prompt", "messages", "conversations", "conversation", "source_prompt")
_RESPONSES = ("response", "completion", "text", "output")
# These hold a reference solution in some data sets, and only the gold in others.
_REFERENCES = ("extra_info.answer", "solution", "answer")
USUAL = {
    "problem": ("problem", "question", "problem_text", "question_text", *_PROMPTS, "query", "instruction", "input"),
    "prompt": _PROMPTS,
    "answer": (
        *("gold", "gold_answer", "ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer"),
        *("correct_answer", "reference_answer", "answer_number", "answer", "answers", "metadata.expected_answer"),
        *("conversations.0.info.ground_truth", "target", "gt", "solution", "label"),
        *("answer_key", "answer_index", "answer_idx", "correct_option", "correct"),
    ),
    "response": ("response", "completion", "text", "extra_info.answer", "output", *_PROMPTS, "solution", "answer"),
    "id": ("id", "unique_id", "problem_id", "question_id", "uuid", "uid", "idx", "index", "extra_info.index"),
    "benchmark": ("data_source",),
    "context": ("body", "context", "passage", "paragraph", "article", "story"),
    "system": ("system", "system_prompt", "system_message"),
    "reasoning": REASONING,
    "options": ("choices", "options", "answer_choices", "answer_options", "endings"),
}
# A problem or a response that the user names is whole, and nothing is put before it.
_PART_OF = {"context": "problem", "reasoning": "response"}
_LONGEST_BARE_GOLD = 60


class Record(NamedTuple):
    """A row, with the column and the cell of each role that it has."""

    row: Row
    columns: dict[str, str]
    cells: dict[str, Any]
    options: list[choices.Option]

    @property
    def gold(self) -> str | None:
        """The gold as it is written, which may still be an option's text or index."""
        return read_gold(scalar(self.cells.get("answer")) or "") or None


def header_names(named: Iterable[str]) -> set[str]:
    """Return the names by which a header is recognised, since every use needs a problem or a response."""
    return {fold(name.partition(".")[0]) for name in (*USUAL["problem"], *_RESPONSES, *named)}


class Columns:
    """Settles the columns of one source, a batch of rows at a time. No later row changes how earlier ones were read.

    `named` holds the columns that the user chose. For `grading`, a problem is optional, and a reference solution is
    never the response.
    """

    def __init__(self, named: Mapping[str, str], *, grading: bool) -> None:
        self.names: dict[str, None] = {}
        """Every column that was seen. The dict serves as a set that keeps its order."""
        self._named = named
        self._grading = grading
        self._used: set[tuple[str, str]] = set()
        self._ruled_out: set[tuple[str, str]] = set()
        self._is_serialised: dict[str, bool] = {}
        self._option_columns = named["options"].split(",") if "," in named.get("options", "") else []

    def read(self, rows: Sequence[Row]) -> list[Record]:
        for row in rows:
            if any(isinstance(value, str) and len(value) > MAX_CELL_CHARACTERS for value in row.values.values()):
                raise AnabranchError(f"{row.where}: a cell may hold {MAX_CELL_CHARACTERS:,} characters at most.")
        known = len(self.names)
        self.names |= dict.fromkeys(str(name) for row in rows for name in row.values)
        if not (self._grading or self._candidates("problem")):
            wanted = f"'{self._named['problem']}'" if "problem" in self._named else "with the problem"
            raise AnabranchError(
                f"{rows[0].where}: no column {wanted}. Its columns: {', '.join(self.names)[:300] or 'none'}. "
                "Name one with --problem-column (problem_column in a recipe)."
            )
        records = [Record(row, {}, {}, []) for row in rows]
        cells_of = cache(partial(self._cells, rows))
        for role in USUAL:
            candidates = {column: cells_of(column) for column in self._candidates(role)}
            if role not in self._named:
                for column, cells in candidates.items():
                    candidates[column] = list(map(partial(_as_role, role, column), cells, records))
            self._settle(role, candidates, records)
        has_options = "options" in self._named or any(role == "options" for role, _ in self._used)
        if len(self.names) > known and not has_options:
            self._option_columns = choices.option_columns(self.names, rows, [record.gold for record in records])
        for record in records:
            if "options" in record.cells:
                record.options.extend(choices.options_in_cell(record.cells["options"]))
            elif self._option_columns and (options := choices.options_in_columns(record.row, self._option_columns)):
                record.options.extend(options)
                record.columns["options"] = ",".join(self._option_columns)
        return records

    def _candidates(self, role: str) -> list[str]:
        """Return the columns that may still have a role, as the source spells them, and the likeliest first."""
        if (named := self._named.get(role)) in self.names:
            return [named]
        names = [named] if named else list(USUAL[role])
        if role in _PART_OF and _PART_OF[role] in self._named:
            return []
        if role == "context":
            names = [name for name in names if name not in map(fold, self._named.values())]
        if role == "response" and not named:
            others = {fold(name) for name in self.names if name != self._named.get("problem")}
            if self._grading or not others.isdisjoint(_RESPONSES):
                names = [name for name in names if name not in (_REFERENCES if self._grading else _REFERENCES[1:])]
            names += [self._named["problem"]] if "problem" in self._named else []
        spellings = defaultdict(list)
        for column in self.names:
            spellings[fold(column)].append(column)
        reachable = [name for name in names if fold(name) in spellings or fold(name.partition(".")[0]) in spellings]
        columns = [column for name in reachable for column in spellings.get(fold(name), [name])]
        return [column for column in columns if (role, column) not in self._ruled_out]

    def _cells(self, rows: Sequence[Row], column: str) -> list[Any]:
        """Return a column's cells, with the chats among them read.

        Text stands for a chat only if most of the column does, and as a response only in a table, which has no lists.
        """
        cells = [row.values.get(column, MISSING) if column in self.names else cell(row.values, column) for row in rows]
        is_prompt = fold(column) in USUAL["problem"] or fold(column) == fold(self._named.get("problem"))
        if not (is_prompt or fold(column) in (*_RESPONSES, fold(self._named.get("response")))):
            return cells
        texts = [value for value in cells if isinstance(value, str) and value.strip()]
        if texts and column not in self._is_serialised:
            speaker = "user" if is_prompt else "assistant" if rows[0].delimiter else None
            self._is_serialised[column] = mostly(speaker in roles_in(parsed(text.strip())) for text in texts)
        for index, (value, row) in enumerate(zip(cells, rows, strict=True)):
            is_text = isinstance(value, str)
            if is_text and not (value.strip() and self._is_serialised[column]):
                continue
            if roles_in(turns := parsed(value.strip() if is_text else value)):
                cells[index] = read_chat(turns, row.where)
            elif is_text:
                raise AnabranchError(f"{row.where}: the column '{column}' holds chats, but {value!r:.40} is not one.")
        return cells

    def _settle(self, role: str, candidates: Mapping[str, list[Any]], records: Sequence[Record]) -> None:
        kept: dict[str, list[Any]] = {}
        # The replies in chats that go on to another question are the last resort for a response.
        for column in sorted(candidates, key=lambda name: role == "response" and mostly(map(_asks, candidates[name]))):
            ours = candidates[column]
            clashes = ((other, at) for other in kept for at in range(len(ours)) if _differ(ours[at], kept[other][at]))
            other, at = next(clashes, (None, 0))
            if other is None:
                kept[column] = ours
            elif (role, column) in self._used or fold(column) == fold(other):
                raise AnabranchError(
                    f"{records[at].row.where}: the columns '{other}' and '{column}' differ, and either could be the "
                    f"{role}. Rename one, or name the right one with its flag."
                )
            else:
                self._ruled_out.add((role, column))
        for column, cells in kept.items():
            for record, value in zip(records, cells, strict=True):
                if not is_blank(value) and (role not in record.cells or is_blank(record.cells[role])):
                    self._used.add((role, column))
                elif value is MISSING or role in record.cells:
                    continue
                record.columns[role], record.cells[role] = column, value


def _as_role(role: str, column: str, value: Any, record: Record) -> Any:
    """Return a cell of a usual column, or else a blank or MISSING where this data set means another thing by it."""
    name, is_problem = fold(column), column == record.columns.get("problem")
    if role == "response" and (is_problem or name not in (*_RESPONSES, *_REFERENCES)):
        has_reply = isinstance(value, Chat) and (value[-1]["role"] == "assistant" or any(map(is_reply, value)))
        return value if has_reply else MISSING
    if is_problem:
        return MISSING
    text = scalar(value) or ""
    match role, name:
        case "answer", "solution" if ("\n" in text or len(text) > _LONGEST_BARE_GOLD) and not is_solution(text):
            return None
        case "answer", "correct" if not (len(text) == 1 and text.isalpha()):
            return MISSING
        case "context", _ if text.isascii() and " " not in text:
            return MISSING
        case "reasoning", _ if text.isalpha() and text.islower():  # One word, such as "off", is a setting.
            return MISSING
        case "response", "text" if _is_rendered(record, text):
            return MISSING
        case "response", _ if name in _REFERENCES and not _is_worked(text, name, record.gold):
            return MISSING
    return value


def _is_worked(text: str, column: str, gold: str | None) -> bool:
    return text.strip("$# ") not in ("", gold, f"\\boxed{{{gold}}}") and (column != "answer" or is_solution(text))


def _is_rendered(record: Record, text: str) -> bool:
    """Whether the text is the whole exchange in some model's template."""
    asked = record.cells.get("prompt", record.cells.get("problem"))
    if isinstance(asked, Chat):
        return not _asks(asked) and all(turn["content"].strip() in text for turn in asked)
    parts = scalar(asked), scalar(cell(record.row.values, "output"))
    return all(part and part in text and part != text for part in parts)


def _asks(value: Any) -> bool:
    return isinstance(value, Chat) and value[-1]["role"] == "user"


def _differ(one: Any, other: Any) -> bool:
    return not (is_blank(one) or is_blank(other)) and (scalar(one) or str(one)) != (scalar(other) or str(other))
