"""The trainer scores what the sampler drew from, and both are what plain transformers computes."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import tiny
from anabranch.core import scoring
from anabranch.core.grammar import ALLOW_ALL
from anabranch.core.graph import Segment
from anabranch.core.scoring import Example
from anabranch.kernels import attention
from anabranch.kernels.attention import TiledAttention
from anabranch.kernels.cpu import attention as cpu_attention
from anabranch.kernels.plain import PlainAttention
from anabranch.model import head
from anabranch.training import packing
from anabranch.training.learner import Learner
from anabranch.training.settings import LearnerSettings
from edited import with_tokens

JOINS = ["merge", "reencode"]


@pytest.fixture(scope="module", params=["llama", "qwen3", "qwen3 with plans"])
def model(request):
    return tiny.model(request.param.split()[0], plan="plans" in request.param)


def written(trace, path):
    """The part of a path that follows what the runtime put at its start."""
    return range(next(i for i in path if trace.logprobs[i] is not None), path.stop)


def later_paths(trace):
    return sum(len(span.paths) - 1 for span in trace.spans)


def learner(model, **settings):
    return Learner(model, LearnerSettings(lr=0, **settings), steps=1)


def branching(model, join, paths=3, **sampling):
    return tiny.sample(model, tiny.requests(model, join=join, paths=paths, min_tokens=200, max_tokens=320, **sampling))


@pytest.mark.parametrize("paths", [1, 2, 5])
@pytest.mark.parametrize("join", JOINS)
def test_sampler_and_trainer_agree(model, join, paths):
    traces = branching(model, join, paths, temperature=0.6, seed=paths)
    assert max(len(trace.spans) for trace in traces) >= 2
    for trace, scored in zip(traces, learner(model).score([scoring.as_sampled(t) for t in traces]), strict=True):
        torch.testing.assert_close(scored, tiny.sampled_logprobs(trace), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen2", "mistral", "granite", "cohere", "gemma"])
def test_other_architectures_agree_too(kind):
    model = tiny.model(kind, **{"logits_scaling": 3.0} if kind == "granite" else {})
    traces = tiny.sample(model, tiny.requests(model, fork="always", paths=5, top_k=5, top_p=0.9))
    for trace, scored in zip(traces, learner(model).score([scoring.as_sampled(t) for t in traces]), strict=True):
        torch.testing.assert_close(scored, tiny.sampled_logprobs(trace), atol=1e-4, rtol=0)


def test_in_bf16_they_agree_within_the_half_precision_limit():
    model = tiny.model(precision=torch.bfloat16)
    traces = tiny.sample(model, tiny.requests(model, count=2, samples=2, fork="always", max_tokens=40))
    _, scored = learner(model).backward([scoring.as_sampled(t) for t in traces], lambda scores, _: scores.sum(), 1)
    assert (torch.cat(scored) - torch.cat([tiny.sampled_logprobs(t) for t in traces])).abs().mean() < 0.05
    assert tiny.gradient(model).dtype == torch.float32


def stock_logprobs(model, plain, ids, **inputs):
    return plain(torch.tensor([ids]), **inputs).logits[0, :, : model.tokenizer.size].log_softmax(1)


def test_an_unforked_graph_equals_plain_transformers_in_value_and_gradient(model):
    trace = tiny.sample(model, tiny.requests(model, 1, 1, fork="never", min_tokens=300, max_tokens=300))[0]
    plain = tiny.stock(model)
    every = stock_logprobs(model, plain, trace.prompt_ids + trace.ids)[len(trace.prompt_ids) - 1 : -1]
    expected = every[range(len(trace.ids)), trace.ids]
    expected.sum().backward()
    _, (scored,) = learner(model).backward([scoring.as_demonstration(trace)], lambda scores, _: scores.sum(), 1)
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
    expected_gradient = torch.cat([each.grad.flatten() for each in plain.parameters()])
    assert tiny.relative_error(tiny.gradient(model), expected_gradient) < 1e-5


@torch.no_grad()
def test_merge_is_the_papers_mask_and_positions(model):
    trace = max(branching(model, "merge"), key=later_paths)
    offset, ids = len(trace.prompt_ids), trace.prompt_ids + trace.ids
    mask, positions = torch.ones(len(ids), len(ids), dtype=torch.bool).tril(), torch.arange(len(ids))
    for span in trace.spans:
        first, after = offset + span.paths[0].start, offset + span.paths[-1].stop
        for path in span.paths:
            mask[offset + path.start : offset + path.stop, first : offset + path.start] = False
            positions[offset + path.start : offset + path.stop] = positions[first - 1] + 1 + torch.arange(len(path))
        positions[after:] = positions[first:after].max() + 1 + torch.arange(len(ids) - after)
    every = stock_logprobs(model, tiny.stock(model), ids, attention_mask=mask[None, None], position_ids=positions[None])
    expected = [every[offset + i - 1, token] for i, token in enumerate(trace.ids) if trace.logprobs[i] is not None]
    (scored,) = learner(model).score([scoring.as_demonstration(trace)])
    torch.testing.assert_close(scored, torch.stack(expected), atol=1e-4, rtol=0)


@torch.no_grad()
def test_reencode_is_the_flat_text_except_inside_later_paths(model):
    trace = max(branching(model, "reencode", paths=4), key=later_paths)
    plain, offset = tiny.stock(model), len(trace.prompt_ids)
    flat = stock_logprobs(model, plain, trace.prompt_ids + trace.ids)[offset - 1 : -1][range(len(trace.ids)), trace.ids]
    expected = flat.clone()
    for span in trace.spans:
        for path in span.paths[1:]:
            own = trace.ids[path.start : path.stop]
            alone = stock_logprobs(model, plain, trace.prompt_ids + trace.ids[: span.paths[0].start] + own)
            count = len(written(trace, path))
            expected[path.stop - count : path.stop] = alone[-count - 1 : -1][range(count), own[-count:]]
    scored = learner(model).score([scoring.as_demonstration(trace), scoring.as_demonstration(trace, flat=True)])
    torch.testing.assert_close(scored, [expected, flat], atol=1e-4, rtol=0)
    assert (expected - flat).abs().max() > 0.1


@pytest.mark.parametrize("join", JOINS)
def test_changing_a_path_leaves_its_siblings_alone_and_reaches_the_summary(model, join):
    traces = [each for each in branching(model, join, fork="always") if len(each.spans[0].paths) > 1]
    trace = next(each for each in traces if len(written(each, each.spans[0].paths[0])) > 3)
    first, *siblings = (written(trace, path) for path in trace.spans[0].paths)
    ids = list(trace.ids)
    ids[first.start] = 1 + (ids[first.start] == 1)
    every = with_tokens(trace)
    before, after = learner(model).score([scoring.as_demonstration(t) for t in (every, replace(every, ids=ids))])
    moved = (before - after).abs()
    assert max(moved[path.start : path.stop].max() for path in siblings) < 1e-5
    assert moved[siblings[-1].stop + 3 :].max() > 1e-3


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("join", JOINS)
def test_packed_gradients_equal_unpacked_ones_at_any_micro_batch_size(model, join, checkpoint):
    examples = [scoring.as_sampled(trace) for trace in branching(model, join, temperature=0.6)]
    weights = torch.randn(len(examples), generator=tiny.seeded(0))
    expected = tiny.plain_gradient(model, examples, weights)

    def loss(scores, indices):
        lengths = torch.tensor([len(examples[i].labels) for i in indices])
        return (weights[indices].repeat_interleave(lengths) * scores).sum()

    for tokens in (1, 700, 1500, 100_000):
        learner(model, micro_batch_tokens=tokens, checkpoint_activations=checkpoint).backward(examples, loss, 1)
        assert tiny.relative_error(tiny.gradient(model), expected) < 1e-5


def test_activation_checkpointing_recomputes_the_layers(model):
    examples = [scoring.as_sampled(trace) for trace in tiny.sample(model, tiny.requests(model, 1, 1))]
    calls = []
    hook = model.network.transformer.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    for checkpoint, expected in ((True, 2), (False, 1)):
        calls.clear()
        learner(model, checkpoint_activations=checkpoint).backward(examples, lambda scores, _: scores.sum(), 1)
        assert len(calls) == expected
    hook.remove()
    model.network.zero_grad()


def random_example(rng, vocabulary):
    def words(most):
        return rng.choices(range(vocabulary), k=rng.randint(1, most))

    prefix = Segment([5] * rng.randint(0, 40) + words(20))
    body = []
    for _ in range(rng.randint(1, 12)):
        ids = words(rng.choice([3, 30, 300]))
        parents = rng.sample(body, min(len(body), rng.randint(0, 3)))
        body.append(Segment(ids, parents or [prefix]))
    size = sum(len(segment.ids) for segment in body)
    labels = rng.choices(range(vocabulary), k=size)
    return Example("random", prefix, body, list(range(size)), labels, [ALLOW_ALL] * size, 1.0)


@pytest.mark.parametrize(("seed", "kernel"), list(enumerate(["compiled", "tiles", "long tiles"] * 2)))
def test_attention_kernels_and_the_chunked_head_equal_their_plain_twins(model, seed, kernel, monkeypatch):
    compiled = kernel == "compiled"
    if compiled and not cpu_attention.available(model.network.heads[0]):
        pytest.skip("the CPU kernels are not compiled")
    rng = random.Random(seed)
    examples = [random_example(rng, model.tokenizer.size) for _ in range(3)]
    batch, targets = packing.pack(examples, model.network.device, PlainAttention)
    logits = model.network.output(model.network.hidden(batch, targets.predictors))[:, : model.tokenizer.size]
    expected = logits.log_softmax(1).gather(1, targets.labels[:, None])[:, 0]
    expected.sum().backward()
    expected_gradient = tiny.gradient(model)

    monkeypatch.setattr(head, "_CHUNK_LOGITS", 5000)
    monkeypatch.setattr(attention, "_SMALL_PLAN_PAIRS", 0 if kernel == "long tiles" else 10**9)
    monkeypatch.setattr(cpu_attention, "available", lambda heads: compiled)
    batch, targets = packing.pack(examples, model.network.device)
    spy = mock.Mock(side_effect=lambda attend: attend)
    scored = model.network(replace(batch, wrap=spy), targets, model.bans)
    assert type(spy.call_args.args[0]) is (cpu_attention.CpuAttention if compiled else TiledAttention)
    scored.sum().backward()
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
    assert tiny.relative_error(tiny.gradient(model), expected_gradient) < 1e-5


def group(prompt, samples, length):
    examples = []
    for _ in range(samples):
        prefix = Segment(prompt)
        examples.append(Example("p", prefix, [Segment([1] * length, [prefix])], [0], [1], [ALLOW_ALL], 1.0))
    return examples


def test_a_shared_prefix_is_computed_once_and_masked_pairs_hardly_at_all():
    examples = group([1] * 200 + [2] * 100, 8, 1000) + group([1] * 200 + [3] * 100, 8, 1000)
    batch, _ = packing.pack(examples, torch.device("cpu"))
    assert len(batch.ids) == 200 + 2 * 100 + 16 * 1000
    visible = (batch.positions + 1).sum()
    assert batch.attend.plan.pairs < 1.3 * visible < len(batch.ids) ** 2 / 10


def test_a_group_is_split_only_if_it_is_larger_than_a_micro_batch():
    examples = group([1] * 50, 4, 100) + group([2] * 50, 4, 100)
    assert packing.split(examples, 800) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert packing.split(examples, 250) == [[0, 1], [2, 3], [4, 5], [6, 7]]
