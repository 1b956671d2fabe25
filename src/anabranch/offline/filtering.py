"""Step 4: keep the responses that have something to teach."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anabranch.data import Data, Source
from anabranch.errors import AnabranchError
from anabranch.offline.rows import Tally, read_candidates, token_counter
from anabranch.storage import outputs


def filter_traces(
    *data: Source, out: str | Path, max_positive_tokens: int | None = None, tokenizer: str | Path | None = None
) -> Tally:
    """Drop problems whose responses are all right or all wrong, and then right responses that are too long."""
    sources, out = [Data.parse(each) for each in data], Path(out)
    outputs.check_output(out, outputs.FILTERED, *(each.source for each in sources))
    signs: dict[str, set[int]] = defaultdict(set)
    for candidate in read_candidates(sources):
        if (sign := candidate.sign) is not None:
            signs[candidate.group].add(sign)
    if not signs:
        raise AnabranchError("No row has a reward or a verdict. Run `anabranch offline verify` first.")
    tally, count, problems = Tally("responses"), token_counter(tokenizer), set()
    tally.notes.update({"positive": 0, "negative": 0})

    def rows() -> Iterator[dict[str, Any]]:
        for candidate in read_candidates(sources):
            if (sign := candidate.sign) is None:
                tally.dropped["the verdict is unknown"] += 1
            elif len(signs[candidate.group]) < 2:
                tally.dropped[f"all responses to the problem are {'right' if sign > 0 else 'wrong'}"] += 1
            elif sign > 0 and max_positive_tokens and count(candidate) > max_positive_tokens:
                tally.dropped[f"right, but longer than {max_positive_tokens:,} tokens"] += 1
            else:
                tally.kept += 1
                tally.notes["positive" if sign > 0 else "negative"] += 1
                problems.add(candidate.group)
                yield candidate.entry.row.values | {"reward": sign}

    outputs.FILTERED.write(out, rows())
    tally.notes["problems"] = len(problems)
    return tally
