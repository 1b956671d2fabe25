"""The summary of a stitched block.

The gold chose the result, and no step was checked, so no wording claims a check. None says "first" or "second"
either: under `merge` the paths share their positions, and the model could not tell which is which.
"""

from collections import Counter
from collections.abc import Sequence
from random import Random

from anabranch.coldstart.solutions import Solution
from anabranch.grading import canonical

_AGREED = (
    "{All} paths reach {result}.",
    "{All} lines of reasoning end at {result}.",
    "The paths agree on {result}.",
    "Each path arrives at {result}, so I keep it.",
    "Worked separately, {all} paths give {result}.",
    "There is no conflict: every path comes to {result}.",
)
_DISAGREED = (
    "The paths disagree: they reach {results}.",
    "The paths end at different results, {results}.",
    "The results differ: {results}.",
    "These lines of reasoning give {results}, and at most one of those can be right.",
    "There is a conflict between {results}.",
)
_BY_COUNT = (
    "More paths reach {result} than any other result, so I take it.",
    "With {votes} of the {paths} paths, {result} has the most support.",
    "I follow the {votes} paths that agree on {result}.",
)
_BY_CHOICE = (
    "I go with {result}.",
    "I follow the reasoning that leads to {result}.",
    "Of these, I take {result}.",
    "I settle on {result}.",
    "I keep {result} and set the rest aside.",
)


def summarise(paths: Sequence[Solution], random: Random) -> str:
    """Say what the paths reached, in their order, and settle on the right result."""
    right = next(path.result for path in paths if path.correct)
    spelling = {canonical(path.result): path.result for path in paths if not path.correct}
    votes = Counter(right if path.correct else spelling[canonical(path.result)] for path in paths)
    if len(votes) == 1:
        everyone = "both" if len(paths) == 2 else f"all {len(paths)}"
        return random.choice(_AGREED).format(All=everyone.capitalize(), all=everyone, result=right)
    *earlier, last = votes
    leads = all(votes[right] > count for result, count in votes.items() if result != right)
    wording = f"{random.choice(_DISAGREED)} {random.choice(_BY_COUNT if leads else _BY_CHOICE)}"
    results = f"{', '.join(earlier)} and {last}"
    return wording.format(results=results, result=right, votes=votes[right], paths=len(paths))
