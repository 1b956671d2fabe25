from dataclasses import replace

import pytest
import torch
from trainers import grpo

import tiny
from anabranch.core import scoring
from anabranch.core.grammar import NEXT, PLAN_END
from anabranch.core.problem import Problem
from anabranch.tokenizer.demonstration import trace_of
from anabranch.training import passes
from anabranch.training.rl.path_credit import credit_paths
from anabranch.training.rl.rollouts import RolloutGroup
from edited import with_tokens


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_a_rejoined_subset_scores_as_a_response_that_had_only_those_paths(join):
    model = tiny.model()
    traces = tiny.sample(model, tiny.requests(model, join=join, paths=3, min_tokens=250, max_tokens=320))
    trace = next(trace for trace in traces if len(trace.spans) > 2)
    span, following = trace.spans[1:3]
    subsets = [[0, 1, 2], [1, 2], [0, 2], [1]]
    (rejoined,) = passes.score(model, [scoring.as_rejoined(trace, 1, subsets)], 2048)
    for subset, found in zip(subsets, rejoined.tensor_split(4), strict=True):
        left_out = {index for number, path in enumerate(span.paths) if number not in subset for index in path}
        kept = [index for index in range(following.start + 1) if index not in left_out]
        alone = with_tokens(trace, [trace.ids[i] for i in kept], [trace.logprobs[i] for i in kept])
        (expected,) = passes.score(model, [scoring.as_offline(alone)], 2048)
        after_block = sum(trace.logprobs[i] is not None for i in kept if i >= span.paths[-1].stop)
        torch.testing.assert_close(found, expected[-after_block:], atol=1e-4, rtol=0)


def test_a_path_and_its_item_get_the_advantage_by_what_the_path_added():
    model = tiny.model(plan=True)
    text = "1<Parallel><Plan>2<Next>3</Plan><Path>2\n4</Path><Path>3\n5</Path></Parallel>\n<Summary>6</Summary>7"
    trace = trace_of(Problem("0", "1", response=text), model.tokenizer, tiny.BARE, model.sampling)
    sampled = [token for token, logprob in zip(trace.ids, trace.logprobs, strict=True) if logprob is not None]
    group = RolloutGroup([replace(trace, advantage=2.0)], True)
    # Without path 1 the rest is likelier, and without path 2 it loses 6 nats. So they count as 1 and as 7.
    (credited,) = credit_paths([group], lambda examples: [torch.tensor([-1.0, -0.5, -7.0])])
    by_token = dict(zip(sampled, credited.traces[0].sampled_advantages, strict=True))
    digits = [by_token[model.tokenizer.encode(digit)[0]] for digit in "1234567"]
    assert digits == [2, 0.5, 3.5, 0.5, 3.5, 2, 2]
    assert [by_token[trace.grammar.id_of(tag)] for tag in (NEXT, PLAN_END)] == [2, 2]


@pytest.mark.parametrize(("paths", "is_alike"), [(1, True), (3, False)])
def test_a_step_differs_from_the_groups_advantage_only_where_paths_have_siblings(paths, is_alike):
    with tiny.recorded_gradients() as gradients:
        for advantage in ("group", "path-credit"):
            sampling = {"fork": "always", "paths": paths}
            result = grpo(tiny.model(), sampling, reward=lambda trace, _: trace.sample, advantage=advantage).step(1)
    assert (tiny.relative_error(*gradients) < 1e-6) == is_alike
    assert result.metrics["logprob_gap"] < 1e-4 and "credit" in result.times
