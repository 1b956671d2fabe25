import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

import tiny
from anabranch import AnabranchError, EngineSettings, Problem, Sampling
from anabranch.core import markup
from anabranch.core.grammar import Grammar
from anabranch.core.graph import Segment, shared_length
from anabranch.core.settings import Decoding
from anabranch.engine import model_runner
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.engine.sampler import filters_of, sample_tokens
from anabranch.engine.scheduler import Scheduler
from anabranch.engine.sequence import Sequence
from anabranch.kernels import kv_pool


@pytest.fixture(scope="module", params=["llama", "qwen3"])
def model(request):
    return tiny.model(request.param)


def ids(traces):
    return [trace.ids for trace in traces]


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_a_small_pool_gives_the_same_traces_as_a_large_one(model, join):
    asked = tiny.requests(model, join=join, paths=3, min_tokens=90)
    roomy = tiny.sample(model, asked)
    engine = Engine(model, EngineSettings(pool_tokens=max(len(r.prompt_ids) for r in asked) + 120, max_pass_tokens=50))
    tight = dict(engine.sample(asked))
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.cache.is_consistent()
    for request, trace in zip(asked, roomy, strict=True):
        assert tight[request].ids == trace.ids
        torch.testing.assert_close(
            tiny.sampled_logprobs(tight[request]), tiny.sampled_logprobs(trace), atol=1e-4, rtol=0
        )


def test_a_trace_depends_on_its_own_request_and_on_nothing_else_in_the_batch(model):
    asked = tiny.requests(model, fork="always")
    together = tiny.sample(model, asked)
    assert ids(tiny.sample(model, asked[::-1], max_responses=2))[::-1] == ids(together)
    first = asked[0]
    others = [
        replace(first, step=1),
        replace(first, stage="x"),
        replace(first, sampling=first.sampling.replace(seed=1)),
    ]
    assert len({tuple(each) for each in ids(together + tiny.sample(model, others))}) == len(asked) + 3
    assert len({block.paths for trace in together for block in trace.blocks if len(set(block.paths)) == 2}) > 5


def test_prefixes_are_shared_and_a_merge_recomputes_nothing(model):
    asked = tiny.requests(model, count=2, samples=4, fork="always", paths=4)
    engine = Engine(model, EngineSettings(pool_tokens=5000))
    traces = [trace for _, trace in engine.sample(asked)]
    one, other = asked[0].prompt_ids[:-1], asked[-1].prompt_ids[:-1]
    prompts = len(one) + len(other) - shared_length(one, other)
    # Each response computes its prompt's last token, and not its own last one, nor forced ones that it ends on.
    assert prompts + sum(len(t.ids) - 4 * (t.finish == "length") for t in traces) <= engine.computed_tokens
    assert engine.computed_tokens <= prompts + sum(len(trace.ids) for trace in traces)


def test_traces_are_well_formed_at_any_width_and_stay_inside_the_tokenizer(model):
    for paths in (1, 16):
        for trace in tiny.sample(model, tiny.requests(model, 2, 2, paths=paths, fork="always", max_tokens=300)):
            assert markup.render(trace.parts) == trace.text
            assert {len(block.paths) for block in trace.blocks} == {paths}
            assert trace.logprobs[0] is None
            assert max(trace.ids) < model.tokenizer.size < len(model.network.output.weight)


def test_greedy_decoding_equals_transformers_generate():
    model = tiny.model(tags=False, spare_rows=0)
    (request,) = tiny.requests(model, 1, 1, temperature=0, min_tokens=30, max_tokens=30)
    prompt = torch.tensor([request.prompt_ids])
    expected = tiny.stock(model).generate(prompt, max_new_tokens=30, suppress_tokens=list(model.tokenizer.grammar.ends))
    assert tiny.sample(model, [request])[0].ids == expected[0, -30:].tolist()


def test_release_forgets_what_came_from_old_weights():
    model = tiny.model()
    engine, asked = Engine(model, EngineSettings(pool_tokens=5000)), tiny.requests(model)
    before = dict(engine.sample(asked))
    engine.release()
    with torch.no_grad():
        model.network.transformer.model.layers[0].mlp.up_proj.weight.mul_(3)
    after = dict(engine.sample(asked))
    assert ids(after[request] for request in asked) == ids(tiny.sample(model, asked)) != ids(before[r] for r in asked)


def test_release_frees_the_pool_even_if_a_pass_is_still_referred_to(model):
    """The frames that `torch.compile` leaves for the garbage collector do that."""
    engine = Engine(model, EngineSettings(pool_tokens=5000, kernel="plain"))
    with mock.patch.object(model_runner, "gathering", wraps=kv_pool.gathering) as attention:
        list(engine.sample(tiny.requests(model, 1, 1, max_tokens=2)))
    pool = attention.call_args.args[2]
    tensors = [weakref.ref(tensor) for layer in pool.values() for tensor in layer]
    engine.release()
    assert [tensor() for tensor in tensors] == [None] * 4


