import math

import openai
import pytest
import serving
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsBase as TextFields

from anabranch import Sampling, generate
from anabranch.core.markup import Block

MESSAGES = serving.chat()["messages"]


@pytest.fixture(scope="module")
def running():
    with serving.start(name="org/tiny", api_key="secret") as server:
        yield server


@pytest.fixture(scope="module")
def client(running):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="secret", max_retries=0, http_client=direct) as client:
        yield client


def complete(client, messages=MESSAGES, *, extra=None, **options):
    return client.chat.completions.create(model="any", messages=messages, extra_body=extra, **options)


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def streamed(chunks, n):
    return ["".join(c.delta.content for chunk in chunks for c in chunk.choices if c.index == i) for i in range(n)]


def test_the_same_seed_gives_the_text_and_the_counts_of_generate(client):
    sampling = Sampling(seed=7, temperature=0.9, top_p=0.95, top_k=12, paths=3, fork="always", max_tokens=60)
    traces = generate(serving.model(), "1+2", samples=4, sampling=sampling)
    options = {"seed": 7, "temperature": 0.9, "top_p": 0.95, "max_completion_tokens": 60, "n": 4}
    options["extra"] = {"top_k": 12, "paths": 3, "fork": "always"}
    whole = complete(client, **options)
    chunks = list(complete(client, stream=True, stream_options={"include_usage": True}, **options))
    assert texts(whole) == streamed(chunks, 4) == [trace.text for trace in traces]
    assert len(set(texts(whole))) == 4
    finishes = {c.index: c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason}
    assert [c.finish_reason for c in whole.choices] == [finishes[i] for i in range(4)] == [t.finish for t in traces]
    assert (whole.model, chunks[0].choices[0].delta.role, chunks[-1].usage) == ("org/tiny", "assistant", whole.usage)
    assert whole.usage.prompt_tokens == len(traces[0].prompt_ids)
    assert whole.usage.completion_tokens == sum(trace.total_tokens for trace in traces)
    assert whole.usage.critical_tokens == sum(trace.critical_tokens for trace in traces) < whole.usage.completion_tokens
    whole.model_validate(whole.to_dict())


def test_a_character_whose_bytes_come_in_several_tokens_is_streamed_whole(client):
    sampling = {"seed": 0, "temperature": 100, "min_tokens": 300, "max_tokens": 300, "fork": "always", "paths": 8}
    (trace,) = serving.expected(("1+2", sampling))
    assert set(trace.text) & set("éü€")
    assert streamed(list(complete(client, stream=True, extra=sampling)), 1) == [trace.text]


def test_the_clients_own_stream_helper_puts_the_completion_together(client):
    options = {"model": "any", "messages": MESSAGES, "seed": 3, "n": 2, "logprobs": True, "max_tokens": 500}
    with client.chat.completions.stream(**options) as stream:
        joined = stream.get_final_completion()
    whole = client.chat.completions.create(**options)
    assert texts(joined) == texts(whole)
    assert [len(c.logprobs.content) for c in joined.choices] == [len(c.logprobs.content) for c in whole.choices]


def test_a_request_without_a_seed_gets_a_fresh_one_and_is_told_it(client):
    first, second = (complete(client, extra={"min_tokens": 10}, max_tokens=10) for _ in range(2))
    assert first.seed != second.seed
    assert texts(complete(client, extra={"min_tokens": 10}, max_tokens=10, seed=first.seed)) == texts(first)


def test_the_paths_stream_gives_every_paths_text_as_it_is_made(client):
    sampling = {"seed": 1, "fork": "always", "paths": 3, "max_tokens": 90}
    (trace,) = serving.expected(("1+2", sampling))
    chunks = list(complete(client, stream=True, extra=sampling | {"stream_paths": True}))
    pieces = [piece for chunk in chunks[1:] for piece in chunk.choices[0].pieces]

    def text(part, path=0):
        return "".join(p["text"] for p in pieces if (p["block"], p["part"], p["path"]) == (1, part, path))

    assert Block(tuple(text("path", path) for path in (1, 2, 3)), text("summary")) == trace.blocks[0]
    order = [piece["path"] for piece in pieces if piece["block"] == 1 and piece["path"]]
    assert order != sorted(order)
    assert streamed(chunks, 1) == [trace.text]


@pytest.mark.parametrize("where", ["first path", "across tags", "last path", "nowhere"])
def test_stop_applies_in_reading_order_and_no_part_of_it_is_streamed(client, where):
    sampling = {"seed": 2, "fork": "always", "paths": 3, "min_tokens": 48}
    (trace,) = serving.expected(("1+2", sampling))
    first, *_, last = trace.blocks[0].paths
    stop = {
        "first path": first[-3:] + "</Pa",
        "across tags": "th><Path>",
        "last path": last[:4],
        "nowhere": trace.text[-2:] + "never",
    }[where]
    whole = complete(client, stop=["absent", stop], extra=sampling)
    chunks = list(complete(client, stop=stop, stream=True, extra=sampling))
    assert texts(whole) == streamed(chunks, 1) == [trace.text.partition(stop)[0]]
    assert whole.choices[0].finish_reason == ("length" if where == "nowhere" else "stop")
    assert (whole.usage.completion_tokens < trace.total_tokens) == (where != "nowhere")


