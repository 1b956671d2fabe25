"""Decides what each forward pass computes. This is plain Python, which knows slots and segments but no tensors.

Older sequences go first and may preempt younger ones, which are recomputed later. Any one sequence fits the pool alone,
so the oldest always advances, once any tool that it waits for has returned, and a full pool cannot deadlock.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import chain

from anabranch.core.grammar import Grammar
from anabranch.core.graph import Segment, SegmentSlice
from anabranch.core.response import Branch
from anabranch.engine.kv_cache import SlotAllocator
from anabranch.engine.request import Request, check_context
from anabranch.engine.sequence import Sequence
from anabranch.tools.episode import Episode

_HEADROOM = 16  # Free slots for each running sequence before another starts, so that it is not preempted at once.


@dataclass
class SchedulerOutput:
    """One forward pass. It has a row for each token of its slices."""

    slices: list[SegmentSlice] = field(default_factory=list)
    rows: int = 0
    branches: list[tuple[Sequence, Branch]] = field(default_factory=list)
    """The branches that sample a token. Passes share this list while they only take each branch one token further."""
    logit_rows: list[int] = field(default_factory=list)
    """The row from whose logits each of those branches samples, and then the row of each draft."""


class Scheduler:
    """A recurrent model holds a state for each segment. `max_states` bounds those, unless one sequence needs more."""

    def __init__(
        self, grammar: Grammar, capacity: int, max_running: int, max_rows: int, max_states: int | None = None
    ) -> None:
        self.cache = SlotAllocator(capacity, reuse=max_states is None)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.paused: dict[Sequence, None] = {}
        """The sequences in which a branch waits for the outside. They may be running, or have been preempted."""
        self._grammar = grammar
        self._max_running = max_running
        self._max_rows = max_rows
        self._max_states = max_states
        self._steady: SchedulerOutput | None = None
        """The last pass, while the next would be the same but for each branch being one token further."""

    def add(self, request: Request, episode: Episode | None = None) -> Sequence:
        check_context(self.cache.capacity, request.problem, request.prompt_ids, request.sampling, "engine.pool_tokens")
        prefix = self.cache.prompt(request.prompt_ids[:-1])
        sequence = Sequence(request, prefix, self._grammar, episode)
        siblings = (each for each in chain(reversed(self.waiting), self.running) if each.response.segments[0] is prefix)
        sequence.group = next(siblings, sequence).group
        sequence.group.append(sequence.response)
        self.queue(sequence)
        return sequence

    def queue(self, sequence: Sequence) -> None:
        if not self.waiting:  # Otherwise it waits behind one that cannot start yet.
            self._steady = None
        self.waiting.append(sequence)
        if sequence.response.is_waiting:
            self.paused[sequence] = None

    def schedule(self) -> SchedulerOutput:
        if self._steady and self._steady.rows <= self.cache.free:
            return self._continue(self._steady)
        batch, self._steady = SchedulerOutput(), None
        index = 0
        while index < len(self.running) or self._admit():
            if not self._extend(batch, self.running[index]):
                return batch
            index += 1
        if batch.rows == len(batch.branches):
            self._steady = batch
        return batch

    def add_drafts(self, batch: SchedulerOutput, drafts: Collection[Segment]) -> None:
        """Give each draft a free slot, and a row after the others. It must then be absorbed or dropped."""
        self._steady = None
        for draft in drafts:
            self.cache.grow(draft, 1)
            batch.slices.append(SegmentSlice(draft, 0, 1))
            batch.logit_rows.append(batch.rows)
            batch.rows += 1

    def append_token(self, sequence: Sequence, branch: Branch, token: int, logprob: float) -> None:
        """Give a branch its sampled token, and free the slots that no later token will see."""
        response = sequence.response
        if response.is_plain(branch, token):
            branch.write(token, logprob)
            return
        self.change(sequence, lambda: response.push(branch, token, logprob))

    def poll(self) -> list[Sequence]:
        """Go on with the branches whose tools have returned, and return their sequences."""
        ready = [sequence for sequence in self.paused if sequence.response.ready]
        for sequence in ready:
            self.change(sequence, sequence.response.poll)
        return ready

    def change(self, sequence: Sequence, action: Callable[[], object]) -> None:
        """Do something that may fork, join, pause or end the sequence."""
        response, self._steady = sequence.response, None
        before = response.segments
        action()
        if response.segments is not before:  # A block was joined.
            for segment in set(before).difference(response.segments):
                self.cache.drop(segment)
        if response.is_waiting:
            self.paused[sequence] = None
        else:
            self.paused.pop(sequence, None)
        if response.finished:
            self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, if it is here, and free the slots that only it held."""
        self._steady = None
        self.paused.pop(sequence, None)
        if sequence in self.running:
            self.running.remove(sequence)
            prefix, *own = sequence.response.segments
            for segment in own:
                self.cache.drop(segment)
            self.cache.unpin(prefix)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _continue(self, last: SchedulerOutput) -> SchedulerOutput:
        self.cache.grow_each([segment for segment, _, _ in last.slices])
        # A named tuple's own constructor would take twice as long.
        slices = [tuple.__new__(SegmentSlice, (segment, stop, stop + 1)) for segment, _, stop in last.slices]
        self._steady = replace(last, slices=slices)
        return self._steady

    def _admit(self) -> bool:
        """Start the first waiting sequence, and say whether there was one and room for it."""
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        if self.running and self._max_states is not None:
            wanted = sum(sequence.response.most_segments for sequence in (*self.running, self.waiting[0]))
            if wanted > self._max_states:
                return False
        segments = self.waiting[0].response.segments
        prefix = segments[0]
        self.cache.pin(prefix)
        needed = sum(len(segment.ids) for segment in segments) - len(self.cache.slots[prefix])
        if self.running and not self.cache.make_room(needed + _HEADROOM * len(self.running)):
            self.cache.unpin(prefix)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _extend(self, batch: SchedulerOutput, sequence: Sequence) -> bool:
        """Add the sequence's uncomputed tokens to the pass, and say whether they all fitted."""
        open_branches = {branch.segment: branch for branch in sequence.response.open}
        for segment in sequence.response.segments:
            start = len(self.cache.slots.get(segment, ()))
            missing = len(segment.ids) - start
            if not missing:
                continue
            count = min(missing, self._max_rows - batch.rows)
            if count > self.cache.free and not self._make_room(count, sequence):
                return False
            self.cache.grow(segment, count)
            if count:
                batch.slices.append(SegmentSlice(segment, start, start + count))
                batch.rows += count
            if count < missing:
                return False
            if segment in open_branches:
                batch.branches.append((sequence, open_branches[segment]))
                batch.logit_rows.append(batch.rows - 1)
        return True

    def _make_room(self, count: int, sequence: Sequence) -> bool:
        """Preempt sequences that are younger than this one until `count` slots are free, and say whether they are."""
        while not self.cache.make_room(count):
            youngest = self.running[-1]
            if youngest is sequence:
                return False
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            if youngest.response.is_waiting:
                self.paused[youngest] = None
            self.preemptions += 1
        return True
