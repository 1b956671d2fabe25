"""What a recipe leaves unset, where that follows from its model, its data, its functions and the machine."""

from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.core import markup, progress
from anabranch.core.grammar import PARALLEL, PLAN, FormatError
from anabranch.data import Data, stream_demonstrations
from anabranch.distributed.devices import free_bytes
from anabranch.distributed.launch import ranks_per_node
from anabranch.distributed.mesh import Mesh
from anabranch.evaluation.settings import has_users_function
from anabranch.grading.rewards import RULES, functions_of
from anabranch.model import sources
from anabranch.model.defaults import warn_of_join
from anabranch.model.loading import load_tokenizer, read_defaults
from anabranch.recipes.estimate import Estimator
from anabranch.recipes.inputs import has_responses
from anabranch.recipes.recipe import Recipe
from anabranch.tools.toolbox import load_toolbox
from anabranch.training.settings import GrpoStage, OfflineStage, SftStage, Stage

_PLAIN_PROMPTS = ("as-is", "baseline")


def with_defaults(own: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """`stored` is the recipe of a run that has begun to train, if any. A default that it has stays as it is."""
    recipe = own
    if saved := own.model.name and read_defaults(own.model.name):
        prompt, sampling, *_ = saved
        recipe = own.inheriting(prompt, sampling)
        if sampling.fork != "never" and sampling.join != recipe.model.join:
            warn_of_join(sampling.join, recipe.model.join)
    recipe = recipe.replace(stage=[_with_reward_settled(recipe, stage) for stage in recipe.stage])
    return _with_duplicates_settled(_with_forks_settled(recipe, own, stored), stored)


def with_stored_losses(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """`geometric` was once the default. A run that began under it keeps it, in the stages that are yet to come too."""
    kept = [name for name, stage in _stages_of(stored).items() if stage.get("loss") == "geometric"]

    def settled(stage: Stage) -> Stage:
        is_unset = isinstance(stage, OfflineStage) and "loss" not in stage.given()
        return stage.replace(loss="geometric") if is_unset and stage.name in kept else stage

    return recipe.replace(stage=[settled(stage) for stage in recipe.stage])


def with_micro_batches(recipe: Recipe, stored: Mapping[str, Any], mesh: Mesh) -> Recipe:
    """Fit each stage's passes to the memory that is free before the model is loaded. All ranks call it together."""
    if not (name := recipe.model.name):
        return recipe

    def choose() -> list[int]:
        ranks = mesh.world.size + recipe.sharding.samplers
        per_node = ranks_per_node() if recipe.sharding.across == "node" else ranks
        estimator = Estimator(recipe, sources.read_config(name), per_node, ranks // per_node)
        free, begun = free_bytes(mesh.device), _stages_of(stored)
        return [
            begun[stage.name]["micro_batch_tokens"]
            if stage.name in begun and "micro_batch_tokens" not in stage.given()
            else estimator.micro_batch_tokens(stage, free)
            for stage in recipe.stage
        ]

    chosen = zip(recipe.stage, mesh.world.on_first(choose), strict=True)
    return recipe.replace(stage=[stage.replace(micro_batch_tokens=tokens) for stage, tokens in chosen])


def _with_reward_settled(recipe: Recipe, stage: Stage) -> Stage:
    """An environment's reward stands alone, unless the stage names one to add to it."""
    if isinstance(stage, GrpoStage) and "reward" not in stage.given() and recipe.tools_of(stage).environment:
        toolbox = load_toolbox(recipe.tools_of(stage))
        return stage.replace(reward="environment") if toolbox and toolbox.has_reward else stage
    return stage


def _with_forks_settled(recipe: Recipe, own: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """A model gets tags, and the instruction to branch, only if its `own` recipe or its data has forks."""
    is_fork_set, is_template_set = "fork" in own.sampling.given(), "template" in own.model.prompt.given()
    if (is_fork_set and is_template_set) or (own.model.name and load_tokenizer(own.model.name).grammar.tags):
        return recipe
    forking = [stage.name for stage in own.stage if _forks(own, stage)]
    fork, template = "model" if forking else "never", recipe.model.prompt.template
    if forking and template in _PLAIN_PROMPTS:
        template = "parallel"
    elif not forking and "template" not in recipe.model.prompt.given():
        has_own_form = any(isinstance(each, SftStage) or recipe.tools_of(each).environment for each in recipe.stage)
        template = "as-is" if has_own_form else "baseline"
    if stored and stored["sampling"]["fork"] != "always":
        fork = stored["sampling"]["fork"]
    if stored and stored["model"]["prompt"]["template"] in ("parallel", *_PLAIN_PROMPTS):
        template = stored["model"]["prompt"]["template"]
    if not is_template_set:
        recipe = recipe.replace(model=recipe.model.replace(prompt=recipe.model.prompt.replace(template=template)))
    if is_fork_set:
        return recipe
    recipe = recipe.replace(sampling=recipe.sampling.replace(fork=fork))
    begun = _stages_of(stored)
    added = [name for name in forking if name not in begun or "fork" in begun[name]["sampling"]]
    return recipe.replace(stage=[_forking(recipe, each) if each.name in added else each for each in recipe.stage])


def _forking(recipe: Recipe, stage: Stage) -> Stage:
    """A stage that was added to a run which began without forks."""
    if recipe.sampling_of(stage).fork != "never" or "fork" in stage.sampling.given():
        return stage
    prompt = stage.prompt or ("parallel" if recipe.model.prompt.template in _PLAIN_PROMPTS else None)
    return stage.replace(sampling=stage.sampling.replace(fork="model"), prompt=prompt)


def _stages_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {stage["name"]: stage for stage in stored.get("stage", [])}


def _forks(recipe: Recipe, stage: Stage) -> bool:
    """Whether the recipe names anything that has no meaning without forks, or else the stage's data has blocks."""
    sampling = recipe.sampling.given() | stage.sampling.given()
    if "fork" in sampling:
        return sampling["fork"] != "never"
    template = recipe.prompt_of(stage).given().get("template", "")
    by_sampling = any(sampling.get(key) for key in ("paths", "plan", "max_blocks")) or "join" in recipe.model.given()
    by_prompt = template in ("parallel", "planned") or PARALLEL in template
    if isinstance(stage, GrpoStage):
        rules = [each for each in functions_of(stage.reward) if isinstance(each, str) and each in RULES]
        by_stage = stage.advantage == "path-credit" or any(rule not in ("accuracy", "environment") for rule in rules)
    else:
        by_stage = isinstance(stage, SftStage) and stage.stitch > 0
    return by_sampling or by_prompt or by_stage or _has_blocks(recipe, stage)


def _has_blocks(recipe: Recipe, stage: Stage) -> bool:
    with progress.quiet():  # Training reads the rows again, and then says what it leaves out.
        return has_responses(recipe, stage) and any(map(_is_forked, _replies(stage.source)))


def _replies(data: Data) -> Iterator[str]:
    for problem in stream_demonstrations(data):
        yield problem.response or ""
        yield from (turn["content"] for turn in problem.dialogue or () if turn["role"] == "assistant")


def _is_forked(text: str) -> bool:
    """Text that only mentions a tag is not."""
    try:
        return PARALLEL in text and bool(markup.parse(text, plans=PLAN in text))
    except FormatError:
        return False


def _with_duplicates_settled(recipe: Recipe, stored: Mapping[str, Any]) -> Recipe:
    """A user's function may tell rows apart by any column. That also moves them across a holdout."""
    rewards = [stage.reward for stage in recipe.stage if isinstance(stage, GrpoStage)]
    in_training = has_users_function(*rewards, *map(recipe.grader_of, recipe.stage))
    in_evaluation = has_users_function(recipe.eval.grader, recipe.eval.reward)
    stored_stages = {name: stage["data"] for name, stage in _stages_of(stored).items()}
    stored_benchmarks = dict(enumerate(stored.get("eval", {}).get("data", [])))

    def settled(data: Data, is_read: bool, stored_data: Mapping[str, Any] | None) -> Data:
        if stored_data is None or data.same_if:
            return data.for_function(is_read)
        return data.replace(same_if=stored_data.get("same_if"))

    stages = []
    for stage in recipe.stage:
        keeps_every_row = isinstance(stage, SftStage) and not (stage.stitch or stage.source.holdout)
        data = settled(stage.data, in_training and not keeps_every_row, stored_stages.get(stage.name))
        stages.append(stage.replace(data=data))
    benchmarks = [
        settled(data, in_training or in_evaluation, stored_benchmarks.get(place))
        for place, data in enumerate(recipe.eval.data)
    ]
    return recipe.replace(stage=stages, eval=recipe.eval.replace(data=benchmarks))
