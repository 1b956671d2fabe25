"""Runs a recipe: evaluates the model, then trains and evaluates stage by stage. Running it again resumes."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anabranch.core.grammar import tags_for
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.distributed.devices import choose_precision
from anabranch.distributed.mesh import Mesh, joined
from anabranch.evaluation.runner import run_evaluation
from anabranch.evaluation.scores import Score
from anabranch.grading import Grader
from anabranch.model import lora
from anabranch.model.loading import load_for_training, read_defaults
from anabranch.model.model import Model
from anabranch.model.scratch import scratch_model
from anabranch.recipes import tracking
from anabranch.recipes.folder import RunFolder
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.stages import prepare
from anabranch.recipes.toml import load_recipe
from anabranch.training import memory
from anabranch.training.loop import train
from anabranch.training.rl.weight_sync import Samplers
from anabranch.training.settings import GrpoStage, Stage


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

    `changes` maps dotted keys to values, as `--set` does. `out` defaults to `runs/` and the recipe's name. Under
    `torchrun`, every rank makes the same call. Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt`.
    """
    folder = RunFolder(Path(out or Path("runs", "run" if isinstance(recipe, Mapping) else Path(recipe).stem)))
    return run_in(folder, complete_recipe(recipe, changes))


def run_in(folder: RunFolder, settings: Recipe, *, untrained: bool = False) -> Run:
    """With `untrained`, it stops after the first evaluation."""
    with interrupts.handled(), joined(settings.model.device, settings.sharding) as mesh:
        ranks = mesh.world
        if not ranks.first:
            log.setLevel(logging.ERROR)  # They would only repeat the first.
        ranks.on_first(lambda: folder.check(settings))
        inputs = Inputs(settings)
        with ranks.locked(folder.path), closing(tracking.Trackers()) as trackers:
            runner = _Runner(settings, inputs, folder, mesh, trackers)
            try:
                runner.run(untrained)
            except interrupts.Stopped as stop:
                runner.report()
                if ranks.all_raise(stop):
                    ranks.gather(None)  # The end of any rank would end the first, with its report unwritten.
                log.info(f"Stopped. Running the same command again resumes {folder.path}.")
                raise
        return ranks.on_first(lambda: Run(folder.path, folder.results(), folder.example(settings.stage[-1].name)))


def complete_recipe(recipe: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None) -> Recipe:
    """The recipe with its model's own defaults, once the packages that it needs are known to be there."""
    settings = load_recipe(recipe, changes)
    tracking.check_installed(settings.track)
    if settings.model.lora:
        lora.check_installed()
    if settings.model.name and (defaults := read_defaults(settings.model.name)):
        return settings.inheriting(*defaults)
    return settings


