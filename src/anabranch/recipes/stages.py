"""Makes a stage's trainer in two halves: all that can be checked without weights, and the rest in its turn."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from anabranch.clients.remote_sampler import check_remote
from anabranch.coldstart.solutions import is_sound
from anabranch.coldstart.stitch import check_stitching
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.engine.request import check_context, check_sampling, check_tools, fitting
from anabranch.errors import AnabranchError
from anabranch.grading.verdicts import TraceGrader
from anabranch.model.model import Model
from anabranch.recipes.collect import collect, one_path, stitched
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.storage.run_folder import RunFolder
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.corpus import Corpus
from anabranch.training.dataset import TokenizedDataset
from anabranch.training.joins import JoinSft
from anabranch.training.offline import Offline, mean_rewards
from anabranch.training.rl.distill import check_teacher
from anabranch.training.rl.grpo import Grpo
from anabranch.training.rl.rollouts import usable_prompts
from anabranch.training.samplers import Samplers
from anabranch.training.settings import AnyStage, GrpoStage, SftStage
from anabranch.training.sft import Dft, Sft, packs_of
from anabranch.training.step import Trainer

_MANY_EPOCHS = 20
_IMITATORS = {"rejection": Sft, "dft": Dft}
"""The offline losses that take only the right responses."""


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
    units: int | None = None
    """How many of the things that `batch` counts the data has, where that is known."""
    all_sampled: int = 0
    """Most tokens that are sampled in all."""
    all_trained: int = 0
    """Most tokens that are trained on in all, with their prompts."""


class Prepared(NamedTuple):
    size: Size
    trainer: Callable[[Model, Samplers, TraceGrader, RunFolder], Trainer]


def prepare(
    recipe: Recipe,
    inputs: Inputs,
    stages: Sequence[AnyStage],
    tokenizer: Tokenizer,
    context: int,
    scratch_folder: Path | None,
) -> dict[str, Prepared]:
    """Read each stage's data as it will be when the stage comes, so that no fault waits for hours to show."""
    prepared, checked = {}, set()
    for stage in stages:
        if not tokenizer.grammar.has(tags := inputs.tags(stage, tokenizer)):
            tokenizer = tokenizer.with_tags(tags)
        check_tools(tokenizer, inputs.toolboxes[stage.name])
        prepared[stage.name] = _prepare(inputs.stages[stage.name], recipe, inputs, tokenizer, context, scratch_folder)
        _warn_of_size(stage, prepared[stage.name].size, bool(inputs.benchmarks))
        prompt, sampling = recipe.evaluated_as(stage, tokenizer.grammar)
        if inputs.benchmarks and (case := repr((prompt, sampling))) not in checked:
            checked.add(case)
            for problems in inputs.benchmarks.values():
                scored = fitting(tokenizer, context, problems, prompt, sampling)
                longest_sampled(recipe, scored, tokenizer, context, prompt, sampling)
    if stages:
        check_tools(tokenizer, inputs.evaluation_toolbox)
    return prepared


def longest_sampled(
    recipe: Recipe, problems: Iterable[Problem], tokenizer: Tokenizer, context: int, prompt: Prompt, sampling: Sampling
) -> int:
    """Check that the problems can be sampled, and return the most tokens that one prompt and its response may have."""
    check_sampling(tokenizer.grammar, sampling)
    if recipe.engine.remote:
        check_remote(tokenizer.grammar, sampling)
    longest = 0
    for problem in problems:
        check_context(context, problem, prompt_ids := tokenizer.encode_prompt(problem, prompt), sampling)
        longest = max(longest, len(prompt_ids))
    return longest + sampling.max_tokens


