"""What a recipe reads, and digests of it. Problems are loaded once; responses stream, since they may not fit."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.data import Data, load_problems, read_problems, stream_demonstrations
from anabranch.grading.functions import UserFunction, digest_function, names_file
from anabranch.grading.rewards import Reward, digest_functions
from anabranch.model.identity import stored_identity
from anabranch.recipes.recipe import Recipe
from anabranch.storage.identity import digest, digest_problems
from anabranch.training.settings import FUNCTION_PARAMETERS, GrpoStage, OfflineStage, Stage

FUNCTION_KEYS = ("reward", *FUNCTION_PARAMETERS)
"""The settings that may name a user's function."""

Digests = dict[str, str]
"""A digest of the content behind each of some settings."""

_T = TypeVar("_T")


class Inputs:
    """Making one loads and checks the problems and the users' functions. The runs of a study share a `cache`."""

    def __init__(self, recipe: Recipe, cache: dict[str, Any] | None = None) -> None:
        self._recipe = recipe
        self._cache = {} if cache is None else cache
        rewards = {stage.name: Reward(stage.reward) for stage in recipe.stage if isinstance(stage, GrpoStage)}
        if recipe.eval.reward:
            Reward(recipe.eval.reward)
        # These are taken now, since a file may be edited, and a function's globals may change, while the run goes on.
        self._functions = {stage.name: _function_digests(stage) | _algorithm_digests(stage) for stage in recipe.stage}
        self._eval_functions = _function_digests(recipe.eval)
        evaluation = recipe.evaluation
        self._eval_key = digest(evaluation.model_dump(exclude=set(FUNCTION_KEYS)))
        self.benchmarks = self._once(partial(evaluation.load, need_answer=False), "benchmarks")
        self._avoid = [problem for problems in self.benchmarks.values() for problem in problems]
        self.problems: dict[str, list[Problem]] = {}
        """The problems of the stages that sample. The others train on their data's own responses."""
        for stage in recipe.stage:
            if not _has_responses(stage):
                data = recipe.training_data(stage)
                need_answer = stage.name not in rewards or rewards[stage.name].needs_answer
                need_answer &= not (isinstance(stage, GrpoStage) and stage.teacher)
                load = partial(load_problems, data, purpose="train", need_answer=need_answer, avoid=self._avoid)
                self.problems[stage.name] = self._once(load, "problems", data.model_dump(), need_answer)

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

    def model_digests(self) -> Digests:
        """Of the model that the run starts from. The recipe's settings decide the rest of one from scratch."""
        model = self._recipe.model
        if model.name:
            return self._once(partial(stored_identity, model.name), "model", model.name)
        assert model.scratch is not None
        return {"scratch.data": digest(*map(self._digest_responses, model.scratch.data))}

    def stage_digests(self, stage: Stage) -> Digests:
        if stage.name in self.problems:
            data = digest_problems(self.problems[stage.name])
        else:
            data = self._digest_responses(self._recipe.training_data(stage))
        digests = {"data": data, **self._functions[stage.name]}
        if isinstance(stage, GrpoStage) and stage.teacher:
            digests["teacher"] = digest(self._once(partial(stored_identity, stage.teacher), "model", stage.teacher))
        return digests

    def evaluation_digests(self, stage: Stage | None) -> Digests:
        data = self._once(partial(digest_problems, self._avoid), "benchmarks' digest")
        return {"data": data, **self._eval_functions}

    def _digest_responses(self, data: Data) -> str:
        def read() -> str:
            with progress.quiet():  # Training reads the rows again, and then says what it leaves out.
                return digest_problems(stream_demonstrations(data, avoid=self._avoid if data.decontaminate else ()))

        return self._once(read, "responses' digest", data.model_dump())

    def _once(self, make: Callable[[], _T], *names: Any) -> _T:
        key = digest(self._eval_key, *names)
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


def _function_digests(settings: Any) -> Digests:
    found = {
        key: digest_functions(getattr(settings, key, None)) for key in FUNCTION_KEYS if key not in FUNCTION_PARAMETERS
    }
    return {key: " ".join(digests) for key, digests in found.items() if digests}


def _algorithm_digests(stage: Stage) -> Digests:
    """Check a user's advantage and objective, and digest them. A built-in one is known by its setting alone."""
    digests = {}
    for key, parameters in FUNCTION_PARAMETERS.items():
        setting = getattr(stage, key, "")
        if callable(setting) or names_file(setting):
            UserFunction(setting, key, parameters)
            digests[key] = digest_function(setting)
    return digests


def _has_responses(stage: Stage) -> bool:
    """Reading a first row also shows a missing file now, and not after another stage's hours of tokenising."""
    if isinstance(stage, GrpoStage):
        return False
    columns = {str(name).lower() for name in next(read_problems(stage.data)).extra}
    return not isinstance(stage, OfflineStage) or bool(columns & {"reward", "verdict", "prompt_ids"})
