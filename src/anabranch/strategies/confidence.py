"""DeepConf (arXiv 2508.15260): early samples set a bar, later ones are dropped under it, and sure ones weigh more."""

from math import ceil
from statistics import median

from anabranch.strategies.interface import Brief, Waves

_MOST_FIRST_SAMPLES = 16


def confidence(brief: Brief) -> Waves:
    first = min(ceil(brief.samples / 2), _MOST_FIRST_SAMPLES)
    candidates = yield brief.requests(range(first), min_confidence=0)
    if first < brief.samples:
        bar = median(each.confidence or 0 for each in candidates)
        candidates = candidates + (yield brief.requests(range(first, brief.samples), min_confidence=bar))
    return brief.leader(candidates)
