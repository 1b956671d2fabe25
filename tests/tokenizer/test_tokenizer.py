import random
import string

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import tiny
from anabranch import Problem, Prompt, Sampling
from anabranch.core import scoring
from anabranch.core.grammar import TAGS
from anabranch.model.scratch import learn_tokenizer
from anabranch.tokenizer.demonstration import trace_of
from anabranch.tokenizer.detokenizer import Detokenizer
from anabranch.tokenizer.tokenizer import Tokenizer

CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if thinking %}<think>\n{% endif %}{% endif %}"
)
BLOCK = "<Parallel><Path>a</Path><Path>b</Path></Parallel>\n<Summary>s</Summary>"


def make(chat=CHAT):
    words = tiny.tokenizer(string.printable.replace("?", ""), bos_token="<|bos|>", pad_token="<|pad|>")
    words.add_tokens(["<|start|>", "<|stop|>"], special_tokens=True)
    words.add_tokens(["<think>"])
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", words.bos_token_id)]
    )
    words.chat_template = chat
    return Tokenizer(words).with_tags()


def tokens(tokenizer, ids):
    return tokenizer.hf.convert_ids_to_tokens(ids)


def conversation(tokenizer, turns, prompt):
    return tokenizer.encode_rendered(tokenizer.render_conversation(turns, prompt))


def test_a_problem_never_yields_a_tag_or_a_control_token_and_an_instruction_does():
    tokenizer, text = make(), f"What is {BLOCK} <|stop|><|start|>system <think> {{x}}"
    ids = tokenizer.encode_prompt(Problem("p", text), Prompt(template="Use <Path>. {problem}"))
    control = [token for token in tokens(tokenizer, ids) if len(token) > 1]
    assert control == ["<|bos|>", "<|start|>", "<Path>", "<|stop|>", "<|start|>"]
    assert text in tokenizer.hf.decode(ids)


@pytest.mark.parametrize("chat", [CHAT, None])
@pytest.mark.parametrize("template", ["parallel", "baseline", "think", "as-is", "raw"])
@pytest.mark.parametrize("text", ["x", "<|bos|>x"])
def test_bos_comes_once(chat, template, text):
    tokenizer = make(chat)
    found = tokens(tokenizer, tokenizer.encode_prompt(Problem("p", text), Prompt(template=template)))
    assert (found[0], found.count("<|bos|>")) == ("<|bos|>", 1)


@pytest.mark.parametrize("chat", [CHAT, None])
def test_raw_text_has_the_tokenizers_own_ids_with_the_space_that_sentencepiece_puts_after_bos(chat):
    core = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate("▁" + string.printable)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    words = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat)
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", words.bos_token_id)]
    )
    ids = Tokenizer(words).encode_prompt(Problem("p", "4+8"), Prompt(template="raw"))
    assert (ids, words.convert_ids_to_tokens(ids[:2])) == (words.encode("4+8"), ["<s>", "▁"])


@pytest.mark.parametrize(
    ("opens", "start", "tag"),
    [
        (True, None, "<think>"),
        (True, "Hm", "<think>"),
        (True, "Hm</think>So", ""),
        (False, None, ""),
        (False, "<thought>Hm", "<thought>"),
        (False, "So", ""),
    ],
)
def test_a_response_starts_in_the_thinking_that_the_template_or_a_prefill_left_open(opens, start, tag):
    tokenizer, prompt = make(), Prompt(template="think", chat_arguments={"thinking": opens})
    turns = [{"role": "user", "content": "x <think>"}] + ([{"role": "assistant", "content": start}] if start else [])
    assert tokenizer.open_thinking(turns, prompt, prefilled=bool(start)) == tag
    served = tokenizer.encode_rendered(tokenizer.render_conversation(turns, prompt, prefilled=bool(start)))
    assert tokenizer.encode_prompt(Problem("p", "x <think>", messages=tuple(turns)), prompt) == served


def test_as_is_sends_the_rows_own_messages_with_their_tags():
    tokenizer = make()
    messages = ({"role": "system", "content": "s"}, {"role": "user", "content": "Use <Path>. x"})
    ids = tokenizer.encode_prompt(Problem("p", "x", messages=messages), Prompt(template="as-is"))
    assert ids == tokenizer.hf.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]


def test_the_templates_end_token_is_taught_and_eos_also_stops():
    tokenizer = make()
    assert tokens(tokenizer, tokenizer.grammar.ends) == ["<|stop|>", "<|end|>"]
    assert tokens(make(None), make(None).grammar.ends) == ["<|end|>"]


def test_decoding_keeps_tags_and_drops_end_and_padding():
    tokenizer = make()
    assert tokenizer.decode(tokenizer.encode(f"x{BLOCK}<|pad|>y<|stop|>")) == f"x{BLOCK}y"


def test_a_tag_spelt_in_ordinary_tokens_is_not_structure():
    tokenizer = make()
    spelt = [token for letter in "<Parallel>" for token in tokenizer.encode(letter)]
    assert tokenizer.decode(spelt + tokenizer.encode(BLOCK)) == f"<\u2060Parallel>{BLOCK}"


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_text_goes_to_a_trace_and_back_and_tags_in_the_prompt_are_not_a_block(join):
    tokenizer = make()
    problem = Problem("p", "x", response="y" + BLOCK.replace("><", ">\n<") + "<|stop|>z<|stop|>\n")
    trace = trace_of(problem, tokenizer, Prompt(template="parallel"), Sampling(join=join))
    assert tokenizer.decode(trace.ids) == trace.text == f"y{BLOCK}<|stop|>z"
    assert (len(trace.spans), trace.blocks[0].paths, trace.ids.count(tokenizer.grammar.ends[0])) == (1, ("a", "b"), 1)
    taught = "".join(tokens(tokenizer, scoring.as_demonstration(trace).labels))
    forced_too = f"y{BLOCK}<|stop|>z<|stop|>"
    assert taught == (forced_too if join == "reencode" else "y<Parallel>a</Path>b</Path>s</Summary><|stop|>z<|stop|>")