class _Runner:
    """Every rank goes through the same motions. Only the first writes, apart from shards and samples."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        folder: RunFolder,
        mesh: Mesh,
        trackers: tracking.Trackers,
    ) -> None:
        self._recipe = recipe
        self._inputs = inputs
        self._folder = folder
        self._mesh = mesh
        self._ranks = ranks = mesh.world
        self._device = mesh.device
        self._trackers = trackers
        remember = partial(folder.remember_engine, ranks=ranks.size)
        copies = 2 + any(isinstance(stage, GrpoStage) and stage.kl for stage in recipe.stage)
        self._samplers = partial(Samplers, recipe.engine, folder.exchange, remember, copies)

    def run(self, untrained: bool) -> None:
        recipe, folder, ranks = self._recipe, self._folder, self._ranks
        ranks.on_first(lambda: folder.tidy(recipe))
        finished = ranks.on_first(lambda: [s.name for s in recipe.stage if folder.stage_model(s.name).exists()])
        waiting = [] if untrained else recipe.stage[len(finished) :]
        for count, stage in enumerate([None, *recipe.stage][: len(finished)]):
            if self._lacks_evaluation(stage):  # Its stages came from a run that was evaluated in another way.
                self._evaluate(self._load(finished[:count], tags=()), stage)
        model = self._load(finished, tags=())
        prepared = prepare(recipe, self._inputs, waiting, model.tokenizer, model.context, folder.path)
        ranks.on_first(lambda: folder.begin(recipe))
        if ranks.first:
            self._trackers.open(recipe, folder)
        if finished:
            log.info(f"Resuming {folder.path} after stage {finished[-1]}.")
            ranks.on_first(lambda: folder.publish(finished))
        if self._evaluate(model, recipe.stage[len(finished) - 1] if finished else None) or not waiting:
            self.report()
        for stage in waiting:
            if not model.tokenizer.grammar.has(tags := tags_for(recipe.sampling_of(stage))):
                if model.shards or model.adapter:  # Neither can take new rows, so the tags go in while loading.
                    del model
                    gc.collect()
                    model = self._load(finished, tags=tags)
                else:
                    model.add_tags(tags)
            model.prompt, model.sampling = recipe.prompt_of(stage), recipe.sampling_of(stage)
            advice = f"To hold the model and its optimiser, {memory.TO_HOLD_THE_MODEL}."
            with Grader() as grader, memory.advising(f"starting stage {stage.name}", advice):
                make_trainer = prepared.pop(stage.name).trainer
                train(make_trainer(model, self._samplers(), grader, folder), stage, folder, self._trackers)
            model.save(folder.stage_model(stage.name))
            finished.append(stage.name)
            ranks.on_first(lambda: folder.publish(finished))
            self.report()
            if self._evaluate(model, stage):
                self.report()

    def report(self) -> None:
        if self._ranks.first and (self._folder.path / "recipe.toml").exists():
            try:
                from anabranch.report import write_report

                write_report(self._folder.path)
            except Exception as error:
                log.warning(f"The run is sound, but its report could not be written: {error!r}")

    def _load(self, finished: list[str], *, tags: Sequence[str]) -> Model:
        recipe, settings = self._recipe, self._recipe.model
        precision = choose_precision(settings.precision, self._device)
        where = self._mesh
        with memory.advising("loading the model", f"To hold it, {memory.TO_HOLD_THE_MODEL}."):
            if source := self._folder.stage_model(finished[-1]) if finished else settings.name:
                return load_for_training(source, where, precision, tags=tags, lora=settings.lora, seed=recipe.seed)
            assert settings.scratch is not None
            shape = settings.scratch.model_dump(exclude={"data"})
            texts, device = self._inputs.texts(), str(self._device)
            model = scratch_model(texts, **shape, seed=recipe.seed, device=device, precision=settings.precision)
            if tags:
                model.add_tags(tags)
            if where.sharded:
                model.shard(where)
            return model

    def _lacks_evaluation(self, stage: Stage | None) -> bool:
        name = stage.name if stage else "base"
        return bool(self._inputs.benchmarks) and self._ranks.on_first(lambda: name not in self._folder.results())

    def _evaluate(self, model: Model, stage: Stage | None) -> bool:
        """Whether there was anything left to evaluate."""
        recipe, folder, ranks, benchmarks = self._recipe, self._folder, self._ranks, self._inputs.benchmarks
        name = stage.name if stage else "base"
        if not self._lacks_evaluation(stage):
            return False
        settings = recipe.eval, *recipe.evaluated_as(stage, model.tokenizer.grammar)
        with self._samplers().on(model) as (policy, sampler):
            found = run_evaluation(
                policy, sampler, benchmarks, *settings, folder.evaluation(name), f"eval {name}", ranks
            )
        ranks.on_first(lambda: folder.add_results(name, found.scores))
        if ranks.first:
            steps = sum(folder.steps_logged().values())  # No later stage has begun.
            rows = {f"{score.data}/{key}": value for score in found.scores for key, value in score.to_row().items()}
            self._trackers.add("evaluation", steps, rows)
        return True
