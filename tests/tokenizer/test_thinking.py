"""A prompt and its response together hold at most one thinking block, and it is closed."""

import string

import pytest

import tiny
from anabranch import AnabranchError, Problem, Prompt, Sampling
from anabranch.core.grammar import FormatError
from anabranch.grading import extract
from anabranch.grading.verdicts import as_read
from anabranch.tokenizer.demonstration import trace_of, traces_of
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.corpus import Corpus

OPENS, OPENS_THOUGHT, CLOSES, LEAVES = "<think>\n", "<thought>\n", "<think>\n\n</think>\n", ""
AS_IS = Prompt(template="as-is")
BLOCK = "<Parallel><Path>a</Path><Path>b</Path></Parallel>\n<Summary>s</Summary>"


def make(ending, special=()):
    words = tiny.tokenizer(string.printable.replace("?", ""))
    words.add_tokens(["<|start|>", *special], special_tokens=True)
    earlier = ending if ending == CLOSES else ""
    words.chat_template = (
        f"{{% for m in messages %}}<|start|>{{{{ m.role }}}}:{{{{ {earlier!r} if m.role == 'assistant' }}}}"
        "{{ m.content }}<|end|>{% endfor %}"
        f"{{{{ '<|start|>assistant:' + {ending!r} if add_generation_prompt }}}}"
    )
    return Tokenizer(words).with_tags()


def written(ending, response, prompt=AS_IS):
    return trace_of(Problem("p", "x", response=response), make(ending), prompt, Sampling())


def corpus(ending):
    return Corpus("s", make(ending), AS_IS, Sampling(), 1000)


def texts(made, dataset):
    return [made.tokenizer.decode(trace.ids) for entry in dataset.entries for trace in dataset.read(entry)]


@pytest.mark.parametrize(
    ("ending", "response", "expected"),
    [
        (OPENS, "#### 4", "</think>\n\n#### 4"),
        (OPENS, f"{BLOCK}#### 4", f"</think>\n\n{BLOCK}#### 4"),
        (OPENS, "<think>\nhm</think>#### 4", "hm</think>#### 4"),
        (OPENS, "hm</think>#### 4", "hm</think>#### 4"),
        (OPENS, f"\n<thought>{BLOCK}</thought> #### 4", f"{BLOCK}</think> #### 4"),
        (OPENS_THOUGHT, "<think>hm</think>#### 4", "hm</thought>#### 4"),
        (OPENS_THOUGHT, "#### 4", "</thought>\n\n#### 4"),
        (CLOSES, "#### 4", "#### 4"),
        (CLOSES, "<think>hm</think>\n\n#### 4", "#### 4"),
        (CLOSES, "hm</thought>#### 4", "#### 4"),
        (LEAVES, "#### 4", "#### 4"),
        (LEAVES, "<thought>hm</thought>#### 4", "<thought>hm</thought>#### 4"),
        (LEAVES, "So <think>hm</think>#### 4", "So <think>hm</think>#### 4"),
        (LEAVES, "hm</think>#### 4", "<think>\nhm</think>#### 4"),
    ],
)
def test_a_demonstration_is_matched_to_the_template_and_its_answer_can_be_graded(ending, response, expected):
    trace = written(ending, response)
    assert (trace.text, extract(as_read(trace))) == (expected, "4")


@pytest.mark.parametrize(("ending", "expected"), [(OPENS, "hm</think>1"), (CLOSES, "1"), (LEAVES, "<why>hm</why>1")])
def test_the_tag_that_the_template_opens_wins_over_the_prompts_name_for_it(ending, expected):
    assert written(ending, "<think>hm</think>1", AS_IS.replace(think_tag="why")).text == expected


@pytest.mark.parametrize("ending", [OPENS, CLOSES, LEAVES])
@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ("<think>hm 4", "not closed"),
        ("<think>a</think>b<thought>c", "not closed"),
        ("<think>a</think>b<think>c</think>4", "more than one"),
        ("a</think>b</think>4", "more than one"),
    ],
)
def test_a_demonstration_that_cannot_be_matched_is_refused(ending, response, reason):
    with pytest.raises(AnabranchError, match=f"no usable demonstration: 1 with .*{reason}"):
        corpus(ending).demonstrations([Problem("p", "x", response=response)])


