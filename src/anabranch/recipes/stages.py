"""Makes a stage's trainer in two halves: all that can be checked without weights, and the rest in its turn."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from anabranch.core.grammar import tags_for
from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.engine.request import check_context, check_sampling
from anabranch.errors import AnabranchError
from anabranch.grading import Grader
from anabranch.model.model import Model
from anabranch.recipes.collect import collect
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.storage.run_folder import RunFolder
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.corpus import Corpus
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.offline import Offline
from anabranch.training.rl.distill import check_teacher
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.rl.weight_sync import Samplers
from anabranch.training.settings import AnyStage, GrpoStage, SftStage
from anabranch.training.sft import Sft, packs_of
from anabranch.training.step import Trainer


class Size(NamedTuple):
    """How much work a stage or an evaluation is, in as far as that is known before it runs."""

    rows: int
    steps: int | None
    longest: int
    """Most tokens in one example, with its prompt."""
    trained_tokens: int
    """Most tokens in one update."""
    longest_sampled: int = 0
    """Most tokens that the sampler must hold for one response, and 0 where nothing is sampled."""


class Prepared(NamedTuple):
    size: Size
    trainer: Callable[[Model, Samplers, Grader, RunFolder], Trainer]


def prepare(
    recipe: Recipe, inputs: Inputs, stages: Sequence[AnyStage], tokenizer: Tokenizer, context: int, spools: Path | None
) -> dict[str, Prepared]:
    """Read each stage's data as it will be when the stage comes, so that no fault waits for hours to show."""
    prepared, checked = {}, set()
    for stage in stages:
        if not tokenizer.grammar.has(tags := tags_for(recipe.sampling_of(stage))):
            tokenizer = tokenizer.with_tags(tags)
        prepared[stage.name] = _prepare(stage, recipe, inputs, tokenizer, context, spools)
        prompt, sampling = recipe.evaluated_as(stage, tokenizer.grammar)
        if inputs.benchmarks and (case := repr((prompt, sampling))) not in checked:
            checked.add(case)
            problems = (problem for problems in inputs.benchmarks.values() for problem in problems)
            longest_sampled(recipe, problems, tokenizer, context, prompt, sampling)
    return prepared


def longest_sampled(
    recipe: Recipe, problems: Iterable[Problem], tokenizer: Tokenizer, context: int, prompt: Prompt, sampling: Sampling
) -> int:
    """Check that the problems can be sampled, and return the most tokens that one prompt and its response may have."""
    check_sampling(tokenizer.grammar, sampling)
    _check_join(recipe, tokenizer, sampling)
    longest = 0
    for problem in problems:
        check_context(context, problem, prompt_ids := tokenizer.encode_prompt(problem, prompt), sampling)
        longest = max(longest, len(prompt_ids))
    return longest + sampling.max_tokens


def _prepare(
    stage: AnyStage, recipe: Recipe, inputs: Inputs, tokenizer: Tokenizer, context: int, spools: Path | None
) -> Prepared:
    prompt, sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
    if isinstance(stage, GrpoStage):
        _check_join(recipe, tokenizer, sampling)
        whole = sampling.replace(top_k=0, top_p=1.0)
        prompts = usable_prompts(tokenizer, context, stage, inputs.problems[stage.name], prompt, whole)
        longest_prompt = max(len(request.prompt_ids) for request in prompts)
        tokens = stage.batch * (longest_prompt + stage.samples * sampling.max_tokens)
        longest, steps = longest_prompt + sampling.max_tokens, stage.total_steps(len(prompts))
        if stage.teacher:
            check_teacher(stage.teacher, tokenizer, sampling, longest)
        size = Size(len(prompts), steps, longest, tokens // stage.mini_batches, longest)
        return Prepared(size, lambda model, samplers, grader, _: Grpo(model, stage, prompts, samplers, grader))

    pack_tokens = stage.pack_tokens if isinstance(stage, SftStage) else None
    max_length = min(filter(None, [context, stage.max_length, pack_tokens]))
    corpus = Corpus(stage.name, tokenizer, prompt, sampling, max_length, spools)

    def size_of(spool: TokenizedDataset) -> Size:
        longest = max(entry.tokens for entry in spool.entries)
        packs = packs_of(spool, pack_tokens, f"{recipe.seed} {stage.name}")
        return Size(len(spool.entries), stage.total_steps(len(packs)), longest, stage.batch * (pack_tokens or longest))

    if isinstance(stage, SftStage):
        demonstrations = corpus.demonstrations(inputs.rows(stage))
        return Prepared(size_of(demonstrations), lambda model, *_: Sft(model, stage, demonstrations, pack_tokens))

    read = partial(corpus.rewarded, only_positives=stage.loss == "rejection")
    train = Sft if stage.loss == "rejection" else Offline
    if stage.name not in inputs.problems:
        responses = read(inputs.rows(stage))
        return Prepared(size_of(responses), lambda model, *_: train(model, stage, responses))
    problems = inputs.problems[stage.name]
    longest = longest_sampled(recipe, problems, tokenizer, context, prompt, sampling)
    kept = min(longest, max_length)
    return Prepared(
        Size(len(problems), stage.steps, kept, stage.batch * kept, longest),
        lambda model, samplers, _, folder: train(model, stage, read(collect(stage, problems, model, samplers, folder))),
    )


def _check_join(recipe: Recipe, tokenizer: Tokenizer, sampling: Sampling) -> None:
    if recipe.engine.remote and sampling.join == "merge" and tokenizer.grammar.can_fork(sampling, used=0, blocks=0):
        raise AnabranchError(
            "A server takes no attention mask or positions, so engine.remote needs model.join = 'reencode'."
        )
