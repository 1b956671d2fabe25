"""Saved models in other programs."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import anabranch
import families
import tiny
from anabranch import Sampling, load_model
from anabranch.clients.remote_model import ServedModel
from anabranch.core.grammar import PARALLEL, TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.model.identity import stored_identity
from anabranch.model.loading import load_for_training
from anabranch.model.model import Model
from anabranch.model.settings import Lora
from anabranch.recipes.run import complete_recipe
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


@pytest.mark.parametrize(
    ("fork", "join", "warns"), [("model", "reencode", True), ("model", "merge", False), ("never", "reencode", False)]
)
def test_a_recipe_that_changes_the_join_of_a_model_that_forks_draws_the_warning(fork, join, warns, tmp_path, caplog):
    start = tiny.model()
    start.sampling = Sampling(fork=fork)
    start.save(tmp_path)
    stage = {"kind": "sft", "data": [{"problem": "1+1", "response": BLOCK}], "steps": 1, "batch": 1, "lr": 1e-2}
    complete_recipe({"model": {"name": str(tmp_path), "join": join}, "stage": [stage]}, None)
    assert ("was trained with the join 'merge'" in caplog.text) == warns


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 777.0, "rope_scaling": None}),
        ("qwen3_moe", {"rope_theta": 777.0, "rope_scaling": YARN, "num_experts": 4}),
        ("gemma3_text", {"rope_theta": 777.0, "rope_local_base_freq": 55.0, "rope_scaling": YARN}),
        ("gemma4_text", {}),  # It has none, and refuses the usual ones.
        ("gpt_neox", {"rotary_emb_base": 777, "rotary_pct": 0.5}),
        ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 256}),
    ],
)
def test_a_config_keeps_the_names_that_transformers_4_reads(family, older, tmp_path):
    model = Model(families.transformer(family, **copy.deepcopy(older)), tiny.tokenizer())
    model.save(tmp_path)
    assert older.items() <= files.read_json(tmp_path / "config.json").items()
    assert load_model(tmp_path).identity() == model.identity()


def test_a_tokenizer_is_saved_as_transformers_4_would(tmp_path):
    model = tiny.model(words=tiny.tokenizer(extra_special_tokens=["<|user|>"], clean_up_tokenization_spaces=True))
    model.save(tmp_path)
    stored = files.read_json(tmp_path / "tokenizer_config.json")
    assert (stored["tokenizer_class"], stored["clean_up_tokenization_spaces"]) == ("PreTrainedTokenizerFast", False)
    assert (stored["additional_special_tokens"], stored.get("extra_special_tokens")) == (["<|user|>"], None)
    assert (stored["model_input_names"], stored["add_bos_token"]) == (["input_ids", "attention_mask"], False)
    assert load_model(tmp_path).identity() == model.identity()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.usefixtures("remote_code")
def test_an_adapter_with_new_rows_loads_and_forks_in_peft_as_its_readme_says(tied, tmp_path):
    start = tiny.model(tags=False, spare_rows=0, tie_word_embeddings=tied)
    folder = trained(tmp_path, start, lora={"rank": 2}).model
    assert "AutoPeftModelForCausalLM" in (folder / "README.md").read_text()
    theirs, ours = peft.AutoPeftModelForCausalLM.from_pretrained(folder), load_model(folder, trainable=True)
    ids = torch.tensor([[1, 2, *ours.tokenizer.grammar.tags]])
    torch.testing.assert_close(theirs(ids).logits, tiny.stock(ours)(ids).logits)
    sampling = {"fork": "always", "max_tokens": 40, "seed": 1}
    [trace] = anabranch.generate(folder, "1+1", sampling=Sampling(**sampling))
    options = {"custom_generate": str(folder), "trust_remote_code": True, **sampling}
    words = transformers.AutoTokenizer.from_pretrained(folder)
    rows = theirs.merge_and_unload().generate(torch.tensor([trace.prompt_ids]), tokenizer=words, **options)
    assert rows.tolist() == [trace.prompt_ids + trace.ids]


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
def test_a_head_of_its_own_survives_a_config_that_says_tied(lora, tmp_path):
    start = tiny.model(tags=False, spare_rows=0, tie_word_embeddings=False)
    start.save(tmp_path / "start")
    config = tmp_path / "start" / "config.json"
    files.write_json(config, files.read_json(config) | {"tie_word_embeddings": True})
    model = load_for_training(tmp_path / "start", Mesh(torch.device("cpu")), torch.float32, tags=TAGS, lora=lora)
    model.save_for_servers(tmp_path / "end")
    head = start.network.output.weight
    assert torch.equal(load_file(tmp_path / "end" / "model.safetensors")["lm_head.weight"][: len(head)], head)
    assert not files.read_json(tmp_path / "end" / "config.json")["tie_word_embeddings"]
