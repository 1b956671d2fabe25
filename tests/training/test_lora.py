import json
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anabranch
import families
import forked
import tiny
from anabranch import AnabranchError
from anabranch.core import scoring
from anabranch.core.grammar import TAGS
from anabranch.distributed.mesh import Mesh
from anabranch.model.loading import load_for_training
from anabranch.model.settings import Lora
from anabranch.training.learner import Learner
from anabranch.training.rl.grpo import Grpo
from anabranch.training.settings import LearnerSettings

CPU = torch.device("cpu")
ROWS = [{"problem": str(i), "answer": 1, "response": f"{forked.BLOCK}1"} for i in range(4)]


pytestmark = pytest.mark.usefixtures("no_reports")


def recipe(folder, **shape):
    tiny.model(tags=False, **shape).save(folder / "base")
    common = {"data": ROWS, "batch": 4, "lr": 2e-2, "save_every": 2}
    stages = [
        {"name": "plain", "kind": "sft", "steps": 2, "sampling": {"fork": "never"}, **common},
        {"name": "cold", "kind": "sft", "steps": 50, **common, "save_every": 50},
        {"name": "rl", "kind": "grpo", "steps": 3, "samples": 3, "kl": 0.1, **common, "lr": 1e-3},
    ]
    stages[0]["data"] = [row | {"response": "1"} for row in ROWS]
    stages[2]["reward"] = lambda trace, _: trace.sample
    model = {"name": str(folder / "base"), "lora": {"rank": 4, "alpha": 8}}
    return {"model": model, "sampling": {"max_tokens": 48, "fork": "model"}, "stage": stages}


@pytest.fixture(scope="module", params=["tied and grown", "untied with spare rows"])
def study(request, tmp_path_factory):
    folder, tied = tmp_path_factory.mktemp("lora"), request.param.startswith("tied")
    settings = recipe(folder, tie_word_embeddings=tied, spare_rows=0 if tied else 9)
    with forked.without_reports():
        return settings, anabranch.run(settings, out=folder / "run")


def plain_logits(transformer, ids):
    with torch.no_grad():
        return transformer(torch.tensor([ids])).logits[0]


def test_it_learns_to_branch_and_samples_what_it_trains(study):
    rows = forked.metrics(study[1].folder)
    assert rows[-4]["loss"] < 0.25 * rows[2]["loss"]
    assert rows[-3]["parallel_ratio"] > 0.5
    assert max(row["logprob_gap"] for row in rows[-3:]) < 1e-4
    # The reference is the model that the stage started from, with the adapter that it had by then.
    assert rows[-3]["kl"] == pytest.approx(0, abs=1e-8)
    assert rows[-1]["kl"] > 1e-6


def test_the_merged_model_has_the_same_logits_in_plain_transformers(study, tmp_path):
    settings, done = study
    assert not (done.model / "model.safetensors").exists()
    adapted = anabranch.load_model(done.folder, trainable=True)
    anabranch.load_model(done.folder, precision="fp32").save(tmp_path / "merged")
    adapted.save_for_servers(tmp_path / "pushed")
    ids = AutoTokenizer.from_pretrained(tmp_path / "merged").encode(f"1\n{forked.BLOCK}")
    assert set(adapted.tokenizer.grammar.tags) <= set(ids)
    expected = plain_logits(tiny.stock(adapted), ids)
    for name in ("merged", "pushed"):
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(plain_logits(plain, ids), expected, atol=1e-4, rtol=0)

    base = AutoModelForCausalLM.from_pretrained(settings["model"]["name"])
    base.resize_token_embeddings(plain.config.vocab_size, mean_resizing=False)
    untouched = base.get_input_embeddings().weight[:10].clone()
    assert torch.equal(plain.get_input_embeddings().weight[:10], untouched)
    torch.testing.assert_close(plain_logits(peft.PeftModel.from_pretrained(base, done.model), ids), expected)