def _prepare(
    stage: AnyStage, recipe: Recipe, inputs: Inputs, tokenizer: Tokenizer, context: int, scratch_folder: Path | None
) -> Prepared:
    if isinstance(stage, GrpoStage):
        return _prepare_grpo(stage, recipe, inputs.problems[stage.name], tokenizer, context)
    prompt, sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
    problems = inputs.problems.get(stage.name, [])
    pack_tokens = stage.pack_tokens if isinstance(stage, SftStage) else None
    max_length = min(filter(None, [context, stage.max_length, pack_tokens]))
    corpus = Corpus(stage.name, tokenizer, prompt, sampling, max_length, scratch_folder, inputs.toolboxes[stage.name])

    def size_of(dataset: TokenizedDataset) -> Size:
        longest = max(entry.longest for entry in dataset.entries)
        packs = packs_of(dataset, pack_tokens, f"{recipe.seed} {stage.name}")
        steps, tokens = stage.total_steps(len(packs)), stage.batch * (pack_tokens or longest)
        trained = steps * stage.batch * sum(entry.tokens for entry in dataset.entries) // len(packs)
        return Size(len(dataset.entries), steps, longest, tokens, units=len(packs), all_trained=trained)

    def size_before_sampling(asked: Sampling, samples: int, rows: int, row_tokens: int) -> Size:
        """For a stage that takes this many samples of each problem, and makes at most `rows` responses of them."""
        longest = longest_sampled(recipe, problems, tokenizer, context, prompt, asked)
        kept = min(longest - asked.max_tokens + row_tokens, max_length)
        tokens, sampled = stage.batch * (pack_tokens or kept), len(problems) * samples * asked.max_tokens
        trained = stage.total_steps(len(problems) * rows) * tokens
        return Size(len(problems), stage.steps, kept, tokens, longest, all_sampled=sampled, all_trained=trained)

    if isinstance(stage, SftStage) and stage.stitch:
        check_stitching(sampling, stage.stitch, stage.joins)
        if sampling.fork == "never":
            raise AnabranchError(f"Stage {stage.name} stitches blocks, so its fork cannot be 'never'.")
        by_id = {problem.id: problem for problem in problems}

        def trainer(model: Model, samplers: Samplers, grader: TraceGrader, folder: RunFolder) -> Trainer:
            blocks = corpus.demonstrations(stitched(stage, problems, model, samplers, grader, folder))
            if stage.joins:
                return JoinSft(model, stage, blocks, lambda name, path: is_sound(path, by_id[name], grader))
            return Sft(model, stage, blocks, pack_tokens)

        asked = one_path(sampling)
        row_tokens = stage.stitch * asked.max_tokens if stage.joins else sampling.max_tokens
        return Prepared(size_before_sampling(asked, stage.stitch, 1, row_tokens), trainer)
    if isinstance(stage, SftStage):
        demonstrations = corpus.demonstrations(inputs.rows(stage))
        return Prepared(size_of(demonstrations), lambda model, *_: Sft(model, stage, demonstrations, pack_tokens))

    read = partial(corpus.rewarded, avoid=(), only_positives=stage.loss in _IMITATORS)
    train = _IMITATORS.get(stage.loss, Offline)
    if stage.name not in inputs.problems:
        responses = read(recipe.training_data(stage), avoid=inputs.evaluation_problems)
        if stage.loss == "tapered":
            mean_rewards(stage, responses)  # It refuses data that has nothing to teach.
        return Prepared(size_of(responses), lambda model, *_: train(model, stage, responses))
    return Prepared(
        size_before_sampling(sampling, stage.pilot + stage.samples, stage.samples, sampling.max_tokens),
        lambda model, *tools: train(model, stage, read(collect(stage, problems, model, *tools))),
    )


def _prepare_grpo(
    stage: GrpoStage, recipe: Recipe, problems: Sequence[Problem], tokenizer: Tokenizer, context: int
) -> Prepared:
    prompt, sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
    if recipe.engine.remote:
        check_remote(tokenizer.grammar, sampling)
    whole = sampling.replace(top_k=0, top_p=1.0)
    prompts = usable_prompts(tokenizer, context, stage, problems, prompt, whole)
    longest_prompt = max(len(request.prompt_ids) for request in prompts)
    tokens = stage.batch * (longest_prompt + stage.samples * sampling.max_tokens)
    longest, steps = longest_prompt + sampling.max_tokens, stage.total_steps(len(prompts))
    if stage.lag and not (recipe.sharding.samplers or recipe.engine.remote):
        log.warning(f"In stage {stage.name}, lag saves no time without sharding.samplers or engine.remote.")
    if stage.teacher:
        check_teacher(stage.teacher, tokenizer, sampling, longest)
    sampled = steps * stage.batch * stage.samples * sampling.max_tokens * (1 + stage.dynamic_sampling)
    size = Size(
        rows=len(prompts),
        steps=steps,
        longest=longest,
        trained_tokens=tokens // stage.mini_batches,
        longest_sampled=longest,
        units=len(prompts),
        all_sampled=sampled,
        all_trained=steps * tokens,
    )
    return Prepared(size, lambda model, samplers, grader, _: Grpo(model, stage, prompts, samplers, grader))


def _warn_of_size(stage: AnyStage, size: Size, has_benchmarks: bool) -> None:
    if size.units and stage.batch > size.units:
        log.warning(
            f"Stage {stage.name} has a batch of {stage.batch}, which is larger than its data of {size.units}, so every "
            "step holds some of it more than once. Lower batch, or add data."
        )
    epochs = size.steps * stage.batch / size.units if size.steps and size.units else 0
    if epochs > _MANY_EPOCHS:
        log.warning(
            f"Stage {stage.name} makes {epochs:.0f} epochs over its {size.rows:,} rows, and may learn them by heart. "
            "Lower steps or batch, or add data."
        )
    if stage.eval_every and not has_benchmarks:
        log.warning(f"Stage {stage.name} has eval_every, but there is no [eval] data or holdout to evaluate on.")
    elif stage.eval_every and size.steps and stage.eval_every > size.steps:
        log.warning(f"Stage {stage.name} ends after {size.steps} steps, before eval_every = {stage.eval_every}.")
