"""A row as it was read, and what makes it the same problem as another."""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple, Self

from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.data.cells import cell, fold, parsed, scalar
from anabranch.data.columns import USUAL, Record
from anabranch.data.row import Row
from anabranch.storage.identity import digest

PROBLEM_KEY = "problem_key"
"""The column in which `offline verify` tells `offline filter`, which has no grader, what counts as one problem."""
_ABOUT_THE_RESPONSE = {
    *("sample", "prefill", "tag_names", "finish", "total_tokens", "loss_mask"),
    *("reward", "extracted", "verdict", "rules_verdict", "judge_verdict", PROBLEM_KEY),
}
# The last two are what pandas calls a frame's index in Parquet and in CSV.
_IDS = {*USUAL["id"], fold("__index_level_0__"), fold("Unnamed: 0")}


class Entry(NamedTuple):
    record: Record
    problem: Problem
    trace: Trace | None = None
    """This is set if the row is a stored trace."""

    @classmethod
    def of_own(cls, row: Row, named: Mapping[str, str]) -> Self:
        """Read a row that `is_own`. Only a column that the user names can replace a trace's own field."""
        record = Record(row, dict(named), {}, [])
        if isinstance(row.values.get("problem"), Problem):
            return cls(record, row.values["problem"])
        fields = {"problem": "problem", "answer": "answer", "response": "text", "id": "id"}
        chosen = {fields[role]: scalar(cell(row.values, named[role])) for role in fields.keys() & named.keys()}
        trace = Trace.from_row(row.values | chosen)
        messages, extra = tuple(row.values.get("messages") or ()) or None, row.values.get("extra") or {}
        problem = Problem(trace.id, trace.problem, trace.answer, trace.text, messages, trace.benchmark, extra)
        return cls(record, problem, trace)

    @property
    def row(self) -> Row:
        return self.record.row

    @property
    def problem_columns(self) -> dict[str, Any]:
        """The problem's other columns, without those that hold or describe this row's response."""
        has_response = self.trace is None and "response" in self.record.columns
        own = {fold(self.record.columns.get(role)) for role in ("response", "reasoning")} | _ABOUT_THE_RESPONSE
        return {key: value for key, value in self.problem.extra.items() if not (has_response and fold(key) in own)}

    def key(self, same_if: str | None, *, with_gold: bool = True) -> bytes:
        """Rows have the same key if the model sees the same, and under `columns` if a user's function does too."""
        texts, rest = self._seen(same_if, with_gold)
        return fingerprint(repr((texts, rest)))

    def is_held_out(self, share: float, same_if: str | None) -> bool:
        """Two spacings of one problem count as two problems, but must not end up on two sides."""
        texts, rest = self._seen(same_if, with_gold=True)
        bare = "".join("".join(texts).split()) + (digest(rest) if rest else "")
        return int.from_bytes(fingerprint(bare)[:8]) < share * 2**64

    def to_grade(self, gold: str | None) -> tuple[Trace, Problem]:
        problem = replace(self.problem, answer=gold, response=None, dialogue=None)
        if self.trace:
            return replace(self.trace, answer=gold, reward=None), problem
        prefill, names = (parsed(cell(self.row.values, name)) for name in ("prefill", "tag_names"))
        return replace(
            Trace.of_text(self.problem.response or "", problem),
            prefill=prefill if isinstance(prefill, str) else "",
            tag_names=names if isinstance(names, dict) else {},
            finish="length" if self.row.values.get("finish") == "length" else "stop",
        ), problem

    def _seen(self, same_if: str | None, with_gold: bool) -> tuple[list[str], list[Any]]:
        """Return the text of each message, and all else that counts. An instruction around the problem does not."""
        problem, columns = self.problem, self.record.columns
        if same_if == "text":
            return [problem.text], []
        earlier = (problem.messages or ())[:-1]
        seen = {"turns": [{**turn, "content": None} for turn in earlier], "tools": problem.extra.get("tools")}
        if same_if == "columns":
            roles = ("id", "response") if with_gold else ("id", "response", "answer")
            ignored = {fold(columns[role]) for role in roles if role in columns}
            extra = self.problem_columns | ({"extra": None} if isinstance(problem.extra.get("extra"), dict) else {})
            gold = problem.answer if with_gold else None
            seen |= {"benchmark": problem.benchmark, "gold": gold, "columns": _without(extra, ignored)}
        rest = [(name, _ordered(value)) for name, value in seen.items() if value]
        return [*(turn["content"] for turn in earlier), problem.text], rest


def is_own(row: Row) -> bool:
    """Whether the row is a stored trace or a `Problem`, and so has no columns to look for."""
    is_trace = isinstance(row.values.get("prompt_ids"), list) and {"version", "ids", "sampling"} <= row.values.keys()
    return is_trace or isinstance(row.values.get("problem"), Problem)


def fingerprint(text: str) -> bytes:
    """Return a short digest of a text. Changing it would move problems across every holdout."""
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def _without(values: Mapping[str, Any], ignored: Set[str], parent: str = "") -> dict[str, Any]:
    """Drop the `ignored` paths, and the ids of the row and of an object in it. A deeper id is a part of the data."""
    kept = {}
    for key, value in values.items():
        path, inner = parent + fold(key), parsed(value)
        if path not in ignored and not (fold(key) in _IDS and path.count(".") < 2):
            kept[key] = _without(inner, ignored, f"{path}.") or None if isinstance(inner, Mapping) else value
    return {key: value for key, value in kept.items() if value is not None}


def _ordered(value: Any) -> Any:
    """Neither the order of keys nor the nulls that a format fills in may tell two rows apart."""
    value = value if isinstance(value, str) else parsed(value)
    if isinstance(value, Mapping):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    return list(map(_ordered, value)) if isinstance(value, list | tuple) else value
