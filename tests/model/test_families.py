"""Today's open models, with random weights, against transformers' own computation."""

import copy
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import anabranch
import families
import tiny
from anabranch import AnabranchError, Model, load_model
from anabranch.core import scoring
from anabranch.kernels import interface
from anabranch.model import architecture
from anabranch.training import passes

DENSE = "qwen2 qwen3 llama mistral phi3 olmo2 olmo3 smollm3 glm4 granite gemma2 gemma3_text gemma4_text ministral3 opt"
EXPERTS = "qwen3_moe gpt_oss deepseek_v3"
HYBRID = "qwen3_5_text qwen3_5_moe_text lfm2 granitemoehybrid"
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4, "long_factor": [9.0] * 4}
PHI_4_MINI = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}


def loaded(family, folder, **changes):
    plain = families.transformer(family, **changes)
    return families.load(families.save(copy.deepcopy(plain), folder)), plain


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in f"{DENSE} {EXPERTS} {HYBRID}".split()),
        ("phi3", PHI_4_MINI),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        *((family, {"hidden_size": 256}) for family in ("olmo3", "gemma2", "gpt_oss", "qwen3_5_text")),
    ],
)
def test_the_sampler_and_the_trainer_compute_what_transformers_does(family, changes, tmp_path):
    """At a width of 256, the CPU's own layers take part."""
    model, plain = loaded(
        family, tmp_path, **changes, **{"initializer_range": 0.07} if "hidden_size" in changes else {}
    )
    assert model.sampling.join == ("reencode" if family in HYBRID.split() else "merge")
    for join in {model.sampling.join, "reencode"}:
        logprob_error, gradient_error = families.errors(model, plain, join)
        assert logprob_error < 1e-4 and gradient_error < 1e-4


@pytest.mark.parametrize(("family", "feature"), [("olmo3", "window"), ("gemma2", "softcap"), ("gpt_oss", "sinks")])
def test_a_feature_that_is_left_out_shows_in_that_comparison_and_on_loading(family, feature, tmp_path, monkeypatch):
    model, plain = loaded(family, tmp_path)
    whole = interface.Variant
    monkeypatch.setattr(interface, "Variant", lambda *fields: whole(*fields)._replace(**{feature: None}))
    assert min(families.errors(model, plain, "merge", kernel="plain")) > 0.01
    with pytest.raises(AnabranchError, match="in a way that the graph does not"):
        load_model(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gpt_oss"])
def test_chunked_prompts_preemption_and_the_plain_kernel_change_nothing(family, tmp_path):
    model, plain = loaded(family, tmp_path)
    for engine in ({"max_pass_tokens": 7, "pool_tokens": 200}, {"kernel": "plain"}):
        assert max(families.errors(model, plain, "reencode", **engine)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_micro_batches_and_checkpointing_keep_the_gradient(family, tmp_path):
    model, _ = loaded(family, tmp_path)
    examples = [scoring.as_sampled(trace) for trace in families.sample(model, "reencode")]
    gradients = []
    for tokens, checkpoint in ((4096, False), (1, True)):
        model.network.checkpoint_activations(checkpoint)
        for _, logprobs in passes.passes(model, examples, tokens):
            logprobs.sum().backward()
        gradients.append(tiny.gradient(model))
    assert tiny.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "gpt_oss", "gemma2", "qwen3_moe"])
def test_in_bf16_the_typical_token_is_scored_as_it_was_sampled(family, tmp_path):
    """The mean would count the tokens whose experts a rounding has changed."""
    model = families.load(families.save(families.transformer(family), tmp_path), precision="bf16")
    traces = families.sample(model, model.sampling.join)
    scored = torch.cat([each for _, each in passes.passes(model, [*map(scoring.as_sampled, traces)], 4096)])
    scored.sum().backward()
    assert (scored - torch.cat([*map(tiny.sampled_logprobs, traces)])).abs().median() < 0.03


def test_a_transformers_too_old_for_recurrent_layers_is_named_as_the_cause(monkeypatch):
    monkeypatch.delattr("transformers.Cache.is_recording_past")
    with pytest.raises(AnabranchError, match="newer transformers"):
        architecture.check_config(families.config("lfm2"))


