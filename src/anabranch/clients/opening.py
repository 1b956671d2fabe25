"""Sampling on vLLM, SGLang or llama.cpp's server, behind the `Sampler` protocol.

`open_sampler(model, engine)` gives the local engine, or a `RemoteSampler` where `engine.remote` is set.

A trainer keeps the servers on its own weights like this:

    sampler = RemoteSampler(model, engine.remote, training=True)  # Once a stage, after `model.add_tags()`.
    sampler.check(sampling)                                       # Refuses `merge` now, and not at the first step.

    # Before the first sampling of a stage or of a resumed run, and before any that follows an update:
    model.save(folder)                           # One rank. The servers must see the folder at the same path.
    sampler.push(folder)                         # One rank; the others wait at a barrier.
    gap = sampler.probe(request, learner.score)  # Every rank that samples.

    traces = dict(sampler.sample(requests))      # As with the local engine.

- Opening asks each server what it is. With `training=True` it refuses llama.cpp, and a vLLM whose log-probabilities
  come before the temperature. So at `top_k = 0` and `top_p = 1`, `trace.logprobs` is the distribution that was sampled,
  in the server's arithmetic. It is the denominator of an importance weight whose numerator is the trainer's score of
  `scoring.as_sampled(trace)`. `trace.remote` is set on such traces, and None on local ones.
- `push` takes a plain Hugging Face folder of the shapes that the servers were started with, so LoRA must be merged. It
  returns when they have read the folder and dropped their caches; the folder may then be deleted or written again.
- `probe` draws a few short responses to `request` (any of the stage's) on each server, calls `score` exactly once, and
  returns the largest mean absolute difference of log-probabilities. Above `max_gap` it raises `AnabranchError`.
- In training a server is sampled only after it has passed the probe. One that misses a push, or goes away and may come
  back with its first weights, is left out until the next `push` and `probe`. With none left, all three raise.
- To evaluate or to sample offline on the servers, pass `sampler.model` where a `Model` would go. Its fingerprint names
  the kind of server too, so stored local and remote traces are never mixed.
"""

from pathlib import Path

from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core.settings import EngineSettings
from anabranch.engine.engine import Engine
from anabranch.engine.request import ModelInfo, Sampler
from anabranch.model.loading import as_model
from anabranch.model.model import Model

__all__ = ["RemoteSampler", "open_sampler"]


def open_sampler(model: Model | str | Path, engine: EngineSettings | None = None) -> tuple[ModelInfo, Sampler]:
    """The sampler that `engine` names, and the model as that sampler has it. A remote one loads no weights."""
    if engine and engine.remote:
        remote = RemoteSampler(model, engine.remote)
        return remote.model, remote
    model = as_model(model)
    return model, Engine(model, engine)
