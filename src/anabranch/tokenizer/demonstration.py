"""Demonstrations as traces, as if the model had sampled each of their replies with certainty."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from anabranch.core import markup
from anabranch.core.grammar import CALL, CALL_END, CALL_TAGS, RESULT_END, FormatError
from anabranch.core.parser import parse_ids
from anabranch.core.problem import Message, Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.structure import Structure, TokenRecord, TokenRole
from anabranch.core.trace import Trace
from anabranch.data.chats import with_reasoning
from anabranch.tokenizer import prompts, thinking
from anabranch.tokenizer.call_syntax import TagSyntax, read_python
from anabranch.tokenizer.tokenizer import Tokenizer

_BETWEEN_REPLIES = TokenRecord(TokenRole("result", 0, 0), "outside")
_NO_TAG = r"(?:(?!</?(?:Call|Result)>).)*+"
_ROUND = re.compile(rf"<Call>({_NO_TAG})</Call>((?:\s*<Result>{_NO_TAG}</Result>)*)", re.DOTALL)


def trace_of(
    problem: Problem,
    tokenizer: Tokenizer,
    prompt: Prompt,
    sampling: Sampling,
    *,
    finished: bool = True,
    is_wrong: bool = False,
) -> Trace:
    """The problem's response alone. Raises `FormatError` if it is unusable.

    A response that has not `finished` ran out of tokens, and so never wrote the end token. One that `is_wrong` is
    not imitated, so it keeps any fault in its thinking.
    """
    prompt_ids = tokenizer.encode_prompt(problem, prompt)
    reply = _as_written({"content": problem.response or ""}, prompt_ids, tokenizer, prompt.tag_names)
    return _reply(problem, prompt_ids, reply, tokenizer, prompt, sampling, finished, is_wrong)


def traces_of(problem: Problem, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling) -> list[Trace]:
    """Every reply that is not masked, each after the prompt that it would really have.

    Replies share a trace for as long as each prompt continues the last. It does not where the chat template rewrites
    an earlier reply, nor after a block, which a later prompt holds as flat text.
    """
    if problem.dialogue is None:
        return [trace_of(problem, tokenizer, prompt, sampling)]
    turns = tokenizer.with_calls_in_tags(prompts.asking(problem.dialogue, problem, prompt))
    traces: list[Trace] = []
    for index, turn in enumerate(turns):
        is_reply = turn["role"] == "assistant" and any(earlier["role"] == "user" for earlier in turns[:index])
        if is_reply and not turn.get("masked"):
            prompt_ids = tokenizer.encode_turns(turns[:index], prompt, problem.tools)
            turns[index] = _as_written(turn, prompt_ids, tokenizer, prompt.tag_names)
            trace = _reply(problem, prompt_ids, turns[index], tokenizer, prompt, sampling)
            if traces and _continues(trace, traces[-1]):
                trace = _appended(traces.pop(), trace, tokenizer)
            traces.append(trace)
    if not traces:
        raise FormatError("no reply to train on")
    return traces


def _as_written(reply: Message, prompt_ids: list[int], tokenizer: Tokenizer, tag_names: Mapping[str, str]) -> Message:
    """The reply as later prompts hold it: with both tags of its thinking, or with none if the template has ended it."""
    block, answer = thinking.split(markup.rename_tags(reply["content"], tag_names), tag_names)
    if not tokenizer.closes_thinking(prompt_ids):
        return {**reply, "content": block + answer}
    if (block or reply.get("reasoning_content")) and not (answer or reply.get("tool_calls")):
        raise FormatError("with nothing but thinking, which the chat template has switched off")
    return {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": answer}


def _reply(
    problem: Problem,
    prompt_ids: list[int],
    message: Message,
    tokenizer: Tokenizer,
    prompt: Prompt,
    sampling: Sampling,
    finished: bool = True,
    is_wrong: bool = False,
) -> Trace:
    grammar, names = tokenizer.grammar, prompt.tag_names
    prefill = tokenizer.prefill(prompt_ids, names)
    content = markup.rename_tags(with_reasoning(message["content"], message.get("reasoning_content")), names)
    block, answer = thinking.split(content, names)
    # A wrong response to a row's own prompt was sampled after it, so if it closes no thinking, it never left it.
    was_thinking = not finished or (is_wrong and (problem.is_templated or prompt.template == "raw"))
    if prefill and not block and (was_thinking or thinking.left_open(answer, names)):
        answer = thinking.without_opening(answer, prefill)
    elif prefill:
        block = thinking.continued(block, prefill, names)
    if not is_wrong:
        in_prompt = "<think></think>" if tokenizer.closes_thinking(prompt_ids) else prefill
        thinking.check(in_prompt + markup.without_calls(block + answer), names)
    text = tokenizer.render_reply(block, answer, message.get("tool_calls"))
    parts = markup.parse_demonstration(text, plans=grammar.can_plan) if grammar.tags else [text]
    markup.check_plans(parts, sampling.plan)
    written = _encode(markup.render(parts, told=False), problem, tokenizer, prompt)
    # A reply that stops at a call has handed over, and ends no more than a sampled one would.
    written += [grammar.ends[0]] if finished and not (grammar.calls and text.endswith((CALL_END, RESULT_END))) else []
    if not written:
        raise FormatError("no token")
    ids, records = zip(*parse_ids(grammar, written, has_item_copies=False), strict=True)
    return Trace(
        id=problem.id,
        sample=0,
        problem=problem.text,
        answer=problem.answer,
        text=tokenizer.unescape(markup.render(parts)),
        sampling=sampling,
        prompt_ids=prompt_ids,
        ids=list(ids),
        logprobs=certain(records),
        finish="stop" if finished else "length",
        grammar=grammar,
        graph=Structure.of(records),
        prefill=prefill,
        tag_names=names,
    )


def _encode(text: str, problem: Problem, tokenizer: Tokenizer, prompt: Prompt) -> list[int | list[int]]:
    """The ids of a reply, with its calls in the model's own syntax. The results of each round are one list."""
    syntax = tokenizer.call_syntax if problem.tools or tokenizer.grammar.calls else None
    if syntax is None:
        return [*tokenizer.encode(text)]
    between = _ROUND.split(text)[::3]
    if any(tag in each for each in between for tag in CALL_TAGS):
        raise FormatError("with a call that is not closed, or a result that follows no call")
    ids: list[int | list[int]] = [*tokenizer.encode(between[0])]
    for (written, answered), following in zip(_ROUND.findall(text), between[1:], strict=True):
        calls = read_python(tokenizer.unescape(written), problem.tools)
        results = [tokenizer.unescape(result) for _, result in markup.EXCHANGE_PATTERN.findall(answered)]
        if len(results) != len(calls) and (results or following):
            raise FormatError("without one result for each call")
        if isinstance(syntax, TagSyntax):
            ids += tokenizer.encode(CALL + written + CALL_END)
        elif any(call.error for call in calls):
            raise FormatError("with a call that cannot be read")
        else:
            ids += syntax.written(calls)
        ids += [syntax.frame(calls, results, prompt.chat_arguments)] if results else []
        ids += tokenizer.encode(following)
    return ids


def _continues(later: Trace, earlier: Trace) -> bool:
    so_far = earlier.prompt_ids + earlier.ids
    return not earlier.spans and later.prompt_ids[: len(so_far)] == so_far


def _appended(earlier: Trace, later: Trace, tokenizer: Tokenizer) -> Trace:
    between = later.prompt_ids[len(earlier.prompt_ids) + len(earlier.ids) :]
    records = earlier.graph.records + [_BETWEEN_REPLIES] * len(between) + later.graph.records
    return replace(
        earlier,
        text=earlier.text + tokenizer.decode(between) + later.text,
        ids=earlier.ids + between + later.ids,
        logprobs=certain(records),
        graph=Structure.of(records),
    )


def certain(records: Iterable[TokenRecord]) -> list[float | None]:
    """The log-probabilities of tokens that were written, and not sampled."""
    return [0.0 if record.source == "model" else None for record in records]
