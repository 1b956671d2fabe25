"""Saved models in other programs."""

import pytest
import transformers

import anabranch
import tiny
from anabranch import Sampling, load_model
from anabranch.clients.remote_model import ServedModel
from anabranch.core.grammar import PARALLEL
from anabranch.model.identity import stored_identity
from anabranch.model.model import Model
from anabranch.storage import files

BLOCK = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"


def end_tokens(folder):
    ids = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)


def trained(folder, start, stage=(), **model):
    start.save(folder / "start")
    rows = [{"problem": f"{i}+1", "response": BLOCK} for i in range(2)]
    stage = {"kind": "sft", "data": rows, "steps": 1, "batch": 2, "lr": 1e-2, **dict(stage)}
    return anabranch.run({"model": {"name": str(folder / "start"), **model}, "stage": [stage]}, out=folder / "run")


@pytest.mark.parametrize(("fork", "stops"), [("model", [PARALLEL]), ("always", [PARALLEL]), ("never", [])])
def test_other_engines_are_told_to_stop_at_a_fork(fork, stops, tmp_path):
    model = tiny.model()
    model.sampling = Sampling(fork=fork)
    model.save(tmp_path / "saved")
    model.save_for_servers(tmp_path / "served")
    assert end_tokens(tmp_path / "saved") == end_tokens(tmp_path / "served") == ["<|end|>", *stops]


@pytest.mark.parametrize(("scoring", "stops"), [("exact", [PARALLEL]), ("flat", [])])
def test_only_a_model_that_was_trained_on_flat_text_may_go_on_past_a_fork(scoring, stops, tmp_path):
    run = trained(tmp_path, tiny.model(), {"scoring": scoring}, join="reencode")
    load_model(run.model).save(tmp_path / "again")
    assert end_tokens(run.model) == end_tokens(tmp_path / "again") == ["<|end|>", *stops]


def test_we_drop_tags_from_the_end_tokens_and_honour_the_rest(tmp_path):
    model = tiny.model()
    model.save(tmp_path)
    grammar = model.tokenizer.grammar
    identities = []
    for listed in ([*grammar.ends, 3], [*grammar.tags, *grammar.ends, 3]):
        files.write_json(tmp_path / "generation_config.json", {"eos_token_id": listed})
        stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        opened = load_model(tmp_path), ServedModel(tmp_path), Model(stock, model.tokenizer.hf)
        assert {each.tokenizer.grammar.ends for each in opened} == {(*grammar.ends, 3)}
        identities.append([stored_identity(tmp_path), *(each.identity() for each in opened)])
    assert identities[0] == identities[1]


def test_another_join_than_the_models_own_draws_one_warning(tmp_path, caplog):
    tiny.model().save(tmp_path)
    model = load_model(tmp_path)
    model.sampling_with(Sampling(join="merge"))
    model.sampling_with(Sampling(join="reencode", fork="never"))
    (tmp_path / "anabranch.json").unlink()
    load_model(tmp_path).sampling_with(Sampling(join="reencode"))
    assert "join" not in caplog.text
    for _ in range(2):
        anabranch.generate(model, "1+1", sampling=Sampling(join="reencode"))
    assert caplog.text.count("was trained with the join 'merge'") == 1
