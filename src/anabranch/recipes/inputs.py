"""Everything that a recipe reads, loaded and checked before any work starts."""

from dataclasses import dataclass
from typing import Self

from anabranch.data import load_demonstrations, load_problems
from anabranch.grading.rewards import Reward
from anabranch.problem import Problem
from anabranch.recipes.recipe import Recipe
from anabranch.training.settings import GrpoStage


@dataclass(frozen=True)
class Inputs:
    benchmarks: dict[str, list[Problem]]
    stages: dict[str, list[Problem]]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        rewards = {stage.name: Reward(stage.reward) for stage in recipe.stage if isinstance(stage, GrpoStage)}
        if recipe.eval.reward:
            Reward(recipe.eval.reward)
        benchmarks = recipe.evaluation.load(need_answer=False)
        avoid = [problem for problems in benchmarks.values() for problem in problems]
        stages = {}
        for stage in recipe.stage:
            data = recipe.training_data(stage)
            if reward := rewards.get(stage.name):
                stages[stage.name] = load_problems(data, purpose="train", need_answer=reward.needs_answer, avoid=avoid)
            else:
                stages[stage.name] = load_demonstrations(data, avoid=avoid)
        return cls(benchmarks, stages)

    def plan(self, recipe: Recipe) -> list[dict[str, str | int]]:
        """What each stage and each evaluation would work through."""
        rows: list[dict[str, str | int]] = []
        for stage in recipe.stage:
            count = len(self.stages[stage.name])
            rows.append({"name": stage.name, "kind": stage.kind, "rows": count, "steps": stage.total_steps(count)})
        for name, problems in self.benchmarks.items():
            rows.append({"name": name, "kind": "eval", "rows": len(problems), "samples": recipe.eval.samples_for(name)})
        return rows
