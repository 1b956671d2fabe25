"""The guard on outputs: nothing deletes or replaces a file that is not its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anabranch.storage import files


@contextmanager
def writing_model(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write a model in. If the block succeeds, that model takes the place of `folder`'s."""
    with files.atomic(folder) as temporary:
        yield temporary
