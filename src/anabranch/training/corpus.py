"""Tokenises the rows that SFT and offline RL train on. No row is truncated: an unusable one is dropped and counted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anabranch.core import progress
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
from anabranch.tokenizer import demonstration, thinking
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.tools.toolbox import Toolbox, equipped
from anabranch.training.dataset import TokenizedDataset

_THINKING_DROPPED = "the chat template has thinking switched off, so the thinking is left out"
_THINKING_SKIPPED = "the chat template opens thinking, which is closed at once for lack of any"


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
    toolbox: Toolbox | None = None

    def demonstrations(self, problems: Iterable[Problem]) -> TokenizedDataset:
        dataset = TokenizedDataset(self.folder)
        dropped, matched = Counter[str](), Counter[str]()
        for problem in equipped(problems, self.toolbox):
            try:
                traces = demonstration.traces_of(problem, self.tokenizer, self.prompt, self.sampling)
                self._add(dataset, *traces)
                matched.update(self._changes(problem, traces[-1]))
            except FormatError as fault:
                dropped[str(fault)] += 1
        self._report(len(dataset.entries), dropped, matched, "demonstration")
        return dataset

    def rewarded(self, data: Data, *, avoid: Sequence[Problem], only_positives: bool) -> TokenizedDataset:
        """Responses with a reward of 1 or -1, in the order of their problems' ids and their sample numbers."""
        dataset = TokenizedDataset(self.folder)
        dropped, matched = Counter[str](), Counter[str]()
        with progress.quiet():  # The second reading says what it leaves out.
            is_raw = all(self.tokenizer.has_special_token(row.problem.text) for row in demonstration_entries(data, ()))
        for row in demonstration_entries(data, avoid):
            sign = sign_of(row)
            if sign is None:
                dropped["with no reward or verdict"] += 1
            elif row.trace and row.trace.timed_out:
                dropped["with a call that took too long"] += 1
            elif sign > 0 or not only_positives:
                try:
                    sampled = self._as_sampled(row.trace)
                    trace = sampled or self._tokenized_trace(row, is_raw, is_wrong=sign < 0)
                    self._add(dataset, replace(trace, reward=sign))
                    matched.update(self._changes(row.problem, trace) if sign > 0 and not sampled else ())
                except FormatError as fault:
                    dropped[f"{'positive' if sign > 0 else 'negative'}, {fault}"] += 1
        # Samples are logged as they finish, and training must not depend on where sampling was interrupted.
        dataset.entries.sort(key=lambda entry: (entry.id, entry.sample))
        self._report(len(dataset.entries), dropped, matched, "response")
        return dataset

    def _as_sampled(self, trace: Trace | None) -> Trace | None:
        """A stored trace with the ids that were sampled, if it was made with this tokenizer."""
        if trace is None or not trace.ids:
            return None
        tokenizer = self.tokenizer
        same_tags = trace.grammar.tag_of.items() <= tokenizer.grammar.tag_of.items()
        if not same_tags or max(trace.ids) >= tokenizer.size or not self._has_own_text(trace):
            return None
        if trace.spans and trace.join != self.sampling.join:
            raise FormatError(f"sampled under the {trace.join} join")
        return replace(trace, sampling=self.sampling, grammar=tokenizer.grammar)

    def _has_own_text(self, trace: Trace) -> bool:
        """A result is not stored as the model read it, so only what comes before the first is compared."""
        if not trace.has_results:
            return self.tokenizer.decode(trace.ids) == trace.text
        first = [record.source for record in trace.graph.records].index("outside")
        return trace.text.startswith(self.tokenizer.decode(trace.ids[:first]))

    def _tokenized_trace(self, row: Entry, is_raw: bool, *, is_wrong: bool) -> Trace:
        """Rows may come from several samplers, so a prompt in the chat format is raw even among others."""
        written, problem = row.to_grade(None)
        is_templated = is_raw or self.tokenizer.is_templated(problem)
        problem = replace(
            problem, response=written.prefill + written.text, is_templated=is_templated, toolbox=self.toolbox
        )
        finished = "length" not in (written.finish, problem.extra.get("finish"))
        return demonstration.trace_of(
            problem, self.tokenizer, self.prompt, self.sampling, finished=finished, is_wrong=is_wrong
        )

    def _changes(self, problem: Problem, trace: Trace) -> list[str]:
        """How a row's last reply was matched to the chat template, where that changes what the model learns."""
        if thinking.split(problem.response or "", trace.tag_names)[0]:
            return [_THINKING_DROPPED] if self.tokenizer.closes_thinking(trace.prompt_ids) else []
        return [_THINKING_SKIPPED] if trace.prefill else []

    def _add(self, dataset: TokenizedDataset, *traces: Trace) -> None:
        if any(len(trace.prompt_ids) + len(trace.ids) > self.max_length for trace in traces):
            raise FormatError(f"longer than {self.max_length} tokens")
        dataset.add(*traces)

    def _report(self, kept: int, dropped: Counter[str], matched: Counter[str], noun: str) -> None:
        reasons = "; ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        if not kept:
            raise AnabranchError(f"Stage {self.stage} has no usable {noun}: {reasons or 'none is positive'}.")
        if dropped:
            log.warning(f"Stage {self.stage} keeps {kept} {noun}s and drops {dropped.total()}: {reasons}.")
        for change, count in matched.items():
            log.warning(f"In stage {self.stage}, {change} in {count} of {kept} {noun}s.")
