"""What Anabranch runs in each comparison. Against another library, all settings are the defaults."""

import tempfile
from dataclasses import replace
from unittest.mock import patch

from work import LR, prompts_of, reward_of, rounds_of

import anabranch
from anabranch.core.grammar import PATH_END, SUMMARY_END
from anabranch.core.settings import EngineSettings
from anabranch.engine.engine import Engine
from anabranch.engine.request import Request
from anabranch.kernels.cpu import ops

_WITHOUT_DRAFTS = EngineSettings(speculate=False)  # Text of a forced length repeats itself, which flatters drafts.


def _with_length(request, tokens):
    return replace(request, sampling=request.sampling.replace(min_tokens=tokens, max_tokens=tokens))


def step(work, data, turns, **settings):
    """Time the steps of a real run. A round lasts from the start of one step's sampling to the start of the next."""
    texts, prompts = prompts_of(work, data)
    sample = Engine.sample

    def in_turn(engine, requests):
        turns.wait()
        asked = {_with_length(request, work.lengths[request.sample]): request for request in requests}
        assert {tuple(request.prompt_ids) for request in asked} == set(map(tuple, prompts))
        traces = [(asked[request], trace) for request, trace in sample(engine, asked)]
        assert sum(trace.total_tokens for _, trace in traces) == work.tokens
        turns.mark("sampling")
        yield from traces

    stage = {
        "kind": "grpo",
        "data": [{"problem": text} for text in texts],
        "reward": lambda trace, problem: reward_of(trace.ids),
        "steps": 50,
        "batch": work.problems,
        "samples": len(work.lengths),
        "lr": LR,
        **settings,
    }
    model = {"name": work.model, "device": "cpu", "precision": work.precision, "prompt": "raw"}
    if work.lora_rank:
        model["lora"] = {"rank": work.lora_rank}
    with tempfile.TemporaryDirectory() as folder, patch.object(Engine, "sample", in_turn):
        recipe = {"model": model, "sampling": {"fork": "never"}, "engine": {"speculate": False}, "stage": [stage]}
        anabranch.run(recipe, out=folder)


def _clear_cache(engine):
    """No round may reuse the prompts of the one before. The packed weights stay, as another library's model does."""
    cache = engine.scheduler.cache
    assert cache.make_room(cache.capacity)
    return engine


def sample(work, data, turns, *, trained=False):
    """The published weights fit bf16. With `trained` they are nudged, so that they need fp32 as trained ones do."""
    model = anabranch.load_model(work.model, device="cpu", precision=work.precision, trainable=trained)
    if trained:
        for weight in model.network.parameters():
            weight.data *= 1 + LR
    engine = Engine(model, _WITHOUT_DRAFTS)
    requests = [
        _with_length(Request(anabranch.Problem("", ""), ids, engine.model.sampling, number), length)
        for ids in prompts_of(work, data)[1]
        for number, length in enumerate(work.lengths)
    ]
    _clear_cache(engine)

    def action():
        assert sum(trace.total_tokens for _, trace in _clear_cache(engine).sample(requests)) == work.tokens

    turns.repeat(action)


def answer(work, data, turns, *, quantize=None, speculate=True):
    precision = work.precision if ops.multiplies_bf16() else "fp32"  # The weights stay in bf16 either way.
    model = anabranch.load_model(work.model, device="cpu", precision=precision, quantize=quantize)
    sampling = model.sampling.replace(max_tokens=max(work.lengths))
    engine, rounds = Engine(model, EngineSettings(speculate=speculate)), rounds_of(work, data)
    _clear_cache(engine)

    def action():
        requests = [
            Request(anabranch.Problem(repr(ids), ""), ids, sampling, number)
            for ids in next(rounds)
            for number in range(len(work.lengths))
        ]
        turns.note("tokens", sum(trace.total_tokens for _, trace in _clear_cache(engine).sample(requests)))

    turns.repeat(action)


def branch(work, data, turns, *, paths, path_tokens, summary_tokens):
    """Time one response of one block. The model has no say in when a path or the summary closes."""
    from anabranch.core.response import Branch
    from anabranch.engine.scheduler import Scheduler

    model = anabranch.load_model(work.model, device="cpu")
    model.add_tags()
    engine = Engine(model, _WITHOUT_DRAFTS)
    grammar = model.tokenizer.grammar
    append_token, sample = Scheduler.append_token, Branch.sample
    sampling = model.sampling.replace(fork="always", paths=paths, max_tokens=4 * work.tokens)
    request = Request(anabranch.Problem("", ""), prompts_of(work, data)[1][0], sampling)
    _clear_cache(engine)

    def scripted(scheduler, sequence, branch, token, logprob):
        part = branch.upcoming.role.part
        if part == "path" and len(branch.ids) == path_tokens - 1:
            token = grammar.id_of(PATH_END)
        elif part == "summary" and len(branch.segment.ids) == len(grammar.join_ids) + summary_tokens - 1:
            token = grammar.id_of(SUMMARY_END)
        elif part == "main" and sequence.response.blocks:
            token = grammar.ends[0]
        append_token(scheduler, sequence, branch, token, logprob)

    def only_text(branch, role, _, limit):
        return sample(branch, role, 0, limit)

    def action():
        with patch.object(Scheduler, "append_token", scripted), patch.object(Branch, "sample", only_text):
            ((_, trace),) = _clear_cache(engine).sample([request])
        assert trace.total_tokens == work.tokens and len(trace.spans[0].paths) == paths

    turns.repeat(action)
