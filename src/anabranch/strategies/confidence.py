"""DeepConf (arXiv 2508.15260): early samples set a bar, later ones are dropped under it, and sure ones weigh more."""

from math import ceil
from statistics import median

from anabranch.strategies.interface import StrategyInputs, Waves

_MOST_FIRST_SAMPLES = 16


def confidence(inputs: StrategyInputs) -> Waves:
    first = min(ceil(inputs.samples / 2), _MOST_FIRST_SAMPLES)
    candidates = yield inputs.requests(range(first), min_confidence=0)
    if first < inputs.samples:
        bar = median(each.confidence or 0 for each in candidates)
        candidates = candidates + (yield inputs.requests(range(first, inputs.samples), min_confidence=bar))
    return candidates
