"""Recursive self-aggregation: each round writes new answers from a few earlier ones, and the last round votes."""

import random
from collections.abc import Sequence
from dataclasses import replace

from anabranch.engine.request import Request
from anabranch.errors import AnabranchError
from anabranch.strategies.interface import StrategyInputs, Waves, noted

_SOURCES = 4
_CHARACTERS_A_TOKEN = 4
_FEWEST_TOKENS = 8  # Of each attempt.
_NOTE = (
    "\n\n{attempts}\n\nThese attempts may be wrong. "
    "Write one correct solution, in the same form as theirs, to this problem:\n"
)


def aggregate(inputs: StrategyInputs) -> Waves:
    sources = min(_SOURCES, inputs.samples)
    room = inputs.context - inputs.request.sampling.max_tokens
    if (needed := len(inputs.prompt_with_note(_note([""] * sources))) + sources * _FEWEST_TOKENS) > room:
        advice = f"Lower max_tokens to {inputs.context - needed}" if needed < inputs.context else "Shorten the problem"
        raise AnabranchError(
            f"To show earlier answers, aggregate needs {needed} tokens for the prompt of problem "
            f"{inputs.request.problem.id}, and max_tokens leaves {room} of the context. {advice}."
        )
    rng = random.Random(repr((inputs.request.sampling.seed, inputs.request.prompt_ids)))
    candidates = yield inputs.requests(range(inputs.samples))
    for number in range(1, inputs.rounds + 1):
        requests = inputs.requests(range(number * inputs.samples, (number + 1) * inputs.samples))
        texts = [each.text for each in candidates]
        candidates = yield [_with_attempts(inputs, each, rng.sample(texts, sources), room) for each in requests]
    return candidates


def _with_attempts(inputs: StrategyInputs, request: Request, attempts: Sequence[str], room: int) -> Request:
    """Attempts that are too long for the context lose their beginnings, since the answer comes last."""
    kept = min(max(map(len, attempts)), _CHARACTERS_A_TOKEN * room)
    while True:
        note = _note([text[max(len(text) - kept, 0) :] for text in attempts])
        if len(prompt := inputs.prompt_with_note(note)) <= room:
            return replace(request, problem=noted(request.problem, note), prompt_ids=prompt)
        kept = kept * 3 // 4


def _note(attempts: Sequence[str]) -> str:
    listed = "\n\n".join(f"Attempt {number}:\n{text.strip()}" for number, text in enumerate(attempts, 1))
    return _NOTE.format(attempts=listed)
