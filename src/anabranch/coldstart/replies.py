"""The log of a teacher's raw replies, from which a run that was killed goes on without asking twice."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anabranch.clients.chat import Chat, ChatReply, ChatRequest, Failure
from anabranch.core import progress
from anabranch.core.problem import Problem
from anabranch.core.settings import differences
from anabranch.data.reader import fingerprint
from anabranch.data.row import counted
from anabranch.errors import AnabranchError, check_version
from anabranch.storage import files

VERSION = 1

Replies = list[tuple[Problem, list[ChatReply]]]


def collect(chat: Chat, problems: Sequence[Problem], samples: int, log: Path) -> tuple[Replies, dict[str, int]]:
    """Each problem's replies in the order of their samples, and how many requests failed for each reason."""
    digests = {problem.id: _digest(problem) for problem in problems}
    wanted = {(digests[p.id], sample): ChatRequest(p, sample) for p in problems for sample in range(samples)}
    failures: list[Failure] = []
    with files.locked(log.parent, log.name):
        known = _recover(log, chat.identity)
        missing = [question for key, question in wanted.items() if key not in known]
        with progress.bar("teacher", len(wanted), len(wanted) - len(missing)) as advance:
            for question, outcome in chat.ask(missing):
                if isinstance(outcome, Failure):
                    if not failures:
                        progress.log.warning(f"Problem {question.problem.id} got no reply: {_said(outcome)}")
                    failures.append(outcome)
                else:
                    # The first reply fixes the settings, so that a mistyped model leaves nothing to clear away.
                    if not known:
                        files.write_lines(log, [{"version": VERSION, "teacher": chat.identity}])
                    digest = digests[question.problem.id]
                    row = {"id": question.problem.id, "digest": digest, "sample": question.sample}
                    files.append_lines(log, [row | outcome._asdict()])
                    known[digest, question.sample] = outcome
                advance(f"{len(failures)} failed" if failures else "")
    if len(failures) == len(wanted):
        raise AnabranchError(f"The teacher gave no reply to {counted(len(wanted), 'request')}: {_said(failures[0])}")
    if failures:
        progress.log.warning(f"{counted(len(failures), 'request')} failed. Run the command again to ask only those.")
    replies = [
        (problem, [known[key] for sample in range(samples) if (key := (digests[problem.id], sample)) in known])
        for problem in problems
    ]
    return replies, dict(Counter(failure.reason for failure in failures).most_common())


def _recover(log: Path, identity: dict[str, Any]) -> dict[tuple[str, int], ChatReply]:
    rows = files.recover_lines(log)
    if (header := next(rows, None)) is None:
        return {}
    try:
        check_version(header["version"], VERSION, log)
        if changed := differences(header["teacher"], identity):
            raise AnabranchError(
                f"{log} holds the replies of a teacher with another {', '.join(changed)}. "
                "Name another output, or delete that file to ask again."
            )
        return {(row["digest"], row["sample"]): ChatReply(row["text"], row["finish"]) for row in rows}
    except (KeyError, TypeError):
        raise AnabranchError(f"{log} is not a log of replies. Move it, or name another output.") from None


def _digest(problem: Problem) -> str:
    """Ids are often row numbers, which move when a file is edited, so a reply is found by what was asked."""
    return fingerprint(json.dumps([problem.text, problem.messages], default=dict)).hex()


def _said(failure: Failure) -> str:
    return f"{failure.reason}. {failure.detail}".rstrip()