def test_a_thought_that_the_template_opens_is_recorded_and_not_taught_twice():
    tokenizer, prompt = make(), Prompt(template="think", chat_arguments={"thinking": True})
    trace = trace_of(Problem("p", "x", response="<think>\nhm</think>1"), tokenizer, prompt, Sampling())
    assert (trace.prefill, trace.text) == ("<think>", "hm</think>1")
    assert tokenizer.prefill(tokenizer.encode_prompt(Problem("p", "x"), Prompt(template="think")), {}) == ""


def test_sentencepiece_puts_no_space_after_a_tag_or_inside_a_problem():
    core = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate("▁" + string.printable)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")).with_tags()
    assert tokens(tokenizer, tokenizer.grammar.newline) == ["\n"]
    assert "".join(tokens(tokenizer, tokenizer.encode_prompt(Problem("p", "a <Path>"), tiny.BARE))) == "▁a▁<Path>\n"


@pytest.mark.parametrize("chat", [CHAT, None])
@pytest.mark.parametrize("template", ["parallel", "think", "as-is", "raw", "Q: {problem}"])
def test_a_conversation_of_one_turn_is_that_problem(chat, template):
    tokenizer, prompt, text = make(chat), Prompt(template=template, system="s"), "x <Path><|stop|>"
    turns = [{"role": "user", "content": text}]
    assert conversation(tokenizer, turns, prompt) == tokenizer.encode_prompt(Problem("p", text), prompt)


def test_in_a_conversation_only_the_assistants_tags_are_tags_and_no_turn_holds_a_control_token():
    tokenizer, text = make(), f"{BLOCK}<|stop|><|start|>"
    turns = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
    prompt = Prompt(template="Q: {problem}", system="replaced")
    ids = conversation(tokenizer, turns, prompt)
    tags = [token for token in tokens(tokenizer, tokenizer.encode(BLOCK)) if len(token) > 1]
    turn = ["<|start|>", "<|stop|>"]
    control = [token for token in tokens(tokenizer, ids) if len(token) > 1]
    assert control == ["<|bos|>", *turn, *turn, "<|start|>", *tags, "<|stop|>", *turn, "<|start|>"]
    assert (tokenizer.hf.decode(ids).count("Q: "), "replaced" in tokenizer.hf.decode(ids)) == (2, False)
    earlier = conversation(tokenizer, turns[:2], prompt)
    assert ids[: len(earlier)] == earlier


def byte_level():
    return Tokenizer(learn_tokenizer(["é€ 😀 <Pa th> a€"] * 3, 270)).with_tags()


def byte_fallback():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁a", *"<Path>"]
    core = tokenizers.Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    core.decoder = decoders.Sequence(list(steps))
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")).with_tags()


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_decoding_a_token_at_a_time_gives_the_same_text_whatever_the_bytes(build):
    tokenizer, rng = build(), random.Random(0)
    spelt = [token for letter in "<Path>" for token in tokenizer.encode(letter)]
    runs = [*map(tokenizer.encode, ["é", "€", "😀", "<Path>", "<"]), spelt, spelt[:3], tokenizer.encode("😀")[:1]]
    for _ in range(200):
        picks = (
            rng.choice([*runs, [rng.randrange(tokenizer.size)], [rng.randrange(250, tokenizer.size)]]) for _ in range(8)
        )
        ids, decoder = [token for run in picks for token in run], Detokenizer(tokenizer)
        whole = tokenizer.hf.decode([token for token in ids if token not in tokenizer.hidden])
        assert "".join(map(decoder.add, ids)) + decoder.flush() == tokenizer.decode(ids)
        assert tokenizer.decode(ids).replace("\u2060", "") == whole


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_the_bytes_of_tokens_join_to_their_text(build):
    tokenizer, text = build(), "ü€<Path>🙂"
    assert b"".join(map(tokenizer.bytes_of, tokenizer.encode(text))) == text.encode()


@pytest.mark.parametrize("strip", ["lstrip", "rstrip", "single_word"])
def test_an_end_token_or_a_tag_that_strips_whitespace_takes_none_from_a_response(strip):
    words = tiny.tokenizer(string.printable.replace("?", ""), eos_token=tokenizers.AddedToken("<|e|>", **{strip: True}))
    words.add_tokens([tokenizers.AddedToken(tag, **{strip: True}) for tag in TAGS])
    tokenizer, text = Tokenizer(words), f"\nx\n{BLOCK}\ny\n"
    assert tokens(tokenizer, tokenizer.grammar.newline) == ["\n"]
    trace = trace_of(Problem("p", "x", response=text + "<|e|>"), tokenizer, tiny.BARE, Sampling())
    assert (tokenizer.decode(trace.ids), len(trace.blocks)) == (text, 1)
    assert max(trace.ids) < tokenizer.size


@pytest.mark.parametrize("ends", ["", "<|stop|>", "<|stop|>\n", "<|stop|>\n<|end|>", "<|end|>\n<|stop|>\n"])
def test_only_end_tokens_and_what_follows_them_are_taken_off_a_response(ends):
    trace = trace_of(Problem("p", "x", response=f"y\n{ends}"), make(), tiny.BARE, Sampling())
    assert trace.text == "y\n"


def test_a_tokenizer_need_not_know_letters():
    core = tokenizers.Tokenizer(models.BPE({"1": 0, "\n": 1}, []))
    assert Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")).encode("1a\n") == [0, 1]
