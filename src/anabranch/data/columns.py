"""From a row to a Problem: which columns hold the problem, the gold, the response and the id."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anabranch.core.problem import Problem
from anabranch.data import choices
from anabranch.data.cells import MISSING, Cells, fold, is_blank, is_nested, parsed, scalar, texts_in
from anabranch.data.chats import REASONING, Messages, from_user, is_masked, read_chat, with_reasoning
from anabranch.data.row import Row
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError
from anabranch.grading.gold import is_solution, read_gold
from anabranch.storage.outputs import KIND

PROMPTS = ("prompt", "messages", "conversations", "conversation", "source_prompt")
RESPONSES = ("response", "completion", "text")
# Each role takes the first of these that has a value in a row.
USUAL = {
    "problem": ("problem", "question", "problem_text", "question_text", *PROMPTS, "query", "instruction", "input"),
    "answer": (
        *("gold", "gold_answer", "ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer"),
        *("correct_answer", "reference_answer", "answer_number", "answer", "answers", "metadata.expected_answer"),
        *("conversations.0.info.ground_truth", "target", "gt", "solution", "label"),
        *("answer_key", "answer_index", "answer_idx", "correct_option"),
    ),
    "response": (*RESPONSES, "extra_info.answer", "output", *PROMPTS, "solution", "answer"),
    "id": ("id", "unique_id", "problem_id", "question_id", "uuid", "uid", "idx", "index", "extra_info.index"),
    "benchmark": ("data_source",),
    "context": ("body", "context", "passage", "paragraph", "article", "story"),
    "system": ("system", "system_prompt", "system_message"),
    "reasoning": REASONING,
    "options": choices.COLUMNS,
}

# Text in these columns is known not to belong to the problem.
_ABOUT_THE_ANSWER = {*USUAL["answer"], *USUAL["response"], "extracted"} - {*PROMPTS}
_LONGEST_BARE_GOLD = 60
# Prose has five words or more. Chinese and Japanese have no spaces, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|\b[^\W\d_]+[,.?]?(?:\s|\Z)")
_FEWEST_WORDS = 5
# A table, a formula or code has few words, and counts by its length or by having several lines.
_LONG_TEXT = re.compile(r"(?=\S*\s).{80}|[^\n]*\n", re.DOTALL)

_TEXT_LEFT_OUT = "{data} has {rows} with text in a column that the model is not shown"
_MASKED_REPLY = "{data} has {rows} whose last reply is masked from the loss, and so is not used"
_TURNS_LEFT_OUT = "{data} has {rows} with turns between the question and the last reply, which are not used"
_NO_SUCH_OPTION = (
    "{data} has {rows} whose gold is not clearly one option's text or its index from 0. If the data counts options "
    "from 1, its other golds are misread too, so give letters"
)


def known_names(named: Sequence[str]) -> frozenset[str]:
    """Return the usual names of columns and those that the user named, by which a file's header is recognised."""
    return frozenset(fold(name.partition(".")[0]) for names in (*USUAL.values(), named) for name in names)


