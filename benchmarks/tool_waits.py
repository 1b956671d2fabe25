"""How long responses wait for slow tools, on the models of `anabranch study research`.

    python benchmarks/tool_waits.py runs/research/seed-0

First each arm answers test problems one at a time, with a lookup that takes 200 ms. Then the planned model makes 256
calls of half a second, one in each path of 64 responses. Loading is not timed.
"""

import asyncio
import sys
import time
from pathlib import Path
from statistics import fmean

import anabranch
from anabranch.data import load_problems
from anabranch.data.tasks import research

PROBLEMS = 20


def slow(seconds: float, is_async: bool = False):
    def lookup(table: int, key: str) -> str:
        time.sleep(seconds)
        return research.lookup(table, key)

    async def awaited(table: int, key: str) -> str:
        await asyncio.sleep(seconds)
        return research.lookup(table, key)

    awaited.__name__ = "lookup"
    return awaited if is_async else lookup


def timed(model, problems, tool, **sampling):
    started = time.perf_counter()
    traces = anabranch.generate(model, problems, tools=[tool], **sampling)
    return time.perf_counter() - started, sum(len(trace.calls) for trace in traces)


def main(folder: Path) -> None:
    problems = [each.text for each in load_problems({"source": "research@test", "limit": 64})]
    for arm in ("sequential", "batched", "planned"):
        model = anabranch.load_model(folder / arm)
        timed(model, problems[-1], slow(0))
        print(f"{arm:12}{fmean(timed(model, each, slow(0.2))[0] for each in problems[:PROBLEMS]):.2f} s")
    # Each of the four paths may make one call, and has little room to go on after it.
    for name, tool in (("instant", slow(0)), ("plain", slow(0.5)), ("async", slow(0.5, is_async=True))):
        print("{:12}{:.2f} s for {} calls".format(name, *timed(model, problems, tool, max_calls=4, max_tokens=170)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