def test_it_resumes_exactly_and_its_checkpoint_is_a_model(study, tmp_path):
    settings, done = study
    original = Grpo.step
    with (
        mock.patch.object(Grpo, "step", lambda self, step: original(self, step) if step < 3 else 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        anabranch.run(settings, out=tmp_path)
    anabranch.run(settings, out=tmp_path)
    forked.assert_same_run(tmp_path, done.folder)
    final = anabranch.load_model(tmp_path / "checkpoints" / "rl" / "3")
    assert final.fingerprint() == anabranch.load_model(done.folder).fingerprint()


def test_another_run_trains_the_adapter_on_or_merges_it(study, tmp_path):
    settings, done = study
    later = settings | {"stage": [settings["stage"][1] | {"steps": 1}], "model": {"name": str(done.folder)}}
    with pytest.raises(AnabranchError, match="rank=4"):
        anabranch.run(later, out=tmp_path / "other", changes={"model.lora.rank": 2})
    on = anabranch.run(later, out=tmp_path / "on", changes={"model.lora": settings["model"]["lora"]})
    merged = anabranch.run(later, out=tmp_path / "merged")
    assert forked.metrics(on.folder)[0]["loss"] == pytest.approx(forked.metrics(merged.folder)[0]["loss"], abs=1e-4)
    assert (merged.model / "model.safetensors").exists()
    base = json.loads((on.model / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == settings["model"]["name"]


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_every_adapter_and_tag_row_trains_in_fp32_on_a_base_in_the_compute_precision(tmp_path, precision):
    tiny.model("qwen3", tags=False).save(tmp_path / "base")
    model = load_for_training(tmp_path / "base", Mesh(CPU), precision, tags=TAGS, lora=Lora(rank=2))
    traces = tiny.sample(model.for_sampling(), tiny.requests(model, 1, 2, fork="always", max_tokens=40))
    learner = Learner(model, LearnerSettings(lr=1e-2, checkpoint_activations=True), 2)
    examples = [scoring.as_sampled(trace) for trace in traces]
    gap = torch.cat(learner.score(examples)) - torch.cat([tiny.sampled_logprobs(trace) for trace in traces])
    assert gap.abs().mean() < 0.05
    learner.backward(examples, lambda scores, _: -scores.sum(), 1)
    learner.update(1)
    learner.backward(examples, lambda scores, _: -scores.sum(), 1)
    trained = [each for each in model.network.parameters() if each.requires_grad]
    assert len(trained) == 2 * 7 * 2 + 2
    assert all(each.dtype == torch.float32 and each.grad.any() for each in trained)
    assert {each.dtype for each in model.network.parameters() if not each.requires_grad} == {precision}


def test_mistakes_are_named(tmp_path):
    settings = recipe(tmp_path)
    with pytest.raises(AnabranchError, match=r"no query.*q_proj"):
        anabranch.run(settings, out=tmp_path / "run", changes={"model.lora.targets": ["query"]})
    with (
        mock.patch("anabranch.model.lora.find_spec", lambda _: None),
        pytest.raises(AnabranchError, match="install peft"),
    ):
        anabranch.run(settings, out=tmp_path / "run")
    done = anabranch.run(settings | {"stage": settings["stage"][:1]}, out=tmp_path / "run")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(AnabranchError, match=r"adapter for .*base, which does not exist"):
        anabranch.load_model(done.model)


def test_a_model_with_no_linear_layers_trains_whole_and_is_refused_an_adapter(tmp_path):
    base = families.save(families.transformer("gpt2", n_layer=1), tmp_path / "base")
    stage = {"kind": "sft", "data": ROWS, "steps": 1, "lr": 1e-3}
    settings = {"model": {"name": str(base), "prompt": "{problem}"}, "stage": [stage]}
    assert forked.metrics(anabranch.run(settings, out=tmp_path / "run").folder)[0]["grad_norm"] > 0
    with pytest.raises(AnabranchError, match="no linear layer"):
        anabranch.run(settings, out=tmp_path / "adapted", changes={"model.lora.rank": 2})


def test_a_layer_that_peft_refuses_is_named(tmp_path):
    base = families.save(families.transformer("falcon_h1", num_hidden_layers=1), tmp_path)
    with pytest.raises(AnabranchError, match=r"set model\.lora\.targets.*out_proj"):
        load_for_training(base, Mesh(CPU), torch.float32, lora=Lora(rank=2))
