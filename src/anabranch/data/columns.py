"""From a row to a Problem: which column holds what, and how its value is read."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from anabranch.data.row import Row
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError
from anabranch.problem import Problem

# For each role, the first of these that a row has.
_PROMPTS = ("prompt", "messages", "conversations", "conversation", "source_prompt")
USUAL = {
    "problem": ("problem", "question", *_PROMPTS, "query", "instruction", "input", "problem_text", "question_text"),
    "answer": (
        *("gold", "gold_answer", "ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer"),
        *("correct_answer", "reference_answer", "answer", "answers", "metadata.expected_answer"),
        *("conversations.0.info.ground_truth", "target", "gt", "solution", "label"),
    ),
    "response": ("response", "completion", "text", "extra_info.answer", "output", *_PROMPTS, "solution", "answer"),
    "id": ("id", "unique_id", "problem_id", "question_id", "uuid", "uid", "idx", "index", "extra_info.index"),
    "benchmark": ("data_source",),
}
USUAL_NAMES = frozenset(name.partition(".")[0] for names in USUAL.values() for name in names)

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant"}
_HASHES = re.compile(r"(?:^|\s)####(?!#)[ \t]*([^\n]*)\s*\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LONGEST_BARE_SOLUTION = 60
_MISSING: Any = object()

Messages = tuple[dict[str, str], ...]


@lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """`Final Answer`, `final-answer` and `finalAnswer` are all `final_answer`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip()).lower()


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
        cells = _Cells(row, self.named)
        text, messages = _prompt(cells)
        answer = _answer(cells)
        response = _response(cells, answer)
        own_id, benchmark = _scalar(cells.first("id")), _scalar(cells.first("benchmark"))
        for role, column in cells.taken.items():
            self.used[role][column] += 1
        taken = cells.taken.values()
        extra = {key: value for key, value in row.values.items() if key not in taken}
        return Problem(own_id or str(number), text, answer, response, messages, benchmark, extra)

    def check_named(self, label: str) -> None:
        """Refuse a named column that no row had. Any one row may lack it."""
        for role, column in self.named.items():
            if self.found and not self.used[role]:
                raise AnabranchError(f"{label} has no column '{column}'. Its columns: {', '.join(self.found)}.")


class _Cells:
    """One row's values, by names in any case and with dots."""

    def __init__(self, row: Row, named: Mapping[str, str]) -> None:
        self.values, self.where = row
        self.named = named
        self.keys = {fold(key): key for key in self.values}
        self.taken: dict[str, str] = {}

    def candidates(self, role: str) -> list[str]:
        if role in self.named:
            return [self.named[role]]
        return [name for name in USUAL[role] if name.partition(".")[0] in self.keys or name in self.keys]

    def first(self, role: str) -> Any:
        for name in self.candidates(role):
            column, value = self.get(name)
            if value is not _MISSING and (role in self.named or column not in self.taken.values()):
                self.taken[role] = column
                return value
        return None

    def get(self, name: str) -> tuple[str, Any]:
        """The column as the row spells it, and its value."""
        if name in self.values:
            return name, self.values[name]
        if (key := self.keys.get(fold(name))) is not None:
            return key, self.values[key]
        value: Any = self.values
        for part in name.split("."):
            value = _inside(value, part)
        return name, value


def _inside(value: Any, part: str) -> Any:
    value = _parsed(value)
    if isinstance(value, Mapping):
        if part in value:
            return value[part]
        return next((inner for key, inner in value.items() if fold(key) == fold(part)), _MISSING)
    if isinstance(value, list | tuple) and re.fullmatch(r"-?\d{1,9}", part) and -len(value) <= int(part) < len(value):
        return value[int(part)]
    return _MISSING


