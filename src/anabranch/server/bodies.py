"""The bodies of requests. Each field is honoured, refused, or ignored because it cannot change the answer."""

import json
from itertools import groupby, pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, Json, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from anabranch.core.decision import StrategyName
from anabranch.core.settings import Sampling, suggest
from anabranch.server.errors import ApiError

MAX_CHOICES = 128
_MAX_ALTERNATIVES = 20
_MAX_ROUNDS = 16

_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
    *("keep_alive", "chat_id", "session_id"),
    "functions",  # A model that is offered these may always answer in words, and this one does.
}
_ALIASES = {"repeat_penalty": "repetition_penalty", "max_completion_tokens": "max_tokens"}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_p": (0,),
    "typical_p": (1,),
    "logit_bias": ({},),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}
"""The fields that the server does not support, each with the values that are accepted because they ask for nothing."""

AlternativeCount = Annotated[int, Field(ge=0, le=_MAX_ALTERNATIVES)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(Sampling):
    """The fields of both kinds of request. Those of `Sampling` that are left out take the server's defaults."""

    model_config = ConfigDict(strict=True)

    prompt_field: ClassVar[str]
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    strategy: StrategyName | None = None
    rounds: Annotated[int, Field(ge=1, le=_MAX_ROUNDS)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_paths: bool = False
    stop: list[Annotated[str, Field(max_length=256)]] = Field(default=[], max_length=16)
    """This is not the sampler's `stop`: it matches in paths too, and is left out of the text."""
    ignore_eos: bool = False
    moderation: dict[str, Any] = Field(default={})

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            # Unlike the standard library's parser, this refuses lone surrogates and deep nesting.
            values = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise ApiError("The body must be a JSON object.")
        ignored = (_IGNORED | {"tools"}) - cls.model_fields.keys()
        given = {key: value for key, value in values.items() if value is not None and key not in ignored}
        if given.get("tool_choice") == "none":
            given = {key: value for key, value in given.items() if key != "tools"} | {"max_calls": 0}
        given |= {name: given.pop(alias) for alias, name in _ALIASES.items() if alias in given}
        for key in [key for key in given if key not in cls.model_fields]:
            if key not in _NEUTRAL:
                message = f"Unknown field '{key[:60]}'. {suggest(key[:60], cls.model_fields)}"
                raise ApiError(message, param=key[:60], code="unknown_parameter")
            if given.pop(key) not in _NEUTRAL[key]:
                allowed = " or ".join(map(json.dumps, _NEUTRAL[key]))
                message = f"This server does not support '{key}'" + (f", except as {allowed}." if allowed else ".")
                raise ApiError(message, param=key, code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            param = ".".join(map(str, fault["loc"]))
            reason = fault["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param}: {reason}." if param else f"{reason}.", param=param or None) from None

    def sampling(self) -> dict[str, Any]:
        return {key: value for key, value in self.given().items() if key in Sampling.model_fields and key != "stop"}

    @field_validator("stop", mode="before")
    @classmethod
    def _list_of_stops(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [each for each in stop if each != ""] if isinstance(stop, list) else stop

    @field_validator("top_k", mode="before")
    @classmethod
    def _minus_one_is_every_token(cls, top_k: Any) -> Any:
        return 0 if top_k == -1 else top_k

    @field_validator("*")
    @classmethod
    def _fits_64_bits(cls, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > 64:
            raise ValueError("Input should fit in 64 bits")
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.rounds and self.strategy != "aggregate":
            raise ValueError("rounds needs strategy = 'aggregate'")
        if self.stream_paths and not self.stream:
            raise ValueError("stream_paths needs stream = true")
        if self.stream_paths and self.stop:
            raise ValueError("stream_paths cannot go with stop, since it sends later paths before a stop is known")
        if '"block"' in json.dumps(self.moderation.get("policy")):
            raise ValueError("This server does not moderate, so a policy in moderation cannot block")
        return self


class _Parameter(_Strict):
    enum: list[Any] | None = None


class _Parameters(_Strict):
    properties: dict[str, _Parameter] | None = None
    required: list[str] | None = None


class _Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    parameters: _Parameters | None = None


class _Tool(_Strict):
    """As much of a tool's schema as the server reads. The model is shown all of it."""

    type: Literal["function"]
    function: _Function


class _Called(_Strict):
    name: str
    arguments: Json[dict[str, Any]]

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        return json.dumps(arguments) if isinstance(arguments, dict) else arguments or "{}"


class _ToolCall(_Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    reasoning: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def turn(self) -> dict[str, Any]:
        turn = {"role": self.role.replace("developer", "system"), "content": self.content}
        more: dict[str, Any] = {"tool_call_id": self.role == "tool" and self.tool_call_id}
        if self.role == "assistant":
            more = {
                "reasoning_content": self.reasoning,
                "tool_calls": [call.model_dump() for call in self.tool_calls or ()],
            }
        return turn | {key: value for key, value in more.items() if value}

    @model_validator(mode="before")
    @classmethod
    def _assistant_may_say_nothing(cls, message: Any) -> Any:
        if not isinstance(message, dict) or message.get("role") != "assistant":
            return message
        if message.get("function_call"):
            raise ValueError("This server takes tool_calls, and not function_call")
        return message | {"content": ""} if message.get("content") is None else message

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError("This server takes only parts of the type 'text'")
        return "\n".join(part["text"] for part in content)


class ChatBody(Body):
    prompt_field = "messages"
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: AlternativeCount = 0
    chat_template_kwargs: dict[str, Any] = Field(default={})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    tools: list[dict[str, Any]] = Field(default=[])
    parallel_tool_calls: bool = True

    @property
    def is_prefilled(self) -> bool:
        """Whether the last message is the start of the response. It is if it is the assistant's, unless told not."""
        wants_new_turn = self.add_generation_prompt or self.continue_final_message is False
        return self.messages[-1].role == "assistant" and not wants_new_turn

    @property
    def alternatives(self) -> int | None:
        """How many tokens to list beside each sampled one, or None for no log-probabilities at all."""
        return self.top_logprobs if self.logprobs else None

    @property
    def last_question(self) -> str:
        return next(each.content for each in reversed(self.messages) if each.role == "user")

    @property
    def turns(self) -> list[dict[str, Any]]:
        """Results are put in the order of their calls, which is all that tells most models which is which."""
        ids: list[str | None] = []
        turns = []
        for are_results, group in groupby(self.messages, lambda each: each.role == "tool"):
            own = list(group)
            if are_results:
                own.sort(key=lambda each: [*ids, each.tool_call_id].index(each.tool_call_id))
            ids = [call.id for call in own[-1].tool_calls or ()]
            turns += [each.turn for each in own]
        return turns

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            _Tool.model_validate(tool)
        return tools

    @field_validator("messages")
    @classmethod
    def _asks_something(cls, messages: list[ChatMessage]) -> list[ChatMessage]:
        if messages[-1].role not in ("user", "assistant", "tool") or all(each.role != "user" for each in messages):
            raise ValueError("The last message must be the user's, or the assistant's after one of the user's")
        for before, message in pairwise([messages[0], *messages]):
            if message.role == "tool" and (before is message or not (before.tool_calls or before.role == "tool")):
                raise ValueError("A message of a tool must follow one of the assistant's with tool_calls")
        if messages[-1].tool_calls:
            raise ValueError("The assistant's tool_calls must be followed by their results")
        return messages

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if (self.continue_final_message or self.add_generation_prompt is False) and not self.is_prefilled:
            raise ValueError(
                "Either start a new turn (add_generation_prompt), or continue a last message that is the assistant's "
                "(continue_final_message)"
            )
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs = true")
        return self


class TextBody(Body):
    prompt_field = "prompt"
    prompt: Annotated[list[str | list[int]], Field(max_length=MAX_CHOICES)]
    logprobs: AlternativeCount | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_of_prompts(cls, prompt: Any) -> Any:
        prompts = prompt if isinstance(prompt, list) and not _is_ids(prompt) else [prompt]
        if not all(isinstance(each, str) or _is_ids(each) for each in prompts):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)