class Columns:
    """Turns rows into problems, and records which columns served each role."""

    def __init__(self, warnings: defaultdict[str, list[str]], **named: str | None) -> None:
        self.warnings = warnings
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
        if response and is_masked({"loss_mask": roles.cells.get("loss_mask")[1]}):
            self.warnings[_MASKED_REPLY].append(row.where)
            response = None
        problem_id = scalar(roles.first("id")) or str(number)
        benchmark = scalar(roles.first("benchmark"))
        for role, column in roles.taken.items():
            self.used[role][column] = None
        self.used["options"] |= dict.fromkeys(roles.option_columns)
        # A user's own grader or reward may need any other column as it was stored, and the gold's too.
        consumed = {roles.taken.get(role) for role in ("problem", "response", "id", "benchmark")}
        consumed.discard(roles.taken.get("answer"))
        extra = {key: value for key, value in row.values.items() if key not in consumed and key != KIND}
        if isinstance(extra.get("extra"), dict) and "prompt_ids" not in extra:  # Our own files keep them there.
            extra = extra["extra"] | extra
        for warning, place in roles.warnings(text, messages):
            self.warnings[warning].append(place)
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
        self.option_columns, self.options = choices.find_options(cells)
        self._warnings: dict[str, str] = {}

    def first(self, role: str, names: Sequence[str] = ()) -> Any:
        """Take the role's first column that has a value, or else its first blank one. `names` replaces the usual."""
        blank = None
        for column, value in self._candidates(role, names):
            if role in self.named or column not in self.taken.values():
                if not is_blank(value):
                    self.taken[role] = column
                    return value
                blank = blank or column
        if blank is None:
            return MISSING
        self.taken[role] = blank
        return None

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
        messages = self._as_prompt(value)
        if messages is None:
            column = self.taken["problem"]
            raise AnabranchError(f"{cells.where}: the column '{column}' holds neither text nor a list of messages.")
        asked = messages[-1]["content"]
        # Alpaca's layout keeps half of the problem in each of two columns.
        if self._guessed("problem") == "instruction" and (rest := scalar(cells.get("input")[1])):
            asked = f"{asked}\n\n{rest}"
        context = self._context()
        text = self._whole(unwrap(asked), context)
        messages = (*messages[:-1], *from_user(self._whole(asked, context)))
        if messages == from_user(text):
            messages = self._prompt_around(text) or messages
        if messages[0]["role"] != "system" and (system := scalar(self.first("system"))):
            messages = ({"role": "system", "content": system}, *messages)
        return text, None if messages == from_user(text) else messages

    def answer(self) -> str | None:
        value = self.first("answer")
        text = scalar(value)
        if text is None:
            return None
        # `solution` is the gold in some data sets and the working in others.
        is_prose = "\n" in text or len(text) > _LONGEST_BARE_GOLD
        if is_prose and self._guessed("answer") == "solution" and not is_solution(text):
            later = USUAL["answer"][USUAL["answer"].index("solution") + 1 :]
            value = self.first("answer", later)
            text = scalar(value) or ""
        gold: str | None = read_gold(text)
        if gold and self.options:
            options = self.options
            if fold(self.taken["answer"]).endswith(("_index", "_idx")):
                options = [option._replace(label=str(index)) for index, option in enumerate(options)]
            gold = choices.gold_letter(gold, not isinstance(value, str), options)
            if gold is None:
                self._warnings[_NO_SUCH_OPTION] = f"{self.cells.where} has {text:.40}"
        return gold or None

    def response(self, answer: str | None, names: Sequence[str] = ()) -> str | None:
        """A column that is sure to hold a response is used even if it is blank, so that no solution stands in."""
        is_blank_so_far = False
        for column, value in self._candidates("response", names):
            name = fold(column)
            certain = "response" in self.named or name in RESPONSES
            is_own_gold = column == self.taken.get("answer") and name not in PROMPTS and not certain
            chat = None if is_own_gold else read_chat(value, self.cells.where)
            if chat:
                value = chat.reply
                if chat.has_masked_reply:
                    self._warnings[_MASKED_REPLY] = self.cells.where
                if value and any(turn["role"] != "user" for turn in chat.messages[-2:-1]):
                    self._warnings[_TURNS_LEFT_OUT] = self.cells.where
            elif column == self.taken.get("problem") or (not certain and (is_blank_so_far or name in PROMPTS)):
                continue
            text = scalar(value)
            if text and (certain or chat or _is_worked(text, answer, name)):
                self.taken["response"] = column
                reasoning = None if "response" in self.named else "\n".join(texts_in(self.first("reasoning")))
                return with_reasoning(value if isinstance(value, str) else text, reasoning)
            if certain:
                self.taken.setdefault("response", column)
                is_blank_so_far = True
        return None

    def warnings(self, text: str, messages: Messages | None) -> Iterator[tuple[str, str]]:
        """Yield each warning about this row, with its place."""
        yield from self._warnings.items()
        shown = "\n".join([text, *(message["content"] for message in messages or ())])
        used = {*self.taken.values(), *self.option_columns}
        unused = {column: value for column, value in self.cells.values.items() if column not in used}
        left_out = [f"'{column}'" for column, value in unused.items() if _may_belong(fold(column), value, shown)]
        order = list(self.cells.values)
        # A response follows its question, so a `text` that comes first is more likely what the question is about.
        is_guessed = self.taken.get("response") == "text" and "response" not in self.named
        if is_guessed and self.taken["problem"] in order[order.index("text") :]:
            left_out.append("'text'")
        if left_out:
            yield _TEXT_LEFT_OUT, f"{self.cells.where}, in {' and '.join(left_out)}"

    def _context(self) -> str | None:
        """Find text that must come before the question. A problem column that the user names has none."""
        if "problem" in self.named:
            return None
        for column, value in self._candidates("context", ()):
            text = scalar(value) or ""
            is_one_word = text.isascii() and " " not in text
            if not is_one_word and fold(column) not in map(fold, self.named.values()):
                self.taken["context"] = column
                return text
        return None

    def _whole(self, question: str, context: str | None) -> str:
        """Put a question between its context and its options."""
        if not question.strip():
            return question
        if context and context not in question:
            # A body may stop in the middle of the sentence that the question ends.
            separator = " " if self._guessed("context") == "body" else "\n\n"
            question = f"{context}{separator}{question}"
        return choices.with_options(question, self.options)

    def _prompt_around(self, text: str) -> Messages | None:
        """Find a prompt in another column that holds the problem."""
        for name in PROMPTS:
            if name in self.cells.spellings and name != fold(self.taken["problem"]):
                messages = self._as_prompt(self.cells.get(name)[1])
                if messages and text in messages[-1]["content"]:
                    return messages
        return None

    def _as_prompt(self, value: Any) -> Messages | None:
        """Return the messages up to the user's last one, or None for a value that is not a prompt."""
        if chat := read_chat(value, self.cells.where):
            asked = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
            if not asked:
                raise AnabranchError(f"{self.cells.where}: none of the messages is from the user.")
            return chat.messages[: asked[-1] + 1]
        if is_nested(value):
            return None
        return from_user(value if isinstance(value, str) else scalar(value) or "")

    def _candidates(self, role: str, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        for name in [self.named[role]] if role in self.named else names or USUAL[role]:
            column, value = self.cells.get(name, self.named.values())
            if value is not MISSING:
                yield column, value

    def _guessed(self, role: str) -> str | None:
        return None if role in self.named else fold(self.taken[role])


def _may_belong(column: str, value: Any, shown: str) -> bool:
    """Whether a cell that no role took looks like a missing part of the problem."""
    if column in _ABOUT_THE_ANSWER or is_blank(value):
        return False
    if column in (*USUAL["context"], *USUAL["options"]) and is_nested(value):
        return True
    value = parsed(value)
    items = value if isinstance(value, list) else [value]
    is_table = any(isinstance(item, list) and texts_in(item) for item in items)
    texts = [item for item in items if isinstance(item, str) and item.strip() not in shown and shown not in item]
    return is_table or any(_is_text(text) or column in USUAL["options"] for text in texts)


def _is_text(text: str) -> bool:
    return len(_WORD.findall(text[:300])) >= _FEWEST_WORDS or _LONG_TEXT.match(text[:300]) is not None


def _is_worked(text: str, answer: str | None, column: str) -> bool:
    """Whether the text is a worked solution. Some data sets keep only the gold in the same column."""
    if text.strip("$# ") in (answer, f"\\boxed{{{answer}}}"):
        return False
    return column != "answer" or is_solution(text)
