"""From what a user calls a data set to its rows: a built-in name first, then a path, then the Hub."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from anabranch.core.problem import Problem
from anabranch.core.progress import log
from anabranch.core.settings import suggest
from anabranch.core.wording import counted
from anabranch.data import names
from anabranch.data.columns import header_names
from anabranch.data.formats import SUFFIXES, read_file, suffix_of
from anabranch.data.hub import read_hub
from anabranch.data.row import Row
from anabranch.data.tasks import arithmetic, lock, parts, research
from anabranch.errors import AnabranchError

Purpose = Literal["train", "eval"]

_SPLITS = {"train": ("train",), "eval": ("test", "validation", "val", "dev", "eval")}
# What `Dataset.save_to_disk` and the Hub keep beside the rows.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def read_rows(source: str | os.PathLike[str] | Iterable[Any]) -> Iterator[Row]:
    """Stream the rows of a file, a folder, a Hub data set, a built-in name or a list, as they are stored."""
    return open_source(source)[0]


def open_source(
    source: str | os.PathLike[str] | Iterable[Any],
    named: Iterable[str] = (),
    purpose: Purpose | None = None,
    *,
    limited: bool = False,
) -> tuple[Iterator[Row], bool]:
    """Return the rows, and whether each is fetched or made on demand, so that reading should stop at a limit.

    The columns that the user `named` help to find a table's header. `purpose` picks the split where the source
    names none.
    """
    if not isinstance(source, str | os.PathLike):
        return _in_memory(source), False
    source = os.fspath(source)
    known = header_names(named)
    name, config, split = names.parse_reference(source)
    if name in names.TASKS:
        return _generated(name, config, split or _SPLITS[purpose or "train"][0]), True
    if name in names.NAMES:
        return _built_in(name, config, split, purpose or "train", known), names.NAMES[name].large
    if found := split_path(source, Path()):
        return _read_path(*found, purpose, known), False
    if not name or is_file_name(name) or Path(name).parent.is_dir():
        raise AnabranchError(_not_found(source))
    stream = limited or any(hub.large and hub.id == name for hub in names.NAMES.values())
    splits = [split] if split else _SPLITS[purpose or "train"]
    advice = f"No file or folder is called {source} either."
    return read_hub(names.HubSet(name, config), splits, strict=bool(split), stream=stream, advice=advice), stream


def split_path(source: str, folder: Path) -> tuple[Path, str | None] | None:
    """Return the existing path that `source` names from `folder`, and the split after a folder's @."""
    # Unlike their `pathlib` twins, these functions do not raise on a name that the system refuses.
    source = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(folder / source):  # noqa: PTH110
        return folder / source, None
    head, _, split = source.rpartition("@")
    if head and os.path.isdir(folder / head):  # noqa: PTH112
        return folder / head, split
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


def _generated(name: str, config: str | None, split: str) -> Iterator[Row]:
    task = {"arithmetic": arithmetic, "lock": lock, "parts": parts, "research": research}[name]
    for number, values in enumerate(task.rows(config, split), 1):
        yield Row(values, f"{name}@{split}, row {number}")


def _built_in(name: str, config: str | None, split: str | None, purpose: Purpose, known: Set[str]) -> Iterator[Row]:
    hub = names.NAMES[name]
    split = split or next((usual for usual in _SPLITS[purpose] if usual in hub.splits), hub.splits[0])
    if split not in hub.splits:
        raise AnabranchError(f"{name} has no split '{split}'. {suggest(split, hub.splits)}")
    config = None if config == hub.config else config
    for_split = names.variable(name, config, split)
    for_all = names.variable(name, config)
    several = len(hub.splits) > 1
    for variable, pick in ((for_split, None), (for_all, split if several else None)):
        if os.environ.get(variable):
            log.info(f"Reading {name}@{split} from {os.environ[variable]}.")
            return _local_copy(variable, pick, known)
    advice = f"To use a local copy, set {for_split if several else for_all} to its path."
    return read_hub(replace(hub, config=config or hub.config), [split], strict=True, stream=hub.large, advice=advice)


def _local_copy(variable: str, split: str | None, known: Set[str]) -> Iterator[Row]:
    for part in filter(None, os.environ[variable].split(os.pathsep)):
        path = Path(part).expanduser()
        if not path.exists():
            raise AnabranchError(f"{variable} points at {path}, which does not exist.")
        if split and not path.is_dir():
            raise AnabranchError(
                f"{variable} names a file, which would serve for every split. "
                f"Set {variable}_{split.upper()}, or point {variable} at a folder with a file for each split."
            )
        yield from _read_path(path, split, None, known)


def _read_path(path: Path, split: str | None, purpose: Purpose | None, known: Set[str]) -> Iterator[Row]:
    if not path.is_dir():
        return read_file(path, known)
    files = _files_in(path, split, purpose)
    log.info(f"Reading {counted(len(files), 'file')} in {path}.")
    return chain.from_iterable(read_file(file, known) for file in files)


def _files_in(folder: Path, split: str | None, purpose: Purpose | None) -> list[Path]:
    files = []
    by_word: defaultdict[str, list[Path]] = defaultdict(list)
    for file in sorted(folder.rglob("*")):
        inner = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in inner.parts)
        if suffix_of(file) in SUFFIXES and file.is_file() and file.name not in _METADATA and not is_hidden:
            files.append(file)
            for word in set(re.split(r"[^a-z0-9]+", str(inner).lower())):
                by_word[word].append(file)
    if not files:
        raise AnabranchError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")
    if split:
        if not by_word[split.lower()]:
            raise AnabranchError(f"No file in {folder} has '{split}' in its name.")
        return by_word[split.lower()]
    # Training on a folder's test files along with its training files would spoil every number that follows.
    eval_splits = [word for word in _SPLITS["eval"] if by_word[word]]
    if not (purpose and eval_splits and by_word["train"]):
        return files
    unwanted = eval_splits if purpose == "train" else ["train", *eval_splits[1:]]
    left_out = {file for word in unwanted for file in by_word[word]}
    log.info(f"{folder} has training and evaluation splits; leaving out {counted(len(left_out), 'file')}.")
    return [file for file in files if file not in left_out]


def is_file_name(source: str) -> bool:
    """Whether the suffix is a data file's, or a near miss. Hub ids have dots too, as in `owner/set-1.4M`."""
    return bool(re.search(r"\.(js|par|pq|[ct]sv|txt|gz|xls|arrow|feather|ndjs)[a-z]{0,5}$", source, re.IGNORECASE))


def _not_found(source: str) -> str:
    path = Path(source)
    message = f"{source} does not exist."
    if len(path.parts) == 1 and not path.suffix:
        name = re.split("[:@]", source)[0]
        return f"{message} Nor is it a built-in name or a Hub id (owner/name). {suggest(name, names.BUILT_IN)}"
    return message
