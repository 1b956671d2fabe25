"""Chooses between the local engine and remote servers."""

from pathlib import Path

from anabranch.clients.remote_sampler import RemoteSampler
from anabranch.core.settings import EngineSettings
from anabranch.engine.engine import Engine
from anabranch.engine.request import ModelInfo, Sampler
from anabranch.model.loading import as_model
from anabranch.model.model import Model


def open_sampler(model: Model | str | Path, engine: EngineSettings | None = None) -> tuple[ModelInfo, Sampler]:
    """Return the model and a sampler for it. With `engine.remote`, servers sample and no weights are loaded."""
    if engine and engine.remote:
        remote = RemoteSampler(model, engine.remote)
        return remote.model, remote
    model = as_model(model)
    return model, Engine(model, engine)
