import json
import re

import pytest
import tomli_w
import torch
import transformers

import anabranch
import families
import tiny
from anabranch import Problem
from anabranch.core import scoring
from anabranch.distributed.mesh import Mesh
from anabranch.engine.engine import Engine
from anabranch.model.loading import load_for_training
from anabranch.model.network import Network
from anabranch.recipes import defaults
from anabranch.recipes.estimate import Estimator, MemoryEstimate
from anabranch.recipes.stages import Size
from anabranch.recipes.toml import load_recipe
from anabranch.storage.run_folder import RunFolder
from anabranch.tokenizer.demonstration import trace_of
from anabranch.training.packing import pack

STAGE = {"kind": "grpo", "data": "arithmetic:easy", "limit": 8, "batch": 4, "lr": 1e-3}


@pytest.fixture
def recipe(tmp_path):
    tiny.model(tags=False).save(tmp_path / "start")
    (tmp_path / "start" / "model.safetensors").unlink()
    settings = {"model": {"name": "start"}, "sampling": {"fork": "model"}, "stage": [STAGE]}
    (tmp_path / "r.toml").write_text(tomli_w.dumps(settings | {"eval": {"data": ["arithmetic:easy"], "limit": 3}}))
    return tmp_path / "r.toml"


def test_it_needs_no_weights_and_writes_nothing(cli, recipe, tmp_path):
    code, out, _ = cli("run", recipe, "--dry-run", "--json", "--out", tmp_path / "run")
    stage, evaluation = json.loads(out)
    assert (code, stage["rows"], stage["steps"], evaluation["rows"]) == (0, 8, 2, 3)
    assert stage["memory_gb"] > evaluation["memory_gb"] > 0
    assert "GB a device" in cli("run", recipe, "--dry-run")[1]
    assert not (tmp_path / "run").exists()


def test_it_finds_what_a_run_would_refuse(cli, recipe):
    code, _, error = cli("run", recipe, "--dry-run", "--set", "sampling.max_tokens=5000")
    assert (code, "context" in error) == (2, True)
    assert "torchrun" in cli("run", recipe, "--nodes", 2)[2]


def test_the_state_is_counted_exactly_and_divided_among_the_shards():
    transformer = tiny.transformer("llama", 30)
    count = sum(each.numel() for each in transformer.parameters())

    def memory(*devices, **changes):
        settings = load_recipe({"model": {"name": "x", "device": "cpu"}, "stage": [STAGE]}, changes)
        estimate = Estimator(settings, transformer.config, *devices).stage(settings.stage[0], Size(1, 1, 9, 9))
        return estimate.weights, estimate.optimiser, estimate.gradients

    assert memory() == (4 * count, 8 * count, 4 * count)
    assert memory(4, 2, **{"stage.grpo.kl": 0.1}) == (count / 2, 1.5 * count, count / 2)
    assert memory(4, 2, **{"sharding.across": "node"}) == (count, 2 * count, count)
    adapters = 2 * 2 * (32 + 32)
    lora = {"model.lora": {"rank": 2, "targets": ["q_proj"]}, "model.precision": "bf16"}
    assert memory(**lora) == (2 * count + 4 * adapters, 8 * adapters, 4 * adapters)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_layers_activations_are_near_what_autograd_keeps(tmp_path, kind, precision, lora):
    shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 1}
    tiny.model(kind, **shape).save(tmp_path / "start")
    start = {"name": "x", "device": "cpu", "precision": precision, "lora": lora}
    settings = load_recipe({"model": start, "stage": [STAGE]})
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    model = load_for_training(tmp_path / "start", Mesh(torch.device("cpu")), dtype, lora=settings.model.lora)
    problem = Problem("0", "1", response="1" * 41)
    example = scoring.as_demonstration(trace_of(problem, model.tokenizer, model.prompt, model.sampling))
    batch, targets = pack([example], model.device)
    kept, tokens, (layer,) = {}, len(batch.ids), model.network.layers

    def keep(tensor):
        size = tensor.untyped_storage().nbytes()
        if size % tokens == 0:  # Weights and their casts do not grow with the tokens, which are a prime number.
            kept[tensor.untyped_storage().data_ptr()] = size
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    layer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    layer.register_forward_hook(lambda *_: hooks.__exit__())
    model.network(batch, targets, model.bans)
    estimate = Estimator(settings, model.network.transformer.config).layer_bytes()
    assert (tokens, estimate) == (43, pytest.approx(sum(kept.values()) / tokens, rel=0.2))


def test_it_counts_the_tokens_that_a_run_then_samples_and_trains_on(tmp_path, monkeypatch, no_reports):
    tiny.model(tags=False).save(tmp_path / "start")
    recipe = {
        "model": {"name": str(tmp_path / "start")},
        "sampling": {"min_tokens": 20, "max_tokens": 20},
        "stage": [STAGE | {"reward": lambda trace, _: trace.sample}],
        "eval": {"data": ["arithmetic:easy"], "limit": 3},
    }
    stage, evaluation = anabranch.dry_run(recipe)
    sampled, trained, step, forward = [], [], Engine.step, Network.forward
    monkeypatch.setattr(Engine, "step", lambda engine: sampled.extend(advanced := step(engine)) or advanced)
    monkeypatch.setattr(Network, "forward", lambda *args, **more: trained.extend(args[1].ids) or forward(*args, **more))
    anabranch.run(recipe, out=tmp_path / "run")
    assert len(sampled) == stage["sampled_tokens"] + evaluation["sampled_tokens"]
    assert 0.85 < len(trained) / stage["trained_tokens"] <= 1  # Prompts differ in length, and share their start.


