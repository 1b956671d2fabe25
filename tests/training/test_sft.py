import pytest
import torch

import tiny
from anabranch import AnabranchError, Problem
from anabranch.training.corpus import Corpus
from anabranch.training.settings import SftStage
from anabranch.training.sft import Sft, dft_loss


def sft(model, responses, max_length=1000, pack_tokens=None, **settings):
    stage = SftStage(**{"name": "sft", "kind": "sft", "data": "-", "lr": 1e-2, "steps": 60, "batch": 1} | settings)
    problems = [Problem(str(i), "1+2", response=response) for i, response in enumerate(responses)]
    dataset = Corpus("sft", model.tokenizer, tiny.BARE, model.sampling, max_length).demonstrations(problems)
    return Sft(model, stage, dataset, pack_tokens)


def test_demonstrations_in_one_pack_do_not_see_each_other():
    responses = ["12", "3456", "789+0"]
    with tiny.recorded_gradients() as gradients:
        packed = sft(tiny.model(), responses, pack_tokens=99).step(1).metrics
        apart = sft(tiny.model(), responses, batch=3, micro_batch_tokens=1).step(1).metrics
    assert packed["trained_tokens"] == apart["trained_tokens"] == 14
    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-5)
    assert tiny.relative_error(*gradients) < 1e-5


def test_fp16_scales_the_loss_skips_an_overflow_and_then_follows_fp32():
    def first_moment(trainer):
        return torch.cat([state["exp_avg"].flatten() for state in trainer.learner.optimizer.state.values()])

    responses = ["12", "3456"]
    expected = sft(tiny.model(), responses, batch=2, max_grad_norm=0)
    expected.step(1)
    model = tiny.model(precision=torch.float16)
    before = model.fingerprint()
    trainer = sft(model, responses, batch=2, max_grad_norm=0)
    trainer.learner.scaler.load_state_dict(trainer.learner.scaler.state_dict() | {"scale": 2.0**22})
    assert trainer.step(1).metrics["grad_norm"] is None
    assert model.fingerprint() == before
    rows = (trainer.step(step).metrics for step in range(2, 30))
    applied = next(row for row in rows if row["grad_norm"] is not None)
    assert 1 < applied["loss_scale"] < 2**22
    assert tiny.relative_error(first_moment(trainer), first_moment(expected)) < 0.02


def test_after_sft_under_reencode_a_stock_generate_closes_its_blocks_and_stops():
    text = "1<Parallel><Path>23</Path></Parallel>\n<Summary>4</Summary>5"
    model = tiny.model(words=tiny.tokenizer(pad_token="<|end|>"))
    model.sampling = model.sampling.replace(join="reencode")
    trainer = sft(model, [text])
    assert [trainer.step(step).metrics["loss"] for step in range(1, 61)][-1] < 0.1
    prompt = model.tokenizer.encode("1+2\n")
    found = tiny.stock(model).generate(
        torch.tensor([prompt]), max_new_tokens=30, eos_token_id=model.tokenizer.grammar.ends[0]
    )
    assert model.tokenizer.hf.decode(found[0, len(prompt) :]) == text + "<|end|>"


def test_unusable_demonstrations_are_dropped_and_counted(caplog):
    sft(tiny.model(), ["12", "<Path>", "1" * 50], max_length=40)
    assert "keeps 1 demonstrations and drops 2: 1 <Path> in the main chain; 1 longer than 40" in caplog.text
    with pytest.raises(AnabranchError, match="no usable demonstration"):
        sft(tiny.model(), ["1" * 50], max_length=40)


def test_dft_scales_each_tokens_gradient_by_its_probability():
    probabilities = torch.tensor([0.9, 0.5, 0.01])
    logprobs = probabilities.log().requires_grad_()
    dft_loss(logprobs).sum().backward()
    torch.testing.assert_close(logprobs.grad, -probabilities)
