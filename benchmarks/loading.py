"""How reading scales: time and peak memory on a data set, and on one ten times as long.

    python benchmarks/loading.py dapo.parquet --against amc23.jsonl

The source is a Parquet file in verl's layout. Each copy's problems get a prefix of their own, so that the longer file
also has ten times the distinct problems. It is written as one row group, the worst case for streaming. Each
measurement is a fresh process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LOAD = "import sys; from anabranch.data import load_problems; load_problems(sys.argv[1], purpose='train')"


def multiply(source: Path, out: Path, times: int) -> None:
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(source)
    column = table.schema.get_field_index("prompt")
    copies = []
    for copy in range(times):
        prompts = table["prompt"].to_pylist()
        for messages in prompts:
            messages[-1]["content"] = f"({copy}) {messages[-1]['content']}"
        copies.append(table.set_column(column, "prompt", pyarrow.array(prompts, table["prompt"].type)))
    pyarrow.parquet.write_table(pyarrow.concat_tables(copies), out, row_group_size=len(table) * times)


def measure(arguments: list[str]) -> tuple[float, float, float]:
    """Return the wall seconds, CPU seconds and peak megabytes."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: python {' '.join(arguments)}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--against", help="an evaluation set for `data inspect` to look for")
    parser.add_argument("--times", type=int, default=10)
    options = parser.parse_args()
    against = ["--against", options.against] if options.against else []
    with tempfile.TemporaryDirectory() as folder:
        files = {times: Path(folder, f"{times}.parquet") for times in (1, options.times)}
        # On Linux a child's peak memory starts from its parent's, so the parent must stay small.
        with ProcessPoolExecutor(1) as pool:
            for times, file in files.items():
                pool.submit(multiply, options.source, file, times).result()
        jobs = {
            "data convert": lambda file: ["-m", "anabranch", "data", "convert", file, "--out", f"{folder}/out.jsonl"],
            "data inspect": lambda file: ["-m", "anabranch", "data", "inspect", file, *against],
            "load_problems": lambda file: ["-c", LOAD, file],
        }
        print(f"{'':<14}{'size':>5}{'wall s':>9}{'CPU s':>9}{'peak MB':>9}")
        for name, job in jobs.items():
            for times, file in files.items():
                wall, cpu, megabytes = measure(job(str(file)))
                print(f"{name:<14}{times:>4}x{wall:>9.1f}{cpu:>9.1f}{megabytes:>9.0f}", flush=True)


if __name__ == "__main__":
    main()
