import pytest
import torch

import tiny
from anabranch.core import scoring
from anabranch.model.settings import Lora
from anabranch.training import shared_prefix
from anabranch.training.learner import Learner
from anabranch.training.settings import LearnerSettings


@pytest.mark.parametrize("problems", [1, 3])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("variant", ["fp32", "bf16", "lora"])
def test_a_shared_start_saves_rows_and_changes_no_score_or_gradient(variant, checkpoint, problems, monkeypatch):
    model = tiny.model("qwen3", precision=torch.bfloat16 if variant == "bf16" else torch.float32)
    traces = tiny.sample(model, tiny.requests(model, problems, 2, fork="always", max_tokens=40))
    if variant == "lora":
        model.adapt(Lora(rank=2), "base")
    examples, rows = [scoring.as_sampled(trace) for trace in traces], []
    learner = Learner(model, LearnerSettings(lr=0, micro_batch_tokens=1, checkpoint_activations=checkpoint), steps=1)
    model.network.transformer.model.norm.register_forward_pre_hook(lambda _, states: rows.append(states[0].shape[1]))

    def outcome(min_saved_tokens):
        monkeypatch.setattr(shared_prefix, "_MIN_SAVED_TOKENS", min_saved_tokens)
        rows.clear()
        _, scores = learner.backward(examples, lambda scores, members: (members[0] - 0.5) * scores.sum(), 1)
        gradient = torch.cat([each.grad.flatten() for each in model.network.parameters() if each.requires_grad])
        model.network.zero_grad()
        return sum(rows), (torch.cat(scores), gradient, torch.cat(learner.score(examples)))

    rows_apart, expected = outcome(10**6)
    rows_shared, found = outcome(1)
    shared = len(shared_prefix.worth_sharing(examples, len(examples)))
    assert shared >= len("1+2+3+4+5+6 ")
    assert rows_apart - rows_shared == shared * (len(examples) - 2)  # The backward pass computes it again.
    for one, other in zip(found, expected, strict=True):
        assert tiny.relative_error(one, other) < (0.05 if variant == "bf16" else 1e-5)
