"""The settings of a recipe's stages."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from anabranch.core.settings import Decoding, Prompt, Settings
from anabranch.data import Data
from anabranch.evaluation.settings import with_defaults
from anabranch.functions.calling import Function, built_in_or_function
from anabranch.grading.rewards import RewardSetting
from anabranch.grading.verdicts import GraderSetting
from anabranch.offline.settings import Verification
from anabranch.tools.settings import ToolSettings

_Beta = Annotated[float, Field(ge=0, lt=1)]
_ADVANTAGES = ("group", "path-credit", "pass-at-k", "distill")
_OBJECTIVES = ("clip", "gspo", "cispo")

FUNCTION_PARAMETERS = {"advantage": ("traces",), "objective": ("batch",)}
"""The parts of GRPO that a user's function can replace, and what each function takes."""


class LearnerSettings(Settings):
    """The optimiser, and how a batch is fitted into memory."""

    lr: float = Field(ge=0)
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """`cosine` and `linear` lower the rate to `min_lr` after the warm-up."""
    warmup: float = Field(default=0.0, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    min_lr: float = Field(default=0.0, ge=0)
    """Where a falling schedule ends."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    """AdamW's decay rates."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Applies to matrices, and not to norms or biases."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """The gradient is clipped to this norm; 0 for no clipping."""
    micro_batch_tokens: int = Field(default=2048, ge=1)
    """Most tokens in one forward pass. It does not change the gradient. Left out, it is halved until it fits memory."""
    checkpoint_activations: bool = False
    """Recompute each layer in the backward pass: far less memory, for about a third more time."""


class Stage(LearnerSettings, ToolSettings):
    """What every kind of stage has."""

    name: str = Field(pattern=r"^[A-Za-z0-9][\w-]*$")
    """Letters, digits, `-` and `_`; by default the stage's kind."""
    kind: str
    """`sft`, `grpo` or `offline`."""
    data: Data
    """What to train on."""
    limit: int | None = Field(default=None, ge=1)
    """The data's `limit`, if it has none of its own."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The data's `holdout`, if it has none of its own. The held-out problems join the evaluation."""
    steps: int | None = Field(default=None, ge=1)
    """How many batches to train on."""
    epochs: float | None = Field(default=None, gt=0)
    """How many passes over the data, where `steps` is not set; by default 1."""
    batch: int = Field(default=32, ge=1)
    """Demonstrations or packs (SFT), problems (GRPO) or responses (offline RL) in a step."""
    scoring: Literal["exact", "flat"] = "exact"
    """`flat` scores the plain text causally, as the paper's Seen does. It needs the `reencode` join."""
    prompt: Prompt | None = None
    """Replaces the model's prompt."""
    sampling: Decoding = Field(default_factory=Decoding)
    """Keys that replace those of `[sampling]`."""
    grader: GraderSetting | None = None
    """Replaces the recipe's grader."""
    eval_every: int | None = Field(default=None, ge=1)
    """Also run `[eval]` after every this many steps."""
    keep: Literal["last", "best"] = "last"
    """`best` also evaluates the last step, and hands on the best model. `[eval]` should then be a validation set."""
    save_every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the latest checkpoints are kept, beside the best, during the stage and after it."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.name == "base":
            raise ValueError("a stage cannot be called 'base', which names the model before any stage")
        return self

    @model_validator(mode="after")
    def _check_keep(self) -> Self:
        if self.keep == "best" and not self.eval_every:
            raise ValueError("keep = 'best' chooses among evaluations during the stage, so it needs eval_every")
        return self

    @property
    def source(self) -> Data:
        return with_defaults(self.data, self.limit, self.holdout)

    @property
    def has_reference(self) -> bool:
        """Whether it keeps a copy of the weights that it started from."""
        return False

    def total_steps(self, rows: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * rows / self.batch)


class SftStage(Stage):
    """Imitate demonstrations."""

    max_length: int | None = Field(default=None, ge=2)
    """Drop demonstrations with more tokens than this, prompt included; by default the model's context."""
    pack_tokens: int | None = Field(default=None, ge=2)
    """Fill packs of this many tokens with whole demonstrations, which never see each other. `batch` counts packs."""
    stitch: int = Field(default=0, ge=0)
    """Make the demonstrations from problems, by stitching blocks out of this many of the model's own solutions."""
    joins: int = Field(default=0, ge=0)
    """With `stitch`, train the join: each problem whose solutions disagree gives up to this many blocks of them."""

    @model_validator(mode="after")
    def _check_joins(self) -> Self:
        if self.joins and not self.stitch:
            raise ValueError("joins are made from the model's own solutions, so they need stitch")
        if self.joins and self.pack_tokens:
            raise ValueError("the joins of a problem are one pack, so leave out pack_tokens")
        return self


class GrpoStage(Stage):
    """Sample a group of responses to each problem, and move toward the better ones."""

    reward: RewardSetting = "accuracy"
    """A built-in name, a schedule, or `file.py:function`, which may be async or batched and may return a dict."""
    reward_timeout: float = Field(default=60.0, gt=0)
    """Seconds that one call of your reward, grader, advantage or objective has."""
    samples: int = Field(default=8, ge=1)
    """Responses in a group. Every built-in advantage but `distill` needs at least two."""
    advantage: Annotated[Function, built_in_or_function(_ADVANTAGES)] = "group"
    """`group` compares rewards within a group. Or `path-credit`, `pass-at-k`, `distill` or `file.py:function`."""
    k: int | None = Field(default=None, ge=1)
    """The k of `pass-at-k`, which must be less than `samples`; by default half of them."""
    teacher: str | None = None
    """The model that `distill` moves toward: a Hub id or a folder, with the same vocabulary."""
    mini_batches: int = Field(default=1, ge=1)
    """Updates in a step, each on its share of the groups."""
    objective: Annotated[Function, built_in_or_function(_OBJECTIVES)] = "clip"
    """`clip` clips a token's probability ratio, `gspo` a response's, and `cispo` a weight; or `file.py:function`."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = Field(default=0.2, ge=0)
    """The probability ratio is clipped above at 1 plus this."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty against the model that the stage started from."""
    reference: bool = False
    """Keep that model even where `kl` is 0, so that your objective gets `reference_logprobs` with no penalty added."""
    entropy_bonus: float = Field(default=0.0, ge=0)
    """The weight of a bonus for the entropy of each token's distribution."""
    scale_advantages: bool = True
    """Divide the `group` advantages by the rewards' standard deviation. Off by default under the `latency` reward."""
    average: Literal["tokens", "responses", "budget"] | None = None
    """The loss is a mean over `tokens` (default), over `responses` (GSPO's default), or over their whole `budget`."""
    dynamic_sampling: int = Field(default=0, ge=0)
    """Drop groups that have no advantage, and sample up to this many more batches in a step to replace them."""
    overlong_tokens: int = Field(default=0, ge=0)
    """A response loses reward for each token that it has among the last this many of `max_tokens`."""
    overlong_penalty: float = Field(default=1.0, ge=0)
    """The reward that it has lost on reaching `max_tokens`."""
    mask_truncated: bool = False
    """Put no loss on responses that ran out of tokens."""
    importance_cap: float = Field(default=2.0, gt=1)
    """On servers, under `lag` and in half precision, the most that a token is weighted up to correct the sampler."""
    lag: int = Field(default=0, ge=0, le=1)
    """With 1, the next step is sampled while this one trains, on `sharding.samplers` or `engine.remote`."""
    max_prompt_tokens: int | None = Field(default=None, ge=1)
    """Drop problems with a longer prompt."""
    max_logprob_gap: float | None = Field(default=None, gt=0)
    """Stop if sampler and trainer differ by more; by default 0.001 in fp32, and 0.1 in half precision or on servers."""
    keep_rollouts: int = Field(default=2, ge=0)
    """Groups of each step whose traces are saved."""

    @model_validator(mode="before")
    @classmethod
    def _unscaled_for_latency(cls, values: Any) -> Any:
        """In a group that is all correct, scaling would make the small bonus count as much as being right."""
        reward = values.get("reward") if isinstance(values, Mapping) else None
        phases = reward if isinstance(reward, list | tuple) else [reward]
        names = (each.get("reward") if isinstance(each, Mapping) else getattr(each, "reward", each) for each in phases)
        return {"scale_advantages": False, **values} if "latency" in names else values

    @model_validator(mode="after")
    def _check_mini_batches(self) -> Self:
        if self.mini_batches > self.batch:
            raise ValueError(f"{self.batch} problems cannot be split into {self.mini_batches} mini_batches")
        return self

    @model_validator(mode="after")
    def _check_advantage(self) -> Self:
        if (self.advantage == "distill") != bool(self.teacher):
            raise ValueError("advantage = 'distill' needs a teacher, and no other advantage takes one")
        if self.advantage in ("group", "path-credit", "pass-at-k") and self.samples < 2:
            raise ValueError(f"advantage = '{self.advantage}' compares responses, so samples must be at least 2")
        if self.k and (self.advantage != "pass-at-k" or self.k >= self.samples):
            raise ValueError("k is for advantage = 'pass-at-k', and must be less than samples")
        return self

    @property
    def compares_rewards(self) -> bool:
        """Whether a response's advantage is its reward less the group's mean."""
        return self.advantage in ("group", "path-credit")

    @property
    def built_in_objective(self) -> str | None:
        return next((name for name in _OBJECTIVES if name == self.objective), None)

    @property
    def has_reference(self) -> bool:
        return self.reference or bool(self.kl)

    @property
    def needs_backup(self) -> bool:
        """A user's objective may fail after the step's first update, which must be undone before the run is saved."""
        return self.mini_batches > 1 and not self.built_in_objective


class OfflineStage(Stage):
    """Train on rewarded responses. Given problems, it first selects, samples, verifies and filters them itself."""

    loss: Literal["geometric", "tapered", "rejection", "dft"] = "tapered"
    """`tapered` centres each problem's rewards, `geometric` is the paper's; `rejection` and `dft` use the positives."""
    max_length: int | None = Field(default=None, ge=2)
    """Drop responses with more tokens than this, prompt included; by default the model's context."""
    pilot: int = Field(default=0, ge=0)
    """Samples of each problem from which the hard ones are selected; 0 keeps all problems."""
    min_mean_tokens: int = Field(default=0, ge=0)
    """Select only problems whose pilot responses are longer than this on average."""
    samples: int = Field(default=8, ge=2)
    """Responses to each problem."""
    verify: Verification = Field(default_factory=Verification)
    """Who decides what is correct."""
    max_positive_tokens: int | None = Field(default=None, ge=1)
    """Drop correct responses that are longer than this."""
    rounds: int = Field(default=1, ge=1)
    """Times to sample and train. Later rounds are stages of their own, called NAME-2, NAME-3 and so on."""

    @model_validator(mode="after")
    def _check_pilot(self) -> Self:
        if self.min_mean_tokens and not self.pilot:
            raise ValueError("min_mean_tokens needs a pilot sample to measure")
        return self

    @property
    def has_reference(self) -> bool:
        return self.loss == "tapered"


AnyStage = SftStage | GrpoStage | OfflineStage
STAGE_KINDS: dict[str, type[AnyStage]] = {"sft": SftStage, "grpo": GrpoStage, "offline": OfflineStage}
