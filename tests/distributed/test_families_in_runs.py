"""Models with windows, sinks, caps and recurrent layers in every kind of stage."""

import pytest
import torch
import transformers

import families
import forked
import tiny
from anabranch import load_model
from anabranch.model.model import Model

JOBS = {"whole": forked.STILL, "lora": forked.STILL | {"model.lora.rank": 3}}


def study(family, folder):
    return forked.write_study(folder, Model(families.transformer(family, vocab_size=19), tiny.tokenizer()))


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "olmo3", "gpt_oss", "qwen3_5_text"])
def test_a_run_trains_on_what_it_sampled_and_leaves_a_plain_model(family, tmp_path):
    changes = forked.everywhere(steps=1) | {"eval.data": [], "stage.rl.sampling.min_tokens": 4 * families.WINDOW}
    forked.run_all(study(family, tmp_path), {tmp_path / "run": changes})
    _, rl, offline = forked.metrics(tmp_path / "run")
    assert rl["logprob_gap"] < 1e-4 and min(rl["grad_norm"], offline["grad_norm"]) > 0
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", dtype=torch.float32)
    model = load_model(tmp_path / "run/model", trainable=True)
    assert max(families.errors(model, plain, model.sampling.join)) < 1e-4


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_two_ranks_give_the_gradients_of_one_with_and_without_lora(family, tmp_path):
    recipe = study(family, tmp_path)
    forked.run_all(recipe, {tmp_path / f"one-{name}": changes for name, changes in JOBS.items()})
    forked.call(forked.run_all, recipe, {tmp_path / f"two-{name}": changes for name, changes in JOBS.items()}, ranks=2)
    for name in JOBS:
        assert forked.gradient_error(tmp_path / f"two-{name}", tmp_path / f"one-{name}") < 1e-5
        assert forked.metrics(tmp_path / f"two-{name}")[1]["logprob_gap"] < 1e-4
