"""Demonstrations as traces."""

from dataclasses import replace

from anabranch.core.problem import Problem
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.tokenizer.tokenizer import Tokenizer


def trace_of(problem: Problem, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling, *, finished: bool) -> Trace:
    trace = tokenizer.demonstration(problem, prompt, sampling)
    return trace if finished else replace(trace, ids=trace.ids[:-1], logprobs=trace.logprobs[:-1])


def traces_of(problem: Problem, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling) -> list[Trace]:
    return [trace_of(problem, tokenizer, prompt, sampling, finished=True)]