def test_what_cannot_work_is_refused_before_any_work(model):
    with pytest.raises(AnabranchError, match="pool_tokens of 100"):
        tiny.sample(model, tiny.requests(model), pool_tokens=100)
    with pytest.raises(AnabranchError, match="context of 1024"):
        tiny.requests(model, max_tokens=1020)
    with pytest.raises(AnabranchError, match="needs room"):
        tiny.requests(model, fork="always", max_tokens=20)
    with pytest.raises(AnabranchError, match="no tags"):
        tiny.requests(tiny.model(tags=False), fork="model")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.0, 0.05, 0.3, 0.15]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7, 0]),
        ({"top_p": 0.8}, [0, 8 / 17, 0, 0, 6 / 17, 3 / 17]),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_and_record_it_before_narrowing(settings, expected):
    rows, logits = 40_000, torch.tensor([0.1, 0.4, 0.0, 0.05, 0.3, 0.15]).log()
    tokens, logprobs = sample_tokens(
        logits.expand(rows, -1), filters_of([Decoding(**settings)] * rows), [(7, 0, 1, i) for i in range(rows)]
    )
    shares = torch.tensor(tokens).bincount(minlength=6) / rows
    torch.testing.assert_close(shares, torch.tensor(expected, dtype=torch.float32), atol=0.008, rtol=0)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]
    torch.testing.assert_close(torch.tensor(logprobs), logits[tokens])


def test_an_abandoned_call_leaves_nothing_for_the_next(model):
    engine, asked = Engine(model, EngineSettings(pool_tokens=5000)), tiny.requests(model)
    next(engine.sample(asked))
    assert [request for request, _ in engine.sample(asked[:1])] == asked[:1]


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_an_aborted_sequence_frees_its_slots_leaves_the_others_alone_and_can_be_resumed(model, join):
    asked = tiny.requests(model, 2, 2, join=join, fork="always", min_tokens=60)
    expected = ids(tiny.sample(model, asked))
    engine = Engine(model, EngineSettings(pool_tokens=5000, max_responses=3))
    running, first, second, waiting = sequences = [engine.add(request) for request in asked]
    for _ in range(5):
        assert engine.step() == [running, first, second]
    scheduler, free = engine.scheduler, engine.scheduler.cache.free
    engine.abort(running)
    engine.abort(waiting)
    assert scheduler.running == [first, second] and not scheduler.waiting and scheduler.cache.free > free
    while scheduler.running:
        assert set(engine.step()) <= {first, second}
    engine.abort(first)
    assert [sequence.finished for sequence in sequences] == [False, True, True, False]
    assert engine.scheduler.cache.make_room(5000)
    engine.resume(running)
    engine.resume(waiting)
    while not (running.finished and waiting.finished):
        engine.step()
    assert ids(map(engine.trace, sequences)) == expected


def test_the_random_numbers_are_those_of_the_first_release():
    """A stored run goes on as before only while they are."""
    request = Request(Problem("0", ""), [1, 2, 3], Sampling(seed=3), sample=1, stage="rl", step=2)
    sequence = Sequence(request, Segment([1, 2]), Grammar((), (9,), (8,)))
    assert sequence.random_key(sequence.response.trunk) == (18396435261866346765, 0, 0, 0)
    keys = [(sequence.seed, 1, 2, index) for index in range(6)]
    assert sample_tokens(torch.zeros(6, 1000), {}, keys)[0] == [613, 456, 169, 265, 161, 9]


@pytest.mark.parametrize("join", ["merge", "reencode"])
@pytest.mark.parametrize("settings", [{"min_tokens": 150}, {"max_critical_tokens": 170}, {"plan": True, "top_k": 9}])
def test_steps_that_reuse_the_last_ones_tables_draw_as_if_they_made_them_anew(settings, join, monkeypatch):
    """Tags are rare here, so a set of branches lasts past the spare slots, and past changes in what is allowed."""
    model = tiny.model(plan=True)
    with torch.no_grad():
        model.network.output.bias = torch.nn.Parameter(torch.zeros(len(model.network.output.weight)))
        model.network.output.bias[list(model.tokenizer.grammar.needs)] = -3
    asked = tiny.requests(model, 2, 2, **{"join": join, "plan": False, "max_tokens": 260} | settings)
    with mock.patch.object(Scheduler, "_continue", autospec=True, side_effect=Scheduler._continue) as continued:
        reusing = tiny.sample(model, asked, max_responses=3)
    assert continued.call_count > 100
    schedule = Scheduler.schedule

    def afresh(scheduler):
        scheduler._steady = None
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", afresh)
    monkeypatch.setattr(Scheduler, "_continue", lambda *_: pytest.fail("a pass was reused"))
    monkeypatch.setattr(kv_pool, "SPARE_SLOTS", 0)
    assert reusing == tiny.sample(model, asked, max_responses=3)


@pytest.mark.parametrize("top_p", [0, 1e-300])
def test_the_smallest_top_p_takes_the_likeliest_token(model, top_p):
    narrow, greedy = (
        tiny.requests(model, 1, 1, max_tokens=8, **each) for each in ({"top_p": top_p}, {"temperature": 0})
    )
    assert ids(tiny.sample(model, narrow)) == ids(tiny.sample(model, greedy))


@pytest.mark.parametrize("temperature", [1e-40, 1e40])
def test_a_temperature_that_overflows_can_be_read_but_not_sampled(model, temperature):
    assert model.sampling.replace(temperature=temperature).temperature == temperature
    with pytest.raises(AnabranchError, match="temperature must be"):
        tiny.requests(model, temperature=temperature)
