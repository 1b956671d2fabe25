"""Runs a recipe: evaluates the model, then trains and evaluates stage by stage. Running it again resumes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anabranch import files, progress
from anabranch.errors import AnabranchError
from anabranch.evaluation.evaluate import run_evaluation
from anabranch.evaluation.scores import Score
from anabranch.grading import Grader
from anabranch.grading.rewards import RewardError
from anabranch.model.frozen import choose_kernel
from anabranch.model.model import Model, load_model, read_defaults
from anabranch.model.scratch import scratch_model
from anabranch.recipes.folder import RunFolder
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import MakeTrainer, prepare
from anabranch.recipes.toml import load_recipe
from anabranch.sampling.engine import Engine, pool_tokens
from anabranch.sampling.sampler import check_context, check_sampling
from anabranch.settings import Prompt, Sampling
from anabranch.trace import Trace
from anabranch.training import checkpoints
from anabranch.training.settings import AnyStage, GrpoStage, Stage
from anabranch.training.step import Trainer

_SHOWN = ("reward", "accuracy", "parallel_ratio", "g_positive", "g_negative")


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    results: dict[str, list[Score]]
    """The scores of `base` and then of each stage."""
    example: Trace | None
    """A response of the last stage."""

    @property
    def model(self) -> Path:
        return self.folder / "model"


def run(
    recipe: str | Path | Mapping[str, Any], *, out: str | Path | None = None, changes: Mapping[str, Any] | None = None
) -> Run:
    """Run a built-in recipe, a TOML file, or the same settings as a dict, which may hold functions and rows.

    `changes` maps dotted keys to values, as `--set` does. `out` defaults to `runs/` and the recipe's name.
    """
    folder = RunFolder(Path(out or Path("runs", "run" if isinstance(recipe, Mapping) else Path(recipe).stem)))
    settings = load_recipe(recipe, changes)
    if settings.model.name and (defaults := read_defaults(settings.model.name)):
        settings = settings.inheriting(*defaults)
    folder.check(settings)
    inputs = Inputs(settings)
    with files.locked(folder.path):
        _run(settings, inputs, folder)
    return Run(folder.path, folder.results(), folder.example(settings.stage[-1].name))


def _run(recipe: Recipe, inputs: Inputs, folder: RunFolder) -> None:
    finished = [stage for stage in recipe.stage if folder.stage_model(stage.name).exists()]
    last = finished[-1] if finished else None
    model = _starting_model(recipe, inputs, folder.stage_model(last.name) if last else None)
    trainers = _prepare(recipe, inputs, model, folder, recipe.stage[len(finished) :])
    choices = folder.begin(recipe, _engine_choices(recipe, model))
    engine = Engine(model, recipe.engine.replace(**choices | recipe.engine.model_dump(exclude_defaults=True)))
    if last:
        progress.log.info(f"Resuming {folder.path} after stage {last.name}.")
        folder.publish(last.name)
    _evaluate(recipe, inputs, folder, engine, last)
    for stage in recipe.stage[len(finished) :]:
        model.prompt, model.sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
        if model.sampling.fork != "never" and not model.has_tags:
            model.add_tags()
        with Grader() as grader:
            _train(trainers.pop(stage.name)(engine, grader), stage, folder)
        folder.finish_stage(stage.name, model)
        _evaluate(recipe, inputs, folder, engine, stage)


def _starting_model(recipe: Recipe, inputs: Inputs, saved: Path | None) -> Model:
    settings = recipe.model
    if source := saved or settings.name:
        return load_model(source, device=settings.device, precision=settings.precision, trainable=True)
    assert settings.scratch is not None
    texts = (text for stage in recipe.stage for row in inputs.rows(stage) for text in (row.text, row.response or ""))
    shape = settings.scratch.model_dump()
    return scratch_model(texts, **shape, seed=recipe.seed, device=settings.device, precision=settings.precision)


def _prepare(
    recipe: Recipe, inputs: Inputs, model: Model, folder: RunFolder, stages: list[AnyStage]
) -> dict[str, MakeTrainer]:
    """Read each stage's data as it will be when the stage comes, so that no fault waits for hours to show."""
    codec, trainers, checked = model.codec, {}, set()
    for stage in stages:
        if recipe.sampling_of(stage).fork != "never" and not codec.grammar.tags:
            codec = codec.with_tags()
        trainers[stage.name] = prepare(stage, recipe, inputs, model, codec, folder)
        prompt, sampling = _evaluated_as(recipe, stage, bool(codec.grammar.tags))
        if inputs.benchmarks and (case := repr((prompt, sampling))) not in checked:
            checked.add(case)
            check_sampling(codec.grammar, sampling)
            for problem in (problem for problems in inputs.benchmarks.values() for problem in problems):
                check_context(model.context, problem, codec.encode_prompt(problem, prompt), sampling)
    return trainers