def test_the_hours_are_those_of_the_devices_that_do_each_kind_of_work(cli, recipe):
    def hours(rates, **changes):
        changes |= {"sampling.max_tokens": 900, "model.prompt": "{problem}"}  # That makes 16 times 3,600 tokens.
        return anabranch.dry_run(recipe, changes=changes, nproc=4, rates=rates)[0]["hours"]

    assert (hours((2, 1e9)), hours((1e9, 4))) == pytest.approx((2, 1), rel=0.02)
    apart = {"sharding.samplers": 1}
    assert (hours((2, 1e9), **apart), hours((1e9, 4), **apart)) == pytest.approx((8, 4 / 3), rel=0.02)
    assert "tokens sampled at 2 a second" in cli("run", recipe, "--dry-run", "--rates", 2, 4)[1]
    assert "above 0" in cli("run", recipe, "--dry-run", "--rates", 0, 1)[2]


def test_a_recipe_that_has_never_run_says_so(cli, recipe):
    lines = cli("recipes")[1].splitlines()
    assert {line.split()[0] for line in lines if "Never run" in line} >= {"pcl-reasoner", "seen", "qwen3-lora"}
    assert "Never run" in cli("run", recipe, "--dry-run", "--set", "description=Never run.")[2]


def test_split_layers_fit_the_32b_recipe_in_80_gb_and_its_sampling_goes_to_servers():
    shape = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40, "num_key_value_heads": 8}
    config = transformers.Qwen2Config(vocab_size=152064, num_hidden_layers=64, **shape)

    def offline(**changes):
        endpoint = {"stage.offline.verify.endpoint": "http://127.0.0.1:1"}
        settings = load_recipe("pcl-reasoner", {"model.device": "cuda"} | endpoint | changes)
        return Estimator(settings, config, 8, 8).stage(settings.stage[1], Size(1, 1, 51200, 128 * 51200, 67536))

    assert "sharding.tensor" in offline().advice(80e9)
    assert offline(**{"sharding.tensor": 8}).advice(80e9) == "sample on servers (engine.remote)"
    assert offline(**{"sharding.tensor": 8, "engine.remote": "http://127.0.0.1:1"}).advice(64e9) == ""


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        ({"sampling": 4e9}, []),
        ({"sampling": 6e9}, ["sharding.samplers", "engine.remote"]),
        ({"sampling_ranks": 9e9}, []),
        ({"sampling_ranks": 10e9}, ["engine.remote"]),
        ({"sampling": 10e9, "judge": 6e9}, ["engine.remote", "verify.endpoint"]),
        ({"sampling": 10e9, "activations": 6e9}, ["sharding.tensor", "sharding.offload"]),
        ({"activations": 6e9, "host": 5e9}, []),
    ],
)
def test_the_advice_names_only_settings_that_would_help(sizes, named):
    assert re.findall(r"\w+\.\w+", MemoryEstimate(weights=5e9, **sizes).advice(10e9)) == named


def test_the_default_micro_batch_is_halved_until_it_fits_and_a_given_one_is_kept():
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 16}
    config = transformers.Olmo2Config(vocab_size=100352, dtype="bfloat16", **shape)

    def tokens(free, device="cpu", **stage):
        model = {"name": "x", "device": device, "precision": "bf16", "lora": {"rank": 16}}
        settings = load_recipe({"model": model, "stage": [STAGE | stage]})
        return Estimator(settings, config).micro_batch_tokens(settings.stage[0], free)

    assert [tokens(free) for free in (1e12, 5.5e9, 1e9)] == [1024, 512, 256]
    assert (tokens(80e9, "cuda"), tokens(1e9, micro_batch_tokens=2048)) == (2048, 2048)


def test_a_resumed_stage_keeps_the_micro_batch_that_memory_first_allowed(tmp_path, monkeypatch, no_reports):
    tiny.model().save(tmp_path / "start")
    stage = STAGE | {"name": "first", "steps": 1, "sampling": {"max_tokens": 20}}

    def sizes(*stages):
        anabranch.run({"model": {"name": str(tmp_path / "start")}, "stage": stages}, out=tmp_path / "run")
        return [each["micro_batch_tokens"] for each in RunFolder(tmp_path / "run").recipe()["stage"]]

    with monkeypatch.context() as patch:
        patch.setattr(defaults, "free_bytes", lambda device: 0)
        assert sizes(stage) == [256]
    assert sizes(stage, stage | {"name": "second"}) == [256, 2048]


@pytest.mark.parametrize("family", ["gemma4_text", "gpt2", "biogpt", "ctrl"])
def test_a_family_of_an_unusual_form_gets_a_micro_batch_that_follows_its_memory(family):
    recipe = load_recipe({"model": {"name": family}, "stage": [STAGE]})
    estimator, (stage,) = Estimator(recipe, families.config(family)), recipe.stage
    assert estimator.micro_batch_tokens(stage, free=0) < estimator.micro_batch_tokens(stage, free=1e12)
