"""Chats of several turns, as prompts and as demonstrations."""

import string
from itertools import groupby

import pytest
import torch

import tiny
from anabranch import Problem, Prompt, Sampling
from anabranch.core import scoring
from anabranch.tokenizer.demonstration import trace_of, traces_of
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training import passes

OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}" + OPENING
FORGETS_THINKING = PLAIN.replace("m.content", "m.content.split('</think>')[-1].lstrip()")
KNOWS_TWO_ROLES = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
WRITES_CALLS = "{{ tools | tojson if tools }}" + PLAIN.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}",
)
BLOCK = "<Parallel><Path>a</Path><Path>b</Path></Parallel>\n<Summary>s</Summary>"
AS_IS = Prompt(template="as-is")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<|stop|>"}}}


def words(template):
    made = tiny.tokenizer(string.printable.replace("?", ""))
    made.add_tokens(["<|start|>", "<|stop|>", "<|call|>"], special_tokens=True)
    made.chat_template = template
    return made


def make(template=PLAIN):
    return Tokenizer(words(template)).with_tags()


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat(*turns, **extra):
    asked = max(index for index, turn in enumerate(turns) if turn["role"] == "user")
    return Problem("p", turns[asked]["content"], messages=turns[: asked + 1], dialogue=turns, extra=extra)


def trained(tokenizer, trace):
    """Each stretch of text that has a loss."""
    stretches = groupby(zip(trace.ids, trace.logprobs, strict=True), lambda pair: pair[1] is not None)
    return [tokenizer.decode_verbatim([token for token, _ in pairs]) for has_loss, pairs in stretches if has_loss]


@pytest.mark.parametrize("template", ["as-is", "baseline", "Q: {problem}"])
def test_a_dialogue_is_sent_whole_under_every_prompt_as_the_server_sends_it(template):
    tokenizer, prompt = make(), Prompt(template=template)
    turns = ({"role": "system", "content": "In cents."}, user("one"), reply(BLOCK), user("two"))
    ids = tokenizer.encode_prompt(Problem("p", "two", messages=turns), prompt)
    assert ids == tokenizer.encode_rendered(tokenizer.render_conversation(turns, prompt))
    assert all(turn["content"] in tokenizer.decode_verbatim(ids) for turn in turns)


def test_a_rows_own_instruction_gives_way_to_ours_and_stays_under_as_is():
    tokenizer, problem = make(), Problem("p", "1+1", messages=(user("Solve this. 1+1"),))
    assert "\nQ: 1+1<" in tokenizer.decode_verbatim(tokenizer.encode_prompt(problem, Prompt(template="Q: {problem}")))
    assert "\nSolve this. 1+1<" in tokenizer.decode_verbatim(tokenizer.encode_prompt(problem, AS_IS))


@pytest.mark.parametrize("template", ["as-is", "baseline", "raw"])
def test_stray_spaces_around_a_question_count_only_under_raw(template):
    tokenizer = make()
    typed, clean = (tokenizer.encode_prompt(Problem("p", text), Prompt(template=template)) for text in (" 1 \n", "1"))
    assert (typed == clean) == (template != "raw")


def test_under_as_is_a_turn_keeps_its_tags_and_yields_no_control_token():
    tokenizer = make()
    ids = tokenizer.encode_prompt(chat(user("<Path><|stop|>"), reply("<|start|>"), user("x")), AS_IS)
    control = [token for token in tokenizer.hf.convert_ids_to_tokens(ids) if len(token) > 1]
    assert control == ["<|start|>", "<Path>", "<|stop|>", *["<|start|>", "<|stop|>"] * 2, "<|start|>"]


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_every_reply_has_a_loss_unless_it_is_masked_and_no_other_turn_has(join):
    tokenizer = make()
    problem = chat(reply("hi"), user("a"), reply("1"), user("b"), reply("no", masked=True), user("c"), reply("3"))
    (trace,) = traces_of(problem, tokenizer, AS_IS, Sampling(join=join))
    assert trained(tokenizer, trace) == ["1<|stop|>", "3<|stop|>"]
    assert tokenizer.decode_verbatim(scoring.as_demonstration(trace).labels) == "1<|stop|>3<|stop|>"
    assert [role.part == "result" for role in trace.token_roles] == [each is None for each in trace.logprobs]


@pytest.mark.parametrize("join", ["merge", "reencode"])
@pytest.mark.parametrize(
    ("template", "first", "last", "count"),
    [
        (PLAIN, reply("1"), BLOCK, 1),
        (PLAIN, reply(BLOCK), "2", 2),
        (PLAIN, reply("1", reasoning_content="hm"), "2", 2),
        (FORGETS_THINKING, reply("<think>hm</think>1"), "<think>so</think>2", 2),
        (None, reply("1"), "2", 2),
    ],
)
def test_each_reply_is_scored_after_the_prompt_that_it_would_really_have(template, first, last, count, join):
    model, sampling, prompt = tiny.model(words=words(template)), Sampling(join=join), Prompt(template="Q: {problem}")
    turns = user("a"), first, user("b"), reply(last)
    traces = traces_of(chat(*turns), model.tokenizer, prompt, sampling)
    thinking = "<think>\nhm\n</think>\n\n" if "reasoning_content" in first else ""
    alone = [
        trace_of(Problem("p", "a", response=thinking + first["content"]), model.tokenizer, prompt, sampling),
        trace_of(Problem("p", "b", response=last, messages=turns[:3]), model.tokenizer, prompt, sampling),
    ]
    found, expected = (
        torch.cat(passes.score(model, [*map(scoring.as_demonstration, each)], 2048)) for each in (traces, alone)
    )
    assert len(traces) == count
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (WRITES_CALLS, 'So<|call|>add{"a": "<|stop|>"}'),
        (PLAIN, 'So\n<tool_call>\n{"name": "add", "arguments": {"a": "<|stop|>"}}\n</tool_call>'),
        (KNOWS_TWO_ROLES, 'So\n<tool_call>\n{"name": "add", "arguments": {"a": "<|stop|>"}}\n</tool_call>'),
    ],
)
def test_a_call_is_trained_and_its_result_is_seen_whatever_the_template_knows(template, call):
    tokenizer, result = make(template), {"role": "tool", "content": "seven"}
    problem = chat(user("a"), reply("So", tool_calls=[CALL]), result, reply("7"), tools=[{"name": "schema"}])
    (trace,) = traces_of(problem, tokenizer, AS_IS, Sampling())
    assert trained(tokenizer, trace) == [f"{call}<|stop|>", "7<|stop|>"]
    assert "seven" in trace.text
    assert trace.ids.count(tokenizer.grammar.ends[0]) == 3
    is_known = template == WRITES_CALLS
    assert (tokenizer.hf.convert_tokens_to_ids("<|call|>") in trace.ids) == is_known
    assert ("schema" in tokenizer.decode_verbatim(trace.prompt_ids)) == is_known
