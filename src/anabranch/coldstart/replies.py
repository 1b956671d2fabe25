"""The log of a teacher's raw replies, from which a run that was killed goes on without asking twice."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anabranch.clients.chat import TOO_LONG, Chat, as_trace
from anabranch.core.problem import Problem
from anabranch.core.trace import Trace
from anabranch.data.entry import fingerprint
from anabranch.errors import AnabranchError, check_version
from anabranch.grading.verdicts import as_read
from anabranch.storage import files
from anabranch.storage.identity import Identity
from anabranch.storage.log import Log
from anabranch.storage.outputs import FileKind

VERSION = 2
_LOG = FileKind("teacher", "a teacher's replies")

_Key = tuple[str, int]
"""A digest of what was asked, and a sample's number."""


def is_version_1(path: Path) -> bool:
    """Such a log goes on with the defaults that it began with: the student's own prompt, and thinking left on."""
    log = Log(path, _LOG)
    log.check()
    return next(iter(log), {}).get("version") == 1


def collect(
    chat: Chat, path: Path, failed: Counter[str], problems: Sequence[Problem], samples: int = 1
) -> list[list[Trace]]:
    """Each problem's replies in the order of their samples. The requests that fail are added to `failed`, by reason."""
    from anabranch.evaluation.job import sample_missing

    wanted = {(_digest(request.problem), request.sample): request for request in chat.requests_for(problems, samples)}
    log = Log(path, _LOG)

    def store(key: _Key, trace: Trace) -> None:
        if not rows:  # The first reply fixes the settings, so that a mistyped model leaves nothing to clear away.
            _LOG.write(path, [{"version": VERSION, "teacher": chat.identity.values}])
        rows[key] = {"id": trace.id, "digest": key[0], "sample": key[1], "text": as_read(trace), "finish": trace.finish}
        log.append(rows[key])

    with files.locked(path.parent, path.name):
        rows = _recover(log, chat.identity)
        failures = list(sample_missing(chat.sampler, wanted, rows, store, "teacher").values())
    if failures and len(failures) == len(wanted):
        raise AnabranchError(f"The teacher gave no reply to any request ({failures[0]}).")
    replies: dict[int, list[Trace]] = {id(problem): [] for problem in problems}  # A problem's questions share its id.
    for key, request in wanted.items():
        if key in rows:
            replies[id(request.problem)].append(as_trace(request, rows[key]["text"], rows[key]["finish"]))
    failed.update(failure.reason for failure in failures)
    failed += Counter({TOO_LONG: samples * len(problems) - len(wanted)})
    return list(replies.values())


def _recover(log: Log, identity: Identity) -> dict[_Key, dict[str, Any]]:
    rows = log.recover()
    if header := next(rows, None):
        check_version(header.get("version"), VERSION, log.path)
        advice = "Name another output, or delete that file to ask again."
        identity.check(header.get("teacher", {}), f"{log.path} holds the replies of a teacher", advice)
    try:
        return {(row["digest"], row["sample"]): row for row in rows}
    except (KeyError, TypeError):
        raise AnabranchError(f"{log.path} is not a log of replies. Move it, or name another output.") from None


def _digest(problem: Problem) -> str:
    return fingerprint(json.dumps([problem.text, problem.messages, *problem.tools], default=dict)).hex()
