import random

from anabranch.training.order import batch_rows, fill_packs


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = [row for step in range(1, 6) for row in batch_rows(10, 4, step, "seed")]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


def test_packs_hold_every_row_once_within_the_budget_and_are_nearly_full():
    lengths = random.Random(0).choices(range(1, 700), k=2000)
    packs = fill_packs(lengths, 1000, "seed")
    assert sorted(row for pack in packs for row in pack) == list(range(2000))
    assert max(sum(lengths[row] for row in pack) for pack in packs) <= 1000
    assert sum(lengths) / (1000 * len(packs)) > 0.93
