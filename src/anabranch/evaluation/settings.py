"""What to evaluate on and how, and the papers' own protocols."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from anabranch.core.decision import DEFAULT_ROUNDS, StrategyName
from anabranch.core.problem import Problem
from anabranch.core.settings import Decoding, Prompt
from anabranch.data import Data, load_problems
from anabranch.errors import AnabranchError
from anabranch.functions.calling import TIMEOUT, names_file
from anabranch.grading.rewards import RewardSetting, functions_of
from anabranch.grading.verdicts import GraderSetting
from anabranch.storage.identity import digest
from anabranch.tools.environment import posed
from anabranch.tools.settings import ToolSettings
from anabranch.tools.toolbox import Toolbox, equipped

_MATH_BENCHMARK = re.compile(
    r"(^|/)(hendrycks|competition)?[-_]?math([-_@]test)?$|(?<![a-z])math[-_ ]?[35]00(?!\d)", re.IGNORECASE
)
"""The names of MATH and its usual subsets, and not of others that merely contain the word."""


class _Protocol(NamedTuple):
    data: tuple[str, ...]
    samples: int
    sampling: Mapping[str, Any]
    samples_on_math: int | None = None


_PROTOCOLS = {
    "parallel-r1": _Protocol(
        ("aime25", "aime24", "amc23", "math500"),
        16,
        {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "paths": 2, "max_blocks": 4, "max_tokens": 3000},
        samples_on_math=1,
    ),
    "pcl-reasoner": _Protocol(
        ("aime24", "aime25"),
        32,
        {"temperature": 0.6, "top_k": 40, "top_p": 0.95, "fork": "never", "max_tokens": 65_536},
    ),
}


class EvalSettings(ToolSettings):
    """An evaluation. In a recipe it runs before the first stage and after each."""

    data: list[Data] = Field(default_factory=list)
    """The benchmarks."""
    base: bool = Field(default=True, exclude=True)
    """Evaluate the model before the first stage too."""
    protocol: Literal["parallel-r1", "pcl-reasoner"] | None = None
    """A paper's benchmarks, sample counts and sampling. Other settings override it."""
    samples: int | None = Field(default=None, ge=1)
    """Responses to each problem; 1 unless a protocol says otherwise."""
    k: int | None = Field(default=None, ge=1)
    """The k of pass@k; by default the number of samples."""
    vote_tokens: int | None = Field(default=None, ge=1)
    """Let into each problem's vote only the first samples that fit in this many tokens."""
    strategy: StrategyName | None = Field(default=None, exclude_if=lambda value: value is None)
    """Turn each problem's samples into one answer: `vote`, `confidence` or `aggregate`."""
    rounds: int = Field(default=DEFAULT_ROUNDS, ge=1, exclude_if=lambda value: value == DEFAULT_ROUNDS)
    """How many times `aggregate` writes new answers from the last ones."""
    limit: int | None = Field(default=None, ge=1)
    """The `limit` of each data set that has none of its own."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The `holdout` of each data set that has none of its own."""
    grader: GraderSetting | None = None
    """What is correct: `math`, `exact`, `environment` or `file.py:function`. In a recipe, by default the recipe's."""
    reward: RewardSetting | None = None
    """Also report this reward, and need no golds. In a recipe, by default the stage's."""
    reward_timeout: float = Field(default=TIMEOUT, gt=0)
    """Seconds that one call of your reward function or grader has."""
    prompt: Prompt | None = None
    """Replaces the model's prompt."""
    sampling: Decoding = Field(default_factory=Decoding)
    """Keys that replace the model's."""

    @field_validator("data", mode="before")
    @classmethod
    def _one_or_many(cls, data: Any) -> Any:
        return data if isinstance(data, list | tuple) else [data]

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.strategy and ((self.k or 1) > 1 or self.vote_tokens):
            raise ValueError("a strategy leaves one answer to each problem, so it takes no k or vote_tokens")
        if self.rounds != DEFAULT_ROUNDS and self.strategy != "aggregate":
            raise ValueError("only the strategy aggregate has rounds")
        return self

    @property
    def sources(self) -> list[Data]:
        named = [Data.parse(name) for name in _PROTOCOLS[self.protocol].data] if self.protocol else []
        return [with_defaults(data, self.limit, self.holdout) for data in self.data or named]

    @property
    def sampling_changes(self) -> dict[str, Any]:
        return {**(_PROTOCOLS[self.protocol].sampling if self.protocol else {}), **self.sampling.given()}

    def samples_for(self, benchmark: str) -> int:
        if self.samples or not self.protocol:
            return self.samples or 1
        protocol = _PROTOCOLS[self.protocol]
        if protocol.samples_on_math and _MATH_BENCHMARK.search(benchmark):
            return protocol.samples_on_math
        return protocol.samples

    def load(
        self, need_answer: bool, held_out: Sequence[Data] = (), toolbox: Toolbox | None = None
    ) -> dict[str, list[Problem]]:
        """The problems of each benchmark. A file with several `data_source` values holds several benchmarks.

        What stages have `held_out` is added, except where another benchmark already has all of those problems.
        """

        def read(data: Data) -> tuple[Data, list[Problem]]:
            return data, list(equipped(load_problems(posed(data, toolbox, "eval"), need_answer=need_answer), toolbox))

        named, added = list(map(read, self.sources)), list(map(read, held_out))
        for entry in list(added):
            asked = _asked(*entry)
            if any(other is not entry and asked <= _asked(*other) for other in named + added):
                added = [other for other in added if other is not entry]
        benchmarks: dict[str, list[Problem]] = {}
        for data, problems in named + added:
            parts = dict.fromkeys(problem.benchmark for problem in problems)
            for part in parts:
                name = part if part and len(parts) > 1 else data.label
                if name in benchmarks:
                    name = f"{data.label}/{part or len(benchmarks) + 1}"
                benchmarks[name] = [replace(each, benchmark=name) for each in problems if each.benchmark == part]
        for name in benchmarks:
            if (self.k or 1) > (samples := self.samples_for(name)):
                raise AnabranchError(f"pass@{self.k} needs at least {self.k} samples, and {name} gets {samples}.")
        return benchmarks


def has_users_function(*settings: Any) -> bool:
    """Whether any of these graders, rewards and schedules of rewards is or holds a user's function."""
    functions = [each for setting in settings if setting for each in functions_of(setting)]
    return any(callable(each) or names_file(each) for each in functions)


def _asked(data: Data, problems: Sequence[Problem]) -> set[str]:
    by_columns = data.same_if == "columns"
    return {digest(each.text, (each.messages or ())[:-1], by_columns and each.extra) for each in problems}


def with_defaults(data: Data, limit: int | None, holdout: float | None) -> Data:
    return data.replace(limit=data.limit or limit, holdout=holdout if data.holdout is None else data.holdout)
