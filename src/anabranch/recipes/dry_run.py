"""`run --dry-run`: all the checks that come before a run's first step, and its size, with no weights loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anabranch.core.grammar import tags_for
from anabranch.engine.request import fitting
from anabranch.model import architecture, sources
from anabranch.model.loading import load_tokenizer
from anabranch.model.scratch import learn_tokenizer, scratch_config
from anabranch.recipes.estimate import Estimator
from anabranch.recipes.inputs import Inputs
from anabranch.recipes.recipe import Recipe
from anabranch.recipes.run import complete_recipe
from anabranch.recipes.stages import longest_sampled, prepare
from anabranch.tokenizer.tokenizer import Tokenizer


def dry_run(
    recipe: str | Path | Mapping[str, Any],
    *,
    changes: Mapping[str, Any] | None = None,
    nproc: int = 1,
    nodes: int = 1,
) -> list[dict[str, Any]]:
    """Check a recipe and its data. Return a row for each stage and benchmark, with its memory on each device.

    The run is taken to have `nproc` devices on each of `nodes` machines. What depends on the samples is left out.
    """
    settings = complete_recipe(recipe, changes)
    inputs = Inputs(settings)
    tokenizer, config = _without_weights(settings, inputs)
    context, estimator = architecture.context_length(config), Estimator(settings, config, nproc, nodes)
    prepared = prepare(settings, inputs, settings.stage, tokenizer, context, None)
    rows: list[dict[str, Any]] = []
    for stage in settings.stage:
        size = prepared[stage.name].size
        steps = {"steps": size.steps} if size.steps else {}
        memory = estimator.stage(stage, size).to_row()
        rows.append(
            {"name": stage.name, "kind": stage.kind, "rows": size.rows, **steps, "longest": size.longest} | memory
        )
    tokenizer = tokenizer.with_tags(max((tags_for(settings.sampling_of(stage)) for stage in settings.stage), key=len))
    asked = settings.evaluated_as(settings.stage[-1], tokenizer.grammar)
    for name, problems in inputs.benchmarks.items():
        samples, scored = settings.eval.samples_for(name), fitting(tokenizer, context, problems, *asked)
        longest = longest_sampled(settings, scored, tokenizer, context, *asked)
        memory = estimator.evaluation(longest).to_row()
        rows.append(
            {"name": name, "kind": "eval", "rows": len(scored), "samples": samples, "longest": longest} | memory
        )
    return rows


def _without_weights(recipe: Recipe, inputs: Inputs) -> tuple[Tokenizer, Any]:
    if name := recipe.model.name:
        return load_tokenizer(name), sources.read_config(name)
    assert recipe.model.scratch is not None
    shape = recipe.model.scratch
    hf_tokenizer = learn_tokenizer(inputs.texts(), shape.vocabulary)
    return Tokenizer(hf_tokenizer), scratch_config(hf_tokenizer, shape.layers, shape.width, shape.heads)
