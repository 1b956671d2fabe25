"""Times Anabranch against its peers, on the same models, prompts, lengths and threads.

Each side lives in a process of its own, and the sides take turns, so that a machine's drift falls on all of them.
Loading is not timed, and every round is, the first too. Memory is the process's peak.

    python benchmarks/speed [--data gsm8k] [--rounds 3] [CASE...]
    python benchmarks/speed --tune [CASE...]     # one round of each setting that a peer might do better with
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from importlib import import_module
from statistics import median

from cases import CASES, THREADS, TRIED, Side
from work import Turns, Work

KEEPING = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


@contextmanager
def started(side, data):
    """Yield a function that runs one round of the side."""
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | (KEEPING if side.keeping else {})
    command = [sys.executable, __file__, "--data", data, "--side", json.dumps(side)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stderr=log, **pipes) as process,
    ):

        def report():
            if line := process.stdout.readline():
                return json.loads(line)
            log.seek(0)
            sys.exit(f"{side.name} failed:\n{log.read()[-3000:]}")

        def one_round():
            print(file=process.stdin, flush=True)
            return report()

        report()
        yield one_round


def race(sides, data, rounds):
    with ExitStack() as stack:
        runners = [stack.enter_context(started(side, data)) for side in sides]
        results = list(zip(*([run() for run in runners] for _ in range(rounds)), strict=True))
    peaks = [each["rate"] for own in results for each in own if "rate" in each]
    for side, own in zip(sides, results, strict=True):
        if "rate" in own[0]:
            print(f"  {side.name:52}{spread([rate / 1e9 for rate in peaks], 0)} GFLOP/s", flush=True)
            continue
        line = f"  {side.name + ', keeping memory' * side.keeping:52}{spread([each['seconds'] for each in own], 1)} s"
        if "tokens" in own[0]:
            line += f", {tokens_a_second(own):.1f} tokens a second"
        if "sampling" in own[0]:
            line += f", {median(each['sampling'] for each in own):.1f} s of it sampling"
        line += f"; {own[-1]['peak_gb']:.2f} GB"
        if side.flop:
            shares = [100 * side.flop / each["seconds"] / peak for each, peak in zip(own, peaks, strict=True)]
            line += f"; {spread(shares, 0)}% of the peak"
        if own is not results[0]:
            ratios = [time_of(each) / time_of(first) for each, first in zip(own, results[0], strict=True)]
            memory = own[-1]["peak_gb"] / results[0][-1]["peak_gb"]
            line += f"; {spread(ratios, 2)} times the time and {memory:.2f} the memory"
        print(line, flush=True)


def time_of(report):
    """Natural text differs in length between the sides, so it is timed by the token."""
    return report["seconds"] / report.get("tokens", 1)


def tokens_a_second(reports):
    return sum(each["tokens"] for each in reports) / sum(each["seconds"] for each in reports)


def spread(values, digits):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--data", default="gsm8k", help="GSM8K's training problems, by name or as a file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        side = Side(*arguments.side)
        module, name = side.function.split(".")
        getattr(import_module(module), name)(Work(*side.work), arguments.data, Turns(), **side.options)
    known = TRIED if arguments.tune else CASES
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"no case is called {', '.join(unknown)}; choose from {', '.join(known)}")
    for case in arguments.cases or known:
        print(case, flush=True)
        for sides in [[side] for side in known[case]] if arguments.tune else [known[case]]:
            race(sides, arguments.data, 1 if arguments.tune else arguments.rounds)


if __name__ == "__main__":
    main()
