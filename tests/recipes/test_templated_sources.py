"""A source whose rows are all in the model's chat format is templated once, wherever it is used."""

import pytest

import anabranch
import tiny
from anabranch.engine.engine import Engine
from anabranch.storage.run_folder import RunFolder
from anabranch.training.dataset import TokenizedDataset

pytestmark = pytest.mark.usefixtures("no_reports")
PROMPT = "<1+1<|end|>= "
ROWS = [{"prompt": PROMPT, "answer": 2}]
STEP = {"steps": 1, "batch": 1, "lr": 1e-3}
SFT = {"kind": "sft", "data": [ROWS[0] | {"response": "2"}], **STEP}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    made, folder = tiny.model(num_hidden_layers=1), tmp_path_factory.mktemp("model")
    made.tokenizer.hf.chat_template = "<{{ messages[0].content }}<|end|>= {{ messages[1].content if messages[1] }}"
    made.sampling = made.sampling.replace(max_tokens=4, fork="never")
    made.save(folder)
    return anabranch.load_model(folder), {"model": {"name": str(folder)}, "eval": {"data": [ROWS]}}


@pytest.fixture
def prompts(monkeypatch):
    """The ids of every prompt that is sampled after or trained on."""
    seen, sample, train = [], Engine.add, TokenizedDataset.add
    monkeypatch.setattr(Engine, "add", lambda self, request: seen.append(request.prompt_ids) or sample(self, request))
    monkeypatch.setattr(TokenizedDataset, "add", lambda self, one: seen.append(one.prompt_ids) or train(self, one))
    return seen


def test_every_stage_and_evaluation_sends_the_rows_own_text(model, prompts, tmp_path):
    made, recipe = model
    offline = {"kind": "offline", "loss": "geometric", "data": [SFT["data"][0] | {"reward": 1}], **STEP}
    anabranch.run(
        recipe | {"stage": [SFT, {"kind": "grpo", "data": ROWS, "samples": 2, **STEP}, offline]}, out=tmp_path
    )
    anabranch.evaluate(made, ROWS, prompt="baseline")
    anabranch.generate(made, data=ROWS)
    assert prompts == [made.tokenizer.encode(PROMPT)] * 10


def test_a_typed_prompt_stays_text_with_a_warning(model, caplog):
    made, _ = model
    (trace,) = anabranch.generate(made, PROMPT)
    assert made.tokenizer.decode_verbatim(trace.prompt_ids).startswith("<<1+1")
    assert (trace.prompt_ids.count(made.tokenizer.grammar.ends[0]), "raw" in caplog.text) == (1, True)


@pytest.mark.parametrize(("prompt", "steps_kept"), [(PROMPT, 0), ("1+1", 1)])
def test_an_earlier_run_keeps_its_evaluations_unless_it_templated_them_twice(model, tmp_path, prompt, steps_kept):
    stage = SFT | {"steps": 2, "eval_every": 1}
    recipe, folder = (
        model[1] | {"stage": [stage], "eval": {"data": [[{"prompt": prompt, "answer": 2}]]}},
        RunFolder(tmp_path),
    )
    anabranch.run(recipe, out=tmp_path)
    anabranch.run(recipe, out=tmp_path)
    results = folder.step_results()
    state = tmp_path / "run.json"
    state.write_text(state.read_text().replace('"prompts": 2', '"unknown": 2'))
    assert list(anabranch.run(recipe, out=tmp_path).results) == ["base", "sft"]
    assert results and folder.step_results() == results * steps_kept
