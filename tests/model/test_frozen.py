"""Weights that are held once, packed or in int8, against ordinary ones with the same values."""

import json
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import anabranch
import families
import forked
import tiny
from anabranch import AnabranchError, load_model
from anabranch.core import scoring
from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.kernels import frozen, products
from anabranch.kernels.cpu import allocators, attention, ops, paged_attention, training_layers
from anabranch.kernels.cpu.decoder import FusedDecoder
from anabranch.model import freezing, inference
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora
from anabranch.training import packing

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(autouse=True)
def tiny_models_are_packed(monkeypatch):
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", 0)


def stored(folder, kind="llama", dtype=BF16, **changes):
    model = tiny.model(kind, **changes)
    for weight in model.network.parameters():
        weight.data = weight.data.to(dtype)
    model.save(folder)
    return folder


def matrices(model):
    return [each for each in model.network.parameters() if each.ndim == 2 and not each.requires_grad]


def logits(transformer):
    with torch.no_grad():
        return transformer(torch.arange(12)[None]).logits


@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "olmo2", "gemma2"])
def test_a_loaded_model_has_its_files_values_once_and_saves_them_again(kind, dtype, tmp_path):
    folder = stored(tmp_path / "model", kind, dtype, hidden_size=40)
    model, ordinary = load_model(folder), load_model(folder, trainable=True)
    assert all(map(frozen.is_packed, matrices(model))) and inference.copied_bytes(model.network) == 0
    assert {each.held.dtype for each in matrices(model)} == {BF16 if dtype == BF16 else FP32}
    assert model.identity() == ordinary.identity()
    asked = tiny.requests(model, 2, 2, max_tokens=30)
    for found, expected in zip(tiny.sample(model, asked), tiny.sample(ordinary, asked, kernel="plain"), strict=True):
        torch.testing.assert_close(tiny.sampled_logprobs(found), tiny.sampled_logprobs(expected), atol=1e-4, rtol=0)
    model.save(tmp_path / "again")
    again, first = (AutoModelForCausalLM.from_pretrained(each, dtype=FP32) for each in (tmp_path / "again", folder))
    assert torch.equal(logits(again), logits(first))
    assert json.loads((tmp_path / "again" / "config.json").read_text())["dtype"] == "float32"


def test_a_config_that_names_a_narrower_type_than_its_files_have_rounds_nothing(tmp_path):
    stored(tmp_path, dtype=FP32)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert load_model(tmp_path).identity() == load_model(tmp_path, trainable=True).identity()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_damaged_matrix_is_still_found(quantize, tmp_path):
    file = stored(tmp_path) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(weights, file)
    with pytest.raises(AnabranchError, match=r"NaN or infinite values in model\.layers\.1\.mlp\.up_proj"):
        load_model(tmp_path, quantize=quantize)


def test_a_frozen_weight_refuses_changes_and_reads_like_any_other(tmp_path):
    network = load_model(stored(tmp_path)).network
    weight = network.output.weight
    values = frozen.plain(weight)
    for index in (3, -1, [4, 2], torch.tensor([[1], [0]]), slice(2, 5), (1, 2), values[:, 0] > 0):
        assert torch.equal(weight[index], values[index])
    assert torch.equal(weight.T * 2, values.T * 2)
    assert weight.tolist() == weight.detach().numpy().tolist() == values.tolist()
    assert network.to(CPU).float().share_memory().output.weight is weight
    for change in (
        weight.zero_,
        weight.data.zero_,
        lambda: weight.__setitem__(0, 1.0),
        lambda: torch.neg(values, out=weight),
        lambda: setattr(weight, "data", -values),
        network.double,
    ):
        with pytest.raises(AnabranchError, match="trainable=True"):
            change()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_gradient_passes_back_through_a_weight_in_parts(quantize, tmp_path, monkeypatch):
    weight = load_model(stored(tmp_path), precision="fp32", quantize=quantize).network.output.weight
    weight = weight.index_copy(0, torch.tensor([3, 20]), torch.randn(2, weight.shape[1]))
    monkeypatch.setattr(frozen, "_UNPACKED_AT_ONCE", 7 * weight.shape[1])
    gradient = torch.randn(5, len(weight))
    expected = gradient @ frozen.plain(weight)
    torch.testing.assert_close(frozen.multiply_back(gradient, weight, FP32), expected, atol=1e-4, rtol=0)


def test_frozen_weights_are_pickled_as_ordinary_ones_since_panels_depend_on_the_processor(tmp_path):
    model = load_model(stored(tmp_path, tie_word_embeddings=True))
    copied = pickle.loads(pickle.dumps(model))
    assert not any(map(frozen.is_packed, matrices(copied))) and copied.identity() == model.identity()
    torch.save(model.network.state_dict(), tmp_path / "state.pt")
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), copied.network.state_dict(), atol=0, rtol=0)


