"""The job that evaluations, offline samples, teachers and judges share: ask what a log lacks, and store each trace.

A stored response is found by what was asked and its sample's number, and never by its problem's id, which is often a
row number that moves when a file is edited.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from anabranch.clients.chat import Failure, SamplerOf
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.engine.request import Request
from anabranch.errors import AnabranchError
from anabranch.evaluation.sampling import sample_share

if TYPE_CHECKING:
    from anabranch.distributed.ranks import Ranks

_PATIENCE = 10
"""A job shows this many failures in full. If this many problems fail before any has a reply, all of them would."""

Key = TypeVar("Key")


def sample_missing(
    sampler: SamplerOf[Trace | Failure],
    wanted: Mapping[Key, Request],
    stored: Container[Key],
    store: Callable[[Key, Trace], None],
    title: str,
    ranks: "Ranks | None" = None,
) -> dict[Key, Failure]:
    """Sample this rank's share of what is not `stored`. Return the failures, which only an endpoint has."""
    missing = {request: key for key, request in wanted.items() if key not in stored}
    done = len(wanted) - len(missing)
    failures: dict[Key, Failure] = {}
    with closing(sample_share(sampler, list(missing), ranks, title, done)) as outcomes:
        for request, outcome in outcomes:
            if isinstance(outcome, Trace):
                store(missing[request], outcome)
                done += 1
                continue
            if len(failures) < _PATIENCE and outcome not in failures.values():
                log.warning(f"Problem {request.problem.id} got no reply ({outcome}).")
            failures[missing[request]] = outcome
            if not done and len({wanted[key].problem.id for key in failures}) == _PATIENCE:
                raise AnabranchError(f"The endpoint gave no reply to the first {_PATIENCE} problems ({outcome}).")
    if failures:
        log.warning(f"{len(failures):,} of {len(wanted):,} requests failed. Run the command again to ask only those.")
    return failures
