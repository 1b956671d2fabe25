"""How responses are verified."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from anabranch.core.settings import OPENAI_KEY, EndpointSettings, Settings
from anabranch.model.settings import Quantize

VERDICT_TOKENS = 64


class Verification(Settings):
    """Who decides whether a response is correct."""

    by: Literal["rules", "judge", "both"] | None = None
    """`both` asks the judge only about what the rules reject. By default `both` with a judge, and else `rules`."""
    judge: str | None = None
    """The judge: a Hub id, a folder, or an endpoint's name for its model."""
    endpoint: str | None = None
    """An OpenAI-compatible server that runs the judge."""
    judge_tokens: int = Field(default=16, ge=1)
    """Tokens that the judge has beyond 64 for its verdict. A judge that insists on thinking needs thousands."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """That of a local judge. `auto` is bf16 where CUDA has it, and else fp32."""
    quantize: Quantize | None = Field(default=None, exclude_if=lambda value: value is None)
    """`int8` holds a local judge's weights in 8 bits."""
    requests: EndpointSettings = Field(default_factory=EndpointSettings)

    @field_validator("requests", mode="before")
    @classmethod
    def _tell_a_named_key_from_the_old_default(cls, requests: Any) -> Any:
        """Version 0.1.0 wrote OpenAI's variable into every run's recipe, beside all the other keys of this table.

        Nobody named it there, so it counts for nothing. Where a user does name it, it is stored with a `$` in front.
        """
        given = requests.given() if isinstance(requests, EndpointSettings) else requests
        if not isinstance(given, Mapping) or given.get("key_variable") != OPENAI_KEY:
            return requests
        is_written_out = given is requests and given.keys() >= {"concurrency", "timeout", "retries", "backoff"}
        return {**given, "key_variable": None if is_written_out else f"${OPENAI_KEY}"}

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.judge is None and (self.by in ("judge", "both") or self.endpoint):
            raise ValueError("name the judge's model")
        if self.endpoint and (self.precision != "auto" or self.quantize):
            raise ValueError("at an endpoint, the judge's precision is the server's to choose")
        return self

    @property
    def method(self) -> str:
        return self.by or ("both" if self.judge else "rules")