def _parsed(value: Any) -> Any:
    """The list or object that a JSON string or an array stands for."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value.tolist() if hasattr(value, "tolist") else value


def _scalar(value: Any) -> str | None:
    """A single value as a person would write it: 27.0 is 27, and 1e-07 is 0.0000001."""
    if isinstance(value, str):
        return value.strip(" \t\r\n\xa0") or None
    value = _parsed(value)
    if isinstance(value, list | tuple) and len(value) == 1:
        return _scalar(value[0])
    if value is None or value is _MISSING or isinstance(value, list | tuple | Mapping | bytes):
        return None
    if isinstance(value, float):
        return None if math.isnan(value) else format(Decimal(repr(value)), "f").removesuffix(".0")
    return str(value)


def _chat(value: Any, where: str) -> Messages | None:
    """The messages that a value holds, in OpenAI's or ShareGPT's layout, or None if it is no chat."""
    turns = _parsed(value)
    if not (isinstance(turns, list | tuple) and turns and all(isinstance(turn, Mapping) for turn in turns)):
        return None
    messages = []
    for turn in turns:
        fields = {fold(key): inner for key, inner in turn.items()}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value")) or ""
        if not isinstance(role, str):
            return None
        if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        if not isinstance(content, str):
            raise AnabranchError(f"{where}: a message holds something other than text.")
        messages.append({"role": _SPEAKERS.get(role.lower(), role.lower()), "content": content})
    return tuple(messages)


def _up_to_question(chat: Messages, where: str) -> Messages:
    asked = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if not asked:
        raise AnabranchError(f"{where}: none of the messages is from the user.")
    return chat[: asked[-1] + 1]


def _prompt(cells: _Cells) -> tuple[str, Messages | None]:
    value = cells.first("problem")
    if "problem" not in cells.taken:
        wanted = f"no column '{cells.named['problem']}'" if "problem" in cells.named else "no column with the problem"
        raise AnabranchError(
            f"{cells.where}: {wanted}. Its columns: {', '.join(map(str, cells.values)) or 'none'}. "
            "Name one with --problem-column (problem_column in a recipe)."
        )
    column = cells.taken["problem"]
    messages = _messages(value, cells.where)
    if messages is None:
        raise AnabranchError(f"{cells.where}: the column '{column}' holds neither text nor a list of messages.")
    if "problem" not in cells.named and fold(column) == "instruction" and (given := _scalar(cells.get("input")[1])):
        # Alpaca's layout keeps half of the problem in each column.
        messages = ({"role": "user", "content": f"{messages[-1]['content']}\n\n{given}"},)
    text = unwrap(messages[-1]["content"])
    if fold(column) not in _PROMPTS and len(messages) == 1:
        beside = (_messages(cells.get(name)[1], cells.where) for name in _PROMPTS if name in cells.keys)
        messages = next((own for own in beside if own and text in own[-1]["content"]), messages)
    return text, None if len(messages) == 1 and messages[0]["content"] == text else messages


def _messages(value: Any, where: str) -> Messages | None:
    if chat := _chat(value, where):
        return _up_to_question(chat, where)
    if isinstance(value, list | tuple | Mapping | bytes):
        return None
    return ({"role": "user", "content": value if isinstance(value, str) else _scalar(value) or ""},)


def _answer(cells: _Cells) -> str | None:
    text = _scalar(cells.first("answer"))
    if text is None:
        if isinstance(cells.values.get(cells.taken.get("answer", "")), list | Mapping):
            # Not a gold, but a user's reward may want it.
            cells.taken["answer"] += ".*"
        return None
    if (marked := _marked_answer(text)) is not None:
        return marked or None
    prose = "\n" in text or len(text) > _LONGEST_BARE_SOLUTION
    return None if prose and "answer" not in cells.named and fold(cells.taken["answer"]) == "solution" else text


def _marked_answer(text: str) -> str | None:
    """What a worked solution gives after GSM8K's `####`, or in its last box."""
    if "####" in text and (hashes := _HASHES.search(text)):
        return hashes[1].strip()
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    depth, start = 1, boxes[-1].end()
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def _response(cells: _Cells, answer: str | None) -> str | None:
    for name in cells.candidates("response"):
        column, value = cells.get(name)
        if value is _MISSING:
            continue
        chat = _chat(value, cells.where)
        if chat:
            value = chat[-1]["content"] if chat[-1]["role"] == "assistant" else None
        text = _scalar(value)
        if "response" in cells.named or name in ("response", "completion", "text"):
            found = True
        elif name in _PROMPTS:
            found = bool(chat and text)
        else:
            # These columns hold a bare gold in some data sets and the working in others.
            found = text is not None and text != answer and text.strip("$# ") not in (answer, f"\\boxed{{{answer}}}")
            found = found and (name != "answer" or _marked_answer(text or "") is not None)
        if found:
            cells.taken["response"] = column
            return value if text and isinstance(value, str) else text
    return None
