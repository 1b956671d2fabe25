"""How responses are verified."""

from typing import Literal, Self

from pydantic import Field, model_validator

from anabranch.core.settings import EndpointSettings, Settings


class Verification(Settings):
    """Who decides whether a response is correct."""

    by: Literal["rules", "judge", "both"] | None = None
    """`both` asks the judge only about what the rules reject. By default `both` with a judge, and else `rules`."""
    judge: str | None = None
    """The judge: a Hub id, a folder, or an endpoint's name for its model."""
    endpoint: str | None = None
    """An OpenAI-compatible server that runs the judge."""
    judge_tokens: int = Field(default=16, ge=1)
    """Most tokens in the judge's reply. A judge that insists on thinking needs thousands."""
    requests: EndpointSettings = Field(default_factory=EndpointSettings)

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if self.judge is None and (self.by in ("judge", "both") or self.endpoint):
            raise ValueError("name the judge's model")
        return self

    @property
    def method(self) -> str:
        return self.by or ("both" if self.judge else "rules")
