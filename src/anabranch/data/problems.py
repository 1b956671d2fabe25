"""From a row whose columns are settled to a Problem, and from a Problem back to a plain row."""

from collections.abc import Sequence
from typing import Any

from anabranch.core.problem import Message, Problem
from anabranch.data import choices
from anabranch.data.cells import cell, fold, is_blank, is_nested, parsed, scalar, without_nulls
from anabranch.data.chats import Chat, is_reply, is_switched_off, masked, texts_in, with_reasoning
from anabranch.data.columns import Record
from anabranch.data.wrappers import unwrap
from anabranch.errors import AnabranchError
from anabranch.storage.outputs import KIND


def problem_of(record: Record, number: int, *, is_named: bool) -> Problem:
    """A row that has no id gets `number` as its id. `is_named` says that the user chose the problem's column."""
    text, prompt, later = _asked(record, is_named)
    chat = _demonstration(record, prompt, later)
    messages = [{key: value for key, value in turn.items() if key != "masked"} for turn in prompt]
    replies = [turn for turn in chat if turn["role"] not in ("system", "user")]
    is_plain = len(replies) == 1 and replies[0] is chat[-1] and replies[0].keys() == {"role", "content"}
    is_chat = isinstance(record.cells.get("response"), Chat) or len(chat) > len(prompt) + 1
    last = chat[-1] if chat and is_reply(chat[-1]) else None
    return Problem(
        id=scalar(record.cells.get("id")) or str(number),
        text=text,
        answer=_gold(record),
        response=with_reasoning(last["content"], last.get("reasoning_content")) if last else None,
        messages=None if messages in ([], _from_user(text)) else tuple(messages),
        benchmark=scalar(record.cells.get("benchmark")),
        extra=_extra(record),
        dialogue=tuple(chat) if is_chat and not is_plain else None,
    )


def row_of(problem: Problem) -> dict[str, Any]:
    """Return a row that reads back as the problem. Other columns go under `extra`, where none can take a role."""
    messages = list(problem.dialogue or masked(problem.messages or ()))
    if (prompt := split(Chat(messages))[0]) and not any(problem.text in turn["content"] for turn in prompt):
        messages[len(prompt) - 1] = {**prompt[-1], "content": problem.text}
    optional = {
        "response": None if problem.dialogue else problem.response,
        "data_source": problem.benchmark,
        "messages": messages or None,
        "tools": problem.extra.get("tools"),
    }
    row: dict[str, Any] = {"id": problem.id, "problem": problem.text, "answer": problem.answer}
    row |= {key: value for key, value in optional.items() if value is not None}
    extra = {key: value for key, value in problem.extra.items() if key not in row or _is_lost(value, row[key])}
    if isinstance(extra.get("extra"), dict):
        del extra["extra"]
    return row | ({"extra": extra} if extra else {})


def split(value: Any) -> tuple[list[Message], list[Message]]:
    """Divide a cell into its messages up to the user's last one, and the rest. What is no prompt has none."""
    if not isinstance(value, Chat):
        return [] if is_nested(value) else _from_user(value if isinstance(value, str) else scalar(value) or ""), []
    end = max((index for index, turn in enumerate(value, 1) if turn["role"] == "user"), default=0)
    return list(value[:end]), list(value[end:])


