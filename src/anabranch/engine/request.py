"""A request for one response, and the interface that the local engine and the remote sampler share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Protocol

from anabranch.core.budget import Budget
from anabranch.core.grammar import Grammar, tags_for
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.tokenizer.tokenizer import Tokenizer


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


class ModelInfo(Protocol):
    """What callers need to know about a model, whether its weights are loaded here or on a server."""

    tokenizer: Tokenizer
    context: int
    sampling: Sampling

    def prompt_with(self, changes: Prompt | str | None) -> Prompt: ...

    def sampling_with(self, changes: Sampling | None) -> Sampling: ...

    def identity(self) -> dict[str, str]: ...

    def fingerprint(self) -> str: ...


class Sampler(Protocol):
    """Turns requests into traces. `Engine` does so locally, and `RemoteSampler` on other servers."""

    def sample(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Trace]]:
        """Yield each response when it is finished, in any order."""

    def release(self) -> None:
        """Free everything that was computed from the weights. Call this before they change."""


def check_sampling(grammar: Grammar, sampling: Sampling) -> None:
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


def no_room_to_fork(grammar: Grammar, sampling: Sampling) -> str | None:
    """If the settings ask for blocks and none can fit, say so and name the one to change."""
    limit = sampling.fork != "never" and sampling.max_blocks and Budget(grammar, sampling).too_low_to_fork()
    if not limit:
        return None
    advice = "Raise it, or lower paths" if limit == "max_tokens" and not sampling.plan else "Raise it"
    return f"{limit} = {getattr(sampling, limit)} leaves no room to fork with paths = {sampling.paths}. {advice}."


def check_context(context: int, problem: Problem, prompt_ids: Sequence[int], sampling: Sampling) -> None:
    if not prompt_ids:
        raise AnabranchError(f"The prompt of problem {problem.id} is empty.")
    if len(prompt_ids) + sampling.max_tokens > context:
        advice = "Lower max_tokens." if len(prompt_ids) < context else "Shorten the problem, or leave it out."
        raise AnabranchError(
            f"Problem {problem.id} has a prompt of {len(prompt_ids)} tokens, and with max_tokens = "
            f"{sampling.max_tokens} that passes the model's context of {context}. {advice}"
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


def requests_for(
    model: ModelInfo, problems: Iterable[Problem], prompt: Prompt, sampling: Sampling, samples: int
) -> list[Request]:
    """Make `samples` requests for each problem. All of them are checked before any work starts.

    A prompt that comes again continues its sample numbers, so no two requests get the same random numbers.
    """
    check_sampling(model.tokenizer.grammar, sampling)
    if warning := no_room_to_fork(model.tokenizer.grammar, sampling):
        log.warning(warning)
    requests = []
    numbers: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(count)
    for problem in problems:
        prompt_ids = model.tokenizer.encode_prompt(problem, prompt)
        check_context(model.context, problem, prompt_ids, sampling)
        for sample in islice(numbers[tuple(prompt_ids)], samples):
            requests.append(Request(problem, prompt_ids, sampling, sample, tag_names=prompt.tag_names))
    return requests
