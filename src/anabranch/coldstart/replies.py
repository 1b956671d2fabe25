"""The log of a teacher's raw replies, from which a run that was killed goes on without asking twice."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from anabranch.clients.chat import FAILURES_SHOWN, Chat, ChatReply, ChatRequest, Failure
from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.wording import counted
from anabranch.data.reader import fingerprint
from anabranch.errors import AnabranchError, check_version
from anabranch.storage import files
from anabranch.storage.identity import Identity
from anabranch.storage.log import Log
from anabranch.storage.outputs import FileKind

VERSION = 1

Replies = list[tuple[Problem, list[ChatReply]]]
_LOG = FileKind("teacher", "a teacher's replies")


def collect(chat: Chat, problems: Sequence[Problem], samples: int, path: Path) -> tuple[Replies, dict[str, int]]:
    """Each problem's replies in the order of their samples, and how many requests failed for each reason."""
    keys = {problem.id: [(_digest(problem), sample) for sample in range(samples)] for problem in problems}
    wanted = {key: ChatRequest(problem, key[1]) for problem in problems for key in keys[problem.id]}
    log = Log(path, _LOG)
    failures: list[Failure] = []
    shown: set[Failure] = set()
    with files.locked(path.parent, path.name):
        known = _recover(log, chat.identity)
        missing = [request for key, request in wanted.items() if key not in known]
        with progress.bar("teacher", len(wanted), len(wanted) - len(missing)) as advance:
            for request, outcome in chat.ask(missing):
                if isinstance(outcome, Failure):
                    if outcome not in shown and len(shown) < FAILURES_SHOWN:
                        shown.add(outcome)
                        progress.log.warning(f"Problem {request.problem.id} got no reply ({outcome}).")
                    failures.append(outcome)
                else:
                    # The first reply fixes the settings, so that a mistyped model leaves nothing to clear away.
                    if not known:
                        _LOG.write(path, [{"version": VERSION, "teacher": chat.identity.values}])
                    digest, sample = keys[request.problem.id][request.sample]
                    log.append({"id": request.problem.id, "digest": digest, "sample": sample, **outcome._asdict()})
                    known[digest, sample] = outcome
                advance(f"{len(failures)} failed" if failures else "")
    if len(failures) == len(wanted):
        raise AnabranchError(f"The teacher gave no reply to {counted(len(wanted), 'request')} ({failures[0]}).")
    if failures:
        progress.log.warning(f"{counted(len(failures), 'request')} failed. Run the command again to ask only those.")
    replies = [(problem, [known[key] for key in keys[problem.id] if key in known]) for problem in problems]
    return replies, dict(Counter(failure.reason for failure in failures).most_common())


def _recover(log: Log, identity: Identity) -> dict[tuple[str, int], ChatReply]:
    rows = log.recover()
    header = next(rows, None)
    if header is None:
        return {}
    check_version(header.get("version"), VERSION, log.path)
    advice = "Name another output, or delete that file to ask again."
    identity.check(header["teacher"], f"{log.path} holds the replies of a teacher", advice)
    try:
        return {(row["digest"], row["sample"]): ChatReply(row["text"], row["finish"]) for row in rows}
    except (KeyError, TypeError):
        raise AnabranchError(f"{log.path} is not a log of replies. Move it, or name another output.") from None


def _digest(problem: Problem) -> str:
    """Ids are often row numbers, which move when a file is edited, so a reply is found by what was asked."""
    return fingerprint(json.dumps([problem.text, problem.messages], default=dict)).hex()
