"""Who owns which slot of the KV pool. A slot holds one token; no tensor is touched here."""

from array import array
from bisect import bisect_left
from collections import Counter
from weakref import WeakValueDictionary

from anabranch.core.graph import Segment, shared_length

_MOST_IDLE = 1024  # A prompt that borrows nearly all its slots fills no pool, and still holds its ids.


class Cache:
    """Maps segments to slots. A prompt outlives its responses, and lends its start to other prompts."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[Segment, array[int]] = {}
        """For each segment, the slots of its tokens that are computed, or will be by the pass being scheduled."""
        self._untouched = 0  # Slots from here on were never used, so on a CPU they cost no memory yet.
        self._returned = array("q")
        self._loans: Counter[int] = Counter()
        self._named: WeakValueDictionary[tuple[int, ...], Segment] = WeakValueDictionary()
        self._resident: list[Segment] = []  # the prompts in `slots`, sorted by ids
        self._pins: Counter[Segment] = Counter()
        self._idle: dict[Segment, None] = {}  # least recently used first

    @property
    def free(self) -> int:
        return self.capacity - self._untouched + len(self._returned)

    def prompt(self, ids: list[int]) -> Segment:
        """The segment for a prompt, shared with every other response to it."""
        return self._named.setdefault(tuple(ids), Segment(ids))

    def pin(self, prompt: Segment) -> None:
        """Keep a prompt in the pool. A new one borrows the longest start that it shares with another."""
        self._pins[prompt] += 1
        self._idle.pop(prompt, None)
        if prompt not in self.slots:
            at = self._place(prompt)
            neighbours = self._resident[max(at - 1, 0) : at + 1]
            offers = [self.slots[other][: shared_length(prompt.ids, other.ids)] for other in neighbours]
            self.slots[prompt] = max(offers, key=len, default=array("q"))
            self._loans.update(self.slots[prompt])
            self._resident.insert(at, prompt)

    def unpin(self, prompt: Segment) -> None:
        self._pins[prompt] -= 1
        if not self._pins[prompt]:
            del self._pins[prompt]
            self._idle[prompt] = None
            if len(self._idle) > _MOST_IDLE:
                self._forget_oldest()

    def make_room(self, count: int) -> bool:
        """Forget idle prompts until `count` slots are free, and say whether they are."""
        while self.free < count and self._idle:
            self._forget_oldest()
        return self.free >= count

    def grow(self, segment: Segment, count: int) -> None:
        assert count <= self.free
        slots = self.slots.setdefault(segment, array("q"))
        for _ in range(count):
            if self._returned:
                slots.append(self._returned.pop())
            else:
                slots.append(self._untouched)
                self._untouched += 1

    def drop(self, segment: Segment) -> None:
        slots = self.slots.pop(segment, array("q"))
        if segment.ancestors:  # Only prompts lend.
            self._returned += slots
            return
        for slot in slots:
            if slot not in self._loans:
                self._returned.append(slot)
            elif self._loans[slot] > 1:
                self._loans[slot] -= 1
            else:
                del self._loans[slot]

    def is_whole(self) -> bool:
        """Every slot is either free or owned, and its loans match its owners."""
        owners = Counter(slot for slots in self.slots.values() for slot in slots)
        accounted = sorted([*owners, *self._returned]) == list(range(self._untouched))
        return accounted and owners - Counter(owners.keys()) == self._loans

    def _forget_oldest(self) -> None:
        prompt = next(iter(self._idle))
        del self._idle[prompt], self._resident[self._place(prompt)]
        self.drop(prompt)

    def _place(self, prompt: Segment) -> int:
        return bisect_left(self._resident, prompt.ids, key=lambda other: other.ids)
