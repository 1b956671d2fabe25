import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import tiny
from anabranch import EngineSettings
from anabranch.engine import drafter
from anabranch.engine.engine import Engine
from anabranch.engine.kv_cache import SlotAllocator
from anabranch.engine.lookup import Lookup
from anabranch.engine.stream import ReadingOrder
from anabranch.kernels.cpu import ops

pytestmark = pytest.mark.skipif(not ops.available(), reason="The plain kernel does not draft.")


@pytest.fixture
def accepted(monkeypatch):
    """Lets a tiny model draft as freely as a large one, and records each accepted draft."""
    monkeypatch.setattr(drafter, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr(drafter, "_ATTENTION_COST", 0)
    with mock.patch.object(SlotAllocator, "absorb", autospec=True, side_effect=SlotAllocator.absorb) as absorb:
        yield absorb


def with_rare_tags(model):
    with torch.no_grad():
        model.network.output.bias = torch.nn.Parameter(torch.zeros(len(model.network.output.weight)))
        model.network.output.bias[list(model.tokenizer.grammar.needs)] = -0.7
    return model


@pytest.fixture(scope="module")
def models():
    kinds = {"llama": {}, "olmo2": {}, "mistral": {"sliding_window": 9}}
    return [with_rare_tags(tiny.model(kind, plan=True, **changes)) for kind, changes in kinds.items()]


def streamed(model, requests, **settings):
    """Each request's trace and tokens, and the number of passes."""
    engine, steps = Engine(model, EngineSettings(**{"pool_tokens": 5000} | settings)), []
    engine.watch = steps.append
    traces = dict(engine.sample(requests))
    cache = engine.scheduler.cache
    assert cache.is_consistent() and cache.make_room(cache.capacity)
    tokens = [ReadingOrder().add(token for step in steps for token in step.get(each, ())) for each in requests]
    return [traces[each] for each in requests], tokens, len(steps)


def apart(trace, tokens):
    """What must be equal, and the numbers that rounding may change."""
    exact = replace(trace, logprobs=[each is None for each in trace.logprobs], confidence=None)
    stream = [token._replace(logprob=None, alternatives=[each for each, _ in token.alternatives]) for token in tokens]
    alternatives = [logprob for token in tokens for _, logprob in token.alternatives]
    return (exact, stream), [*tiny.sampled_logprobs(trace).tolist(), *alternatives, trace.confidence]


@pytest.mark.parametrize("seed", range(24))
def test_drafts_change_no_trace_and_no_streamed_token(models, accepted, seed):
    rng, model = random.Random(seed), models[seed % 3]
    choices = {
        "join": ["merge", "reencode"],
        "fork": ["always", "model", "never"],
        "plan": [False, True],
        "paths": [2, 3],
        "max_tokens": [90, 130],
        "max_critical_tokens": [None, 80],
        "min_tokens": [25, 60],
        "stop": [[], ["1", "+", "77"]],
        "temperature": [0, 0.5, 1],
        "top_p": [1, 0.8],
        "frequency_penalty": [0, 0.1],
    }
    asked = tiny.requests(model, 2, 2, seed=seed, **{name: rng.choice(values) for name, values in choices.items()})
    asked = [replace(each, alternatives=rng.choice([0, 2]), min_confidence=rng.choice([None, 3.3])) for each in asked]
    tight = max(len(each.prompt_ids) + each.sampling.max_tokens for each in asked)
    settings = {"pool_tokens": rng.choice([tight, 5000]), "max_pass_tokens": rng.choice([5, 2048])}
    *expected, _ = streamed(model, asked, speculate=False)
    assert not accepted.called
    *found, _ = streamed(model, asked, max_responses=rng.choice([1, 2, 4]), **settings)
    assert accepted.called
    for (exact, rounded), (same, close) in zip(map(apart, *expected), map(apart, *found), strict=True):
        assert same == exact
        assert close == pytest.approx(rounded, abs=2e-4)


def test_a_finished_response_drafts_for_its_group_but_not_for_a_later_call(models, accepted):
    (request,) = tiny.requests(models[0], 1, 1, fork="never", plan=False, min_tokens=100, max_tokens=100)
    alone = streamed(models[0], [request])[2]
    assert streamed(models[0], [request, replace(request)], max_responses=1)[2] - alone < alone / 2
    engine, counts = Engine(models[0], EngineSettings(pool_tokens=5000)), []
    for _ in range(2):
        accepted.reset_mock()
        list(engine.sample([request]))
        counts.append(accepted.call_count)
    assert counts[0] == counts[1]


def test_no_draft_passes_the_end_of_the_context(accepted):
    """This model has no embedding for a later position."""
    model = tiny.model("opt", tags=False, max_position_embeddings=64, word_embed_proj_dim=32)
    (request,) = tiny.requests(model, 1, 1, temperature=0, max_tokens=1)
    room = model.context - len(request.prompt_ids)
    (trace,) = tiny.sample(model, tiny.requests(model, 1, 1, temperature=0, min_tokens=room, max_tokens=room))
    assert len(trace.ids) == room and accepted.called


def test_a_full_batch_and_a_tiny_model_do_not_even_look_for_drafts(models, monkeypatch):
    monkeypatch.setattr(drafter, "Lookup", lambda *_: pytest.fail("It looked for drafts."))
    asked = tiny.requests(models[0], 4, 4, fork="never", plan=False, min_tokens=9, max_tokens=9)
    tiny.sample(models[0], asked[:1])
    monkeypatch.setattr(drafter, "_SMALLEST_MODEL", 0)
    tiny.sample(models[0], asked)


def test_experts_do_not_draft(accepted):
    assert drafter.drafts_pay(tiny.model().network)
    assert not drafter.drafts_pay(tiny.model("mixtral", num_local_experts=2).network)


def test_lookup_follows_a_similar_token_and_the_hint_and_never_gives_a_tag():
    table = torch.eye(10)
    table[9] = table[1]
    lookup = Lookup([[1, 2, 3, 4, 5, 4, 6, 7, 8, 9], [], [0]], table.__getitem__, never=[8])

    def best(*context, hint=None):
        return lookup.likeliest(lookup.match(list(context)), 1, hint)[0][0]

    assert best(8, 9) == 2 and best(7) != 8
    assert (best(3, 4), best(5, 4)) == (5, 6)
    assert [best(4, hint=5 * table[token].numpy()) for token in (5, 6)] == [5, 6]
