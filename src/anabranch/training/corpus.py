"""From rows to the traces that SFT and offline RL train on. Nothing is cut, and what cannot serve is counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from anabranch.core.grammar import FormatError
from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import Prompt, Sampling
from anabranch.core.trace import Trace
from anabranch.errors import AnabranchError
from anabranch.offline.rows import sign_of
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.dataset import TokenizedDataset


@dataclass(frozen=True)
class Corpus:
    """How one stage reads its rows."""

    stage: str
    tokenizer: Tokenizer
    prompt: Prompt
    sampling: Sampling
    max_length: int
    folder: Path | None = None
    """Where the spool goes; by default with the system's temporary files."""

    def demonstrations(self, problems: Iterable[Problem]) -> TokenizedDataset:
        spool, dropped = TokenizedDataset(self.folder), Counter[str]()
        for problem in problems:
            try:
                spool.add(self._fitting(self.tokenizer.demonstration(problem, self.prompt, self.sampling)))
            except FormatError as fault:
                dropped[str(fault)] += 1
        return self._reported(spool, dropped, "demonstration")

    def rewarded(self, problems: Iterable[Problem], *, only_positives: bool) -> TokenizedDataset:
        spool, dropped, order = TokenizedDataset(self.folder), Counter[str](), []
        for problem in problems:
            if (sign := sign_of(problem.extra, f"Problem {problem.id}")) is None:
                dropped["with no reward or verdict"] += 1
            elif sign > 0 or not only_positives:
                try:
                    trace = self._fitting(self._trace(problem))
                except FormatError as fault:
                    dropped[f"{'positive' if sign > 0 else 'negative'}, {fault}"] += 1
                else:
                    spool.add(replace(trace, reward=sign))
                    order.append((trace.id, trace.sample))
        # Samples are logged as they finish, and training must not depend on where sampling was interrupted.
        spool.entries = [entry for _, entry in sorted(zip(order, spool.entries, strict=True), key=lambda pair: pair[0])]
        return self._reported(spool, dropped, "response")

    def _trace(self, problem: Problem) -> Trace:
        """A trace of this tokenizer keeps its sampled ids. Any other row is tokenised from its text."""
        tokenizer, columns = self.tokenizer, problem.extra
        if {"ids", "prompt_ids", "logprobs", "grammar"} <= columns.keys():
            named = {"id": problem.id, "problem": problem.text, "answer": problem.answer, "text": problem.response}
            trace = Trace.from_row({**columns, **named})
            if (
                max(trace.ids) < tokenizer.size
                and trace.grammar.tags == tokenizer.grammar.tags[: len(trace.grammar.tags)]
                and tokenizer.decode(trace.ids) == trace.text
            ):
                if trace.spans and trace.join != self.sampling.join:
                    raise FormatError(f"sampled under the {trace.join} join")
                return replace(trace, sampling=self.sampling, grammar=tokenizer.grammar)
        own_prompt = problem.messages[-1]["content"] if problem.messages else problem.text
        prompt = self.prompt.replace(template="raw") if tokenizer.is_templated(own_prompt) else self.prompt
        trace = tokenizer.demonstration(problem, prompt, self.sampling)
        if columns.get("finish") == "length":
            return replace(trace, ids=trace.ids[:-1], logprobs=trace.logprobs[:-1])
        return trace

    def _fitting(self, trace: Trace) -> Trace:
        if len(trace.prompt_ids) + len(trace.ids) > self.max_length:
            raise FormatError(f"longer than {self.max_length} tokens")
        return trace

    def _reported(self, spool: TokenizedDataset, dropped: Counter[str], noun: str) -> TokenizedDataset:
        reasons = "; ".join(f"{count} {reason}" for reason, count in dropped.most_common())
        if not spool.entries:
            raise AnabranchError(f"Stage {self.stage} has no usable {noun}: {reasons or 'none is positive'}.")
        if dropped:
            log.warning(
                f"Stage {self.stage} keeps {len(spool.entries)} {noun}s and drops {dropped.total()}: {reasons}."
            )
        return spool
