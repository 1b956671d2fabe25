"""From a row to a Problem: which column holds the problem, the gold, the response and the id."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.core.problem import Problem
from anabranch.data.cells import MISSING, Cells, Messages, chat, fold, is_nested, scalar
from anabranch.data.row import Row
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError
from anabranch.grading import extract

_PROMPTS = ("prompt", "messages", "conversations", "conversation", "source_prompt")
_RESPONSES = ("response", "completion", "text")
# Each role takes the first of these that a row has.
USUAL = {
    "problem": ("problem", "question", "problem_text", "question_text", *_PROMPTS, "query", "instruction", "input"),
    "answer": (
        *("gold", "gold_answer", "ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer"),
        *("correct_answer", "reference_answer", "answer", "answers", "metadata.expected_answer"),
        *("conversations.0.info.ground_truth", "target", "gt", "solution", "label"),
    ),
    "response": (*_RESPONSES, "extra_info.answer", "output", *_PROMPTS, "solution", "answer"),
    "id": ("id", "unique_id", "problem_id", "question_id", "uuid", "uid", "idx", "index", "extra_info.index"),
    "benchmark": ("data_source",),
}
USUAL_NAMES = frozenset(name.partition(".")[0] for names in USUAL.values() for name in names)

_ROOTS = {role: [(name.partition(".")[0], name) for name in names] for role, names in USUAL.items()}
_MARKED = re.compile(r"####|\\boxed|\\fbox|</answer>|[Ff]inal [Aa]nswer\W{0,2}:")
_LONGEST_BARE_GOLD = 60


class Columns:
    """Reads rows, and counts the columns that it took each role from."""

    def __init__(self, named: Mapping[str, str | None]) -> None:
        self.named = {role: column for role, column in named.items() if column}
        self.used: dict[str, Counter[str]] = {role: Counter() for role in USUAL}
        self.found: dict[str, None] = {}
        """Every column seen, in order."""

    def problem(self, row: Row, number: int) -> Problem:
        """`number` is the id of a row that has none. The text is empty where the row's cell is."""
        if isinstance(given := row.values.get("problem"), Problem):
            return given
        self.found |= dict.fromkeys(map(str, row.values))
        roles = _Roles(Cells(row), self.named)
        text, messages = roles.prompt()
        answer = roles.answer()
        response = roles.response(answer)
        own_id, benchmark = scalar(roles.first("id")), scalar(roles.first("benchmark"))
        for role, column in roles.taken.items():
            self.used[role][column] += 1
        taken = [column for role, column in roles.taken.items() if role != "answer" or answer is not None]
        extra = {key: value for key, value in row.values.items() if key not in taken}
        return Problem(own_id or str(number), text, answer, response, messages, benchmark, extra)

    def check_named(self, label: str) -> None:
        """Refuse a named column that no row had. Any one row may lack it."""
        for role, column in self.named.items():
            if self.found and not self.used[role]:
                raise AnabranchError(f"{label} has no column '{column}'. Its columns: {', '.join(self.found)}.")


class _Roles:
    """Gives out one row's columns."""

    def __init__(self, cells: Cells, named: Mapping[str, str]) -> None:
        self.cells = cells
        self.named = named
        self.taken: dict[str, str] = {}

    def first(self, role: str) -> Any:
        for column, value in self._candidates(role):
            if role in self.named or column not in self.taken.values():
                self.taken[role] = column
                return value
        return MISSING

    def prompt(self) -> tuple[str, Messages | None]:
        """The problem alone, and the row's own prompt where that is something more."""
        cells, value = self.cells, self.first("problem")
        if value is MISSING:
            wanted = f"'{self.named['problem']}'" if "problem" in self.named else "with the problem"
            raise AnabranchError(
                f"{cells.where}: no column {wanted}. Its columns: {', '.join(map(str, cells.values)) or 'none'}. "
                "Name one with --problem-column (problem_column in a recipe)."
            )
        column = self.taken["problem"]
        messages = _as_prompt(value, cells.where)
        if messages is None:
            raise AnabranchError(f"{cells.where}: the column '{column}' holds neither text nor a list of messages.")
        if self._guessed("problem") == "instruction" and (rest := scalar(cells.get("input")[1])):
            # Alpaca's layout keeps half of the problem in each column.
            messages = ({"role": "user", "content": f"{messages[-1]['content']}\n\n{rest}"},)
        text = unwrap(messages[-1]["content"])
        if len(messages) == 1 and messages[0]["content"] == text:
            others = (name for name in _PROMPTS if name in cells.keys and name != fold(column))
            beside = (_as_prompt(cells.get(name)[1], cells.where) for name in others)
            messages = next((own for own in beside if own and text in own[-1]["content"]), messages)
        return text, None if len(messages) == 1 and messages[0]["content"] == text else messages

    def answer(self) -> str | None:
        text = scalar(self.first("answer"))
        if text is None:
            return None
        if _MARKED.search(text):
            return extract(text)
        # `solution` is the gold in some data sets and the working in others.
        prose = "\n" in text or len(text) > _LONGEST_BARE_GOLD
        return None if prose and self._guessed("answer") == "solution" else text

    def response(self, answer: str | None) -> str | None:
        for column, value in self._candidates("response"):
            certain = "response" in self.named or fold(column) in _RESPONSES
            if turns := chat(value, self.cells.where):
                value = turns[-1]["content"] if turns[-1]["role"] == "assistant" else None
            elif column == self.taken["problem"] or (not certain and fold(column) in _PROMPTS):
                continue
            text = scalar(value)
            if certain or (text and (turns or _is_worked(text, answer, fold(column)))):
                self.taken["response"] = column
                return value if text and isinstance(value, str) else text
        return None

    def _candidates(self, role: str) -> Iterator[tuple[str, Any]]:
        keys = self.cells.keys
        usual = [name for root, name in _ROOTS[role] if root in keys or name in keys]
        for name in [self.named[role]] if role in self.named else usual:
            column, value = self.cells.get(name, self.named.values())
            if value is not MISSING:
                yield column, value

    def _guessed(self, role: str) -> str | None:
        return None if role in self.named else fold(self.taken[role])


def _as_prompt(value: Any, where: str) -> Messages | None:
    """The messages up to the user's last, or None for a value that is no prompt."""
    if turns := chat(value, where):
        asked = [index for index, message in enumerate(turns) if message["role"] == "user"]
        if not asked:
            raise AnabranchError(f"{where}: none of the messages is from the user.")
        return turns[: asked[-1] + 1]
    if is_nested(value):
        return None
    return ({"role": "user", "content": value if isinstance(value, str) else scalar(value) or ""},)


def _is_worked(text: str, answer: str | None, column: str) -> bool:
    """Whether a column that may hold a bare gold holds more."""
    if text.strip("$# ") in (answer, f"\\boxed{{{answer}}}"):
        return False
    return column != "answer" or bool(_MARKED.search(text))
