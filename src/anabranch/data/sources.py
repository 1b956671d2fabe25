"""From what a user calls a data set to its rows: a built-in name first, then a path, then the Hub."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.data import names
from anabranch.data.formats import SUFFIXES, read_file, suffix_of
from anabranch.data.hub import read_hub
from anabranch.data.row import Row, counted
from anabranch.errors import AnabranchError

Purpose = Literal["train", "eval"]
Source = str | os.PathLike[str] | Iterable[Any]

_SPLITS = {"train": ("train",), "eval": ("test", "validation", "val", "dev", "eval")}
# What `Dataset.save_to_disk` and the Hub keep beside the rows.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


class Rows(NamedTuple):
    rows: Iterator[Row]
    costly: bool = False
    """Each row is fetched or made on demand, so a reader with a limit should not look further than it must."""


def read_rows(source: Source) -> Iterator[Row]:
    """Stream the rows of a file, a folder, a Hub data set, a built-in name or a list, as they are stored."""
    return open_source(source).rows


def open_source(
    source: Source, purpose: Purpose | None = None, *, limited: bool = False, columns: Sequence[str] = ()
) -> Rows:
    """`purpose` picks the split where the source names none. `columns` helps to find a table's header."""
    if not isinstance(source, str | os.PathLike):
        return Rows(_in_memory(source))
    source = os.fspath(source)
    reference = names.parse_reference(source)
    if reference and reference.name in names.BUILT_IN:
        return _built_in(reference, purpose or "train", columns)
    if found := split_path(source, Path()):
        return Rows(_read_path(*found, purpose, columns))
    if reference is None or is_file_name(reference.name) or Path(reference.name).parent.is_dir():
        raise AnabranchError(_not_found(source))
    stream = limited or any(hub.large and hub.id == reference.name for hub in names.NAMES.values())
    splits = [reference.split] if reference.split else _SPLITS[purpose or "train"]
    rows = read_hub(
        names.HubSet(reference.name, reference.config),
        splits,
        strict=bool(reference.split),
        stream=stream,
        advice=f"No file or folder is called {source} either.",
    )
    return Rows(rows, costly=stream)


def split_path(source: str, folder: Path) -> tuple[Path, str | None] | None:
    """The existing path that `source` names from `folder`, and the split after a folder's @."""
    head, _, split = source.rpartition("@")
    # Unlike their `pathlib` twins, these answer False for a name that the system refuses.
    if os.path.exists(path := folder / os.path.expanduser(source)):  # noqa: PTH110, PTH111
        return path, None
    if head and os.path.isdir(path := folder / os.path.expanduser(head)):  # noqa: PTH111, PTH112
        return path, split
    return None


def label_of(source: str | list[Any]) -> str:
    if not isinstance(source, str):
        return "rows"
    if names.is_built_in(source):
        return source
    path = Path(source)
    if suffix_of(path) in SUFFIXES:
        return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
    return path.name or path.absolute().name


def _in_memory(items: Iterable[Any]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        if isinstance(item, Mapping):
            yield Row(dict(item), f"row {number}")
        elif isinstance(item, str | Problem):
            yield Row({"problem": item}, f"row {number}")
        else:
            raise AnabranchError(f"row {number}: expected a dict, a string or a Problem, not {type(item).__name__}.")


def _built_in(reference: names.Reference, purpose: Purpose, columns: Sequence[str]) -> Rows:
    name, config, split = reference
    if name in names.TASKS:
        from anabranch.data.tasks import arithmetic, parts

        split = split or _SPLITS[purpose][0]
        made = enumerate((parts if name == "parts" else arithmetic).rows(config, split), 1)
        return Rows((Row(values, f"{name}@{split}, row {number}") for number, values in made), costly=True)
    hub = names.NAMES[name]
    split = split or next((split for split in _SPLITS[purpose] if split in hub.splits), hub.splits[0])
    if split not in hub.splits:
        raise AnabranchError(f"{name} has no split '{split}'. {suggest(split, hub.splits)}")
    config = None if config == hub.config else config
    for_split, for_all = names.variable(name, config, split), names.variable(name, config)
    several = len(hub.splits) > 1
    for variable, pick in ((for_split, None), (for_all, split if several else None)):
        if os.environ.get(variable):
            log.info(f"Reading {name}@{split} from {os.environ[variable]}.")
            return Rows(_local_copy(variable, pick, columns), costly=hub.large)
    advice = f"To use a local copy, set {for_split if several else for_all} to its path."
    hub = replace(hub, config=config or hub.config)
    return Rows(read_hub(hub, [split], strict=True, stream=hub.large, advice=advice), costly=hub.large)


def _local_copy(variable: str, split: str | None, columns: Sequence[str]) -> Iterator[Row]:
    for path in (Path(part).expanduser() for part in os.environ[variable].split(os.pathsep) if part):
        if not path.exists():
            raise AnabranchError(f"{variable} points at {path}, which does not exist.")
        if split and not path.is_dir():
            raise AnabranchError(
                f"{variable} names a file, which would serve for every split. "
                f"Set {variable}_{split.upper()}, or point {variable} at a folder with a file for each split."
            )
        yield from _read_path(path, split, None, columns)


def _read_path(path: Path, split: str | None, purpose: Purpose | None, columns: Sequence[str]) -> Iterator[Row]:
    if not path.is_dir():
        return read_file(path, columns)
    files = _files_in(path, split, purpose)
    log.info(f"Reading {counted(len(files), 'file')} in {path}.")
    return chain.from_iterable(read_file(file, columns) for file in files)


def _files_in(folder: Path, split: str | None, purpose: Purpose | None) -> list[Path]:
    words = {
        file: set(re.split(r"[^a-z0-9]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if suffix_of(file) in SUFFIXES
        and file.is_file()
        and file.name not in _METADATA
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    }
    if not words:
        raise AnabranchError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")

    def named(split: str) -> list[Path]:
        return [file for file in words if split.lower() in words[file]]

    if split:
        if not named(split):
            raise AnabranchError(f"No file in {folder} has '{split}' in its name.")
        return named(split)
    # Training on a folder's test files along with its training files would spoil every number that follows.
    held = [split for split in _SPLITS["eval"] if named(split)]
    if purpose and held and named("train"):
        left_out = (
            set(chain(*map(named, held))) if purpose == "train" else set(chain(*map(named, ["train", *held[1:]])))
        )
        log.info(f"{folder} has training and evaluation splits; leaving out {counted(len(left_out), 'file')}.")
        return [file for file in words if file not in left_out]
    return list(words)


def is_file_name(source: str) -> bool:
    """Whether the suffix is a data file's, or a near miss. Hub ids have dots too, as in `owner/set-1.4M`."""
    return bool(re.search(r"\.(js|par|pq|[ct]sv|txt|gz|xls|arrow|ndjs)[a-z]{0,5}$", source, re.IGNORECASE))


def _not_found(source: str) -> str:
    path = Path(source)
    message = f"{source} does not exist."
    if len(path.parts) == 1 and not path.suffix:
        name = re.split("[:@]", source)[0]
        return f"{message} Nor is it a built-in name or a Hub id (owner/name). {suggest(name, names.BUILT_IN)}"
    return message
