import json
from collections import Counter

import pytest
import torch

import anabranch
import tiny
from anabranch import AnabranchError, Sampling, evaluate, offline
from anabranch.core.grammar import PATH, PATH_END, TAGS
from anabranch.core.graph import Segment
from anabranch.core.response import ResponseBuilder
from anabranch.core.settings import PENALTIES
from anabranch.engine.penalties import Penalties

ALL = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.5}
NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
ROWS = [{"problem": "1+1", "answer": 2}]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def test_a_greedy_response_under_the_repetition_penalty_is_that_of_transformers():
    model = tiny.model(tags=False, spare_rows=0)
    asked = {"temperature": 0, "min_tokens": 30, "max_tokens": 30}
    requests = [tiny.requests(model, 1, 1, **asked, repetition_penalty=each)[0] for each in (1, 1.8)]
    plain, penalised = tiny.sample(model, requests)
    prompt, ends = torch.tensor([plain.prompt_ids]), list(model.tokenizer.grammar.ends)
    wanted = tiny.stock(model).generate(prompt, max_new_tokens=30, repetition_penalty=1.8, suppress_tokens=ends)
    assert plain.ids != penalised.ids == wanted[0, prompt.shape[1] :].tolist()


def test_each_penalty_by_hand_with_a_temperature(model):
    response = ResponseBuilder(Segment([]), 1, model.tokenizer.grammar, Sampling(temperature=0.5, **ALL))
    for token in (2, 3, 3):
        response.push(response.trunk, token, 0.0)
    logits = torch.tensor([3.0, 3.0, 3.0, -2.0]) / 0.5
    Penalties(response, [1]).apply(logits, response.trunk)
    torch.testing.assert_close(logits, torch.tensor([3, 2, 2 - 0.7 - 0.4, -3 - 0.7 - 0.8]) / 0.5)


def test_a_path_counts_what_it_sees_a_summary_all_paths_and_nothing_a_tag(model):
    grammar = model.tokenizer.grammar
    response = ResponseBuilder(Segment([]), 1, grammar, Sampling(frequency_penalty=1, repetition_penalty=2))
    penalties = Penalties(response, [grammar.id_of(PATH)])

    def write(branch, *tokens):
        for token in tokens:
            counted(branch)
            response.push(branch, token, 0.0)

    def counted(branch):
        logits = torch.full([model.tokenizer.size], 0.0).index_fill(0, torch.tensor(grammar.tags), 1)
        penalties.apply(logits, branch)
        assert logits[list(grammar.tags)].tolist() == [1] * len(TAGS)
        return {token: -logit for token, logit in enumerate(logits.tolist()) if logit < 0}

    write(response.trunk, 2, grammar.tags[0])
    first, second = response.paths
    write(first, 3, 3)
    write(second, 4, 2)
    assert (counted(first), counted(second)) == ({2: 1, 3: 2}, {2: 2, 4: 1})
    write(first, grammar.id_of(PATH_END))
    write(second, grammar.id_of(PATH_END))
    assert counted(response.trunk) == Counter([2, 3, 3, 4, 2, *grammar.newline])


def test_a_penalty_changes_neither_the_rest_of_the_batch_nor_what_is_recorded(model):
    plain, penalised = (tiny.requests(model, fork="always", **each) for each in ({}, ALL))
    together = tiny.sample(model, plain + penalised)
    apart = tiny.sample(model, plain) + tiny.sample(model, penalised, max_responses=1)
    assert [trace.ids for trace in together] == [trace.ids for trace in apart]
    assert [trace.ids for trace in apart[:9]] != [trace.ids for trace in apart[9:]]
    for trace, scored in zip(together, anabranch.score(model, together), strict=True):
        torch.testing.assert_close(scored, tiny.sampled_logprobs(trace), atol=1e-4, rtol=0)


def test_penalties_without_effect_cost_nothing_and_are_not_stored(model, tmp_path, monkeypatch):
    first = evaluate(model, ROWS, under=tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(Penalties, "__init__")
        assert anabranch.generate(model, "1+1", sampling=Sampling(**NEUTRAL))[0].ids == first.traces[0].ids
        assert evaluate(model, ROWS, sampling=Sampling(**NEUTRAL), under=tmp_path).folder == first.folder
    assert not any("penalty" in file.read_text() for file in first.folder.iterdir())
    with pytest.raises(AnabranchError, match=r"another sampling\.presence_penalty"):
        evaluate(model, ROWS, sampling=Sampling(presence_penalty=1), out=first.folder)
    other = evaluate(model, ROWS, sampling=Sampling(**ALL), under=tmp_path)
    assert other.folder != first.folder
    assert next(anabranch.read_traces(other.folder / "traces.jsonl")).sampling.penalties == list(PENALTIES)


@pytest.mark.parametrize("name", PENALTIES)
def test_training_refuses_a_penalty(model, tmp_path, name):
    recipe = {"model": {"scratch": {}}, "stage": [{"kind": "grpo", "data": ROWS, "lr": 1}]}
    for key in ("sampling", "stage.grpo.sampling"):
        with pytest.raises(AnabranchError, match=f"training takes no {name}"):
            anabranch.run(recipe, out=tmp_path / "run", changes={f"{key}.{name}": 1.5})
    with pytest.raises(AnabranchError, match=f"takes no {name}"):
        offline.sample(ROWS, model, tmp_path / "samples.jsonl", sampling=Sampling(**{name: 1.5}))


def test_a_runs_evaluations_take_a_penalty_that_its_model_does_not_keep(model, tmp_path):
    model.save(tmp_path / "model")
    stage = {"kind": "sft", "data": [{"problem": "2+2", "response": "4"}], "steps": 1, "batch": 1, "lr": 1e-6}
    recipe = {"model": {"name": str(tmp_path / "model")}, "stage": [stage], "eval": {"data": [ROWS], "sampling": ALL}}
    done = anabranch.run(recipe, out=tmp_path / "run")
    assert done.example.sampling.penalties == list(PENALTIES)
    assert not json.loads((done.model / "anabranch.json").read_text())["sampling"].keys() & set(PENALTIES)
