"""Tokenised training traces, kept in a temporary file so that a data set need not fit in memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anabranch.core.structure import Structure
from anabranch.core.trace import Trace
from anabranch.distributed.ranks import Ranks


class DatasetEntry(NamedTuple):
    """What stays in memory of one trace."""

    id: str
    sample: int
    reward: float | None
    offset: int
    """Where its tokens start in the file."""
    tokens: int
    """The length of the prompt and the response together."""


class TokenizedDataset:
    """Keeps only what scoring needs: the ids, their graph, and the reward.

    All traces have the same sampling settings and grammar, so the first is kept as a template for the others.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.entries: list[DatasetEntry] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the data set)
        weakref.finalize(self, self._file.close)
        self._template: Trace | None = None

    def add(self, trace: Trace) -> None:
        self._template = self._template or replace(trace, text="", problem="", answer=None)
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump((trace.prompt_ids, trace.ids, trace.graph.segments), self._file)
        tokens = len(trace.prompt_ids) + len(trace.ids)
        self.entries.append(DatasetEntry(trace.id, trace.sample, trace.reward, offset, tokens))

    def read_share(self, rows: Sequence[int], ranks: Ranks) -> list[Trace]:
        """This rank's part of some rows. The responses to one problem stay together, since they share its prompt."""
        entries = [self.entries[row] for row in rows]
        own = ranks.share(entries, lambda entry: entry.id, lambda entry: entry.tokens)
        return [self.read(entry) for entry in own]

    def read(self, entry: DatasetEntry) -> Trace:
        assert self._template is not None
        self._file.seek(entry.offset)
        prompt_ids, ids, segments = pickle.load(self._file)
        graph = Structure(segments)
        logprobs = [0.0 if record.source == "model" else None for record in graph.records]
        return replace(
            self._template,
            id=entry.id,
            reward=entry.reward,
            prompt_ids=prompt_ids,
            ids=ids,
            logprobs=logprobs,
            graph=graph,
        )