def test_a_reply_of_thinking_alone_teaches_no_empty_reply_where_thinking_is_off():
    with pytest.raises(FormatError, match="nothing but thinking"):
        written(CLOSES, "<think>4</think>\n")


def test_an_instruction_that_ends_with_the_tags_does_not_switch_thinking_off():
    tokenizer = Tokenizer(tiny.tokenizer(string.printable.replace("?", "")))
    prompt = Prompt(template="{problem} Reason in <think></think>")
    assert trace_of(Problem("p", "x", response="<think>a</think>1"), tokenizer, prompt, Sampling()).text[:3] == "<th"


def test_a_closing_tag_that_is_a_special_token_is_taught_as_that_token():
    tokenizer = make(OPENS, special=["<think>", "</think>"])
    trace = trace_of(Problem("p", "x", response="1"), tokenizer, AS_IS, Sampling())
    assert trace.ids[0] == tokenizer.hf.convert_tokens_to_ids("</think>")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (OPENS, ["</think>\n\n1", "b\n</think>\n\n2", "c</think>3"]),
        (LEAVES, ["1<|start|>user:q<|start|>assistant:<think>\nb\n</think>\n\n2", "<think>\nc</think>3"]),
        (CLOSES, [f"1<|start|>user:q<|start|>assistant:{CLOSES}2<|start|>user:q<|start|>assistant:{CLOSES}3"]),
    ],
)
def test_every_reply_of_a_dialogue_is_matched(ending, expected):
    replies = {"content": "1"}, {"content": "2", "reasoning_content": "b"}, {"content": "c</think>3"}
    turns = [turn for reply in replies for turn in ({"role": "user", "content": "q"}, {"role": "assistant", **reply})]
    traces = traces_of(Problem("p", "q", dialogue=tuple(turns)), make(ending), AS_IS, Sampling())
    assert [trace.text for trace in traces] == expected


def test_a_later_prompt_holds_no_thinking_that_was_left_out_of_a_reply():
    reply = {"role": "assistant", "content": f"<think>hm</think>{BLOCK}"}
    turns = ({"role": "user", "content": "q"}, reply) * 2
    tokenizer = make(CLOSES)
    _, later = traces_of(Problem("p", "q", dialogue=turns), tokenizer, AS_IS, Sampling())
    assert "hm" not in tokenizer.decode(later.prompt_ids)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"response": "4", "reward": 1}, "</think>\n\n4"),
        ({"response": "5", "reward": -1}, "</think>\n\n5"),
        ({"response": "<thought>a</thought>5", "reward": -1}, "a</think>5"),
        ({"response": "a</think>4", "prefill": "<think>", "reward": 1}, "a</think>4"),
        ({"response": "a", "prefill": "<think>", "reward": -1}, "a"),
        ({"response": "a", "finish": "length", "reward": -1}, "a"),
        ({"response": "a</think>b</think>", "reward": -1}, "a</think>b</think>"),
        ({"prompt": "<|start|>user:x<|end|><|start|>assistant:<think>\n", "response": "a", "reward": -1}, "a"),
    ],
)
def test_offline_rows_are_matched_too_but_a_wrong_response_keeps_its_fault(row, expected):
    made = corpus(OPENS)
    assert texts(made, made.rewarded([{"prompt": "x"} | row], avoid=(), only_positives=False)) == [expected]


@pytest.mark.parametrize(("ending", "change"), [(OPENS, "closed at once"), (CLOSES, "left out"), (LEAVES, None)])
def test_a_stage_says_what_the_template_made_it_change(ending, change, caplog):
    corpus(ending).demonstrations([Problem("a", "x", response="1"), Problem("b", "x", response="<think>a</think>1")])
    assert [change in each and "1 of 2" in each for each in caplog.messages] == ([True] if change else [])
