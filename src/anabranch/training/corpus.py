"""Tokenises the rows that SFT and offline RL train on. No row is truncated: an unusable one is dropped and counted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.data import Data
from anabranch.data.entry import Entry
from anabranch.data.loading import demonstration_entries
from anabranch.errors import AnabranchError
from anabranch.offline.rows import sign_of
from anabranch.tokenizer import demonstration
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.dataset import TokenizedDataset


@dataclass(frozen=True)
class Corpus:
    """Builds the data set of one stage."""

    stage: str
    tokenizer: Tokenizer
    prompt: Prompt
    sampling: Sampling
    max_length: int
    folder: Path | None = None
    """Where the data set's file goes. By default it goes with the system's temporary files."""

    def demonstrations(self, problems: Iterable[Problem]) -> TokenizedDataset:
        dataset = TokenizedDataset(self.folder)
        dropped = Counter[str]()
        for problem in problems:
            try:
                self._add(dataset, *demonstration.traces_of(problem, self.tokenizer, self.prompt, self.sampling))
            except FormatError as fault:
                dropped[str(fault)] += 1
        self._report(len(dataset.entries), dropped, "demonstration")
        return dataset

    def rewarded(self, data: Data, *, avoid: Sequence[Problem], only_positives: bool) -> TokenizedDataset:
        """Responses with a reward of 1 or -1, in the order of their problems' ids and their sample numbers."""
        dataset = TokenizedDataset(self.folder)
        dropped = Counter[str]()
        for row in demonstration_entries(data, avoid):
            sign = sign_of(row)
            if sign is None:
                dropped["with no reward or verdict"] += 1
            elif sign > 0 or not only_positives:
                try:
                    trace = self._as_sampled(row.trace) or self._tokenized_trace(row)
                    self._add(dataset, replace(trace, reward=sign))
                except FormatError as fault:
                    dropped[f"{'positive' if sign > 0 else 'negative'}, {fault}"] += 1
        # Samples are logged as they finish, and training must not depend on where sampling was interrupted.
        dataset.entries.sort(key=lambda entry: (entry.id, entry.sample))
        self._report(len(dataset.entries), dropped, "response")
        return dataset

    def _as_sampled(self, trace: Trace | None) -> Trace | None:
        """A stored trace with the ids that were sampled, if it was made with this tokenizer."""
        if trace is None or not trace.ids:
            return None
        tokenizer = self.tokenizer
        same_tags = trace.grammar.tags == tokenizer.grammar.tags[: len(trace.grammar.tags)]
        if not same_tags or max(trace.ids) >= tokenizer.size or tokenizer.decode(trace.ids) != trace.text:
            return None
        if trace.spans and trace.join != self.sampling.join:
            raise FormatError(f"sampled under the {trace.join} join")
        return replace(trace, sampling=self.sampling, grammar=tokenizer.grammar)

    def _tokenized_trace(self, row: Entry) -> Trace:
        problem = row.problem
        text = problem.messages[-1]["content"] if problem.messages else problem.text
        prompt = self.prompt.replace(template="raw") if self.tokenizer.is_templated(text) else self.prompt
        finished = (row.trace.finish if row.trace else problem.extra.get("finish")) != "length"
        return demonstration.trace_of(problem, self.tokenizer, prompt, self.sampling, finished=finished)

    def _add(self, dataset: TokenizedDataset, *traces: Trace) -> None:
        if any(len(trace.prompt_ids) + len(trace.ids) > self.max_length for trace in traces):
            raise FormatError(f"longer than {self.max_length} tokens")
        dataset.add(*traces)

    def _report(self, kept: int, dropped: Counter[str], noun: str) -> None:
        reasons = "; ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        if not kept:
            raise AnabranchError(f"Stage {self.stage} has no usable {noun}: {reasons or 'none is positive'}.")
        if dropped:
            log.warning(f"Stage {self.stage} keeps {kept} {noun}s and drops {dropped.total()}: {reasons}.")
