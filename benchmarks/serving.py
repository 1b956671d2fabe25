"""Measures the server's throughput with one streaming client, and with many at once.

It starts `anabranch serve` in a process of its own. Every request has its own problem under the model's own prompt, and
a response of exactly `--tokens` tokens with no block. The time runs from the first request to the last byte, so it
includes the prompts. Rounds alternate between one client and many, and the figures are medians.

    python benchmarks/serving.py [--model M] [--clients 16] [--tokens 128] [--rounds 3]
"""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

PROBLEM = "A baker fills {} trays with {} rolls each, and sells all but {} of them. How many rolls did she sell?"


@contextmanager
def serving(model):
    command = [sys.executable, "-m", "anabranch", "serve", "--model", model, "--port", "0", "--api-key", "benchmark"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (url := re.search(r"http://\S+/v1", said)):
                said += server.stderr.readline() or sys.exit(f"The server did not start:\n{said}")
            yield url[0]
        finally:
            server.terminate()


def ask(client, number, tokens):
    body = {
        "messages": [{"role": "user", "content": PROBLEM.format(number + 3, number % 7 + 12, number % 5 + 2)}],
        "seed": number,
        "fork": "never",
        "min_tokens": tokens,
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with client.stream("POST", "/chat/completions", json=body) as answer:
        *_, last, _ = filter(None, answer.raise_for_status().iter_lines())
    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in each response")
    parser.add_argument("--rounds", type=int, default=3)
    options, numbers = parser.parse_args(), itertools.count()
    alone, together = [], []
    with (
        serving(options.model) as url,
        httpx.Client(
            base_url=url, headers={"Authorization": "Bearer benchmark"}, timeout=None, trust_env=False
        ) as http,
        ThreadPoolExecutor(options.clients) as pool,
    ):

        def throughput(clients, tokens):
            start = time.perf_counter()
            for answer in [pool.submit(ask, http, next(numbers), tokens) for _ in range(clients)]:
                answer.result()
            return clients * tokens / (time.perf_counter() - start)

        throughput(2, 8)  # Warms the kernels up, and caches the instruction for both sides alike.
        for _ in range(options.rounds):
            alone.append(throughput(1, options.tokens))
            together.append(throughput(options.clients, options.tokens))
    for name, rates in (("1 client", alone), (f"{options.clients} clients", together)):
        print(f"{name:>12}  {statistics.median(rates):7.1f} tokens a second  ({min(rates):.1f} to {max(rates):.1f})")
    print(f"{'ratio':>12}  {statistics.median(together) / statistics.median(alone):7.1f}")


if __name__ == "__main__":
    main()
