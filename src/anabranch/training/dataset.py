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
from anabranch.tokenizer.demonstration import certain


class DatasetEntry(NamedTuple):
    """What stays in memory of one row: a response, or a dialogue, which may take several traces."""

    id: str
    sample: int
    reward: float | None
    offset: int
    """Where its tokens start in the file."""
    tokens: int
    """The length of its prompts and responses together."""
    longest: int


class TokenizedDataset:
    """Keeps only what scoring needs: the ids, their graph, and the reward.

    All traces have the same sampling settings and grammar, so the first is kept as a template for the others.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.entries: list[DatasetEntry] = []
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the data set)
        weakref.finalize(self, self._file.close)
        self._template: Trace | None = None

    def add(self, *traces: Trace) -> None:
        first = traces[0]
        self._template = self._template or replace(first, text="", problem="", answer=None)
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump([(trace.prompt_ids, trace.ids, trace.graph.segments) for trace in traces], self._file)
        lengths = [len(trace.prompt_ids) + len(trace.ids) for trace in traces]
        self.entries.append(DatasetEntry(first.id, first.sample, first.reward, offset, sum(lengths), max(lengths)))

    def read_share(self, rows: Sequence[int], ranks: Ranks) -> list[Trace]:
        """This rank's part of some rows. The responses to one problem stay together, since they share its prompt."""
        entries = [self.entries[row] for row in rows]
        own = ranks.share(entries, lambda entry: entry.id, lambda entry: entry.tokens)
        return [trace for entry in own for trace in self.read(entry)]

    def read(self, entry: DatasetEntry) -> list[Trace]:
        assert self._template is not None
        self._file.seek(entry.offset)
        traces, named = [], replace(self._template, id=entry.id, reward=entry.reward)
        for prompt_ids, ids, segments in pickle.load(self._file):
            graph = Structure(segments)
            traces.append(replace(named, prompt_ids=prompt_ids, ids=ids, logprobs=certain(graph.records), graph=graph))
        return traces
