"""Tokenised training traces, kept in a temporary file so that a data set need not fit in memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anabranch.core.trace import Trace
from anabranch.distributed.ranks import Ranks


class DatasetEntry(NamedTuple):
    """What stays in memory of one trace."""

    id: str
    sample: int
    reward: float | None
    offset: int
    """Where its tokens start in the file."""
    prompt_tokens: int
    tokens: int
    """The length of the prompt and the response together."""


class TokenizedDataset:
    """Keeps only what scoring needs: the ids, which of them were forced, and the reward.

    All traces have the same sampling settings and grammar, so the first is kept as a template for the others.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.entries: list[DatasetEntry] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the data set)
        weakref.finalize(self, self._file.close)
        self._template: Trace | None = None

    def add(self, trace: Trace) -> None:
        self._template = self._template or replace(trace, text="", problem="", answer=None)
        tokens = array("i", trace.prompt_ids)
        for token, logprob in zip(trace.ids, trace.logprobs, strict=True):
            tokens.append(~token if logprob is None else token)  # A negative number marks a forced token.
        offset = self._file.seek(0, os.SEEK_END)
        tokens.tofile(self._file)
        entry = DatasetEntry(trace.id, trace.sample, trace.reward, offset, len(trace.prompt_ids), len(tokens))
        self.entries.append(entry)

    def read_share(self, rows: Sequence[int], ranks: Ranks) -> list[Trace]:
        """This rank's part of some rows. The responses to one problem stay together, since they share its prompt."""
        entries = [self.entries[row] for row in rows]
        own = ranks.share(entries, lambda entry: entry.id, lambda entry: entry.tokens)
        return [self.read(entry) for entry in own]

    def read(self, entry: DatasetEntry) -> Trace:
        assert self._template is not None
        self._file.seek(entry.offset)
        tokens = array("i")
        tokens.fromfile(self._file, entry.tokens)
        response = tokens[entry.prompt_tokens :]
        return replace(
            self._template,
            id=entry.id,
            reward=entry.reward,
            prompt_ids=tokens[: entry.prompt_tokens].tolist(),
            ids=[~token if token < 0 else token for token in response],
            logprobs=[None if token < 0 else 0.0 for token in response],
        )
