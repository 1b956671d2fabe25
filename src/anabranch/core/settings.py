"""The base of all settings, and those that say how to sample. Flags, validation and the reference come from these."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from anabranch.errors import AnabranchError

Join = Literal["merge", "reencode"]
MAX_PATHS = 16
OPENAI_KEY = "OPENAI_API_KEY"
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_MAX_CALLS = 32
_PROMPT_NAMES = ("parallel", "planned", "baseline", "think", "as-is", "raw")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


class Settings(BaseModel):
    """Frozen values that refuse unknown keys. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return values

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """Validate, and turn what is wrong into one message for the user."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = []
            for fault in error.errors():
                key = ".".join(part for part in (where, *map(str, fault["loc"])) if part)
                message = fault["msg"].removeprefix("Value error, ")
                if fault["type"] not in ("value_error", "missing"):
                    message += f", not {fault['input']!r}"
                faults.append(f"{key}: {message}" if key else message)
            raise AnabranchError("\n".join(faults)) from None

    def given(self) -> dict[str, Any]:
        """The values that were set and not left to their defaults."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def identity(self) -> dict[str, Any]:
        """What to store to recognise these settings later. Without defaults, so that a new key changes nothing."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def replace(self, **changes: Any) -> Self:
        return self.parse(self.given() | changes)


class Prompt(Settings):
    """How a problem is put to the model. A plain string stands for `template`."""

    template: str = "parallel"
    """`parallel`, `planned`, `baseline`, `think`, `as-is`, `raw`, or your own text with `{problem}` in it."""
    system: str | None = None
    """A system message."""
    chat_arguments: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the model's chat template, such as `enable_thinking = false`."""
    think_tag: str = Field(default="think", pattern=r"^\w+$")
    """The name of the tag around the reasoning, in the `think` prompt, in demonstrations and in grading."""
    answer_tag: str = Field(default="answer", pattern=r"^\w+$")
    """The name of the tag around the result, likewise."""
    describe_tools: bool = Field(default=True, exclude_if=bool)
    """Show the model its tools. One that has learnt them by heart does without."""

    @property
    def tag_names(self) -> dict[str, str]:
        """This prompt's own name for each usual tag that it renames."""
        return {usual: own for usual, own in (("think", self.think_tag), ("answer", self.answer_tag)) if own != usual}

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, values: Any) -> Any:
        return {"template": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.template not in _PROMPT_NAMES and "{problem}" not in self.template:
            raise ValueError(
                f"the prompt '{self.template[:60]}' is not a built-in name, a file, or a template with {{problem}} "
                f"in it. {suggest(self.template, _PROMPT_NAMES)}"
            )
        return self


def read_template(name: str, *folders: Path) -> str:
    """The text of the file that `name` names from one of the folders; `name` itself if there is none."""
    if name not in _PROMPT_NAMES and "{problem}" not in name:
        for folder in folders:
            if os.path.isfile(folder / name):  # noqa: PTH113 (pathlib raises on a name that is too long)
                return (folder / name).read_text(encoding="utf-8-sig").rstrip("\n")
    return name


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """The dotted keys at which two dumps of settings differ. In a list of tables, each is known by its place."""
    if _is_tables(old) and _is_tables(new) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return [] if old == new else [key]
    names = dict.fromkeys([*old, *new])
    return [each for name in names for each in differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))]


def _is_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


