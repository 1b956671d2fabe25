import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import anabranch
import tiny
from anabranch import AnabranchError, Model, load_model
from anabranch.core.grammar import TAGS
from anabranch.model.loading import load_tokenizer

NORM = "model.norm.weight"
SPELLING = "<>/PSaeflhmrtuy\n"


@pytest.fixture
def folder(tmp_path):
    tiny.model("qwen3", attention_bias=True).save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({key: weight.clone() for key, weight in load_file(file).items()}), file, {"format": "pt"})


def configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {k: v for k, v in old.items() if "mlp" not in k}, "lack .*mlp.down_proj.weight and 5 more"),
        (lambda old: {k: v for k, v in old.items() if "lm_head" not in k}, "lack .*: lm_head.weight"),
        (lambda old: {f"_orig_mod.{k}": v for k, v in old.items()}, "lack .* hold _orig_mod.lm_head.weight"),
        (lambda old: {f"module.{k}": v for k, v in old.items()}, "lack .* hold module.lm_head.weight"),
        (lambda old: old | {NORM: old[NORM].index_fill(0, torch.tensor(5), torch.nan)}, f"NaN .* in {NORM}"),
        (lambda old: old | {NORM: old[NORM] * -torch.inf}, f"infinite values in {NORM}"),
    ],
)
@pytest.mark.parametrize("trainable", [False, True])
def test_missing_misnamed_and_damaged_tensors_are_refused_by_name(folder, change, message, trainable):
    rewrite(folder, change)
    with pytest.raises(AnabranchError, match=message):
        load_model(folder, trainable=trainable)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 64}, r"does not fit .* \[32, 48\], not \[32, 64\]"),
        ({"vocab_size": 99}, "does not fit .* lm_head.weight"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no place for model.layers.1."),
        ({"num_hidden_layers": 3, "layer_types": None}, "lack .* model.layers.2."),
        ({"attention_bias": False}, "no place for model.layers.0.self_attn.k_proj.bias"),
        ({"model_type": "llama"}, "no place for .*k_norm"),
        ({"num_hidden_layers": 3}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "sparkle"}, "sparkle"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_in_one_line(folder, cli, changes, message):
    configure(folder, **changes)
    code, _, error = cli("generate", "--model", folder, "1+1")
    assert (code, error.count("\n")) == (2, 1)
    assert re.search(message, error)


def test_a_head_for_another_task_is_left_out_with_a_warning(folder, caplog):
    whole = load_model(folder).identity()
    rewrite(folder, lambda weights: weights | {"v_head.summary.weight": torch.ones(1, 32)})
    assert load_model(folder).identity() == whole
    assert "does not use: v_head.summary.weight" in caplog.text


def test_a_missing_tokenizer_and_one_that_outgrew_the_embedding_are_refused(folder):
    with pytest.raises(AnabranchError, match="needs 19 rows in the embedding, which has 18"):
        Model(tiny.transformer("llama", 18), tiny.tokenizer())
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(AnabranchError, match="json is missing"):
        load_model(folder)


def test_without_a_generation_config_the_configs_end_token_counts_with_or_without_weights(folder):
    (folder / "generation_config.json").unlink()
    configure(folder, eos_token_id=3)
    assert load_tokenizer(folder).grammar.ends == load_model(folder).tokenizer.grammar.ends == (18, 3)


def with_alike_tags(noise, tied=False):
    """The tags' rows in the head are alike. Unless it is tied, those in the input embedding are not."""
    model = tiny.model(words=tiny.tokenizer(SPELLING + "0123456789+ "), tie_word_embeddings=tied)
    rows = list(model.tokenizer.grammar.tags)
    with torch.no_grad():
        model.network.output.weight[rows] = 0.01 + noise * torch.randn(len(rows), 32, generator=tiny.seeded(0))
    return model, rows


@pytest.mark.parametrize(("noise", "tied"), [(0, True), (0, False), (1e-5, False)])
def test_tags_on_alike_rows_draw_a_warning_and_start_anew_when_tags_are_added(tmp_path, caplog, noise, tied):
    stored, rows = with_alike_tags(noise, tied)
    stored.save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model.identity() == stored.identity()
    assert "cannot tell them apart" in caplog.text
    model.add_tags()
    head = model.network.output.weight
    means = {tag: head[model.tokenizer.hf.convert_tokens_to_ids(list(tag))].mean(0) for tag in TAGS}
    means |= dict.fromkeys(("</Path>", "</Summary>"), head[model.tokenizer.grammar.ends[0]])
    torch.testing.assert_close(head[rows], torch.stack(list(means.values())))
    inputs = [each.network.transformer.get_input_embeddings().weight for each in (model, stored)]
    assert torch.equal(*inputs) != tied


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_run_trains_from_tags_that_differ(tmp_path, lora):
    stored, rows = with_alike_tags(0)
    stored.save(tmp_path / "model")
    stage = {"name": "s", "kind": "sft", "data": [{"problem": "1+1", "response": "2"}], "steps": 1, "batch": 1}
    recipe = {"model": {"name": str(tmp_path / "model"), "lora": lora}, "stage": [stage | {"lr": 1e-6}]}
    head = load_model(anabranch.run(recipe, out=tmp_path / "run").model).network.output.weight
    for closing in ("</Path>", "</Summary>"):  # Both start as the end token, so only they may be alike.
        assert torch.pdist(head[[row for row, tag in zip(rows, TAGS, strict=True) if tag != closing]]).min() > 0.05


@pytest.mark.parametrize("quantisation", [{"quant_method": "awq", "bits": 4}, {"load_in_4bit": True}])
def test_a_quantised_format_that_cannot_run_is_refused_from_the_config(tmp_path, quantisation):
    tiny.model().save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": quantisation}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stage = {"kind": "sft", "data": [{"problem": "1", "response": "2"}], "steps": 1, "lr": 1e-3}
    with pytest.raises(AnabranchError, match="weights are quantised"):
        anabranch.load_model(tmp_path)
    with pytest.raises(AnabranchError, match="weights are quantised"):
        anabranch.dry_run({"model": {"name": str(tmp_path)}, "stage": [stage]})
