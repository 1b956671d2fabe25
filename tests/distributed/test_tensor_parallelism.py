import shutil

import pytest
import torch

import families
import forked
import tiny
from anabranch import AnabranchError, Problem, dry_run
from anabranch.core import scoring
from anabranch.distributed.mesh import Mesh, joined
from anabranch.distributed.settings import Sharding
from anabranch.model import head
from anabranch.model.loading import load_for_training
from anabranch.tokenizer.demonstration import trace_of
from anabranch.training import passes

SPLIT = {"sharding.tensor": 2}
JOBS = {
    "still": forked.STILL,
    "lora": forked.STILL | {"model.lora.rank": 3},
    "moving": {"stage.rl.advantage": "path-credit"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tensor")


@pytest.fixture(scope="module")
def recipe(folder):
    recipe = forked.write_study(folder)
    forked.run_all(recipe, {folder / "one" / name: changes for name, changes in JOBS.items()})
    return recipe


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=forked.full)])
def test_split_layers_give_the_gradients_of_one_rank_in_every_kind_of_stage(ranks, recipe, folder, tmp_path):
    jobs = {tmp_path / name: changes | SPLIT for name, changes in JOBS.items()}
    forked.call(forked.run_all, recipe, jobs, ranks=ranks)
    for name in JOBS:
        assert forked.gradient_error(tmp_path / name, folder / "one" / name) < (1e-3 if name == "moving" else 1e-5)
        forked.assert_close_runs(tmp_path / name, folder / "one" / name)


def test_checkpoints_move_between_layouts_and_fp16_works(recipe, folder, tmp_path):
    def longer(steps):
        return JOBS["moving"] | {"stage.off.steps": steps}

    for name in ("moved", "stayed"):
        shutil.copytree(folder / "one/moving", tmp_path / name)
    half = {"model.precision": "fp16", "eval.data": []} | forked.everywhere(steps=1) | SPLIT
    forked.call(forked.run_all, recipe, {tmp_path / "moved": longer(4) | SPLIT, tmp_path / "half": half}, ranks=2)
    forked.run_all(recipe, {tmp_path / name: longer(5) for name in ("moved", "stayed")})
    assert forked.gradients(tmp_path / "moved")[0].norm() > 0
    torch.testing.assert_close(
        forked.weights(tmp_path / "moved"), forked.weights(tmp_path / "stayed"), atol=5e-6, rtol=0
    )
    assert forked.metrics(tmp_path / "half")[1]["logprob_gap"] < 0.01


def gradients(model, examples):
    for _, logprobs in passes.passes(model, examples, 4096):
        logprobs.sum().backward()
    whole = model.shards.whole if model.shards else torch.clone
    return torch.cat([whole(each.grad).flatten() for each in model.network.parameters()])


FAMILIES = {
    "qwen2": {},
    "qwen3": {"hidden_size": 256, "initializer_range": 0.07},
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 30},
    "gemma2": {},
    "gemma3_text": {"tie_word_embeddings": True},
}


def compare_families(folder):
    head._CHUNK_LOGITS = 1000
    with joined("cpu", Sharding(tensor=2)) as mesh:
        for family in FAMILIES:
            one, split = families.load(folder / family), load_for_training(folder / family, mesh, torch.float32)
            examples = [*map(scoring.as_sampled, families.sample(one, "merge"))]
            assert split.network.shapes == one.network.shapes
            assert tiny.relative_error(gradients(split, examples), gradients(one, examples)) < 1e-5, family


def test_biases_norms_windows_caps_and_an_odd_vocabulary_split_exactly(tmp_path):
    for family, changes in FAMILIES.items():
        families.save(families.transformer(family, vocab_size=41, **changes), tmp_path / family)
    forked.call(compare_families, tmp_path, ranks=2)


def kept_bytes(model, example):
    """What the forward pass leaves for the backward pass, in as far as it grows with the tokens."""
    storages = {}

    def keep(tensor):
        if any(size > 790 for size in tensor.shape):  # No weight has so long a side.
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        for _, logprobs in passes.passes(model, [example], 4096):
            total = sum(storage.nbytes() for storage in storages.values())
            logprobs.sum().backward()
    return total


def compare_activations(folder):
    with joined("cpu", Sharding(tensor=2)) as mesh:
        one, split = (load_for_training(folder, each, torch.float32) for each in (Mesh(mesh.device), mesh))
        problem = Problem("0", "1", response="12" * 800)
        example = scoring.as_demonstration(trace_of(problem, one.tokenizer, one.prompt, one.sampling))
        assert 0 < kept_bytes(split, example) < 0.6 * kept_bytes(one, example)


def test_each_rank_keeps_about_half_of_the_activations(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "max_position_embeddings": 2048}
    tiny.model(num_hidden_layers=4, **shape).save(tmp_path)
    forked.call(compare_activations, tmp_path, ranks=2)


@pytest.mark.parametrize(
    ("family", "nproc", "tensor", "message"),
    [
        ("llama", 3, 2, "needs 2 ranks, or 4"),
        ("llama", 4, 4, "2 key-value heads"),
        ("qwen3_moe", 2, 2, "cannot split qwen3_moe, because of its mlp.experts"),
        ("olmo2", 2, 2, "cannot split olmo2"),
        ("qwen3_5_text", 2, 2, "linear_attn"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_weights_load(family, nproc, tensor, message, tmp_path):
    families.config(family).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    recipe = {"model": {"name": str(tmp_path)}, "stage": [{"kind": "grpo", "data": "arithmetic", "limit": 4, "lr": 1}]}
    with pytest.raises(AnabranchError, match=message):
        dry_run(recipe, changes={"sharding.tensor": tensor}, nproc=nproc)
