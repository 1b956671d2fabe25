"""Weights that are stored in bf16, and arithmetic in bf16, in models that are wide enough for the CPU's own layers."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import tiny
from anabranch import load_model
from anabranch.core import scoring
from anabranch.distributed.mesh import Mesh
from anabranch.kernels import check, frozen
from anabranch.kernels.cpu import ops, training_layers
from anabranch.kernels.cpu.decoder import FusedDecoder
from anabranch.model import freezing, inference
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora
from anabranch.training import packing
from anabranch.training.learner import Learner
from anabranch.training.settings import LearnerSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="there is no C compiler")

FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def any_width(monkeypatch):
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", 0)


@pytest.fixture
def published(tmp_path):
    tiny.model("qwen3").save(tmp_path / "trained")
    load_model(tmp_path / "trained", precision="bf16").save(tmp_path / "published")
    return tmp_path / "published"


def dtypes(model):
    """The types that the weights are held in."""
    return {each.held.dtype if frozen.is_packed(each) else each.dtype for each in model.network.parameters()}


def sample(model, **engine):
    return tiny.sample(model, tiny.requests(model, 2, 2, fork="always", max_tokens=50), **engine)


def learner(model):
    return Learner(model, LearnerSettings(lr=1e-2), steps=1)


def backward(model, traces):
    examples = [scoring.as_sampled(trace) for trace in traces]
    return torch.cat(learner(model).backward(examples, lambda scores, _: scores.sum(), 1)[1])


def sampled_logprobs(traces):
    return torch.cat([tiny.sampled_logprobs(trace) for trace in traces])


@pytest.mark.parametrize("kernel", ["plain", "packed", "compiled"])
def test_published_weights_stay_in_bf16_and_change_no_result(published, kernel):
    narrow, wide = load_model(published), load_model(published, trainable=True)
    assert (dtypes(narrow), dtypes(wide)) == ({FP32, BF16}, {FP32})
    found, expected = sample(narrow, kernel=kernel), sample(wide, kernel=kernel)
    assert [trace.ids for trace in found] == [trace.ids for trace in expected]
    torch.testing.assert_close(sampled_logprobs(found), sampled_logprobs(expected), atol=1e-5, rtol=0)


def test_their_identity_and_their_saved_files_are_those_of_fp32_weights(published, tmp_path):
    narrow, wide = load_model(published), load_model(published, trainable=True)
    assert narrow.identity() == wide.identity()
    narrow.save(tmp_path / "again")
    assert {weight.dtype for weight in load_file(tmp_path / "again/model.safetensors").values()} == {FP32}
    assert dtypes(narrow) == {FP32, BF16}


def test_trained_weights_are_not_rounded(published):
    assert dtypes(load_model(published.with_name("trained"))) == {FP32}


def test_a_lora_base_stays_in_bf16_and_trains_and_merges_as_in_fp32(published, tmp_path):
    results = []
    for name in ("narrow", "wide"):
        model = load_for_training(published, Mesh(torch.device("cpu")), FP32, lora=Lora(rank=2))
        assert dtypes(model) == {FP32, BF16}
        if name == "wide":
            trained = [each for each in model.network.parameters() if each.requires_grad]
            freezing.thaw(model.network.float())
            model.network.requires_grad_(False)
            for each in trained:
                each.requires_grad_()
            assert dtypes(model) == {FP32}
        backward(model, sample(model.for_sampling()))
        gradient = torch.cat([each.grad.flatten() for each in model.network.parameters() if each.requires_grad])
        with torch.no_grad():
            for each in model.network.parameters():
                if each.requires_grad:
                    each += 1e-3
        model.save_for_servers(tmp_path / name)
        results.append((gradient, load_file(tmp_path / name / "model.safetensors")))
    assert tiny.relative_error(results[0][0], results[1][0]) < 1e-5
    torch.testing.assert_close(results[0][1], results[1][1], atol=0, rtol=0)


@pytest.mark.parametrize("kernel", ["plain", "packed", "compiled"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gemma"])
def test_in_bf16_the_sampler_and_the_trainer_agree_and_the_gradient_is_near_that_of_fp32(kind, kernel):
    half, full = tiny.model(kind, precision=BF16), tiny.model(kind)
    backbone = inference.prepare_for_inference(half.network, "compiled").transformer.model
    assert isinstance(backbone, FusedDecoder)
    traces = sample(half, kernel=kernel)
    assert (backward(half, traces) - sampled_logprobs(traces)).abs().mean() < 0.02
    backward(full, traces)
    assert 1e-4 < tiny.relative_error(tiny.gradient(half), tiny.gradient(full)) < 0.05


def test_training_in_bf16_copies_no_weight():
    model = tiny.model(precision=BF16)
    batch = packing.pack([scoring.as_sampled(sample(model)[0])], model.device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model.network(*batch, model.bans)
    matrices = {each.data_ptr() for each in model.network.parameters() if each.ndim == 2}
    assert len(matrices - {tensor.data_ptr() for tensor in kept}) == 1  # The input embedding needs only its ids.


def test_only_the_learner_adds_to_gradients_behind_autograds_back():
    model = tiny.model(tie_word_embeddings=True)
    traces = sample(model)
    backward(model, traces)
    weights = list(model.network.parameters())
    scores = model.network(*packing.pack([scoring.as_sampled(trace) for trace in traces], model.device), model.bans)
    returned = torch.cat([each.flatten() for each in torch.autograd.grad(scores.sum(), weights)])
    backward(model, traces)
    assert tiny.relative_error(tiny.gradient(model), 2 * returned) < 1e-5


def test_a_norm_with_a_zero_weight_has_the_plain_gradient():
    norm = tiny.model().network.transformer.model.norm
    norm.weight.data[3] = 0
    states = torch.randn(5, len(norm.weight), requires_grad=True)
    outputs = norm(states), type(norm).forward(norm, states)
    torch.testing.assert_close(*[torch.autograd.grad(each.sum(), [states, norm.weight]) for each in outputs])


def test_one_token_that_rounding_flips_does_not_refuse_a_model_in_half_precision():
    expected = torch.ones(3, 8)
    one_off, two_off = expected * torch.tensor([[4], [1], [1]]), expected * torch.tensor([[1.2], [1.2], [1]])
    assert check.outputs_agree(one_off, expected, BF16)
    assert not check.outputs_agree(one_off, expected, FP32) and not check.outputs_agree(two_off, expected, BF16)


@pytest.mark.parametrize(
    ("precision", "native", "says"), [(FP32, True, True), (FP32, False, False), (BF16, True, False)]
)
def test_bf16_is_suggested_only_where_it_would_be_faster(precision, native, says, monkeypatch, capsys):
    monkeypatch.setattr(ops, "multiplies_bf16", lambda: native)
    inference.announce(tiny.model(precision=precision).network, torch.device("cpu"), chosen_for_user=True)
    said = capsys.readouterr().err
    assert f"on the CPU in {'fp32' if precision == FP32 else 'bf16'}" in said
    assert ("faster with the precision bf16" in said) == says