def test_inference_mode_changes_nothing(tmp_path):
    outside = load_model(stored(tmp_path / "model"))
    expected = outside.identity()
    with torch.inference_mode():
        inside = load_model(tmp_path / "model")
        assert outside.identity() == inside.identity() == expected
        outside.save(tmp_path / "again")
    assert all(map(frozen.is_packed, matrices(inside))) and load_model(tmp_path / "again").identity() == expected


@pytest.mark.parametrize("is_mapped", [True, False])
def test_only_weights_that_share_no_memory_are_erased(is_mapped, tmp_path):
    file = stored(tmp_path, dtype=FP32, hidden_size=64, head_dim=16) / "model.safetensors"
    with mock.patch.object(allocators, "erase", side_effect=allocators.erase) as erase:
        assert len(matrices(load_model(tmp_path))) == erase.call_count
    weights = {name: each.clone() for name, each in load_file(file).items()}
    queries = weights["model.layers.0.self_attn.q_proj.weight"]
    weights["model.layers.0.self_attn.o_proj.weight"] = queries.T
    weights["model.layers.0.mlp.up_proj.weight"] = queries[:48]
    weights["model.layers.1.self_attn.q_proj.weight"] = queries
    file.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_mapped)
    assert load_model(tmp_path).identity() == load_model(tmp_path, trainable=True).identity()


def test_a_matrix_that_its_family_keeps_in_fp32_stays_so(tmp_path):
    families.save(families.transformer("hunyuan_v1_moe", num_hidden_layers=1), tmp_path)
    assert load_model(tmp_path, precision="bf16").identity()["precision"] == "bf16 with fp32 weights"


