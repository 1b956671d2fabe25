"""Runs `anabranch eval` against llama-server, and compares its log-probabilities with the local scorer's.

    python benchmarks/llama_server.py HuggingFaceTB/SmolLM2-135M-Instruct --data gsm8k --limit 4 --max-tokens 64

All that follows the model goes to `eval`. llama-server must be on PATH.
"""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
from to_gguf import write_gguf

from anabranch import load_model, read_traces
from anabranch.core import scoring
from anabranch.training.packing import pack


@contextmanager
def serving(model):
    """The address of a llama-server with the model, on one thread, and in fp32 down to its KV cache."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as free:
        write_gguf(model, weights := Path(folder) / "model.gguf")
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        options = f"--host 127.0.0.1 --port {port} -t 1 -np 4 -c 4096 -ctk f32 -ctv f32 -fa off --no-webui".split()
        log = Path(folder) / "log"
        with log.open("w") as file:
            server = subprocess.Popen(["llama-server", "-m", weights, *options], stdout=file, stderr=file)
        try:
            while not is_ready(url := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server stopped:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield url
        finally:
            server.kill()
            server.wait()


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False


@torch.no_grad()
def differences(model, trace):
    example = scoring.as_offline(trace) if trace.remote.logprobs == "raw" else scoring.as_sampled(trace)
    local = model.network(*pack([example], model.network.device), model.bans)
    return (local - torch.tensor([logprob for logprob in trace.logprobs if logprob is not None])).abs()


def main(name, *arguments):
    with tempfile.TemporaryDirectory() as out:
        with serving(name) as url:
            command = ["eval", "--model", name, "--remote", url, "--concurrency", "4", "--out", out, *arguments]
            subprocess.run([sys.executable, "-m", "anabranch", *command], check=True)
        traces = list(read_traces(Path(out) / "traces.jsonl"))
    model = load_model(name, device="cpu", precision="fp32")
    gaps = torch.cat([differences(model, trace) for trace in traces])
    print(
        f"{len(traces)} responses, {sum(len(trace.spans) for trace in traces)} blocks, {len(gaps)} sampled tokens. "
        f"Their {traces[0].remote.logprobs} log-probabilities differ by {gaps.mean():.1e} on average, "
        f"and by {gaps.max():.1e} at most."
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
