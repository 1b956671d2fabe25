"""What follows from a recipe's data and functions: whether the model forks, and which rows are the same problem."""

import pytest

import anabranch
import forked
import tiny
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.run import complete_recipe
from anabranch.storage import files

pytestmark = pytest.mark.usefixtures("no_reports")


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


PLAIN = [chat("1+1", "2"), chat("1+2", "3, as <Path> or <Parallel> would say")]
SFT = {"kind": "sft", "data": PLAIN, "steps": 1, "batch": 2, "lr": 1e-3}
GRPO = {"kind": "grpo", "data": [{"problem": "1", "answer": 1}], "steps": 1, "batch": 1, "samples": 2, "lr": 1e-3}
SECRETS = [{"problem": "1", "secret": number} for number in range(40)]


def knows_the_secret(trace, problem):
    return problem.extra["secret"] % 2


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A model as the Hub has it: with no tags, and no defaults of ours."""
    folder = tmp_path_factory.mktemp("stock")
    tiny.model(tags=False, num_hidden_layers=1).save(folder)
    (folder / "anabranch.json").unlink()
    return {"model": {"name": str(folder)}, "sampling": {"max_tokens": 60}}


@pytest.mark.parametrize(
    ("stages", "changes", "fork", "template"),
    [
        ([SFT], {}, "never", "as-is"),
        ([SFT, GRPO], {}, "never", "as-is"),
        ([GRPO], {}, "never", "baseline"),
        ([GRPO], {"sampling.fork": "never", "sampling.paths": 4}, "never", "baseline"),
        ([SFT], {"model.prompt": "think"}, "never", "think"),
        ([SFT | {"data": [*PLAIN, chat("1", forked.BLOCK)]}], {}, "model", "parallel"),
        ([SFT | {"data": [chat("1", forked.BLOCK, "2", "3")]}], {}, "model", "parallel"),
        ([SFT], {"sampling.paths": 3}, "model", "parallel"),
        ([SFT], {"sampling.plan": True}, "model", "parallel"),
        ([SFT], {"model.join": "reencode"}, "model", "parallel"),
        ([SFT], {"model.prompt": "Try <Parallel>. {problem}"}, "model", "Try <Parallel>. {problem}"),
        ([SFT | {"stitch": 4}], {}, "model", "parallel"),
        ([SFT, GRPO | {"sampling": {"fork": "always"}}], {}, "model", "parallel"),
        ([GRPO | {"reward": "alternating"}], {}, "model", "parallel"),
    ],
)
def test_a_model_forks_only_if_its_recipe_or_its_data_does(stock, stages, changes, fork, template):
    recipe = complete_recipe(stock | {"stage": stages}, changes)
    assert (recipe.sampling.fork, recipe.model.prompt.template) == (fork, template)


def test_plain_chats_give_a_plain_model_which_can_learn_to_fork_later(stock, tmp_path):
    plain = anabranch.run(stock | {"stage": [SFT]}, out=tmp_path / "plain")
    model = anabranch.load_model(plain.model)
    assert (model.has_tags, model.prompt.template, model.sampling.fork) == (False, "as-is", "never")
    anabranch.run(plain.folder / "recipe.toml", out=tmp_path / "again", changes={"stage.sft.data": PLAIN})
    forked.assert_same_run(plain.folder, tmp_path / "again")
    cold_start = {"model": {"name": str(plain.model)}, "stage": [SFT | {"data": [chat("1", forked.BLOCK)]}]}
    model = anabranch.load_model(anabranch.run(cold_start, out=tmp_path / "forks").model)
    assert (model.has_tags, model.prompt.template, model.sampling.fork) == (True, "parallel", "model")


def test_sft_trains_every_reply_of_a_dialogue_that_is_not_masked(stock, tmp_path):
    row = chat("1", "22", "3", "4444", "5", "666")
    row["messages"][3]["weight"] = 0
    done = anabranch.run(stock | {"stage": [SFT | {"data": [row], "batch": 1}]}, out=tmp_path)
    assert sum(each["trained_tokens"] for each in forked.metrics(done.folder)) == len("22") + len("666") + 2


def test_a_run_that_began_under_other_defaults_keeps_them(stock, tmp_path):
    stage = GRPO | {"data": SECRETS, "holdout": 0.5, "reward": knows_the_secret}
    recipe = stock | {"stage": [SFT, stage | {"data": [{"problem": str(i), "secret": i} for i in range(9)]}]}
    earlier = {"sampling.fork": "model", "model.prompt": "parallel"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anabranch.Data, "for_function", lambda data, _: data)
        first = anabranch.run(recipe, out=tmp_path, changes=earlier)
    done = anabranch.run(recipe, out=tmp_path, changes={"stage.grpo.steps": 2})
    assert anabranch.load_model(done.model).has_tags
    assert done.results["base"] == first.results["base"]
    assert not files.read_json(tmp_path / "run.json")["changes"]


def test_under_a_users_function_rows_with_hidden_state_stay_apart_and_on_one_side(stock, tmp_path):
    files.write_lines(rows := tmp_path / "rows.jsonl", SECRETS)
    stage = GRPO | {"data": str(rows), "holdout": 0.5, "reward": knows_the_secret, "batch": 2}
    inputs = Inputs(complete_recipe(stock | {"stage": [stage]}, None))
    trained = [each.extra["secret"] for each in inputs.problems["grpo"]]
    held_out = [each.extra["secret"] for each in inputs.evaluation_problems]
    assert sorted(trained + held_out) == list(range(40)) and 10 < len(trained) < 30

    done = anabranch.run(stock | {"stage": [stage]}, out=tmp_path / "run")
    assert done.results["grpo"][0].reward == sum(secret % 2 for secret in held_out) / len(held_out)
    rollouts = anabranch.read_traces(done.folder / "rollouts" / "grpo" / "000001.jsonl")
    assert [trace.sample for trace in rollouts] == [0, 1, 2, 3]
    later = anabranch.evaluate(done.model, anabranch.Data(source=rows, holdout=0.5), reward="parallel-only")
    assert [int(trace.id) for trace in later.traces] == held_out


def test_a_stage_with_blocks_can_be_added_to_a_run_that_began_without(stock, tmp_path):
    anabranch.run(stock | {"stage": [GRPO]}, out=tmp_path)
    anabranch.run(stock | {"stage": [GRPO, SFT]}, out=tmp_path)
    cold_start = SFT | {"name": "cold", "data": [chat("1", forked.BLOCK)]}
    for _ in range(2):
        model = anabranch.load_model(anabranch.run(stock | {"stage": [GRPO, SFT, cold_start]}, out=tmp_path).model)
        assert (model.has_tags, model.prompt.template, model.sampling.fork) == (True, "parallel", "model")
