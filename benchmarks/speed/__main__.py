"""Times Anabranch against its peers: SmolLM2-135M-Instruct in fp32, on the same prompts, lengths and threads.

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
from typing import NamedTuple

from work import Turns, Work

THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
REFERENCE = Work(4, [128] * 8)
# Anabranch tells glibc to keep freed memory, so a peer may too.
KEEPING = {"MALLOC_MMAP_THRESHOLD_": str(2**27), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class Side(NamedTuple):
    name: str
    function: str
    work: Work
    options: dict = {}  # noqa: RUF012
    keeping: bool = False


def trl(work, micro_batch, keeping):
    return Side(f"TRL, micro-batch {micro_batch}", "peers.trl", work, {"micro_batch": micro_batch}, keeping)


def generate(keeping):
    return Side("generate", "peers.generate", REFERENCE, keeping=keeping)


def continuous(page_size, keeping):
    return Side(
        f"continuous batching, pages of {page_size}", "peers.continuous", REFERENCE, {"page_size": page_size}, keeping
    )


def llama_cpp(work, unified, flash):
    name = "llama.cpp" + ", unified KV" * unified + ", flash attention" * flash
    return Side(name, "peers.llama_cpp", work, {"unified": unified, "flash": flash, "threads": THREADS})


def ours(function, work, name="Anabranch", **options):
    return Side(name, f"ours.{function}", work, options)


LONG = Work(2, list(range(64, 513, 64)), prompt_tokens=40)
SINGLE = Work(1, [256])
BLOCK = Work(1, [4 * 128 + 32 + 5])  # `<Parallel>`, the join's three tokens and the end token make five.
BOTH = (False, True)

CASES = {
    "step": [ours("step", REFERENCE), trl(REFERENCE, 2, False)],
    "long-step": [ours("step", LONG), trl(LONG, 2, False)],
    "sampling": [ours("sample", REFERENCE), generate(True), llama_cpp(REFERENCE, True, True)],
    "single": [ours("sample", SINGLE), llama_cpp(SINGLE, True, True)],
    "branching": [
        ours("branch", BLOCK, "4 paths and a summary", paths=4, path_tokens=128, summary_tokens=32),
        ours("sample", BLOCK, "as many tokens in sequence"),
    ],
    "many-requests": [ours("sample", Work(n, [32] * 8), f"{8 * n} requests") for n in (4, 40)],
    "large-batch": [ours("step", Work(n, [32] * 8, 40), f"{8 * n} responses", micro_batch_tokens=600) for n in (2, 20)],
}
"""The first side of each is what the others are divided by."""

TRIED = {
    "step": [trl(REFERENCE._replace(problems=1), size, keeping) for size in (1, 2, 4, 8) for keeping in BOTH],
    "sampling": [
        *(generate(keeping) for keeping in BOTH),
        *(continuous(size, True) for size in (32, 256)),
        *(llama_cpp(REFERENCE, unified, flash) for unified in BOTH for flash in BOTH),
    ],
    "single": [llama_cpp(SINGLE, True, flash) for flash in BOTH],
}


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
    for side, own in zip(sides, results, strict=True):
        line = f"  {side.name + ', keeping memory' * side.keeping:52}{spread([each['seconds'] for each in own], 1)} s"
        if "sampling" in own[0]:
            line += f", {median(each['sampling'] for each in own):.1f} s of it sampling"
        line += f"; {own[-1]['peak_gb']:.2f} GB"
        if own is not results[0]:
            ratios = [each["seconds"] / first["seconds"] for each, first in zip(own, results[0], strict=True)]
            memory = own[-1]["peak_gb"] / results[0][-1]["peak_gb"]
            line += f"; {spread(ratios, 2)} times the time and {memory:.2f} the memory"
        print(line, flush=True)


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
