"""From a row to a Problem: which column holds the problem, the gold, the response and the id."""

from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.core.problem import Problem
from anabranch.data.cells import MISSING, Cells, Messages, chat, fold, is_nested, scalar
from anabranch.data.row import Row
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError
from anabranch.grading.gold import is_solution, read_gold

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

_LONGEST_BARE_GOLD = 60


class Columns:
    """Turns rows into problems, and records which columns served each role."""

    def __init__(self, **named: str | None) -> None:
        self.named = {role: column for role, column in named.items() if column}
        self.used: dict[str, dict[str, None]] = {role: {} for role in USUAL}
        self.found: dict[str, None] = {}
        """Every column that was seen. These dicts serve as sets that keep their order."""

    def problem(self, row: Row, number: int) -> Problem:
        """A row that has no id gets `number` as its id."""
        if isinstance(row.values.get("problem"), Problem):
            return row.values["problem"]
        self.found |= dict.fromkeys(map(str, row.values))
        roles = RowRoles(Cells(row), self.named)
        text, messages = roles.prompt()
        answer = roles.answer()
        response = roles.response(answer)
        problem_id = scalar(roles.first("id")) or str(number)
        benchmark = scalar(roles.first("benchmark"))
        for role, column in roles.taken.items():
            self.used[role][column] = None
        taken = [column for role, column in roles.taken.items() if role != "answer" or answer is not None]
        extra = {key: value for key, value in row.values.items() if key not in taken}
        return Problem(problem_id, text, answer, response, messages, benchmark, extra)

    def check_named(self, label: str) -> None:
        """Refuse a named column that no row had. Any one row may lack it."""
        for role, column in self.named.items():
            if self.found and not self.used[role]:
                raise AnabranchError(f"{label} has no column '{column}'. Its columns: {', '.join(self.found)}.")


class RowRoles:
    """Chooses a column of one row for each role. `named` holds the columns that the user chose."""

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
        """Return the problem alone, and the row's own prompt if that holds anything more."""
        cells = self.cells
        value = self.first("problem")
        if value is MISSING:
            wanted = f"'{self.named['problem']}'" if "problem" in self.named else "with the problem"
            raise AnabranchError(
                f"{cells.where}: no column {wanted}. Its columns: {cells.names}. "
                "Name one with --problem-column (problem_column in a recipe)."
            )
        column = self.taken["problem"]
        messages = _as_prompt(value, cells.where)
        if messages is None:
            raise AnabranchError(f"{cells.where}: the column '{column}' holds neither text nor a list of messages.")
        # Alpaca's layout keeps half of the problem in each of two columns.
        if self._guessed("problem") == "instruction" and (rest := scalar(cells.get("input")[1])):
            messages = _from_user(f"{messages[-1]['content']}\n\n{rest}")
        text = unwrap(messages[-1]["content"])
        if messages == _from_user(text):
            messages = self._prompt_around(text) or messages
        return text, None if messages == _from_user(text) else messages

    def answer(self) -> str | None:
        text = scalar(self.first("answer"))
        if text is None:
            return None
        # `solution` is the gold in some data sets and the working in others.
        is_prose = "\n" in text or len(text) > _LONGEST_BARE_GOLD
        if is_prose and self._guessed("answer") == "solution" and not is_solution(text):
            return None
        return read_gold(text) or None

    def response(self, answer: str | None) -> str | None:
        for column, value in self._candidates("response"):
            certain = "response" in self.named or fold(column) in _RESPONSES
            turns = chat(value, self.cells.where)
            if turns:
                value = turns[-1]["content"] if turns[-1]["role"] == "assistant" else None
            elif column == self.taken["problem"] or (not certain and fold(column) in _PROMPTS):
                continue
            text = scalar(value)
            if certain or (text and (turns or _is_worked(text, answer, fold(column)))):
                self.taken["response"] = column
                return value if text and isinstance(value, str) else text
        return None

    def _prompt_around(self, text: str) -> Messages | None:
        """Find a prompt in another column that holds the problem."""
        for name in _PROMPTS:
            if name in self.cells.spellings and name != fold(self.taken["problem"]):
                messages = _as_prompt(self.cells.get(name)[1], self.cells.where)
                if messages and text in messages[-1]["content"]:
                    return messages
        return None

    def _candidates(self, role: str) -> Iterator[tuple[str, Any]]:
        for name in [self.named[role]] if role in self.named else USUAL[role]:
            column, value = self.cells.get(name, self.named.values())
            if value is not MISSING:
                yield column, value

    def _guessed(self, role: str) -> str | None:
        return None if role in self.named else fold(self.taken[role])


def _as_prompt(value: Any, where: str) -> Messages | None:
    """Return the messages up to the user's last one, or None for a value that is not a prompt."""
    if turns := chat(value, where):
        asked = [index for index, message in enumerate(turns) if message["role"] == "user"]
        if not asked:
            raise AnabranchError(f"{where}: none of the messages is from the user.")
        return turns[: asked[-1] + 1]
    if is_nested(value):
        return None
    return _from_user(value if isinstance(value, str) else scalar(value) or "")


def _from_user(text: str) -> Messages:
    return ({"role": "user", "content": text},)


def _is_worked(text: str, answer: str | None, column: str) -> bool:
    """Whether the text is a worked solution. Some data sets keep only the gold in the same column."""
    if text.strip("$# ") in (answer, f"\\boxed{{{answer}}}"):
        return False
    return column != "answer" or is_solution(text)
