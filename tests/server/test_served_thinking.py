"""Thinking and the answer are sent apart. The tokenizers and chat templates are published ones."""

import itertools

import openai
import pytest
import serving
from serving import chat, prefilled, writing

import tiny
from anabranch import AnabranchError, Prompt, evaluate, generate
from anabranch.engine.stream import ThinkingReader
from anabranch.model.loading import load_tokenizer

THOUGHT, ANSWER = "\nIs 1 < 2? Add them.\n", "It is 3, and <think> is a tag."
WRITTEN = "<Parallel>a</Path>b</Path>c</Summary>"
BLOCK = "<Parallel><Path>a</Path><Path>b</Path></Parallel>\n<Summary>c</Summary>"


@pytest.fixture(
    scope="module",
    params=["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"],
)
def server(request):
    try:
        words = load_tokenizer(request.param).hf
    except AnabranchError as error:
        pytest.skip(f"{request.param} cannot be fetched: {error}")
    words.chat_template += "{% if opens %}{{ '<think>\\n' }}{% endif %}"
    made = tiny.model(words=words, num_hidden_layers=1)
    made.prompt = Prompt(template="as-is", think_tag="plan")
    with serving.start(made) as running:
        yield running


def said(server, body):
    """The thinking and the answer that OpenAI's client gets, which are the same streamed and whole."""
    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
    whole = create(model="any", messages=[], extra_body=body).choices[-1].message.model_dump()
    chunks = create(model="any", messages=[], stream=True, extra_body=body)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks if chunk.choices[0].index == 0]
    for key in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == whole.get(key, "")
    assert whole.get("reasoning") == whole.get("reasoning_content")
    return whole.get("reasoning"), whole["content"]


def opened(**fields):
    return chat(chat_template_kwargs={"opens": True}, **fields)


def test_thinking_is_apart_whoever_opened_it(server):
    for tag in ("think", "plan"):
        with writing(server, f"<{tag}>{THOUGHT}</{tag}>\n\n{ANSWER}"):
            assert said(server, chat(n=2)) == said(server, chat(n=2, strategy="vote")) == (THOUGHT, ANSWER)
    with writing(server, f"{THOUGHT}</think>\n\n{ANSWER}"):
        assert said(server, opened()) == said(server, prefilled("<think>\nHm.")) == (THOUGHT, ANSWER)


def test_an_answer_without_thinking_is_left_alone(server):
    asks_about_it = chat("What does this open? <think>", chat_template_kwargs={"enable_thinking": False})
    with writing(server, f" {ANSWER}"):
        for body in (chat(), asks_about_it, prefilled("<think>Hm.</think>So")):
            assert said(server, body) == (None, f" {ANSWER}")


def test_thinking_that_is_cut_short_is_no_answer(server):
    with writing(server, f"{THOUGHT}</th"):
        assert said(server, opened()) == (f"{THOUGHT}</th", "")
        assert said(server, opened(stop="Add")) == ("\nIs 1 < 2? ", "")


def test_blocks_stay_in_the_thinking_and_pieces_name_it(server):
    with writing(server, f"So{WRITTEN}then</think>\n\n3"):
        assert said(server, opened()) == (f"So{BLOCK}then", "3")
        _, stream = serving.ask(server, prefilled("<think>Hm.", stream=True, stream_paths=True))
    pieces = [piece for chunk in serving.events(stream) for piece in chunk["choices"][0].get("pieces", [])]
    parts = itertools.groupby(pieces, lambda piece: piece["part"])
    assert [(part, "".join(piece["text"] for piece in own)) for part, own in parts] == [
        *[("thinking", "So"), ("path", "ab"), ("summary", "c")],
        *[("thinking", "then"), ("main", "3")],
    ]


@pytest.mark.parametrize("text", ["<plan>9</plan>Final Answer: 3", "<plan>Final Answer: 3"])
def test_an_evaluation_puts_thinking_back_as_the_model_wrote_it(server, text):
    with writing(server, text):
        (trace,) = evaluate("any", [{"problem": "1+2", "answer": 3}], endpoint=server.url).traces
    assert (trace.text, trace.correct) == (text, "</plan>" in text)


def test_a_text_completion_keeps_the_tags(server):
    with writing(server, "<think>a</think>b"):
        _, answer = serving.ask(server, {"prompt": "1+2"}, "/v1/completions")
    assert answer["choices"][0]["text"] == "<think>a</think>b"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_an_answer_that_is_sent_back_is_continued_after_its_thinking(server, key):
    with writing(server, "b") as prompts:
        for content, ending, wanted in [("", "<plan>a", ("b", "")), ("So", "<plan>a</plan>\n\nSo", (None, "b"))]:
            body = prefilled(content)
            body["messages"][-1][key] = "a"
            assert said(server, body) == wanted and prompts[-1].endswith(ending)


@pytest.mark.parametrize("content", ["", "So"])
@pytest.mark.parametrize("later", [[], [{"role": "user", "content": "And?"}]])
def test_generate_and_the_server_take_back_thinking_alike(server, content, later):
    model = server._engine_loop.engine.model
    messages = [*chat()["messages"], {"role": "assistant", "content": content, "reasoning": "Hm."}, *later]
    (trace,) = generate(model, messages, max_tokens=1, fork="never")
    with writing(server, "b") as prompts:
        said(server, {"messages": messages})
    assert prompts[-1] == model.tokenizer.decode_verbatim(trace.prompt_ids)
    assert ("Hm." in prompts[-1]) == (not later)  # None of these templates shows earlier thinking.


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (" <think>a<b</think> \nc </think>", ("a<b", "c </think>")),
        ("<thought></think></thought>", ("</think>", "")),
        (" <thin", ("", " <thin")),
        ("<thinker>a", ("", "<thinker>a")),
    ],
)
def test_it_does_not_matter_where_the_text_is_divided(text, wanted):
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        reader = ThinkingReader("", {})
        parts = [
            reader.add(text[:first], False),
            reader.add(text[first:second], False),
            reader.add(text[second:], True),
        ]
        assert tuple(map("".join, zip(*parts, strict=True))) == wanted