@pytest.mark.parametrize("narrowest_packed", [0, 256])
def test_layer_norms_in_bf16_take_what_our_products_return(narrowest_packed, tmp_path, monkeypatch):
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", narrowest_packed)
    families.save(families.transformer("gpt_neox", num_hidden_layers=1), tmp_path)
    model = load_model(tmp_path, precision="bf16")
    (trace,) = tiny.sample(model, tiny.requests(model, 1, 1, fork="never", min_tokens=20, max_tokens=20))
    (expected,) = anabranch.score(tmp_path, [trace])
    assert (tiny.sampled_logprobs(trace) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_int8_is_part_of_the_identity_and_the_same_without_our_kernels(precision, tmp_path, monkeypatch):
    model = load_model(stored(tmp_path), precision=precision, quantize="int8")
    whole = load_model(tmp_path, precision=precision)
    assert {each.held.dtype for each in matrices(model)} == {torch.int8}
    assert model.identity()["precision"] == f"{precision} with int8 weights"
    assert model.identity()["weights"] != whole.identity()["weights"]
    traces = tiny.sample(model, tiny.requests(model, 2, 2, max_tokens=30))
    for kernels in (ops, attention, paged_attention):  # The last two would remember the first one's answer.
        monkeypatch.setattr(kernels, "available", lambda *_: False)
    twin = load_model(tmp_path, precision=precision, quantize="int8")
    assert not any(map(frozen.is_packed, matrices(twin))) and twin.identity() == model.identity()
    gaps = torch.cat(anabranch.score(twin, traces)) - torch.cat([*map(tiny.sampled_logprobs, traces)])
    assert gaps.abs().mean() < (1e-5 if precision == "fp32" else 0.05)


def adapted(folder, quantize, precision=FP32):
    model = load_for_training(folder, Mesh(CPU), precision, tags=TAGS, lora=Lora(rank=3, alpha=5), quantize=quantize)
    with torch.no_grad():
        for number, each in enumerate(model.network.parameters()):
            if each.requires_grad:
                each.add_(0.1 * torch.randn(each.shape, generator=tiny.seeded(number)))
    model.sampling = model.sampling.replace(fork="always", max_tokens=40)
    return model


def scores_and_gradients(model, traces):
    scores = model.network(*packing.pack([*map(scoring.as_sampled, traces)], CPU), model.bans)
    trained = [each for each in model.network.parameters() if each.requires_grad]
    return scores, *torch.autograd.grad(scores.sum(), trained)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize(
    ("kind", "quantize", "changes"),
    [
        ("llama", None, {"tie_word_embeddings": True, "spare_rows": 0, "attention_bias": True}),
        ("olmo2", "int8", {}),
        ("gemma2", "int8", {}),
    ],
)
def test_lora_on_frozen_weights_samples_and_trains_as_peft_does(
    kind, quantize, changes, has_kernels, tmp_path, monkeypatch
):
    stored(tmp_path, kind, tags=False, **changes)
    if not has_kernels:
        monkeypatch.setattr(products, "is_mixed", lambda device, precision: False)
    model = adapted(tmp_path, quantize)
    view = model.for_sampling()
    kernel = "compiled" if has_kernels else "plain"
    backbone = inference.prepare_for_inference(view.network, kernel).transformer.model
    assert isinstance(backbone, FusedDecoder) == has_kernels
    traces = tiny.sample(view, tiny.requests(model, 2, 2), kernel=kernel)
    found = scores_and_gradients(model, traces)
    torch.testing.assert_close(found[0], torch.cat([*map(tiny.sampled_logprobs, traces)]), atol=1e-4, rtol=0)
    weights = dict(model.network.named_parameters())
    model.network = model.network.with_weights({name: frozen.plain(each) for name, each in weights.items()})
    for module in model.network.modules():
        vars(module).pop("forward", None)
    for ours, pefts in zip(found, scores_and_gradients(model, traces), strict=True):
        assert tiny.relative_error(ours, pefts) < 1e-4


def test_nothing_trains_in_a_model_whose_adapter_was_merged_and_frozen(tmp_path):
    adapted(stored(tmp_path / "base"), None).save(tmp_path / "adapter")
    assert not any(each.requires_grad for each in load_model(tmp_path / "adapter").network.parameters())


def test_adding_tags_changes_no_other_row_of_a_table_in_int8(tmp_path):
    model = load_model(stored(tmp_path, tags=False, spare_rows=0), precision="bf16", quantize="int8")
    before = frozen.plain(model.network.output.weight, FP32)
    model.add_tags()
    after = frozen.plain(model.network.output.weight, FP32)
    assert (
        model.network.output.weight.in_int8 and len(after) > len(before) and torch.equal(after[: len(before)], before)
    )


def test_a_run_under_int8_is_exact_and_its_adapter_keeps_the_rounded_base(tmp_path):
    base = stored(tmp_path / "base", tags=False)
    rows = [{"problem": str(i), "answer": 1, "response": f"{forked.BLOCK}1"} for i in range(4)]
    common = {"data": rows, "batch": 4, "lr": 2e-2, "steps": 2}
    rl = {"kind": "grpo", "samples": 3, "kl": 0.1, "reward": lambda trace, _: trace.sample}
    model = {"name": str(base), "lora": {"rank": 4}, "quantize": "int8"}
    sampling = {"max_tokens": 40, "fork": "always"}
    recipe = {"model": model, "sampling": sampling, "stage": [common | {"kind": "sft"}, common | rl]}
    done = anabranch.run(recipe, out=tmp_path / "run")
    assert max(row["logprob_gap"] for row in forked.metrics(done.folder)[-2:]) < 1e-4
    trained = load_model(done.folder, trainable=True)
    assert freezing.is_quantized(trained.network)
    traces = tiny.sample(trained.for_sampling(), tiny.requests(trained, 2, 2))
    expected = torch.cat([*map(tiny.sampled_logprobs, traces)])
    exported = anabranch.export_model(done.folder, out=tmp_path / "exported")
    for loaded in (load_model(done.folder), load_model(done.folder, quantize="int8"), load_model(exported)):
        torch.testing.assert_close(torch.cat(anabranch.score(loaded, traces)), expected, atol=1e-4, rtol=0)
    with pytest.raises(AnabranchError, match=r"cannot be sharded.*leave out quantize"):
        anabranch.dry_run(recipe, changes={"sharding.offload": True})
    with pytest.raises(AnabranchError, match=r"cannot be sharded.*start from an export"):
        anabranch.dry_run(recipe | {"model": {"name": str(done.folder), "lora": model["lora"]}}, nproc=2)


def test_experts_that_peft_adapts_beside_frozen_layers_are_merged_for_servers(tmp_path):
    model = adapted(families.save(families.transformer("deepseek_v3", num_hidden_layers=2), tmp_path / "base"), "int8")
    model.save_for_servers(tmp_path / "merged")
    traces = tiny.sample(model.for_sampling(), tiny.requests(model, 1, 1))
    (found,) = anabranch.score(tmp_path / "merged", traces)
    torch.testing.assert_close(found, tiny.sampled_logprobs(traces[0]), atol=1e-4, rtol=0)


def test_what_int8_cannot_do_is_refused(tmp_path):
    stored(tmp_path / "base")
    with pytest.raises(AnabranchError, match="cannot train"):
        load_model(tmp_path / "base", trainable=True, quantize="int8")
    with pytest.raises(AnabranchError, match="must be 'int8'"):
        load_model(tmp_path / "base", quantize="int4")
    recipe = {"model": {"name": "x", "quantize": "int8"}, "stage": [{"kind": "sft", "data": "x", "lr": 1}]}
    with pytest.raises(AnabranchError, match=r"needs a \[model.lora\]"):
        anabranch.run(recipe, out=tmp_path / "run")
