"""A recipe: a model, how it samples, the stages that train it, and how it is evaluated."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from anabranch.core.grammar import Grammar
from anabranch.core.settings import Decoding, EngineSettings, Join, Prompt, Sampling, Settings, suggest
from anabranch.data import Data
from anabranch.distributed.settings import Sharding
from anabranch.errors import AnabranchError
from anabranch.evaluation.from_run import scoring_grader
from anabranch.evaluation.settings import EvalSettings
from anabranch.functions.calling import Function
from anabranch.grading.rewards import main_function
from anabranch.grading.verdicts import GraderSetting
from anabranch.model.settings import Lora, Quantize
from anabranch.tools.settings import TOOL_KEYS, ToolSettings
from anabranch.training.settings import (
    FUNCTION_PARAMETERS,
    STAGE_KINDS,
    AnyStage,
    GrpoStage,
    OfflineStage,
    Stage,
)

FUNCTION_KEYS = ("reward", "grader", *FUNCTION_PARAMETERS, *TOOL_KEYS)
"""The settings that may name a user's function."""


class Scratch(Settings):
    """A Llama with random weights, and a tokenizer learnt from training data."""

    layers: int = Field(default=3, ge=1)
    """Decoder layers."""
    width: int = Field(default=96, ge=2)
    """The hidden size."""
    heads: int = Field(default=4, ge=1)
    """Attention heads."""
    vocabulary: int = Field(default=320, ge=257)
    """Most tokens, of which 256 are the bytes."""
    data: list[Data] = Field(default_factory=list)
    """Demonstrations for the tokenizer to learn from; by default all stages' data."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self


class ModelSettings(Settings):
    """The model to start from. One that Anabranch saved supplies its own join, prompt and sampling as defaults."""

    name: str | None = None
    """A Hub id or a folder."""
    scratch: Scratch | None = None
    """Where there is no `name`, a new model of this shape."""
    join: Join = "merge"
    """`merge` is the paper's Unseen, and `reencode` its Seen."""
    prompt: Prompt = Field(default_factory=Prompt)
    """How problems are put to the model."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1`, `mps` and so on."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the arithmetic, since weights train in fp32. `auto` is bf16 where CUDA has it; fp16 scales the loss."""
    lora: Lora | None = None
    quantize: Quantize | None = None
    """`int8` holds the frozen weights in 8 bits, for the sampler and the trainer alike. It needs `lora`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.name is None and self.scratch is None:
            raise ValueError("give a name (a Hub id or a folder), or a [model.scratch] table")
        if self.name is None and self.lora:
            raise ValueError("LoRA adapts a trained model, so it needs a name")
        if self.quantize and not self.lora:
            raise ValueError("weights in int8 cannot train, so quantize needs a [model.lora] table")
        return self


class Recipe(ToolSettings):
    """A whole run."""

    description: str = ""
    """One line, for `anabranch recipes`."""
    seed: int = 0
    """Seeds sampling, the order of the data, and a model from scratch."""
    track: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Also send the metrics to `tensorboard` or `wandb`. Each needs the extra of its name."""
    grader: GraderSetting | None = None
    """Decides what is correct: `math` (the default), `exact`, `environment`, or `file.py:function`."""
    model: ModelSettings
    sampling: Decoding = Field(default_factory=Decoding)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    sharding: Sharding = Field(default_factory=Sharding)
    stage: list[AnyStage] = Field(min_length=1)
    eval: EvalSettings = Field(default_factory=EvalSettings)

    @field_validator("stage", mode="before")
    @classmethod
    def _by_kind(cls, stages: Any) -> Any:
        if not isinstance(stages, list | tuple) or not all(isinstance(each, Mapping | Stage) for each in stages):
            raise ValueError("write each stage as a [[stage]] table, with double brackets")
        return [each for number, stage in enumerate(stages, 1) for each in _rounds(_parse_stage(stage, number))]

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.sharding.samplers and self.engine.remote:
            raise ValueError("sharding.samplers and engine.remote both say where to sample; set only one")
        names = [stage.name for stage in self.stage]
        for stage in self.stage:
            sampling = self.sampling_of(stage)
            if names.count(stage.name) > 1:
                raise ValueError(f"two stages are called '{stage.name}'")
            if sampling.penalties:
                raise ValueError(f"stage.{stage.name}: training takes no {sampling.penalties[0]}; [eval.sampling] does")
            if stage.scoring == "flat" and sampling.join == "merge":
                raise ValueError(f"stage.{stage.name}: scoring = 'flat' needs model.join = 'reencode'")
            if isinstance(stage, GrpoStage) and sampling.temperature == 0:
                raise ValueError(f"stage.{stage.name}: GRPO needs a temperature above 0")
            if isinstance(stage, GrpoStage) and stage.overlong_tokens > sampling.max_tokens:
                raise ValueError(f"stage.{stage.name}: overlong_tokens cannot be more than max_tokens")
            if stage.keep == "best" and not self.evaluation.data:
                raise ValueError(f"stage.{stage.name}: keep = 'best' needs data to evaluate on, in [eval] or a holdout")
        return self

    def prompt_of(self, stage: Stage | None) -> Prompt:
        return self.model.prompt.replace(**stage.prompt.given()) if stage and stage.prompt else self.model.prompt

    def sampling_of(self, stage: Stage | None) -> Sampling:
        changes = stage.sampling.given() if stage else {}
        return Sampling.parse(self.sampling.given() | changes | {"join": self.model.join, "seed": self.seed})

    def evaluated_as(self, stage: Stage | None, grammar: Grammar) -> tuple[Prompt, Sampling]:
        """Until a stage has added the tags that the recipe asks for, the model is evaluated without them."""
        prompt = self.prompt_of(stage).replace(**self.eval.prompt.given() if self.eval.prompt else {})
        sampling = self.sampling_of(stage).replace(**self.eval.sampling_changes)
        if not grammar.can_plan and sampling.plan:
            sampling = sampling.replace(plan=False)
            prompt = prompt.replace(template="parallel") if prompt.template == "planned" else prompt
        if not grammar.tags:
            sampling = sampling.replace(fork="never")
            prompt = prompt.replace(template="baseline") if prompt.template == "parallel" else prompt
        return prompt, sampling

    def tools_of(self, stage: Stage) -> ToolSettings:
        return ToolSettings.of(stage, self)

    @property
    def evaluation_tools(self) -> ToolSettings:
        """All of a run's evaluations have the same, so that their scores can be compared."""
        return ToolSettings.of(self.eval, *reversed(self.stage), self)

    def grader_of(self, stage: Stage) -> Function:
        return stage.grader or self.grader or "math"

    def scored_as(self, stage: Stage | None) -> tuple[EvalSettings, Function | None]:
        """The settings of a stage's evaluation, with the grader that it inherits, and the reward that it inherits.

        A stage that has no reward or grader takes the next one that a stage has, so that its scores can be compared.
        """
        index = [each.name for each in self.stage].index(stage.name) if stage else 0
        nearest_first = [*self.stage[index:], *reversed(self.stage[:index])]
        inherited = {"grader": scoring_grader(dict(self), map(dict, nearest_first))}
        rewarding = next((each for each in nearest_first if isinstance(each, GrpoStage)), None)
        reward = None
        if rewarding:
            reward, inherited["reward_timeout"] = main_function(rewarding.reward), rewarding.reward_timeout
        own = {key: value for key, value in self.eval.given().items() if value is not None}
        return EvalSettings.parse(inherited | own), reward

    @property
    def held_out(self) -> list[Data]:
        """What the stages hold out of their data, unless `[eval]` already names it."""
        named, found = self.eval.sources, list[Data]()
        for stage in self.stage:
            data = stage.source.replace(limit=self.eval.limit)
            if data.holdout and not any(other.source == data.source and other.holdout for other in named + found):
                found.append(data)
        return found

    @property
    def evaluation(self) -> EvalSettings:
        """`eval`, with what the stages hold out of their data added."""
        return self.eval.replace(data=self.eval.sources + self.held_out)

    def training_data(self, stage: Stage) -> Data:
        """A source that is held out anywhere in the recipe is held out from every stage."""
        held = [data for data in self.evaluation.data if data.source == stage.data.source and data.holdout]
        share = max(data.holdout or 0 for data in (stage.source, *held))
        return stage.source.replace(holdout=share or None, same_if=(*held, stage.source)[0].same_if)

    def inheriting(self, prompt: Prompt, sampling: Sampling) -> Self:
        """Fill what the recipe leaves unset from a saved model's defaults."""
        own_prompt = prompt.replace(**self.model.prompt.given())
        model = ModelSettings.parse({"join": sampling.join} | self.model.given() | {"prompt": own_prompt})
        return self.replace(model=model, sampling=sampling.model_dump(exclude={"join", "seed"}) | self.sampling.given())


def _rounds(stage: Stage) -> list[Stage]:
    if not isinstance(stage, OfflineStage):
        return [stage]
    names = [stage.name, *(f"{stage.name}-{number}" for number in range(2, stage.rounds + 1))]
    return [stage.replace(name=name, rounds=1) for name in names]


def _parse_stage(stage: Mapping[str, Any] | Stage, number: int) -> Stage:
    if isinstance(stage, Stage):
        return stage
    where, kind = f"stage.{stage.get('name', number)}", str(stage.get("kind", ""))
    if kind not in STAGE_KINDS:
        raise AnabranchError(f"{where}.kind: '{kind}' is not a kind of stage. {suggest(kind, STAGE_KINDS)}")
    return STAGE_KINDS[kind].parse({"name": kind, **stage}, where)