def test_logprobs_are_the_traces_with_zero_where_a_token_was_forced(client):
    sampling = {"seed": 5, "fork": "always", "temperature": 0.8, "min_tokens": 48}
    (trace,) = serving.expected(("1+2", sampling))
    entries = complete(client, logprobs=True, top_logprobs=20, extra=sampling).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx([each or 0 for each in trace.logprobs], abs=1e-4)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == trace.text
    for entry in entries:
        assert sum(math.exp(other.logprob) for other in entry.top_logprobs) == pytest.approx(1, abs=1e-4)
        assert entry.token in [other.token for other in entry.top_logprobs]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_continue_raw_text_or_ids(client):
    sampling = Sampling(seed=4, max_tokens=12, min_tokens=12)
    traces = [
        t
        for text in ("1+", "<Path>2")
        for t in generate(serving.model(), text, samples=2, prompt="raw", sampling=sampling)
    ]
    options = {"model": "any", "seed": 4, "max_tokens": 12, "extra_body": {"min_tokens": 12}}
    whole = client.completions.create(prompt=["1+", "<Path>2"], n=2, logprobs=2, **options)
    assert [choice.text for choice in whole.choices] == [trace.text for trace in traces]
    assert whole.usage.prompt_tokens == 4
    assert whole.choices[0].logprobs.token_logprobs == pytest.approx(traces[0].logprobs, abs=1e-4)
    assert [len(top) for top in whole.choices[0].logprobs.top_logprobs] == [2] * 12
    chunks = client.completions.create(prompt=traces[0].prompt_ids, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == traces[0].text


def test_a_conversation_reaches_the_engine_with_the_assistants_blocks_and_no_other_tag(client, running, monkeypatch):
    engine, asked = running._engine_loop.engine, []
    add = engine.add
    monkeypatch.setattr(engine, "add", lambda request: asked.append(request) or add(request))
    block = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"
    messages = [
        {"role": "developer", "content": "1<Path>"},
        {"role": "user", "content": [{"type": "text", "text": "<Summary>"}], "name": "u"},
        {"role": "assistant", "content": block + "<|end|>", "refusal": None, "tool_calls": None},
        {"role": "user", "content": "<|end|>2"},
    ]
    complete(client, messages, max_tokens=1)
    tokenizer = serving.model().tokenizer
    structure = {*tokenizer.grammar.tags, *tokenizer.grammar.ends}
    assert [i for i in asked[0].prompt_ids if i in structure] == [i for i in tokenizer.encode(block) if i in structure]
    assert tokenizer.decode(asked[0].prompt_ids).count("3 <") == 2


def test_fields_that_ask_for_nothing_change_nothing(client):
    harmless = {"frequency_penalty": 0.0, "presence_penalty": 0, "tools": [], "tool_choice": "auto", "user": "u"}
    harmless |= {"response_format": {"type": "text"}, "logit_bias": {}, "top_k": -1, "stop": [""], "max_tokens": None}
    harmless |= {"prompt_cache_options": {"ttl": "30m"}, "moderation": {"model": "m"}, "ignore_eos": False}
    assert texts(complete(client, seed=1, extra=harmless)) == texts(complete(client, seed=1))
    assert texts(complete(client, top_p=0)) == texts(complete(client, temperature=0))


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/chat/completions", ChatFields.__annotations__), ("/v1/completions", TextFields.__annotations__)],
)
def test_no_field_of_the_client_or_of_sampling_is_unknown(running, path, fields):
    for field in [*fields, *Sampling.model_fields]:
        _, answer = serving.ask(running, {field: 0}, path, {"Authorization": "Bearer secret"})
        assert answer["error"]["code"] != "unknown_parameter", field


def test_ignore_eos_gives_as_many_tokens_as_were_asked_for(client):
    options = {"seed": 0, "n": 4, "max_tokens": 40}
    assert complete(client, extra={"fork": "never"}, **options).usage.completion_tokens < 160
    assert complete(client, extra={"fork": "never", "ignore_eos": True}, **options).usage.completion_tokens == 160


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_repeated_prompt_gets_fresh_draws_and_offsets_point_into_the_text(client):
    options = {"model": "any", "seed": 4, "logprobs": 0, "extra_body": {"fork": "always"}}
    first, second = client.completions.create(prompt=["1+", "1+"], **options).choices
    samples = client.completions.create(prompt="1+", n=2, **options).choices
    assert samples[0].text == first.text != second.text == samples[1].text
    offset = first.logprobs.text_offset[first.logprobs.tokens.index("<Summary>")]
    assert offset == first.text.index("<Summary>")


@pytest.mark.parametrize("choice", [{}, {"tool_choice": "auto"}, {"tool_choice": "none"}])
def test_tools_that_need_not_be_called_change_nothing(client, choice):
    tools = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]
    chunks = list(complete(client, seed=1, stream=True, tools=tools, **choice))
    assert streamed(chunks, 1) == texts(complete(client, seed=1))


def test_penalties_give_the_text_of_the_engine_under_them(client):
    plain = {"seed": 1, "min_tokens": 48}
    penalties = [{"presence_penalty": 2}, {"frequency_penalty": 0.5}, {"repetition_penalty": 3}]
    asked = [plain, *(plain | each for each in penalties)]
    wanted = [trace.text for trace in serving.expected(*(("1+2", each) for each in asked))]
    assert [texts(complete(client, extra=each))[0] for each in asked] == wanted
    assert len(set(wanted)) == 4
    assert texts(complete(client, extra=plain | {"repeat_penalty": 3})) == wanted[-1:]


def test_models_and_the_clients_errors(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        complete(client.with_options(api_key="secre"))
    with pytest.raises(openai.BadRequestError) as refused:
        complete(client, max_tokens=1024, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
