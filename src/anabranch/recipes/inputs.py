"""What a recipe reads. Problems are loaded once; responses stream, since they may not fit in memory."""

from collections.abc import Iterable, Iterator

from anabranch.core.problem import Problem
from anabranch.data import load_problems, read_problems, stream_demonstrations
from anabranch.grading.rewards import Reward
from anabranch.recipes.recipe import Recipe
from anabranch.training.settings import GrpoStage, OfflineStage, Stage


class Inputs:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        rewards = {stage.name: Reward(stage.reward) for stage in recipe.stage if isinstance(stage, GrpoStage)}
        if recipe.eval.reward:
            Reward(recipe.eval.reward)
        self.benchmarks = recipe.evaluation.load(need_answer=False)
        self._avoid = [problem for problems in self.benchmarks.values() for problem in problems]
        self.problems: dict[str, list[Problem]] = {}
        """Of the stages that sample. The others train on their data's own responses."""
        for stage in recipe.stage:
            if not _has_responses(stage):
                need_answer = stage.name not in rewards or rewards[stage.name].needs_answer
                self.problems[stage.name] = load_problems(
                    recipe.training_data(stage), purpose="train", need_answer=need_answer, avoid=self._avoid
                )

    def rows(self, stage: Stage) -> Iterable[Problem]:
        if stage.name in self.problems:
            return self.problems[stage.name]
        return stream_demonstrations(self._recipe.training_data(stage), avoid=self._avoid)

    def texts(self) -> Iterator[str]:
        """What a new tokenizer learns from."""
        scratch = self._recipe.model.scratch
        named = [stream_demonstrations(data, avoid=self._avoid) for data in scratch.data] if scratch else []
        for rows in named or map(self.rows, self._recipe.stage):
            for row in rows:
                yield from (row.text, row.response or "")


def _has_responses(stage: Stage) -> bool:
    """Reading a first row also shows a missing file now, and not after another stage's hours of tokenising."""
    if isinstance(stage, GrpoStage):
        return False
    columns = {str(name).lower() for name in next(read_problems(stage.data)).extra}
    return not isinstance(stage, OfflineStage) or bool(columns & {"reward", "verdict", "prompt_ids"})
