from dataclasses import replace

import pytest
import torch

import anabranch
import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.kernels.cpu import training_layers
from anabranch.model.settings import Lora
from edited import with_tokens


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_scores_are_the_samplers_and_one_backward_pass_serves_many_micro_batches(join, monkeypatch):
    monkeypatch.setattr(training_layers, "_MIN_HIDDEN_SIZE", 0)
    model = tiny.model()
    traces = tiny.sample(model, tiny.requests(model, join=join, fork="always", temperature=0.7, max_tokens=60))[::-1]
    scores = anabranch.score(model, iter(traces), micro_batch_tokens=100)
    torch.testing.assert_close(scores, [tiny.sampled_logprobs(trace) for trace in traces], atol=1e-4, rtol=0)
    weights = torch.randn(len(traces), generator=tiny.seeded(0))
    sum(weight * each.sum() for weight, each in zip(weights, scores, strict=True)).backward()
    found = tiny.gradient(model)
    expected = tiny.plain_gradient(model, [scoring.as_sampled(trace) for trace in traces], weights)
    assert tiny.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("lora", [False, True])
def test_a_trainable_model_samples_from_its_new_weights_after_an_optimiser_step(lora, tmp_path):
    model = tiny.model()
    model.save(folder := tmp_path / "model")
    if lora:
        model.adapt(Lora(rank=2), str(folder))
        model.save(folder := tmp_path / "adapter")
    model = anabranch.load_model(folder, trainable=True)
    optimizer = torch.optim.AdamW(model.network.parameters(), 1e-2)
    sampling = anabranch.Sampling(fork="always", max_tokens=40)
    before = anabranch.generate(model, "1+2", samples=2, sampling=sampling)
    (-torch.cat(anabranch.score(model, before)).sum()).backward()
    optimizer.step()
    assert torch.cat(anabranch.score(model, before)).sum() > sum(tiny.sampled_logprobs(t).sum() for t in before) + 1
    after = anabranch.generate(model, "1+2", samples=2, sampling=sampling)
    expected = [tiny.sampled_logprobs(trace) for trace in after]
    torch.testing.assert_close(anabranch.score(model, after), expected, atol=1e-4, rtol=0)


def test_a_folder_is_scored_without_gradients_and_what_cannot_be_scored_is_refused(tmp_path):
    model = tiny.model()
    model.save(tmp_path / "model")
    (trace,) = tiny.sample(model, tiny.requests(model, 1, 1, fork="always", max_tokens=40))
    all_forced = with_tokens(trace, logprobs=[None] * len(trace.ids))
    scored, empty = anabranch.score(tmp_path / "model", [trace, all_forced])
    assert (scored.requires_grad, len(empty), anabranch.score(model, [])) == (False, 0, [])
    assert len(anabranch.score(model, [all_forced])[0]) == 0
    for wrong in (trace, [trace.to_row()], "text"):
        with pytest.raises(AnabranchError, match="list of traces"):
            anabranch.score(model, wrong)
    for other in (tiny.model(tags=False), tiny.model(words=tiny.tokenizer(tiny.LETTERS + "a"))):
        with pytest.raises(AnabranchError, match="tokens or tags"):
            anabranch.score(other, [trace])
    with pytest.raises(AnabranchError, match="context"):
        anabranch.score(model, [replace(trace, prompt_ids=[1] * 2000)])
