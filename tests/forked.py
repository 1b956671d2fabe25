"""Runs in other processes, forked from one that has done the slow imports. As a script, one rank under `torchrun`."""

import gc
import json
import multiprocessing
import os
import socket
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import anabranch
import tiny
from anabranch.recipes.run import _Runner
from anabranch.storage import files

FULL = bool(os.environ.get("ANABRANCH_TEST_FULL"))
"""Also run the checks that start many processes."""
full = pytest.mark.skipif(not FULL, reason="ANABRANCH_TEST_FULL is not set")
PATIENCE = 900
LOOPBACK = {"MASTER_ADDR": "127.0.0.1"}
BLOCK = "<Parallel><Path>1</Path><Path>2</Path></Parallel>\n<Summary>3</Summary>"

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "anabranch.cli.display",
        "anabranch.recipes.run",
        "peft",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ]
)


def write_study(folder, random=None):
    """A model without tags that answers 1 or 2, and a recipe with every kind of stage, none of which splits evenly."""
    random = random or tiny.model(tags=False, spare_rows=0, tie_word_embeddings=True, num_hidden_layers=1)
    random.prompt, random.sampling = tiny.BARE, random.sampling.replace(max_tokens=120)
    random.save(folder / "random")
    guesses = [{"problem": str(i), "response": answer} for i in range(10) for answer in "12"]
    stage = {"kind": "sft", "data": guesses, "steps": 25, "batch": 20, "lr": 1e-2}
    teaching = {"model": {"name": str(folder / "random")}, "stage": [stage]}
    with without_reports():
        taught = anabranch.run(teaching, out=folder / "taught").model
    anabranch.load_model(taught, precision="bf16").save(start := folder / "start")  # As published models are stored.
    rows = [{"problem": str(i), "answer": 1, "response": BLOCK * (i % 3) + "1"} for i in range(7)]
    files.write_lines(folder / "rows.jsonl", rows)
    (folder / "mine.py").write_text("def varied(trace, problem):\n    return sum(trace.ids) % 7 * (problem.text < '6')")
    common = {"data": str(folder / "rows.jsonl"), "steps": 3, "lr": 1e-3, "save_every": 2, "micro_batch_tokens": 40}
    rl = {"reward": f"{folder}/mine.py:varied", "batch": 3, "samples": 3, "mini_batches": 2, "kl": 0.1}
    return {
        "model": {"name": str(start)},
        "sampling": {"max_tokens": 6, "fork": "model"},
        "engine": {"pool_tokens": 2000},
        "stage": [
            {"name": "cold", "kind": "sft", "batch": 3, "checkpoint_activations": True, **common},
            {"name": "rl", "kind": "grpo", "sampling": {"fork": "always", "max_tokens": 36}, **rl, **common},
            {"name": "off", "kind": "offline", "batch": 5, "pilot": 4, "samples": 4, **common},
        ],
        "eval": {"data": [str(folder / "rows.jsonl")], "limit": 3, "samples": 2},
    }


def everywhere(**settings):
    """Changes to every stage of the study."""
    return {f"stage.{stage}.{key}": value for stage in ("cold", "rl", "off") for key, value in settings.items()}


STILL = everywhere(lr=0.0, steps=1) | {"eval.data": []}
"""At a rate of zero every step starts from the same weights, so each of its gradients can be compared."""


def without_reports():
    return mock.patch.object(_Runner, "report", lambda _: None)


def run_all(recipe, jobs):
    """`jobs` maps each run's folder to its changes. The gradient of each update is stored beside the folder.

    These runs are compared with ones that sum in another order, so AdamW gets a larger epsilon. Its first update moves
    a weight by lr * g / (|g| + epsilon). At the usual 1e-8, a gradient that is only rounding error (1e-9, of either
    sign) moves a weight by a tenth of lr. Another micro-batch size on one rank then differs as much as two ranks do.
    """
    steady_adam = mock.patch.object(torch.optim, "AdamW", partial(torch.optim.AdamW, eps=1e-4))
    for out, changes in jobs.items():
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        with without_reports(), steady_adam, tiny.recorded_gradients() as recorded:
            anabranch.run(recipe, out=out, changes=changes)
        if os.environ.get("RANK", "0") == "0":
            torch.save(recorded, f"{out}.gradients")


def gradients(folder):
    """Those of the updates that `run_all` made in its last call for this folder."""
    return torch.load(f"{folder}.gradients")


def gradient_error(folder, expected):
    """The largest error of any update. Python's own `max` would pass over a NaN."""
    pairs = zip(gradients(folder), gradients(expected), strict=True)
    return torch.tensor([tiny.relative_error(found, wanted) for found, wanted in pairs]).max().item()


def assert_close_runs(folder, other):
    """For two runs that `run_all` made."""
    for found, expected in zip(metrics(folder), metrics(other), strict=True):
        assert found == {
            key: pytest.approx(value, rel=1e-3, abs=1e-5) if isinstance(value, float) else value
            for key, value in expected.items()
        }
    torch.testing.assert_close(weights(folder), weights(other), atol=5e-6, rtol=0)


def metrics(folder):
    rows = files.read_lines(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if not key.startswith("time_")} for row in rows]


def weights(folder):
    (path,) = (folder / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_run(folder, other):
    assert metrics(folder) == metrics(other)
    torch.testing.assert_close(weights(folder), weights(other), atol=0, rtol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(work, *arguments, ranks=1, per_node=None):
    """The processes, all of which are ended when the block is."""
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node or ranks, **LOOPBACK}
    environments = [shared | {"RANK": rank} if ranks > 1 else LOOPBACK for rank in range(ranks)]
    processes = [
        _CONTEXT.Process(target=_enter, args=({**os.environ, **each}, work, arguments)) for each in environments
    ]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.kill()
            process.join()


def exit_codes(processes):
    for process in processes:
        process.join(PATIENCE)
    return [process.exitcode for process in processes]


def call(work, *arguments, **how):
    with started(work, *arguments, **how) as processes:
        assert not any(code != 0 for code in exit_codes(processes))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def _enter(environment, work, arguments):
    os.environ.update({name: str(value) for name, value in environment.items()})
    gc.freeze()  # Collecting would copy every page of the parent's heap.
    work(*arguments)


if __name__ == "__main__":
    run_all(*json.loads(Path(sys.argv[1]).read_text()))