def _engine_choices(recipe: Recipe, model: Model) -> dict[str, Any]:
    copies = 2 + any(isinstance(stage, GrpoStage) and stage.kl for stage in recipe.stage)  # AdamW's, and a reference
    reserved = copies * sum(parameter.nbytes for parameter in model.network.parameters())
    return {"kernel": choose_kernel(model.network), "pool_tokens": pool_tokens(model, reserved)}


def _train(trainer: Trainer, stage: Stage, folder: RunFolder) -> None:
    learner, saves = trainer.learner, folder.checkpoints(stage.name)
    if done := checkpoints.last_step(saves):
        progress.log.info(f"Resuming stage {stage.name} after step {done}.")
        checkpoints.load(saves, done, learner)
    folder.rewind(stage.name, done)
    with progress.bar(stage.name, learner.steps, done) as advance:
        for step in range(done + 1, learner.steps + 1):
            started = time.perf_counter()
            try:
                report = trainer.step(step)
            except RewardError as error:
                if step > 1:  # Rewards come before updates, so the weights are still those of the step before.
                    checkpoints.save(saves, step - 1, learner)
                raise RewardError(f"{error} The run is saved; running it again goes on from step {step}.") from error
            except torch.OutOfMemoryError:
                raise AnabranchError(
                    f"Out of memory in stage {stage.name}. Lower its micro_batch_tokens or engine.pool_tokens, or set "
                    "its checkpoint_activations = true; then run it again to resume."
                ) from None
            report.metrics["time_step"] = time.perf_counter() - started
            folder.log({"stage": stage.name, "kind": stage.kind, "step": step, **report.metrics}, report.rollouts)
            if step % stage.save_every == 0 and step < learner.steps:
                checkpoints.save(saves, step, learner)
            shown = {name: value for name in _SHOWN if (value := report.metrics.get(name)) is not None}
            advance(
                "  ".join(
                    f"{name} {value:.3f}" for name, value in (shown or {"loss": report.metrics["loss"] or 0.0}).items()
                )
            )


def _evaluated_as(recipe: Recipe, stage: Stage | None, has_tags: bool) -> tuple[Prompt, Sampling]:
    prompt = recipe.prompt_of(stage).replace(**recipe.eval.prompt.given() if recipe.eval.prompt else {})
    sampling = recipe.sampling_of(stage).replace(**recipe.eval.sampling_changes)
    if has_tags:
        return prompt, sampling
    return prompt.replace(template="baseline") if prompt.template == "parallel" else prompt, sampling.replace(
        fork="never"
    )


def _evaluate(recipe: Recipe, inputs: Inputs, folder: RunFolder, engine: Engine, stage: Stage | None) -> None:
    name = stage.name if stage else "base"
    if not inputs.benchmarks or name in folder.results():
        return
    prompt, sampling = _evaluated_as(recipe, stage, engine.model.has_tags)
    evaluation = run_evaluation(
        engine.model, engine, inputs.benchmarks, recipe.eval, prompt, sampling, folder.evaluation(name), f"eval {name}"
    )
    engine.release()
    folder.add_results(name, evaluation.scores)