def _asked(record: Record, is_named: bool) -> tuple[str, list[Message], list[Message]]:
    """Return the problem alone, the prompt that holds it, and whatever turns follow that in the same cell."""
    cells = record.cells
    prompt, later = split(cells.get("problem"))
    if not prompt:
        return "", [], []
    asked = prompt[-1]["content"]
    # Alpaca's layout keeps half of the problem in each of two columns.
    is_alpacas = not is_named and fold(record.columns.get("problem")) == "instruction"
    if is_alpacas and (rest := scalar(cell(record.row.values, "input"))):
        asked = f"{asked}\n\n{rest}"
    text = _whole(unwrap(asked), record)
    prompt[-1] = {**prompt[-1], "content": _whole(asked, record)}
    # Another column may hold the same problem inside an instruction, or as a turn of a longer chat.
    has_own_chat = isinstance(cells.get("response"), Chat) and cells["response"] is not cells.get("problem")
    fuller, rest_of_it = split(cells["response"] if has_own_chat else cells.get("prompt"))
    questions = [turn["content"] for turn in fuller if turn["role"] == "user"]
    if text and any(text in each for each in questions) and (len(fuller) > len(prompt) or prompt == _from_user(text)):
        if text == questions[-1] or not any(text in each for each in questions[:-1]):
            prompt, later = fuller, rest_of_it
        elif not isinstance(cells.get("response"), str):  # A response of its own answers the earlier question.
            text, prompt, later = unwrap(questions[-1]), fuller, rest_of_it
    elif has_own_chat and len(fuller) > len(prompt) and not is_named:  # Replies go with the turns that they answer.
        text, prompt, later = unwrap(questions[-1]), fuller, rest_of_it
    if prompt[0]["role"] != "system" and (system := scalar(cells.get("system"))):
        prompt.insert(0, {"role": "system", "content": system})
    return text, prompt, later


def _whole(question: str, record: Record) -> str:
    """Put a question between its context and its options."""
    if not question.strip():
        return question
    if (context := scalar(record.cells.get("context"))) and context not in question:
        # A body may stop in the middle of the sentence that the question ends.
        question = context + (" " if fold(record.columns["context"]) == "body" else "\n\n") + question
    return choices.with_options(question, record.options)


def _demonstration(record: Record, prompt: Sequence[Message], later: Sequence[Message]) -> list[Message]:
    """Return the whole chat that is to be imitated, which is empty if the row has no response."""
    response = record.cells.get("response")
    is_problems_own = response is record.cells.get("problem")
    if later and any(is_reply(turn) and turn["content"] == response for turn in prompt):
        chat = [*prompt, *later]  # The response's column only repeats an earlier reply.
    elif isinstance(response, Chat) and (is_problems_own or response[0]["role"] in ("system", "user")):
        chat = [*prompt, *split(response)[1]]
    elif isinstance(response, Chat | str) or scalar(response):
        reply = {"role": "assistant", "content": response if isinstance(response, str) else scalar(response)}
        # A reply that ends the prompt's cell is another answer to the question, but calls and results lead up to ours.
        context = [*prompt, *(later if later and later[-1]["role"] == "tool" else ())]
        replies: Sequence[Message] = response if isinstance(response, Chat) else [reply]
        chat = [*masked(context), *replies]
    else:
        return []
    if chat and chat[-1]["role"] == "assistant" and (thoughts := texts_in(record.cells.get("reasoning"))):
        chat[-1] = {"reasoning_content": "\n".join(thoughts), **chat[-1]}
    return masked(chat) if is_switched_off(record.row.values.get("loss_mask")) else chat


def _gold(record: Record) -> str | None:
    gold, options = record.gold, record.options
    if not (gold and options):
        return gold
    if fold(record.columns["answer"]).endswith(("_index", "_idx")):
        options = [option._replace(label=str(index)) for index, option in enumerate(options)]
    if gold == str(len(options)) and not any(gold in (option.label, option.text) for option in options):
        raise AnabranchError(
            f"{record.row.where}: the gold is {gold}, so this data seems to count its options from 1, and an index "
            "counts from 0. Give letters as golds."
        )
    return choices.gold_letter(gold, not isinstance(record.cells["answer"], str), options)


def _extra(record: Record) -> dict[str, Any]:
    """A user's own grader or reward may need any other column as it was stored, and the gold's too."""
    consumed = {record.columns.get(role) for role in ("problem", "response", "id", "benchmark")}
    consumed.discard(record.columns.get("answer"))
    extra = {key: value for key, value in record.row.values.items() if key not in consumed and key != KIND}
    if isinstance(inner := extra.get("extra"), dict):  # Our own files keep them there.
        extra = inner | {key: value for key, value in extra.items() if not _is_lost(inner.get(key), value)}
    if "tools" in extra and isinstance(tools := parsed(extra["tools"]), list | tuple):
        tools = tools if isinstance(extra["tools"], str) else without_nulls(tools)
        extra["tools"] = list(map(parsed, tools))
    return extra


def _is_lost(stored: Any, written: Any) -> bool:
    return written is None and not is_blank(stored)


def _from_user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
