"""Reading and writing files. A file or folder appears whole or not at all, even if the process is killed."""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from anabranch.errors import AnabranchError

_TEMPORARY_NAME = re.compile(r"\..+\.\d+\.tmp")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, and rename it to `path` if the block succeeds."""
    with temporary(path) as unfinished:
        yield unfinished
        if unfinished.is_dir() and path.is_dir():
            remove(path)
        unfinished.replace(path)


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and remove what is left under it when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_name(path)
    finally:
        delete(temporary_name(path))


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")


def remove(folder: Path) -> None:
    """Remove a folder, if there is one, so that a part of it is never left under its name."""
    if folder.exists():
        delete(folder.replace(temporary_name(folder.with_name(f"{folder.name}.old"))))


def remove_temporaries(folder: Path) -> None:
    """Remove what killed processes left half written below a folder. The caller holds its lock."""
    for path in list(folder.rglob(".*.tmp")):
        if _TEMPORARY_NAME.fullmatch(path.name):
            delete(path)


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's files, would survive a power cut. Do it before removing what they replace."""
    if os.name == "posix":
        for each in (*(path.iterdir() if path.is_dir() else ()), path, path.parent):
            descriptor = os.open(each, os.O_RDONLY)
            try:
                with suppress(OSError) if each.is_dir() else nullcontext():  # Some file systems sync no folders.
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def locked(folder: Path | None, file: str = "") -> Iterator[None]:
    """Make the folder, and refuse a second process in it, or on one file of it. A lock dies with its process."""
    if folder is None:
        yield
        return
    from filelock import FileLock, Timeout  # It imports asyncio, which the command's start-up can do without.

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / (f".{file}.lock" if file else ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise AnabranchError(f"Another process is working on {folder / file}.") from None
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as unfinished:
        unfinished.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise AnabranchError(f"{path} is not valid JSON: {error}") from None


def write_toml(path: Path, table: Mapping[str, Any]) -> None:
    import tomli_w

    with atomic(path) as unfinished:
        unfinished.write_text(tomli_w.dumps(table, multiline_strings=True), encoding="utf-8")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise AnabranchError(f"{path} is not valid TOML: {error}") from None


def check_writable(path: Path) -> None:
    """Fail now, and not after the work whose result goes there."""
    if path.is_dir():
        raise AnabranchError(f"{path} is a folder; name a file to write.")
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        raise AnabranchError(f"{path} is not an ordinary file, and output is written by renaming; name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise AnabranchError(f"The folder {path.parent} is not writable.")


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a whole JSON Lines file."""
    check_writable(path)
    with atomic(path) as unfinished, unfinished.open("wb") as file:
        file.writelines(map(encode_line, rows))


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a log, without a torn last line."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield json.loads(line)
            except ValueError as error:
                if line.endswith(b"\n"):
                    raise AnabranchError(f"{path}, line {number}, is not valid JSON: {error}") from None


def encode_line(row: Mapping[str, Any]) -> bytes:
    # `backslashreplace` writes a lone surrogate as its JSON escape.
    return json.dumps(row, ensure_ascii=False, default=str).encode("utf-8", "backslashreplace") + b"\n"
