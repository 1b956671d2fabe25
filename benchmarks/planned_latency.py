"""How much sooner a planning model answers one request than a sequential one, and which widths it picks.

python benchmarks/planned_latency.py runs/latency/seed-0/sequential runs/latency/seed-0/planned

The two models take turns on each test problem of `parts`, alone on the machine. A time covers the prompt and the
response, and not loading or grading.
"""

import argparse
import time
from collections import Counter
from statistics import fmean

import anabranch
from anabranch.data import load_problems
from anabranch.engine.engine import Engine
from anabranch.engine.request import requests_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sequential")
    parser.add_argument("planned")
    parser.add_argument("--problems", type=int, default=200)
    arguments = parser.parse_args()
    warm_up, *problems = load_problems({"source": "parts@test", "limit": arguments.problems + 1}, purpose="eval")
    models = [anabranch.load_model(name) for name in (arguments.sequential, arguments.planned)]
    engines = [Engine(model, anabranch.EngineSettings(pool_tokens=2048)) for model in models]

    def answer(engine, problem):
        requests = requests_for(engine.model, [problem], engine.model.prompt, engine.model.sampling, 1)
        started = time.perf_counter()
        ((_, trace),) = engine.sample(requests)
        return time.perf_counter() - started, trace

    for engine in engines:
        answer(engine, warm_up)
    rows = [(problem.extra["parts"], *(answer(engine, problem) for engine in engines)) for problem in problems]
    print("parts  widths chosen        critical path              milliseconds")
    for parts in (*sorted({row[0] for row in rows}), "all"):
        sequential, planned = zip(*(row[1:] for row in rows if parts in (row[0], "all")), strict=True)
        widths = Counter(len(trace.spans[0].paths) if trace.spans else 0 for _, trace in planned)
        tokens = [fmean(trace.critical_tokens for _, trace in side) for side in (sequential, planned)]
        times = [1000 * fmean(seconds for seconds, _ in side) for side in (sequential, planned)]
        ratios = (f"{before:7.1f} ->{after:7.1f}, {before / after:.2f}x" for before, after in (tokens, times))
        print(f"{parts:7}{'' if parts == 'all' else dict(sorted(widths.items()))!s:18}", *ratios)


if __name__ == "__main__":
    main()
