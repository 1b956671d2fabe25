"""Runs a recipe: evaluates the model, then trains and evaluates stage by stage. Running it again resumes."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anabranch.core import dates
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.distributed import interrupts
from anabranch.distributed.devices import choose_precision
from anabranch.distributed.launch import launched_rank
from anabranch.distributed.mesh import Mesh, joined
from anabranch.evaluation.behaviour import path_disagreement
from anabranch.evaluation.scores import Score
from anabranch.functions.calling import Function
from anabranch.functions.identity import one_run
from anabranch.kernels.check import fallback_log
from anabranch.kernels.recurrence import refuse_merge
from anabranch.model import lora, sources
from anabranch.model.inference import announce
from anabranch.model.loading import load_for_training
from anabranch.model.model import Model
from anabranch.model.scratch import scratch_model
from anabranch.recipes import resume, tracking
from anabranch.recipes.callbacks import Callbacks
from anabranch.recipes.defaults import with_defaults, with_micro_batches, with_stored_losses
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.monitor import Monitor
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.resume import Resume
from anabranch.recipes.stages import Prepared, prepare
from anabranch.recipes.toml import load_recipe, resolved
from anabranch.storage import files
from anabranch.storage.run_folder import BASE, RunFolder
from anabranch.training import memory, sampling_ranks
from anabranch.training.loop import train
from anabranch.training.samplers import Samplers
from anabranch.training.settings import Stage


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
    recipe: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    callbacks: Sequence[Function] = (),
) -> Run:
    """Run a built-in recipe, a TOML file, or the same settings as a dict, which may hold functions and rows.

    `changes` maps dotted keys to values, as `--set` does. `out` defaults to `runs/` and the recipe's name. Under
    `torchrun`, every rank makes the same call. Ctrl-C and SIGTERM save the run, and then raise `KeyboardInterrupt`.

    On the first rank, each of `callbacks` gets every new row of `metrics.jsonl` and of `results.json`, as a dict. It
    may raise `StopStage`.
    """
    folder = RunFolder(Path(out or Path("runs", "run" if isinstance(recipe, Mapping) else Path(recipe).stem)))
    return run_in(folder, complete_recipe(recipe, changes, folder), callbacks)


@one_run()
def run_in(
    folder: RunFolder,
    recipe: Recipe,
    callbacks: Sequence[Function] = (),
    *,
    untrained: bool = False,
    cache: dict[str, Any] | None = None,
) -> Run:
    """With `untrained`, it stops after the first evaluation. `cache` is that of `Inputs`."""
    with interrupts.handled(), joined(recipe.model.device, recipe.sharding) as mesh:
        if launched_rank():
            log.setLevel(logging.ERROR)  # They would only repeat the first.
            fallback_log.setLevel(logging.WARNING)
        if mesh.link and mesh.link.is_sampler:
            return sampling_ranks.serve(mesh)
        return sampling_ranks.served(mesh, lambda: _run_on(mesh, folder, recipe, callbacks, untrained, cache))


def _run_on(
    mesh: Mesh,
    folder: RunFolder,
    recipe: Recipe,
    callbacks: Sequence[Function],
    untrained: bool,
    cache: dict[str, Any] | None,
) -> Run:
    world = mesh.world
    world.on_first(lambda: bool(Resume(folder, recipe)))  # A changed setting need not wait for the data to load.
    recipe = with_micro_batches(recipe, world.on_first(folder.begun_recipe), mesh)
    listening, inputs = Callbacks(callbacks), Inputs(recipe, cache)
    with world.locked(folder.path), tracking.Trackers() as trackers:
        runner = _Runner(Monitor(recipe, inputs, folder, mesh, trackers, listening))
        try:
            with dates.fixed(world.on_first(folder.date)):
                runner.run(untrained)
        except interrupts.Stopped as stop:
            runner.report()
            if world.all_raise(stop):
                world.gather(None)  # The end of any rank would end the first, with its report unwritten.
            log.info(f"Stopped. Running the same command again resumes {folder.path}.")
            raise
    return world.on_first(lambda: _outcome(folder, recipe.stage[-1].name))


def _outcome(folder: RunFolder, last: str) -> Run:
    results = {stage: [Score.from_row(row) for row in rows] for stage, rows in folder.results().items()}
    rows = list(folder.evaluation(last).scored_rows())
    if not rows and folder.rollouts(last):
        rows = list(files.read_lines(list(folder.rollouts(last).values())[-1]))
    return Run(folder.path, results, max(map(Trace.from_row, rows), key=_worth_showing, default=None))


def _worth_showing(trace: Trace) -> tuple[bool, ...]:
    return bool(trace.blocks), trace.correct, trace.finish == "stop", not path_disagreement([trace])


def complete_recipe(
    recipe: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None, folder: RunFolder | None = None
) -> Recipe:
    """The recipe with all its defaults, once the packages that it needs are known to be there."""
    settings = load_recipe(recipe, changes)
    tracking.check_installed(settings.track)
    if settings.model.lora:
        lora.check_installed()
    begun = folder.begun_recipe() if folder else {}
    settings = with_defaults(settings, begun)
    if folder and begun:
        settings = with_stored_losses(settings, folder.recipe())
    if settings.model.name and sources.is_recurrent(settings.model.name):
        settings = settings.replace(model=settings.model.replace(**{"join": "reencode"} | settings.model.given()))
        for stage in settings.stage:
            refuse_merge(settings.sampling_of(stage))
    return settings


class _Runner:
    """Every rank goes through the same motions. Only the first writes, apart from shards and samples."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._recipe = monitor.recipe
        self._inputs = monitor.inputs
        self._folder = monitor.folder
        self._mesh = monitor.mesh
        self._on_first = monitor.mesh.world.on_first

    def run(self, untrained: bool) -> None:
        recipe, folder = self._recipe, self._folder
        trained = self._on_first(self._take_over)
        waiting = [] if untrained else recipe.stage[len(trained) :]
        *earlier, current = [None, *recipe.stage][: len(trained) + 1]
        model = self._load(current)
        announce(model.network, model.device, chosen_for_user=recipe.model.precision == "auto")
        self._on_first(lambda: self._inputs.digest_responses_now(waiting))
        prepared = prepare(recipe, self._inputs, waiting, model.tokenizer, model.context, folder.path)
        learnt = None if recipe.model.name or trained else model.identity()["tokenizer"]
        self._on_first(lambda: self._begin(trained, learnt, untrained))
        if model.tokenizer.writes_date:
            self._on_first(lambda: folder.update_state(date=dates.now().isoformat()))
        self._monitor.rescore()
        if outdated := [stage for stage in earlier if self._monitor.lacks_evaluation(stage)]:
            del model  # Only one model may fit in memory.
            for stage in outdated:
                self._evaluate(self._load(stage), stage)
            model = self._load(current)
        if self._monitor.lacks_evaluation(current):
            self._evaluate(model, current)
        elif not waiting:
            self.report()
        for stage in waiting:
            tags = self._inputs.tags(stage, model.tokenizer)
            if (model.shards or model.adapter) and model.needs_tags(tags):
                del model  # Neither can take new rows, so the tags go in while loading.
                model = self._load(current, tags)
            else:
                model.add_tags(tags)
            self._train(model, stage, prepared.pop(stage.name))
            if self._monitor.lacks_evaluation(stage):
                self._evaluate(model, stage)
            current = stage
        if not untrained:
            self._samplers(current).leave_on_servers(model)

    def report(self) -> None:
        if self._mesh.world.first and self._folder.recipe():
            try:
                from anabranch.report import write_report

                write_report(self._folder.path)
            except Exception as error:
                log.warning(f"The run is sound, but its report could not be written: {error}")

    def _take_over(self) -> list[str]:
        """Check the folder and clear away what a killed process left. Return the stages that need no more training."""
        folder = self._folder
        self._resume = Resume(folder, self._recipe)
        self._resume.check_inputs(self._inputs)
        files.remove_temporaries(folder.path)
        files.remove(folder.exchange)
        return [stage.name for stage in self._recipe.stage if self._resume.is_trained(stage.name)]

    def _begin(self, trained: list[str], learnt_tokenizer: str | None, untrained: bool) -> None:
        """Nothing stored has changed before this, so a recipe that fails its checks leaves the run as it was."""
        folder, lengthened = self._folder, self._resume.lengthened
        if learnt_tokenizer:
            self._resume.check_tokenizer(learnt_tokenizer)
        if lengthened and folder.is_trained(lengthened.name):
            folder.reopen(lengthened.name)
        folder.begin(resolved(self._recipe))
        folder.update_state(untrained=untrained and not trained)
        self._resume.record_inputs(self._inputs)
        if learnt_tokenizer:
            folder.update_state(tokenizer=learnt_tokenizer)
        self._monitor.trackers.open(self._recipe, folder)
        if trained:
            log.info(f"Resuming {folder.path} after stage {trained[-1]}.")
            if not folder.is_published(trained[-1]):
                folder.publish(trained[-1])

    def _load(self, after: Stage | None, tags: Sequence[str] = ()) -> Model:
        """The model as it was after a stage, or before the first."""
        gc.collect()
        recipe, settings, mesh = self._recipe, self._recipe.model, self._mesh
        source = self._folder.stage_model(after.name) if after else settings.name
        with memory.advising("loading the model", f"To hold it, {memory.TO_HOLD_THE_MODEL}."):
            if source:
                precision = choose_precision(settings.precision, mesh.device)
                options: dict[str, Any] = {"lora": settings.lora, "quantize": settings.quantize}
                return load_for_training(source, mesh, precision, tags=tags, seed=recipe.seed, **options)
            assert settings.scratch is not None
            shape = settings.scratch.model_dump(exclude={"data"})
            texts = self._inputs.texts()
            model = scratch_model(
                texts, **shape, seed=recipe.seed, device=str(mesh.device), precision=settings.precision
            )
            if tags:
                model.add_tags(tags)
            if mesh.sharded:
                model.shard(mesh)
            return model

    def _samplers(self, stage: Stage | None) -> Samplers:
        ranks = self._mesh.world.size + self._recipe.sharding.samplers
        remember = partial(self._folder.remember_engine, stage.name if stage else BASE, ranks)
        return Samplers(self._recipe.engine, self._folder.exchange, remember, self._mesh.link)

    def _train(self, model: Model, stage: Stage, prepared: Prepared) -> None:
        folder = self._folder
        model.prompt, model.sampling = self._recipe.prompt_of(stage), self._recipe.sampling_of(stage)
        model.examples = self._inputs.examples() or model.examples
        self._on_first(lambda: resume.record_stage(folder, self._inputs, stage))
        advice = f"To hold the model and its optimiser, {memory.TO_HOLD_THE_MODEL}."
        samplers = self._samplers(stage)
        with self._inputs.graders[stage.name] as grader, memory.advising(f"starting stage {stage.name}", advice):
            trainer = prepared.trainer(model, samplers, grader, folder)
            samplers.optimizer = trainer.learner.optimizer
            train(trainer, stage, folder, self._monitor.on_row, partial(self._monitor.evaluate, model, samplers, stage))
        model.save(folder.stage_model(stage.name))
        self._on_first(lambda: folder.publish(stage.name))
        self.report()

    def _evaluate(self, model: Model, stage: Stage | None) -> None:
        self._monitor.evaluate(model, self._samplers(stage), stage)
        self.report()
