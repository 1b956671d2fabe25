import copy
import sys

import pytest
import torch
import transformers

import tiny
from anabranch import AnabranchError, Sampling, generate, load_model

pytestmark = pytest.mark.usefixtures("remote_code")
PROMPTS = ["1+2", "34+56+78", "9"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny.model(words=tiny.tokenizer(pad_token="<|pad|>"))
    model.prompt = model.prompt.replace(template="raw")
    model.sampling = Sampling(fork="always", paths=3, max_tokens=60)
    model.save(folder)
    return folder


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture
def words(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def ours(folder, prompt=PROMPTS[0], **sampling):
    [trace] = generate(folder, prompt, sampling=Sampling(**sampling))
    assert trace.blocks
    return trace


def response(model, words, *more, **options):
    prompt = words(PROMPTS[0], return_tensors="pt").input_ids
    return model.generate(prompt, *more, **options)[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_mask", [True, False])
def test_a_padded_batch_gets_our_ids(side, has_mask, folder, model, words):
    batch = words(PROMPTS, padding=True, padding_side=side, return_tensors="pt", return_attention_mask=has_mask)
    rows = model.generate(**batch, do_sample=False, num_return_sequences=2).tolist()
    expected = [
        ids + ours(folder, prompt, temperature=0).ids
        for ids, prompt in zip(batch.input_ids.tolist(), PROMPTS, strict=True)
    ]
    width = max(map(len, expected))
    assert rows[::2] == rows[1::2] == [ids + [words.pad_token_id] * (width - len(ids)) for ids in expected]


@pytest.mark.parametrize(
    ("theirs", "meant"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": 0.5, "top_k": 4}, {"temperature": 0.5, "top_k": 4}),
        ({"do_sample": True, "top_p": 0.5, "repetition_penalty": 2.0}, {"top_p": 0.5, "repetition_penalty": 2}),
        ({"max_length": 43, "min_length": 43, "num_beams": 1}, {"max_tokens": 40, "min_tokens": 40}),
        ({"max_new_tokens": 90, "max_length": 5, "min_new_tokens": 90}, {"max_tokens": 90, "min_tokens": 90}),
        ({"stop_strings": list("0123456789")}, {"stop": list("0123456789")}),
    ],
)
def test_the_sampling_is_the_models_own_with_the_callers_changes(theirs, meant, folder, model, words):
    expected = ours(folder, seed=3, paths=2, **meant).ids
    assert response(model, words, seed=3, paths=2, **theirs) == expected
    assert response(model, words, transformers.GenerationConfig(**theirs), seed=3, paths=2) == expected


def test_torchs_seed_decides_the_draws(model, words):
    drawn = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        drawn.append([response(model, words), response(model, words)])
    assert drawn[0] == drawn[1] != drawn[2]
    assert drawn[0][0] != drawn[0][1]


def test_other_end_tokens_are_honoured(model, words):
    whole = response(model, words, fork="never", seed=3)
    assert len(whole) > 1
    ends = [*model.generation_config.eos_token_id, whole[0]]
    assert response(model, words, fork="never", seed=3, eos_token_id=ends) == whole[:1]


def test_a_streamer_gets_the_response_in_reading_order(folder, model, words):
    streamer = transformers.TextIteratorStreamer(words, skip_prompt=True, skip_special_tokens=True)
    response(model, words, seed=3, streamer=streamer)
    assert "".join(streamer) == ours(folder, seed=3).text


def test_a_pipeline_forks(folder):
    pipeline = transformers.pipeline("text-generation", str(folder), trust_remote_code=True)
    replies = pipeline(PROMPTS, batch_size=3, do_sample=False, max_new_tokens=60, return_full_text=False)
    assert [each["generated_text"] for [each] in replies] == [ours(folder, p, temperature=0).text for p in PROMPTS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_callers_model_is_left_as_it_was(dtype, tmp_path):
    tiny.model(hidden_size=256).save(tmp_path / "wide")  # Narrow layers get no kernels of ours.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide", trust_remote_code=True, dtype=dtype)
    before, ids = copy.deepcopy(model.train()), torch.tensor([[1, 2, 3]])
    with torch.inference_mode():
        model.generate(ids, max_new_tokens=40)
    assert (model.config, model.generation_config) == (before.config, before.generation_config)
    assert model.config._attn_implementation == before.config._attn_implementation
    assert all(each.training and "forward" not in vars(each) for each in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    logits = model(ids).logits
    logits.sum().backward()
    assert torch.equal(logits, before(ids).logits)


def test_it_samples_from_the_weights_as_they_are_now(folder, model, words):
    response(model, words)
    changed = load_model(folder, trainable=True)
    for each in (model, changed.network.transformer):
        each.lm_head.weight.data.neg_()
    assert response(model, words, seed=3) == ours(changed, seed=3).ids != ours(folder, seed=3).ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "with num_beams"),
        ({"output_scores": True}, "with output_scores"),
        ({"logits_processor": [print]}, "with logits_processor"),
        ({"position_ids": torch.zeros(1, 3)}, "with position_ids"),
        ({"num_return_sequences": 2, "streamer": print}, "one response at a time"),
        ({"max_new_tokens": 5000}, "passes the model's context"),
        ({"top_p": 3}, "top_p"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message, model, words):
    with pytest.raises(AnabranchError, match=message):
        response(model, words, **options)


def test_only_a_model_that_forks_has_it(tmp_path):
    for tags in (True, True, False):
        tiny.model(tags=tags).save(tmp_path / "model")
        assert (tmp_path / "model" / "custom_generate" / "generate.py").exists() == tags


def test_without_anabranch_the_model_loads_and_stops_at_the_fork(folder, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "anabranch.custom_generate", None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert "anabranch" not in transformers.dynamic_module_utils.get_imports(folder / "custom_generate" / "generate.py")
    fork = words.convert_tokens_to_ids("<Parallel>")
    with pytest.warns(UserWarning, match="cannot fork"):
        assert response(model, words, sequence_bias=[[[fork], 100.0]], max_new_tokens=5) == [fork]
