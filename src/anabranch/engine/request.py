"""A request for one response, and the interface that the local engine and the remote sampler share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, Protocol, TypeVar

from anabranch.core.budget import Budget
from anabranch.core.grammar import Grammar, tags_for
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.tools.toolbox import Toolbox

_Outcome = TypeVar("_Outcome", covariant=True)


@dataclass(frozen=True, eq=False)
class Request:
    """One response to sample. `stage`, `step` and `sample` select its random numbers."""

    problem: Problem
    prompt_ids: list[int]
    sampling: Sampling
    sample: int = 0
    stage: str = ""
    step: int = 0
    tag_names: dict[str, str] = field(default_factory=dict)
    alternatives: int = 0
    """How many of the likeliest tokens the engine reports beside each one that it samples."""
    min_confidence: float | None = None
    """If this is set, the response's confidence is measured, and the response is dropped when it falls below."""
    chat_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The prompt's, with which the chat template frames a tool's result or a user's turn."""


class ModelInfo(Protocol):
    """What callers need to know about a model, whether its weights are loaded here or on a server."""

    tokenizer: Tokenizer
    context: int
    sampling: Sampling
    scoring: str | None

    def prompt_with(self, changes: Prompt | str | None) -> Prompt: ...

    def sampling_with(self, changes: Sampling | None) -> Sampling: ...

    def identity(self) -> dict[str, str]: ...

    def fingerprint(self) -> str: ...


class SamplerOf(Protocol[_Outcome]):
    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, _Outcome]]:
        """Yield each outcome when it is known, in any order."""


Sampler = SamplerOf[Trace]
"""`Engine` makes traces locally, and `RemoteSampler` on other servers. Only an endpoint has other outcomes."""


def check_sampling(grammar: Grammar, sampling: Sampling) -> None:
    if sampling.temperature and not 1e-30 <= sampling.temperature <= 1e30:  # Beyond that, fp32 overflows.
        raise AnabranchError("temperature must be 0, for the likeliest token, or from 1e-30 to 1e30.")
    if sampling.fork != "never" and not grammar.tags:
        raise AnabranchError(
            f"This model has no tags, so fork cannot be '{sampling.fork}'. Train it first, or let several responses "
            "decide with --strategy vote --samples 8."
        )
    if not grammar.has(tags_for(sampling)):
        raise AnabranchError("This model has not learnt to plan. Train it with plan = true first.")
    if sampling.fork == "always" and not Budget(grammar, sampling).can_fork():
        reason = no_room_to_fork(grammar, sampling) or "With max_blocks = 0 there is none."
        raise AnabranchError(f"fork = 'always' needs room for a block. {reason}")


def check_tools(tokenizer: Tokenizer, toolbox: Toolbox | None) -> None:
    if toolbox and toolbox.schemas and not (tokenizer.call_syntax and tokenizer.call_syntax.opening):
        raise AnabranchError(
            "This model cannot call tools, since its chat template has none and it has not learnt the tags. "
            "Train it in a stage with tools first."
        )


def no_room_to_fork(grammar: Grammar, sampling: Sampling) -> str | None:
    """If the settings ask for blocks and none can fit, say so and name the one to change."""
    limit = sampling.fork != "never" and sampling.max_blocks and Budget(grammar, sampling).too_low_to_fork()
    if not limit:
        return None
    advice = "Raise it, or lower paths" if limit == "max_tokens" and not sampling.plan else "Raise it"
    return f"{limit} = {getattr(sampling, limit)} leaves no room to fork with paths = {sampling.paths}. {advice}."


def check_context(
    context: int, problem: Problem, prompt_ids: Sequence[int], sampling: Sampling, limit: str = "the model's context"
) -> None:
    if not prompt_ids:
        raise AnabranchError(f"The prompt of problem {problem.id} is empty.")
    if len(prompt_ids) + sampling.max_tokens > context:
        advice = "Lower max_tokens." if len(prompt_ids) < context else "Shorten the problem, or leave it out."
        raise AnabranchError(
            f"Problem {problem.id} has a prompt of {len(prompt_ids)} tokens, and with max_tokens = "
            f"{sampling.max_tokens} that passes {limit} of {context}. {advice}"
        )


def fitting(
    tokenizer: Tokenizer, context: int, problems: Sequence[Problem], prompt: Prompt, sampling: Sampling
) -> list[Problem]:
    """The problems whose prompts leave room for a response.

    If most leave none, the settings are at fault. All are then returned, for `check_context` to refuse.
    """
    room = context - sampling.max_tokens
    kept = [problem for problem in problems if len(tokenizer.encode_prompt(problem, prompt)) <= room]
    return kept if 2 * len(kept) >= len(problems) else list(problems)


def request_for(tokenizer: Tokenizer, problem: Problem, prompt: Prompt, sampling: Sampling, stage: str = "") -> Request:
    prompt_ids = tokenizer.encode_prompt(problem, prompt)
    return Request(
        problem, prompt_ids, sampling, stage=stage, tag_names=prompt.tag_names, chat_arguments=prompt.chat_arguments
    )


def requests_for(
    model: ModelInfo, problems: Iterable[Problem], prompt: Prompt, sampling: Sampling, samples: int
) -> list[Request]:
    """Make `samples` requests for each problem. All of them are checked before any work starts."""
    check_sampling(model.tokenizer.grammar, sampling)
    if warning := no_room_to_fork(model.tokenizer.grammar, sampling):
        log.warning(warning)
    requests = []
    for problem in problems:
        requests.append(request_for(model.tokenizer, problem, prompt, sampling))
        check_context(model.context, problem, requests[-1].prompt_ids, sampling)
    return numbered(requests, samples)


def numbered(
    requests: Iterable[Request], samples: int, prompt_of: Callable[[Request], Any] = lambda each: tuple(each.prompt_ids)
) -> list[Request]:
    """Make `samples` of each. A prompt that comes again continues its numbers, so it gets other random numbers."""
    numbers: defaultdict[Any, Iterator[int]] = defaultdict(count)
    return [replace(each, sample=sample) for each in requests for sample in islice(numbers[prompt_of(each)], samples)]
