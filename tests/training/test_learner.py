import pytest
import torch

import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.training import passes
from anabranch.training.learner import Learner, learning_rate
from anabranch.training.settings import LearnerSettings


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [3, 3, 3, 3]), ("linear", [3, 2.5, 2, 1.5]), ("cosine", [3, 2.7071, 2, 1.2929])],
)
def test_schedules(schedule, expected):
    settings = LearnerSettings(lr=3, min_lr=1, warmup=1 / 3, schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx([1.5, 3, *expected], abs=1e-4)


def test_a_non_finite_loss_or_gradient_is_never_applied():
    model = tiny.model()
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    learner, before = Learner(model, LearnerSettings(lr=1), 1), model.fingerprint()
    with pytest.raises(AnabranchError, match="problems 0"):
        learner.backward(examples, lambda scores, _: scores.sum() * torch.nan, 1)
    learner.backward(examples, lambda scores, _: (scores * 0).sqrt().sum(), 1)
    with pytest.raises(AnabranchError, match="not finite"):
        learner.update(1)
    assert model.fingerprint() == before


def test_the_gradient_is_clipped_after_its_norm_is_reported():
    model = tiny.model()
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    learner = Learner(model, LearnerSettings(lr=1, max_grad_norm=0.5, betas=(0, 0.9)), 1)
    learner.backward(examples, lambda scores, _: scores.sum(), 1)
    gradients = {each: each.grad.clone() for each in model.network.parameters()}
    norm = torch.cat([each.flatten() for each in gradients.values()]).norm().item()
    assert 1 < learner.update(1)["grad_norm"] == pytest.approx(norm)
    for parameter, gradient in gradients.items():  # With a first beta of 0, AdamW's first moment is what it applied.
        torch.testing.assert_close(learner.optimizer.state[parameter]["exp_avg"], gradient * 0.5 / norm)


def test_the_norm_of_a_very_large_gradient_is_right():
    learner = Learner(tiny.model(), LearnerSettings(lr=0), steps=1)
    gradient = torch.full((2**14, 2**12), 0.1)
    assert learner._norm([gradient]) == pytest.approx(0.1 * 2**13, rel=1e-5)


def test_only_the_forward_pass_offloads_what_it_saves_and_never_the_heads_weight(monkeypatch):
    model, saved = tiny.model(), []
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    counting = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", lambda: counting)
    for _, logprobs in passes.passes(model, examples, 4096, offload_activations=True):
        in_forward = len(saved)
        logprobs.square().sum().backward()
    assert len(saved) == in_forward > 0
    assert model.network.output.weight.data_ptr() not in {each.data_ptr() for each in saved}
