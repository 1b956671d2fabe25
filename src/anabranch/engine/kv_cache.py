"""The bookkeeping of the KV cache: which segment owns which slot, and which prompts are kept for reuse.

A slot holds the keys and values of one token. The tensors themselves are the model runner's `KVPool`.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from weakref import WeakValueDictionary

from anabranch.core.graph import Segment, shared_length

# Prompts that share nearly all their slots would never fill the pool, yet each keeps its ids in memory.
_MAX_IDLE_PROMPTS = 1024


class SlotAllocator:
    """Maps segments to slots. A prompt stays cached after its responses, and shares slots with similar prompts.

    Without `reuse` it does neither. A recurrent model keeps one large state for a prompt, and only that of its end.
    """

    def __init__(self, capacity: int, reuse: bool = True) -> None:
        self.capacity = capacity
        self._reuse = reuse
        self.slots: dict[Segment, array[int]] = {}
        """For each segment, the slots of its tokens that are computed, or will be by the pass being scheduled."""
        self._untouched = 0  # Slots from here on were never used, so on a CPU they cost no memory yet.
        self._freed = array("q")
        self._extra_owners: Counter[int] = Counter()  # For each shared slot, its number of owners less one.
        self._prompts: WeakValueDictionary[tuple[int, ...], Segment] = WeakValueDictionary()
        self._cached: list[Segment] = []  # The prompts that have slots, sorted by their ids.
        self._pins: Counter[Segment] = Counter()
        self._idle: dict[Segment, None] = {}  # The prompts that nothing pins, least recently used first.

    @property
    def free(self) -> int:
        return self.capacity - self._untouched + len(self._freed)

    def prompt(self, ids: list[int]) -> Segment:
        """The segment for a prompt, shared with every other response to it."""
        return self._prompts.setdefault(tuple(ids), Segment(ids))

    def pin(self, prompt: Segment) -> None:
        """Keep a prompt in the pool. A new one shares the slots of its longest common prefix with another."""
        self._pins[prompt] += 1
        self._idle.pop(prompt, None)
        if prompt not in self.slots:
            at = bisect_left(self._cached, prompt.ids, key=lambda other: other.ids)
            neighbours = self._cached[max(at - 1, 0) : at + 1] if self._reuse else []
            prefixes = [self.slots[other][: shared_length(prompt.ids, other.ids)] for other in neighbours]
            self.slots[prompt] = max(prefixes, key=len, default=array("q"))
            self._extra_owners.update(self.slots[prompt])
            self._cached.insert(at, prompt)

    def unpin(self, prompt: Segment) -> None:
        self._pins[prompt] -= 1
        if not self._pins[prompt]:
            del self._pins[prompt]
            self._idle[prompt] = None
            if len(self._idle) > _MAX_IDLE_PROMPTS or not self._reuse:
                self._evict_oldest()

    def make_room(self, count: int) -> bool:
        """Evict idle prompts until `count` slots are free, and say whether they are."""
        while self.free < count and self._idle:
            self._evict_oldest()
        return self.free >= count

    def grow(self, segment: Segment, count: int) -> None:
        self.slots.setdefault(segment, array("q")).extend(self._take(count))

    def grow_each(self, segments: Sequence[Segment]) -> None:
        """Give each segment one more slot."""
        for segment, slot in zip(segments, self._take(len(segments)), strict=True):
            self.slots[segment].append(slot)

    def absorb(self, segment: Segment, draft: Segment) -> None:
        """Give a segment the slot of an accepted draft, which holds its next token already."""
        self.slots[segment] += self.slots.pop(draft)

    def drop(self, segment: Segment) -> None:
        slots = self.slots.pop(segment, array("q"))
        if segment.ancestors:  # It is not a prompt, so it shares no slots.
            self._freed += slots
            return
        for slot in slots:
            if slot not in self._extra_owners:
                self._freed.append(slot)
            elif self._extra_owners[slot] > 1:
                self._extra_owners[slot] -= 1
            else:
                del self._extra_owners[slot]

    def is_consistent(self) -> bool:
        """Check that every slot is either free or owned, and that its owners are counted rightly."""
        owners = Counter(slot for slots in self.slots.values() for slot in slots)
        accounted = sorted([*owners, *self._freed]) == list(range(self._untouched))
        return accounted and owners - Counter(owners.keys()) == self._extra_owners

    def _take(self, count: int) -> list[int]:
        slots = [self._freed.pop() for _ in range(min(count, len(self._freed)))] if self._freed else []
        first, self._untouched = self._untouched, self._untouched + count - len(slots)
        assert self._untouched <= self.capacity
        slots += range(first, self._untouched)
        return slots

    def _evict_oldest(self) -> None:
        prompt = next(iter(self._idle))
        del self._idle[prompt]
        self._cached.remove(prompt)
        self.drop(prompt)
