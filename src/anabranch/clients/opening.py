"""Chooses between the local engine and remote servers."""

from pathlib import Path

from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.clients.weight_check import weight_check
from anabranch.core.settings import EngineSettings
from anabranch.engine.engine import Engine
from anabranch.engine.request import ModelInfo, Sampler
from anabranch.model.loading import as_model
from anabranch.model.model import Model


def open_sampler(model: Model | str | Path, engine: EngineSettings | None = None) -> tuple[ModelInfo, Sampler]:
    """Return the model and a sampler for it. With `engine.remote`, servers sample, and need no local weights."""
    if engine and engine.remote:
        remote = RemoteSampler(model, engine.remote, check=weight_check(model))
        return remote.model, remote
    model = as_model(model)
    return model, Engine(model, engine)
