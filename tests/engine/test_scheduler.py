import random

import pytest

from anabranch import Problem, Sampling
from anabranch.core.grammar import Grammar
from anabranch.engine.kv_cache import SlotAllocator
from anabranch.engine.request import Request
from anabranch.engine.scheduler import Scheduler

GRAMMAR = Grammar((10, 11, 12, 13, 14, 15), (9,), (8,))


@pytest.mark.parametrize("seed", range(40))
def test_every_response_finishes_and_reads_only_its_own_tokens_however_tight_the_pool(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(GRAMMAR, rng.choice([100, 130, 400]), rng.randint(1, 12), rng.choice([1, 7, 64]))
    for i in range(14):
        prompt = [1] * rng.choice([0, 15]) + rng.choices([2, 3], k=rng.choice([1, 3, 25]))
        sampling = Sampling(join=rng.choice(["merge", "reencode"]), paths=rng.randint(1, 4), max_tokens=60)
        scheduler.add(Request(Problem(str(i), ""), prompt, sampling))
    pool, finished = {}, 0
    while scheduler.running or scheduler.waiting:
        work, slots = scheduler.schedule(), scheduler.cache.slots
        assert work.rows
        for segment, start, stop in work.slices:
            pool |= {slots[segment][i]: (segment.ids[i], segment.start + i) for i in range(start, stop)}
        for _, branch in work.branches:
            for seen in (*branch.segment.ancestors, branch.segment):
                assert [pool[slot] for slot in slots[seen]] == [(t, seen.start + i) for i, t in enumerate(seen.ids)]
        for sequence, branch in work.branches:
            allowed = [token for token, bit in GRAMMAR.needs.items() if bit & branch.upcoming.allowed]
            scheduler.append_token(sequence, branch, rng.choice([*range(8), *range(8), *allowed]), 0.0)
            finished += sequence.finished
        assert scheduler.cache.is_consistent()
    assert finished == 14
    assert scheduler.cache.make_room(scheduler.cache.capacity)


def test_idle_prompts_do_not_pile_up_in_a_pool_that_never_fills():
    cache = SlotAllocator(10_000)
    for last in range(1500):
        prompt = cache.prompt([7] * 20 + [last])
        cache.pin(prompt)
        cache.grow(prompt, len(prompt.ids) - len(cache.slots[prompt]))
        cache.unpin(prompt)
    assert len(cache.slots) == 1024 and prompt in cache.slots and cache.is_consistent()