class Decoding(Settings):
    """The shape and the distribution of a response."""

    paths: int = Field(default=2, ge=1, le=MAX_PATHS)
    """Paths in each block; with `plan`, the most that the model may choose."""
    plan: bool = False
    """The model opens each block with a plan, and gets one path for each of its items."""
    fork: Literal["model", "always", "never"] = "model"
    """Who opens blocks: the model; `always` also forces one at the start; `never` is the sequential baseline."""
    max_blocks: int = Field(default=4, ge=0)
    """Most blocks in a response."""
    max_tokens: int = Field(default=1024, ge=1)
    """Most tokens in a response, with forced tokens and all paths counted."""
    max_critical_tokens: int | None = Field(default=None, ge=1, exclude_if=lambda value: value is None)
    """A deadline: most tokens in a response, with only the longest path of each block counted."""
    max_calls: int = Field(default=_MAX_CALLS, ge=0, exclude_if=lambda value: value == _MAX_CALLS)
    """Most calls of tools in a response. A block's paths divide what is left of them."""
    min_tokens: int = Field(default=0, ge=0)
    """The response cannot end by itself until it has this many tokens."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[], exclude_if=lambda value: not value)
    """Strings that end a response where its main chain writes one. The response keeps the string."""
    temperature: float = Field(default=1.0, ge=0)
    """Divides the logits; 0 takes the likeliest token."""
    top_k: int = Field(default=0, ge=0)
    """Sample among this many likeliest tokens; 0 for all."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, exclude_if=lambda value: value == 0)
    """Subtracted from the logit of each token that the response has already. Training refuses all three penalties."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2, exclude_if=lambda value: value == 0)
    """Likewise, but once for each time that the response has the token."""
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100, exclude_if=lambda value: value == 1)
    """Divides a positive logit, and multiplies a negative one, of each token in the prompt or the response."""

    @field_validator("stop", mode="before")
    @classmethod
    def _list_of_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def penalties(self) -> list[str]:
        """The names of the penalties that have an effect. The others are left out of whatever is stored."""
        return list(self.model_dump(include=set(PENALTIES)))


class Sampling(Decoding):
    """All that decides a response, given the model and the prompt."""

    join: Join = "merge"
    """What follows a block sees each path as it was written (`merge`), or the flat text (`reencode`)."""
    seed: int = 0
    """Seed of the random numbers."""


class EndpointSettings(Settings):
    """How an endpoint is called. They do not change what it replies."""

    concurrency: int = Field(default=8, ge=1, le=1024)
    """Most requests to an endpoint at once."""
    timeout: float = Field(default=600, gt=0, le=86400)
    """Seconds that one request to an endpoint may take."""
    retries: int = Field(default=5, ge=0, le=100)
    """Further attempts after a time-out, a busy or failing server, or an empty or malformed reply."""
    backoff: float = Field(default=1, ge=0)
    """Seconds before the first retry. Each later wait is twice as long."""
    key_variable: str | None = None
    """The environment variable that holds the key. Only OpenAI and OPENAI_BASE_URL get OPENAI_API_KEY by default."""


INCIDENTAL_KEYS = frozenset(
    {"description", "track", "engine", "sharding", "device", "micro_batch_tokens", "checkpoint_activations"}
    | {"save_every", "keep_checkpoints", "keep_rollouts", "reward_timeout", "max_logprob_gap", "endpoint", "base"}
    | {"tool_timeout"}
    | EndpointSettings.model_fields.keys()
)
"""A recipe's keys that change how a run fits the machine or what it keeps, and not what it learns."""


class Remote(EndpointSettings):
    """Servers that sample in place of the local engine. An address, or a list of them, stands for `urls`."""

    urls: list[str] = Field(min_length=1)
    """Sample on these servers of vLLM, SGLang or llama.cpp, which all serve the model."""
    served_model: str | None = None
    """The servers' name for the model; by default the first that they list."""
    concurrency: int = Field(default=64, ge=1, le=1024)
    """Most requests to each server at once."""
    timeout: float = Field(default=600, gt=0, le=86400)
    """Seconds that one request to a server may take. It asks for at most 2,048 tokens."""
    retries: int = Field(default=5, ge=0, le=100)
    """Further attempts once a request has failed on every server."""
    key_variable: str = "ANABRANCH_REMOTE_KEY"
    """The name of the environment variable that holds the servers' key."""
    admin_key_variable: str = "SGLANG_ADMIN_API_KEY"
    """Likewise for SGLang's `--admin-api-key`, without which it takes no new weights."""

    @model_validator(mode="before")
    @classmethod
    def _from_addresses(cls, values: Any) -> Any:
        values = {"urls": values} if isinstance(values, str | list | tuple) else values
        if isinstance(values, Mapping) and isinstance(values.get("urls"), str):
            return {**values, "urls": [values["urls"]]}
        return values


class EngineSettings(Settings):
    """Where sampling runs. Apart from `remote`, these change the local engine's speed and not what it samples."""

    pool_tokens: int | None = Field(default=None, ge=1)
    """Tokens in the KV pool; by default what fits in half of the free memory."""
    max_responses: int = Field(default=256, ge=1)
    """Most responses in progress at once."""
    max_pass_tokens: int = Field(default=2048, ge=1)
    """Most tokens in one forward pass."""
    kernel: Literal["auto", "plain", "packed", "compiled"] = "auto"
    """`plain` is PyTorch, `packed` adds oneDNN on a CPU, and `compiled` is our C or Triton. `auto` suits the device."""
    speculate: bool = True
    """On a CPU, draft tokens from earlier text and check them in the spare rows of a pass, wherever that pays."""
    remote: Remote | None = None
    """Sample on other servers. The keys above are then unused."""
