"""The job that evaluations, offline samples, teachers and judges share: ask what a log lacks, and store each trace.

A stored response is found by what was asked and its sample's number, and never by its problem's id, which is often a
row number that moves when a file is edited.
"""

from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, TypeVar

from anabranch.clients.chat import TOO_LONG
from anabranch.clients.http import NoReplyError
from anabranch.core import progress
from anabranch.core.progress import log
from anabranch.core.trace import Trace
from anabranch.engine.request import Request, SamplerOf
from anabranch.errors import AnabranchError
from anabranch.tools.outage import watched

if TYPE_CHECKING:
    from anabranch.distributed.ranks import Ranks

_PATIENCE = 10
"""A job shows this many failures in full. If this many problems fail before any has a reply, all of them would."""

Key = TypeVar("Key")


def sample_missing(
    sampler: SamplerOf[Trace | NoReplyError],
    wanted: Mapping[Key, Request],
    stored: Container[Key],
    store: Callable[[Key, Trace], None],
    title: str,
    ranks: "Ranks | None" = None,
) -> dict[Key, NoReplyError]:
    """Sample this rank's share of what is not `stored`. Return the failures, which only an endpoint has."""
    missing = {request: key for key, request in wanted.items() if key not in stored}
    share, done = list(missing), len(wanted) - len(missing)
    own_done = done
    if ranks:
        share = ranks.share(share, lambda request: (request.problem.benchmark, request.problem.id))
        title, own_done = ranks.titled(title), done // ranks.size
    failures: dict[Key, NoReplyError] = {}
    with progress.bar(title, own_done + len(share), own_done, counts_tokens=True) as advance:
        for request, outcome in watched(sampler.sample(share)):
            advance()
            if isinstance(outcome, Trace):
                store(missing[request], outcome)
                done += 1
                continue
            if len(failures) < _PATIENCE and outcome not in failures.values():
                log.warning(f"Problem {request.problem.id} got no reply ({outcome}).")
            failures[missing[request]] = outcome
            if not done and len({wanted[key].problem.id for key in failures}) == _PATIENCE:
                raise AnabranchError(f"The endpoint gave no reply to the first {_PATIENCE} problems ({outcome}).")
    if failed := sum(failure.reason != TOO_LONG for failure in failures.values()):
        log.warning(f"{failed:,} of {len(wanted):,} requests failed. Run the command again to ask only those.")
    return failures
