"""Planned forks, from a demonstration's text to a trained model."""

from collections import Counter

import pytest

import anabranch
import forked
import tiny
from anabranch import AnabranchError, Problem, coldstart
from anabranch.core import markup, scoring
from anabranch.core.grammar import FormatError
from anabranch.core.graph import Segment
from anabranch.core.markup import Block
from anabranch.core.response import ResponseBuilder
from anabranch.data import load_demonstrations, load_problems
from anabranch.storage import files
from anabranch.tokenizer.demonstration import trace_of

BLOCK = Block(("5", "66", "7"), "8", plan=("1", "2 2", "3"))
TEXT = (
    "<Parallel><Plan>1<Next>2 2<Next>3</Plan><Path>1\n5</Path><Path>2 2\n66</Path><Path>3\n7</Path></Parallel>\n"
    "<Summary>8</Summary>"
)


def test_a_plan_reads_the_same_with_or_without_the_copies_of_its_items():
    assert markup.render([BLOCK]) == TEXT
    loose = markup.render([BLOCK], told=False).replace("</Plan>", "</Plan>\n").replace("<Plan>", " <Plan>")
    assert markup.parse(TEXT, plans=True) == markup.parse(loose, plans=True) == [BLOCK]


def demonstration(model, text, **sampling):
    return trace_of(Problem("0", "1", response=text), model.tokenizer, tiny.BARE, model.sampling.replace(**sampling))


@pytest.mark.parametrize(
    ("tagged", "plan", "text", "fault"),
    [
        (True, True, TEXT.replace("<Next>3", ""), "one item for each path"),
        (True, True, forked.BLOCK, "a block without a plan"),
        (True, True, "<Plan>1</Plan>", "<Plan> in the main chain"),
        (True, False, TEXT, "without plan = true"),
        (False, False, TEXT, "without plan = true"),
    ],
)
def test_demonstrations_must_plan_as_the_stage_does(tagged, plan, text, fault):
    with pytest.raises(FormatError, match=fault):
        demonstration(tiny.model(plan=tagged), text, plan=plan)


def test_to_a_model_with_six_tags_a_plans_tags_are_text():
    model = tiny.model(words=tiny.tokenizer("123<>/Plan\n"))
    trace = demonstration(model, "<Plan>1</Plan>" + forked.BLOCK)
    assert (len(trace.grammar.tags), trace.parts[0]) == (6, "<Plan>1</Plan>")
    assert model.tokenizer.decode(trace.ids) == trace.text
    with pytest.raises(AnabranchError, match="not learnt to plan"):
        tiny.requests(model, plan=True)


@pytest.mark.parametrize("join", ["merge", "reencode"])
def test_a_demonstration_is_what_the_runtime_would_have_written(join):
    model = tiny.model(plan=True)
    trace = demonstration(model, f"4{markup.render([BLOCK, BLOCK], told=False)}9", join=join, max_tokens=500)
    response = ResponseBuilder(Segment(()), 0, trace.grammar, trace.sampling)
    for token, logprob in zip(trace.ids, trace.logprobs, strict=True):
        if logprob is not None:
            response.push(response.open[0], token, logprob)
    assert (response.trunk.ids, response.trunk.logprobs) == (trace.ids, trace.logprobs)
    assert model.tokenizer.decode(trace.ids) == trace.text == f"4{TEXT}{TEXT}9"
    forced = trace.logprobs.count(None)
    assert len(scoring.as_demonstration(trace).labels) == len(trace.ids) - forced * (join == "merge")


def test_the_data_check_takes_plans(tmp_path):
    texts = TEXT.replace("<Next>", "\n<Next> "), TEXT.replace("<Next>3", ""), TEXT + forked.BLOCK
    rows = [{"problem": "1", "response": f"{text}\nFinal Answer: 8"} for text in texts]
    report = coldstart.check(rows, out=tmp_path / "kept.jsonl")
    assert report.rejected == {"a plan without one item for each path": 1, "a block without a plan": 1}
    assert [row["response"] for row in files.read_lines(tmp_path / "kept.jsonl")] == [f"{TEXT}\nFinal Answer: 8"]


def test_the_parts_task_has_the_same_problems_in_each_style_and_none_in_two_splits():
    planned, plain = (load_demonstrations({"source": f"parts:{s}", "limit": 400}) for s in ("planned", "sequential"))
    assert [each.text for each in planned] == [each.text for each in plain]
    assert Counter(each.extra["parts"] for each in planned) == dict.fromkeys("2345", 100)
    for problem in planned:
        sums = [sum(map(int, row[2:].split("+"))) for row in problem.text.removeprefix("Largest of ").split(", ")]
        block, ending = markup.parse(problem.response, plans=True)
        assert [int(path.rpartition("=")[2]) for path in block.paths] == sums
        assert ending == f"\nFinal Answer: {max(sums)}" and problem.answer == str(max(sums))
    splits = [{each.text for each in load_problems(f"parts@{split}")} for split in ("train", "validation", "test")]
    assert len(set().union(*splits)) == sum(map(len, splits))


@pytest.mark.parametrize(("join", "extra"), [("merge", {}), ("reencode", {"lora": {"rank": 8, "alpha": 16}})])
def test_every_kind_of_stage_trains_a_planner(join, extra, tmp_path):
    tiny.model().save(tmp_path / "base")
    blocks = {str(width): Block(("4",) * width, "7", plan=tuple("123"[:width])) for width in (2, 3)}
    rows = [{"problem": key, "answer": 7, "response": markup.render([each, "7"])} for key, each in blocks.items()]
    traces = [row | {"reward": sign} for row in rows for sign in (1, -1)]
    stages = [
        {"kind": "sft", "data": rows, "steps": 100, "batch": 2, "lr": 1e-2, "schedule": "cosine", "save_every": 100},
        {"kind": "grpo", "data": rows, "steps": 2, "batch": 2, "lr": 1e-5, "reward": lambda trace, _: trace.sample},
        {"kind": "offline", "data": traces, "steps": 1, "batch": 4, "lr": 1e-5},
    ]
    model = {"name": str(tmp_path / "base"), "join": join, **extra}
    recipe = {"model": model, "sampling": {"plan": True, "paths": 4, "max_tokens": 120}, "stage": stages}
    with forked.without_reports():
        done = anabranch.run(recipe | {"eval": {"data": [rows], "samples": 2}}, out=tmp_path / "run")
    assert max(row["logprob_gap"] for row in forked.metrics(done.folder) if row["kind"] == "grpo") < 1e-4
    assert not any(
        block.plan for trace in anabranch.read_traces(done.folder / "evals/base/traces.jsonl") for block in trace.blocks
    )
    answers = anabranch.generate(done.folder, data=rows, sampling=anabranch.Sampling(temperature=0))
    assert [trace.blocks for trace in answers] == [[block] for block in blocks.values()]
    assert '<div class="text item">3</div>' in anabranch.write_report(done.folder).read_text()
