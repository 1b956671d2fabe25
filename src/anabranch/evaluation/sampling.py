"""Sampling for a log that several ranks fill together."""

from collections.abc import Iterator, Sequence

from anabranch.core import progress
from anabranch.core.trace import Trace
from anabranch.distributed.ranks import Ranks
from anabranch.engine.request import Request, Sampler


def sample_share(
    sampler: Sampler, missing: Sequence[Request], ranks: Ranks, title: str, done: int
) -> Iterator[tuple[Request, Trace]]:
    """Sample this rank's share of the requests under a progress bar. `done` counts those that were stored earlier."""
    own = ranks.share(missing, lambda request: request.problem.text)
    done //= ranks.size
    with progress.bar(ranks.titled(title), done + len(own), done, counts_tokens=True) as advance:
        for finished in sampler.sample(own):
            yield finished
            advance()