def test_a_recurrent_model_refuses_merge_with_the_setting_to_use(tmp_path, cli):
    families.save(families.transformer("qwen3_5_text"), tmp_path / "model")
    code, _, error = cli("generate", "1+1", "--model", tmp_path / "model", "--join", "merge", "--max-tokens", 20)
    assert code and "recurrent layers" in error and "reencode" in error
    stage = {"kind": "grpo", "data": "arithmetic", "steps": 1, "lr": 1e-3}
    with pytest.raises(AnabranchError, match=r"recurrent layers.*reencode"):
        anabranch.run(
            {"model": {"name": str(tmp_path / "model"), "join": "merge"}, "stage": [stage]}, out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_only_a_rotation_that_depends_on_the_batch_shortens_the_context():
    assert architecture.context_length(families.config("gemma3_text")) == 1024
    assert architecture.context_length(families.config("phi3", **PHI_4_MINI)) == 256


@pytest.mark.parametrize(
    ("family", "feature"),
    [
        ("t5", "it has an encoder"),
        ("bloom", "its attention cannot be replaced"),
        ("mamba2", "no attention at all"),
        ("llama4_text", "chunked_attention layers"),
        ("diffllama", "attends twice"),
    ],
)
def test_a_refusal_names_the_feature_and_needs_no_weights(family, feature, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(AnabranchError, match=f"cannot run {family}: .*{feature}"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "feature"),
    [
        ("diffllama", "more than once"),
        ("doge", "a mask of its own"),
        ("minimax", "in a way"),
        ("stablelm", "arguments"),
    ],
)
def test_the_check_on_loading_refuses_what_nobody_listed(family, feature):
    with mock.patch.dict(architecture._KNOWN_OBSTACLES, clear=True), pytest.raises(AnabranchError, match=feature):
        Model(families.transformer(family), tiny.tokenizer())


def test_the_docs_list_every_family_that_is_tested():
    listed = re.findall(r"`([\w-]+)`", (Path(__file__).parents[2] / "docs/models.md").read_text())
    assert set(f"{DENSE} {EXPERTS} {HYBRID}".split()) <= set(listed)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("whole", "decoder", "tower"),
    [
        ("gemma3", "gemma3_text", TOWER),
        ("mistral3", "mistral", TOWER | {"model_type": "pixtral"}),
        ("qwen3_5", "qwen3_5_text", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    ],
)
def test_a_model_with_a_vision_tower_loads_and_saves_as_its_decoder(whole, decoder, tower, tied, tmp_path):
    text = families.config(decoder, tie_word_embeddings=tied, final_logit_softcapping=None).to_dict()
    config = transformers.AutoConfig.for_model(whole, text_config=text, vision_config=tower, tie_word_embeddings=tied)
    original = transformers.AutoModelForImageTextToText.from_config(config).eval()
    families.load(families.save(original, tmp_path / "whole")).save(tmp_path / "text")
    saved, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text", output_loading_info=True)
    assert not any(report.values())
    assert (saved.config.model_type, saved.config.architectures) == (decoder, [type(saved).__name__])
    assert set(load_file(tmp_path / "text/model.safetensors")) <= set(saved.state_dict())
    ids = torch.arange(20)[None]
    torch.testing.assert_close(saved(ids).logits, original(input_ids=ids).logits)


def test_gpt_oss_in_mxfp4_loads_as_weights_that_can_train(tmp_path):
    families.save(families.transformer("gpt_oss", intermediate_size=32), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, rows = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((experts, rows, 1, 16), 0x22, dtype=torch.uint8)  # Each half is 1.
        weights[f"{name}_scales"] = torch.full((experts, rows, 1), 127 - 4, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = families.load(tmp_path)
    weight = model.network.layers[0].mlp.experts.down_proj
    assert (weight.dtype, weight.requires_grad, weight.unique().tolist()) == (torch.float32, True, [2**-4])
    model.save(tmp_path / "saved")
    assert load_model(tmp_path / "saved").network.layers[0].mlp.experts.down_proj.eq(2**-4).all()
