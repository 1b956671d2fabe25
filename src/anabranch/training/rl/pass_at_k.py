"""The pass@k advantage: what a response adds to the chance that at least one of k responses is right.

A rare right answer counts for much, and a common one for little, so the responses stay diverse.
"""

from collections.abc import Sequence
from math import comb

from anabranch.core.trace import Trace


def pass_at_k(traces: Sequence[Trace], *, k: int) -> list[float]:
    """A response is right if its reward is positive."""
    right = [(trace.reward or 0.0) > 0 for trace in traces]
    total, wrong = len(right), right.count(False)
    k = min(k, total)  # Responses whose tools timed out have left the group.
    if wrong == 0:
        return [0.0] * total
    all_wrong = comb(wrong, k) / comb(total, k)
    others_wrong = comb(wrong - 1, k - 1) / comb(total - 1, k - 1)
    return [all_wrong if is_right else all_wrong - others_wrong for is_right in right]
