"""A teacher or a judge, on the local engine or behind an endpoint. Only a local one loads torch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from anabranch.core.problem import Problem
from anabranch.core.settings import EndpointSettings, EngineSettings, Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.storage.identity import Identity

if TYPE_CHECKING:
    from anabranch.clients.http import NoReplyError
    from anabranch.engine.request import Request, SamplerOf
    from anabranch.model.model import Model

TOO_LONG = "does not fit the context"
_THINKING = re.compile(r"<(/?)(?:think|thinking|thought)>", re.IGNORECASE)


class Chat(NamedTuple):
    sampler: "SamplerOf[Trace | NoReplyError]"
    requests_for: Callable[[Sequence[Problem], int], list["Request"]]
    """Makes that many requests for each problem, and none for one that is known not to fit the context."""
    identity: Identity


def local_chat(model: "Model", prompt: Prompt, sampling: Sampling, engine: EngineSettings | None = None) -> Chat:
    from anabranch.engine.engine import Engine
    from anabranch.engine.request import fitting, requests_for

    def requests(problems: Sequence[Problem], samples: int) -> list["Request"]:
        kept = fitting(model.tokenizer, model.context, problems, prompt, sampling)
        return requests_for(model, kept, prompt, sampling, samples)

    unused = {"paths", "max_blocks", "join"} if sampling.fork == "never" else None
    decisive = sampling.model_dump(exclude=unused, exclude_defaults=True)
    return Chat(Engine(model, engine), requests, Identity.of(model, prompt=prompt.identity(), sampling=decisive))


def endpoint_chat(url: str, model: str, prompt: Prompt, sampling: Sampling, settings: EndpointSettings | None) -> Chat:
    from anabranch.clients.endpoint import EndpointSampler

    endpoint = EndpointSampler(url, model, prompt, sampling, settings or EndpointSettings())
    return Chat(endpoint, endpoint.requests_for, endpoint.identity)


def as_trace(request: "Request", text: str, finish: Literal["stop", "length"]) -> Trace:
    """A reply of which only the text is known. That includes any thinking."""
    trace = Trace.of_text(text, request.problem)
    return replace(trace, sample=request.sample, sampling=request.sampling, finish=finish)


def after_thinking(text: str) -> str:
    """The text that follows the thinking, if that ends. Its opening tag may have been in the chat template."""
    tags = list(_THINKING.finditer(text))
    if not tags:
        return text.strip()
    return text[tags[-1].end() :].strip() if tags[-1][1] else ""
