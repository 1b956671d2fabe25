"""What to evaluate on and how, and the papers' own protocols."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from anabranch.core.problem import Problem
from anabranch.core.settings import Decoding, Prompt, Settings
from anabranch.data import Data, load_problems
from anabranch.errors import AnabranchError
from anabranch.grading.rewards import RewardSetting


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


class EvalSettings(Settings):
    """An evaluation. In a recipe it runs before the first stage and after each."""

    data: list[Data] = Field(default_factory=list)
    """The benchmarks."""
    protocol: Literal["parallel-r1", "pcl-reasoner"] | None = None
    """A paper's benchmarks, sample counts and sampling. Other settings override it."""
    samples: int | None = Field(default=None, ge=1)
    """Responses to each problem; 1 unless a protocol says otherwise."""
    k: int | None = Field(default=None, ge=1)
    """The k of pass@k; by default the number of samples."""
    vote_tokens: int | None = Field(default=None, ge=1)
    """Let into each problem's vote only the first samples that fit in this many tokens."""
    limit: int | None = Field(default=None, ge=1)
    """The `limit` of each data set that has none of its own."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The `holdout` of each data set that has none of its own."""
    reward: RewardSetting | None = None
    """Also report this reward. Problems then need no gold."""
    prompt: Prompt | None = None
    """Replaces the model's prompt."""
    sampling: Decoding = Field(default_factory=Decoding)
    """Keys that replace the model's."""

    @field_validator("data", mode="before")
    @classmethod
    def _one_or_many(cls, data: Any) -> Any:
        return data if isinstance(data, list | tuple) else [data]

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
        on_math = "math" in benchmark.lower() and "aime" not in benchmark.lower() and "amc" not in benchmark.lower()
        return (protocol.samples_on_math if on_math else None) or protocol.samples

    def load(self, need_answer: bool = True) -> dict[str, list[Problem]]:
        """The problems of each benchmark. A file with several `data_source` values holds several benchmarks."""
        benchmarks: dict[str, list[Problem]] = {}
        for data in self.sources:
            problems = load_problems(data, purpose="eval", need_answer=need_answer and self.reward is None)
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


def with_defaults(data: Data, limit: int | None, holdout: float | None) -> Data:
    return data.replace(limit=data.limit or limit, holdout=holdout if data.holdout is None else data.holdout)
