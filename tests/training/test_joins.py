import pytest
import torch

import tiny
from anabranch import Problem
from anabranch.core import markup, scoring
from anabranch.training import passes
from anabranch.training.corpus import Corpus
from anabranch.training.joins import JoinSft, merge
from anabranch.training.settings import SftStage

# The last block has one path twice.
BLOCKS = [(("12", "345", "6"), "7"), (("6", "12", "8899"), "70"), (("12", "12", "345"), "1")]


def dataset_of(model, problems=("1+2",)):
    responses = [markup.render([markup.Block(paths, summary), "0"]) for paths, summary in BLOCKS]
    rows = [Problem(text, text, response=response) for text in problems for response in responses]
    return Corpus("sft", model.tokenizer, tiny.BARE, model.sampling, 1000).demonstrations(rows)


def examples_of(dataset):
    return [scoring.as_demonstration(*dataset.read(entry)) for entry in dataset.entries]


def parts(example, logprobs):
    """The scores of each segment, by its tokens and by which of its block's equal paths it is."""
    found, start = {}, 0
    for segment in example.body:
        rows = range(start, start := start + len(segment.ids))
        repeat = sum(ids == tuple(segment.ids) for ids, _ in found)
        found[tuple(segment.ids), repeat] = logprobs[[row in rows for row in example.predictors]]
    return found


def test_a_merged_graph_has_each_path_once_and_the_scores_of_the_separate_blocks():
    model = tiny.model()
    separate = examples_of(dataset_of(model))
    merged, _ = merge(separate, lambda path: True)
    *apart, together = passes.score(model, [*separate, merged], 1)
    assert len(merged.body) == 1 + 5 + len(BLOCKS)
    for example, logprobs in zip(separate, apart, strict=True):
        for key, expected in parts(example, logprobs).items():
            torch.testing.assert_close(parts(merged, together)[key], expected)


@pytest.mark.parametrize("micro_batch_tokens", [1, 2048])
def test_a_step_takes_whole_problems_imitates_the_tags_and_joins_and_sharpens_each_sound_path_once(micro_batch_tokens):
    model = tiny.model()
    dataset = dataset_of(model, ("1+2", "3+4"))
    examples, in_full, paths = examples_of(dataset), [], {}
    for example, logprobs in zip(examples, passes.score(model, examples, 1), strict=True):
        (_, fork), *own_paths, (_, join) = parts(example, logprobs).items()
        in_full += [fork, join]
        paths |= {(example.name, key): each for key, each in own_paths}
    wrong = tuple(model.tokenizer.encode("345"))
    sound = [each for (_, (ids, _)), each in paths.items() if ids[1:-1] != wrong]
    assert len(sound) == len(paths) - 2
    full = torch.cat([*in_full, *(each[-1:] for each in paths.values()), *(each[:1] for each in sound)])
    text = torch.cat([each[1:-1] for each in sound])
    expected = -(full.sum() + 0.2 * (text.exp() * text).sum()) / (len(full) + 0.2 * len(text))
    stage = SftStage(name="sft", kind="sft", data="-", lr=1e-2, batch=2, micro_batch_tokens=micro_batch_tokens)
    trainer = JoinSft(model, stage, dataset, lambda name, path: path != "345")
    assert trainer.learner.steps == 1
    assert trainer.step(1).metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
