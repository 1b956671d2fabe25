"""Reads the files of `torch.distributed.checkpoint`. Whoever wrote them, nothing in them is run."""

import io
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from enum import EnumType
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.serialization import _get_layout

from anabranch.errors import AnabranchError
from anabranch.kernels.check import first_line
from anabranch.storage.checkpoints import verify

_PREFIX = "model.transformer."
# All that `.metadata` is made of, by the names that it has there.
_PLAIN_DATA: dict[str, Any] = {
    **{name: each for name, each in vars(metadata).items() if is_dataclass(each) or isinstance(each, EnumType)},
    **{name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)},
    **{each.__name__: each for each in (_StorageInfo, _get_layout, torch.Size, PosixPath)},
}


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The transformer's weights in a checkpoint."""
    verify(folder, lambda names: [name for name in names if name.endswith(".distcp")])
    state = {
        key: torch.empty(each.size)
        for key, each in read_metadata(folder).state_dict_metadata.items()
        if key.startswith(_PREFIX) and isinstance(each, metadata.TensorStorageMetadata)
    }
    read_into(state, folder, no_dist=True)
    return {key.removeprefix(_PREFIX): weight for key, weight in state.items()}


def read_metadata(folder: Path) -> metadata.Metadata:
    with (folder / ".metadata").open("rb") as file:
        try:
            return _Unpickler(file).load()
        except Exception as error:  # A damaged pickle may raise anything.
            raise AnabranchError(f"Cannot read the checkpoint {folder} ({first_line(error)}).") from None


def read_into(state: dict[str, Any], folder: Path, **among: Any) -> None:
    """PyTorch's own reader and planner would call whatever the files name."""
    with plain_errors(f"Cannot read the checkpoint {folder}"):
        checkpoint.load(state, storage_reader=_Reader(folder), planner=_Planner(), **among)


@contextmanager
def plain_errors(failure: str) -> Iterator[None]:
    """Give a plain message for the error in which PyTorch wraps any rank's failure."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except checkpoint.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        while not isinstance(cause, OSError) and cause.__context__:
            cause = cause.__context__
        raise AnabranchError(f"{failure} ({first_line(cause)}).") from None


class _Reader(checkpoint.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> metadata.Metadata:
        return read_metadata(Path(self.path))


class _Planner(checkpoint.DefaultLoadPlanner):
    def load_bytes(self, read_item: checkpoint.ReadItem, value: io.BytesIO) -> None:
        place = self.mappings[read_item.dest_index.fqn]
        set_element(self.original_state_dict, place, torch.load(value, weights_only=True))


class _Unpickler(pickle.Unpickler):
    """It makes only the plain data that describes tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_DATA:
            raise pickle.UnpicklingError(f"its .metadata asks to run {module}.{name}")
        return _PLAIN_DATA[name]
