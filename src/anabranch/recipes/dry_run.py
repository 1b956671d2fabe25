"""`run --dry-run`: all the checks that come before a run's first step, and its size, with no weights loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anabranch.core.progress import log
from anabranch.distributed.host_memory import free_host_bytes
from anabranch.engine.request import fitting
from anabranch.errors import AnabranchError
from anabranch.model import architecture, checks, sources
from anabranch.model.loading import load_tokenizer, trains_on_int8
from anabranch.model.scratch import learn_tokenizer, scratch_config
from anabranch.recipes import cost
from anabranch.recipes.estimate import Estimator, MemoryEstimate
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.run import complete_recipe
from anabranch.recipes.stages import Prepared, longest_sampled, prepare
from anabranch.tokenizer.tokenizer import Tokenizer

_USUAL_GPU_BYTES = 80e9


def dry_run(
    recipe: str | Path | Mapping[str, Any],
    *,
    changes: Mapping[str, Any] | None = None,
    nproc: int = 1,
    nodes: int = 1,
    rates: tuple[float, float] | None = None,
    untrained: bool = False,
) -> list[dict[str, Any]]:
    """Check a recipe and its data. Return a row for each stage and benchmark, with its memory and its cost.

    The run is taken to have `nproc` devices on each of `nodes` machines. What depends on the samples is left out.
    `rates` are the tokens that a device samples and trains on in a second. The model's size gives their defaults.
    With `untrained`, as for such an arm of a study, only the first evaluation counts.
    """
    settings = complete_recipe(recipe, changes)
    stages = [] if untrained else settings.stage
    if rates and min(rates) <= 0:
        raise AnabranchError("The rates must be above 0.")
    if settings.description:
        log.info(settings.description)
    inputs = Inputs(settings)
    tokenizer, config = _without_weights(settings, inputs)
    context, estimator = architecture.context_length(config), Estimator(settings, config, nproc, nodes)
    if name := settings.model.name:
        sharded = estimator.trainers > 1 or settings.sharding.offload
        trains_on_int8(name, settings.model.lora, settings.model.quantize, sharded=sharded)
    prepared = prepare(settings, inputs, stages, tokenizer, context, None)
    rows: list[dict[str, Any]] = []
    for stage in stages:
        size = prepared[stage.name].size
        steps = {"steps": size.steps} if size.steps else {}
        row = {"name": stage.name, "kind": stage.kind, "rows": size.rows, **steps, "longest": size.longest}
        fitted = stage.replace(micro_batch_tokens=estimator.micro_batch_tokens(stage, _capacity(estimator)))
        memory = _memory(estimator, estimator.stage(fitted, size))
        rows.append(row | memory | cost.of_stage(estimator, rates, stage, size))
    tokenizer = tokenizer.with_tags([*dict.fromkeys(tag for each in stages for tag in inputs.tags(each, tokenizer))])
    asked = settings.evaluated_as(stages[-1] if stages else None, tokenizer.grammar)
    evaluations = 1 if untrained else _evaluations(settings, prepared)
    for name, problems in inputs.benchmarks.items():
        samples, scored = settings.eval.samples_for(name), fitting(tokenizer, context, problems, *asked)
        longest = longest_sampled(settings, scored, tokenizer, context, *asked)
        row = {"name": name, "kind": "eval", "rows": len(scored), "samples": samples, "longest": longest}
        tokens = evaluations * len(scored) * samples * asked[1].max_tokens
        memory = _memory(estimator, estimator.evaluation(longest))
        rows.append(row | memory | cost.of_evaluation(estimator, rates, tokens))
    return rows


def _capacity(estimator: Estimator) -> float:
    """A GPU that is not here is taken to have 80 GB."""
    if estimator.on_cpu:
        return free_host_bytes()
    return torch.accelerator.get_memory_info()[1] if torch.cuda.is_available() else _USUAL_GPU_BYTES


def _memory(estimator: Estimator, estimate: MemoryEstimate) -> dict[str, Any]:
    row, capacity = estimate.to_row(), _capacity(estimator)
    if not estimator.on_cpu and (advice := estimate.advice(capacity)):
        row["advice"] = f"That passes a device's {capacity / 1e9:.0f} GB: {advice}."
    return row


def _evaluations(recipe: Recipe, prepared: Mapping[str, Prepared]) -> int:
    """There may be one before the first stage, and there is one after each, and any during them."""
    during = sum(
        (prepared[stage.name].size.steps or 0) // stage.eval_every for stage in recipe.stage if stage.eval_every
    )
    return recipe.eval.base + len(recipe.stage) + during


def _without_weights(recipe: Recipe, inputs: Inputs) -> tuple[Tokenizer, Any]:
    if name := recipe.model.name:
        checks.check_format(name, config := sources.read_config(name))
        return load_tokenizer(name), config
    assert recipe.model.scratch is not None
    shape = recipe.model.scratch
    hf_tokenizer = learn_tokenizer(inputs.texts(), shape.vocabulary)
    return Tokenizer(hf_tokenizer), scratch_config(hf_tokenizer, shape.layers, shape.width, shape.heads)
