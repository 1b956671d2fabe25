"""Tokenised training traces, kept in a temporary file so that a data set need not fit in memory."""

import tempfile
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anabranch.core.trace import Trace
from anabranch.distributed.ranks import Ranks


class Entry(NamedTuple):
    id: str
    reward: float | None
    offset: int
    prompt_tokens: int
    tokens: int
    """Of the prompt and the response."""


class TokenizedDataset:
    """Keeps what scoring needs: the ids, which of them were forced, and the reward. All traces share one join."""

    def __init__(self, folder: Path | None = None) -> None:
        self.entries: list[Entry] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.close)
        self._first: Trace | None = None

    def add(self, trace: Trace) -> None:
        self._first = self._first or replace(trace, text="", problem="", answer=None)
        forced_as_negative = (
            ~token if lp is None else token for token, lp in zip(trace.ids, trace.logprobs, strict=True)
        )
        tokens = array("i", [*trace.prompt_ids, *forced_as_negative])
        self.entries.append(Entry(trace.id, trace.reward, self._file.seek(0, 2), len(trace.prompt_ids), len(tokens)))
        tokens.tofile(self._file)

    def read_share(self, rows: Sequence[int], ranks: Ranks) -> list[Trace]:
        """This rank's part of some rows. The responses to one problem stay together, since they share its prompt."""
        entries = [self.entries[row] for row in rows]
        return [self.read(entry) for entry in ranks.share(entries, lambda each: each.id, lambda each: each.tokens)]

    def read(self, entry: Entry) -> Trace:
        assert self._first is not None
        self._file.seek(entry.offset)
        tokens = array("i")
        tokens.fromfile(self._file, entry.tokens)
        response = tokens[entry.prompt_tokens :]
        return replace(
            self._first,
            id=entry.id,
            reward=entry.reward,
            prompt_ids=tokens[: entry.prompt_tokens].tolist(),
            ids=[~token if token < 0 else token for token in response],
            logprobs=[None if token < 0 else 0.0 for token in response],
        )
