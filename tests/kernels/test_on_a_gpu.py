"""Whole models and runs on a real GPU. `benchmarks/gpu.py` runs these."""

import pytest
import torch

import anabranch
import families
import forked
import tiny
from anabranch.core import scoring
from anabranch.kernels.cuda import compiled_layers
from anabranch.kernels.plain import PlainAttention
from anabranch.training import packing, passes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICE = torch.device("cuda")


@pytest.fixture(autouse=True)
def nothing_falls_back(capsys, monkeypatch):
    monkeypatch.setattr(compiled_layers, "_MIN_HIDDEN_SIZE", 0)
    yield
    assert fallbacks(capsys) == []


def fallbacks(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "more slowly" in line]


def gaps(scores, traces):
    return (scores.cpu() - torch.cat([*map(tiny.sampled_logprobs, traces)])).abs()


@pytest.mark.parametrize(("precision", "limit"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("gemma2", {"sliding_window": 64})])
def test_the_sampler_the_trainer_and_the_dense_mask_agree(kind, changes, precision, limit):
    model = tiny.moved(tiny.model(kind, head_dim=64, **changes), DEVICE, precision)

    def gradient(traces, **how):
        scores = model.network(*packing.pack([*map(scoring.as_sampled, traces)], DEVICE, **how), model.bans)
        scores.sum().backward()
        assert gaps(scores, traces).mean() < limit
        return tiny.gradient(model)

    for join in ("merge", "reencode"):
        traces = tiny.sample(model, tiny.requests(model, 4, 2, join=join, paths=3, min_tokens=200, max_tokens=320))
        model.network.compile_layers(False)
        expected = gradient(traces, attention=PlainAttention)
        model.network.compile_layers(True)
        for checkpoint in (True, False):
            model.network.checkpoint_activations(checkpoint)
            assert tiny.relative_error(gradient(traces), expected) < 2 * limit


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_5_text", {}), ("gpt_oss", {}), ("qwen3_moe", {"head_dim": 16}), ("deepseek_v3", {})]
)
def test_in_other_families_the_typical_token_is_scored_as_it_was_sampled(family, changes, tmp_path, capsys):
    model = families.load(families.save(families.transformer(family, **changes), tmp_path))
    traces = families.sample(model, model.sampling.join)
    if not model.network.is_recurrent:  # A trainable model's experts are in fp32.
        (warning,) = fallbacks(capsys)
        assert "without CUDA graphs" in warning
    scored = torch.cat([each for _, each in passes.passes(model, [*map(scoring.as_sampled, traces)], 4096)])
    scored.sum().backward()
    assert gaps(scored, traces).median() < 0.03


@pytest.mark.parametrize(
    "changes", [{}, {"model.lora.rank": 4}, {"model.precision": "fp16"}, {"sharding.offload": True}], ids=str
)
def test_every_kind_of_stage_trains_on_what_it_sampled(changes, tmp_path):
    recipe = forked.write_study(tmp_path, tiny.model(tags=False, spare_rows=0, tie_word_embeddings=True, head_dim=16))
    run = anabranch.run(recipe, out=tmp_path / "run", changes=changes)
    by_step = [row["logprob_gap"] for row in forked.metrics(run.folder) if row["stage"] == "rl"]
    assert list(run.results) == ["base", "cold", "rl", "off"]
    assert len(by_step) == 3 and max(by_step) < 0.05


def test_experts_in_bf16_are_sampled_through_cuda_graphs(tmp_path):
    model = anabranch.load_model(families.save(families.transformer("qwen3_moe", head_dim=16), tmp_path))
    model.prompt = tiny.BARE
    traces = families.sample(model, "merge")
    scored = torch.cat(passes.score(model, [*map(scoring.as_sampled, traces)], 4096))
    assert gaps(scored, traces).median() < 0.03
