"""Published tokenizers and chat templates, which are fetched by name. No weights are."""

from functools import cache

import pytest

from anabranch import AnabranchError, Problem, Prompt, Sampling
from anabranch.core import dates
from anabranch.model.loading import load_tokenizer
from anabranch.tokenizer.demonstration import trace_of, traces_of
from anabranch.tokenizer.templated import marked

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", {}),
    "smollm3": (SMOLLM3, {}),
    "smollm3-no-thinking": (SMOLLM3, {"enable_thinking": False}),
    "olmo2": ("allenai/OLMo-2-0425-1B-Instruct", {}),
}
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 4 + 8?"}
DIALOGUE = [SYSTEM, QUESTION, {"role": "assistant", "content": "12."}, {"role": "user", "content": "And twice that?"}]
THINKING = "<think>\nFour and eight.\n</think>\n\n"


@cache
def fetched(name):
    try:
        return load_tokenizer(name)
    except AnabranchError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


@pytest.fixture(params=MODELS)
def case(request):
    """A tokenizer, a prompt, and transformers' own rendering under that prompt."""
    name, arguments = MODELS[request.param]
    tokenizer = fetched(name)

    def reference(turns, **options):
        template = dates.written_into(tokenizer.hf.chat_template)  # Midnight may pass during a test.
        options = {"add_generation_prompt": True, "return_dict": False} | options
        return tokenizer.hf.apply_chat_template(turns, chat_template=template, **arguments, **options)

    with dates.fixed(None):
        yield tokenizer, Prompt(template="as-is", chat_arguments=arguments), reference


@pytest.mark.parametrize("turns", [[QUESTION], [SYSTEM, QUESTION], DIALOGUE])
def test_sampling_serving_and_training_have_the_prompt_that_transformers_gives(case, turns):
    tokenizer, prompt, reference = case
    problem = Problem("p", turns[-1]["content"], response="24.", messages=tuple(turns))
    assert tokenizer.encode_prompt(problem, prompt) == reference(turns)
    assert tokenizer.encode_rendered(tokenizer.render_conversation(turns, prompt)) == reference(turns)
    assert trace_of(problem, tokenizer, prompt, Sampling()).prompt_ids == reference(turns)


def test_raw_text_has_the_tokenizers_own_ids(case):
    tokenizer, _, _ = case
    assert tokenizer.encode_prompt(Problem("p", " 4 + 8 ="), Prompt(template="raw")) == tokenizer.hf.encode(" 4 + 8 =")


@pytest.mark.parametrize("thinking", ["", THINKING, THINKING.removeprefix("<think>\n")])
def test_a_dialogue_is_trained_as_transformers_renders_it_with_the_thinking_that_the_template_allows(case, thinking):
    tokenizer, prompt, reference = case

    def chat(start):
        return [*DIALOGUE[:2], *({"role": "assistant", "content": f"{start}12."}, QUESTION) * 2][:-1]

    (trace,) = traces_of(Problem("p", "", dialogue=tuple(chat(thinking))), tokenizer, prompt, Sampling())
    kept = THINKING if thinking and not prompt.chat_arguments else ""
    expected = reference(chat(kept), add_generation_prompt=False, tokenize=False)
    assert tokenizer.decode_verbatim(trace.prompt_ids + trace.ids) == expected.rstrip()


@pytest.mark.parametrize("turns", [[QUESTION], DIALOGUE])
@pytest.mark.parametrize("stored", ["whole", "trimmed", "without BOS"])
def test_a_source_in_the_chat_format_is_templated_once(case, turns, stored):
    tokenizer, _, reference = case
    text = reference(turns, tokenize=False)
    text = {"whole": text, "trimmed": text.strip(), "without BOS": text.removeprefix("<|endoftext|>")}[stored]
    (problem,) = marked([Problem("p", text)], tokenizer, Prompt(), "rows")
    assert tokenizer.encode_prompt(problem, Prompt()) == reference(turns)


@pytest.mark.parametrize("text", ["What does <|im_end|> mean?", "<|endoftext|> is what?", "<code>1</code> is what?"])
def test_a_problem_that_mentions_a_token_is_not_in_the_chat_format(case, text):
    assert not case[0].is_templated(Problem("p", text))


def test_a_row_among_others_and_a_servers_message_stay_text(case, caplog):
    tokenizer, prompt, reference = case
    text = reference([QUESTION], tokenize=False)
    problem, _ = marked([Problem("p", text), Problem("q", "1 + 1")], tokenizer, prompt, "rows")
    served = tokenizer.encode_rendered(tokenizer.render_conversation([{"role": "user", "content": text}], prompt))
    special = set(tokenizer.hf.all_special_ids)
    assert tokenizer.encode_prompt(problem, prompt) == served
    assert [each for each in served if each in special] == [each for each in reference([QUESTION]) if each in special]
    assert "1 row already in the chat format" in caplog.text


def test_the_date_in_a_prompt_is_the_one_that_is_held():
    tokenizer = fetched(SMOLLM3)
    with dates.fixed("2025-07-08T12:00:00+00:00"):
        assert "Date: 08 July 2025\n" in tokenizer.decode(tokenizer.encode_prompt(Problem("p", "x"), Prompt()))
