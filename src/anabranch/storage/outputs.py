"""The guard on outputs: nothing deletes or replaces a file that is not its own.

A file is a command's own if it holds what that command writes. The content decides, and no record is kept beside it,
so the rule also holds for files that were moved or that an earlier release wrote.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anabranch.core.progress import log
from anabranch.errors import AnabranchError
from anabranch.storage import files

DEFAULTS_FILE = "anabranch.json"
CHECKPOINT_FILE = "checkpoint.json"
CONFIG_FILES = ("config.json", "adapter_config.json")
MODEL_FILES = re.compile(
    r"anabranch\.json|(generation_|adapter_|tokenizer_)?config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|tokenizer\.model|merges\.txt|chat_template\.jinja"
)
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".feather", ".gz")
_DEMONSTRATION_COLUMNS = ["version", "id", "problem", "answer", "response"]
_OF_A_RUN = ("metrics.jsonl", "evals", "rollouts", "offline")
_PAGE_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action"""


class FileKind(NamedTuple):
    """What a JSON Lines file holds, and how to tell that from its first row."""

    noun: str
    has: Callable[[dict[str, Any]], bool]
    keeps_rows: bool = False
    """Whether the command writes its source's rows back, with columns added."""


def _is_trace(row: dict[str, Any]) -> bool:
    return {"version", "prompt_ids", "ids"} <= row.keys()


def _is_problem(row: dict[str, Any]) -> bool:
    columns = list(row)
    return columns[:3] == ["id", "problem", "answer"] and set(columns[3:]) <= {
        "response",
        "data_source",
        "messages",
        "extra",
    }


def _is_graded(row: dict[str, Any]) -> bool:
    return "extracted" in row and row.get("verdict") in ("correct", "wrong", "no_answer", "timeout")


PROBLEMS = FileKind("converted or selected problems", _is_problem)
DEMONSTRATIONS = FileKind(
    "demonstrations", lambda row: list(row)[:5] == _DEMONSTRATION_COLUMNS and set(list(row)[5:]) <= {"extra"}
)
TRACES = FileKind("traces from `generate`", lambda row: _is_trace(row) and list(row)[-1] == "critical_tokens")
SAMPLES = FileKind("samples from `offline sample`", lambda row: _is_trace(row) and "origin" in row)
GRADED = FileKind("graded responses", _is_graded, keeps_rows=True)
VERIFIED = FileKind("verified responses", lambda row: "rules_verdict" in row, keeps_rows=True)
FILTERED = FileKind("filtered responses", lambda row: row.get("reward") in (1, -1), keeps_rows=True)


def check_output(out: Path, kind: FileKind, *sources: object) -> None:
    """Refuse an `out` that would cost the user something. Call it before the work whose result goes there.

    `sources` are what the output is made from. Those that are not paths, such as rows in memory, are passed over.
    """
    if out.suffix.lower() in _OTHER_FORMATS:
        raise AnabranchError(f"{out} would hold plain JSON Lines. Give it the suffix .jsonl.")
    paths = [path for source in sources if (path := _existing_path(source))]
    for folder in filter(Path.is_dir, paths):
        if out.resolve().is_relative_to(folder.resolve()):
            raise AnabranchError(f"{out} is inside the source {folder}, and would be read with it. Name another.")
    files.check_writable(out)
    if not out.exists():
        return
    if kind in (TRACES, GRADED) and (owner := _owning_folder(out)):
        raise AnabranchError(f"{out} is part of the run or evaluation in {owner}. Name another file.")
    if any(map(out.samefile, paths)):
        if kind is GRADED and (out.suffix.lower() in (".jsonl", ".ndjson") or _holds(out, kind)):
            return  # Grading a file in place only adds columns.
        raise AnabranchError(f"{out} is the source, and would lose rows or columns. Name another file.")
    check_kind(out, kind)
    if kind.keeps_rows and _is_trace(_first_row(out)) and not any(map(_may_hold_traces, paths)):
        raise AnabranchError(f"{out} holds traces, which the source does not. Name another file.")


def check_kind(path: Path, kind: FileKind) -> None:
    """Refuse a file that holds anything but an earlier output of this kind."""
    if path.exists() and not _holds(path, kind):
        raise AnabranchError(f"{path} exists, and does not hold {kind.noun}. Name another file, or remove this one.")


def check_page(out: Path) -> None:
    """Refuse to write a report or a comparison over anything but an earlier one."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise AnabranchError(f"{out} would hold a web page. Give it the suffix .html.")
    files.check_writable(out)
    if out.exists() and out.stat().st_size:
        with out.open("rb") as page:
            if _PAGE_MARK not in page.read(1024):
                raise AnabranchError(f"{out} exists, and is not a page that Anabranch wrote. Name another file.")


@contextmanager
def writing_model(folder: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield an empty folder to write a model in. If the block succeeds, that model takes the place of `folder`'s.

    Other files in `folder`, such as a README or `.git`, stay as they are. Unless it is `shared`, a folder that has
    such files must already hold a saved model.
    """
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise AnabranchError(f"{folder} is a file; name an empty or new folder.")
    if (folder / CHECKPOINT_FILE).exists():
        raise AnabranchError(f"{folder} is a run's checkpoint; name an empty or new folder.")
    if not folder.exists():
        with files.atomic(folder) as temporary:
            yield temporary
        return
    if any(folder.iterdir()) and not shared and not (folder / DEFAULTS_FILE).exists():
        raise AnabranchError(f"{folder} holds other files than a saved model; name an empty or new folder.")
    with files.temporary(folder / "model") as temporary:
        yield temporary
        _replace_model(temporary, folder)


def remove_own(folder: Path, own: re.Pattern[str]) -> None:
    """Remove a folder that Anabranch made. What somebody else put in it moves to `NAME.kept` beside it."""
    foreign = [entry for entry in folder.glob("*") if not own.fullmatch(entry.name)]
    if foreign:
        kept = folder.with_name(f"{folder.name}.kept")
        while kept.exists():
            kept = kept.with_name(f"{kept.name}.kept")
        kept.mkdir()
        for entry in foreign:
            entry.rename(kept / entry.name)
        log.warning(f"{folder} is no longer needed. The files that were added to it are now in {kept}.")
    files.remove(folder)


def _replace_model(new: Path, folder: Path) -> None:
    """The config goes first and comes back last, so that a mixture of two models can never be loaded."""
    written = sorted(new.iterdir(), key=lambda file: file.name in CONFIG_FILES)
    stale = {old.name for old in folder.iterdir() if MODEL_FILES.fullmatch(old.name)} - {file.name for file in written}
    for name in (*CONFIG_FILES, *stale):
        (folder / name).unlink(missing_ok=True)
    for file in written:
        file.replace(folder / file.name)


def _existing_path(source: object) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.path.expanduser(source)  # noqa: PTH111 (pathlib raises on names that the system refuses)
    without_split = name.rpartition("@")[0]
    return next((Path(path) for path in (name, without_split) if os.path.exists(path)), None)  # noqa: PTH110


def _owning_folder(file: Path) -> Path | None:
    file = file.resolve()
    if file.name == "traces.jsonl" and file.with_name("evaluation.json").exists():
        return file.parent
    for folder in file.parents:
        if file.relative_to(folder).parts[0] in _OF_A_RUN and (folder / "run.json").exists():
            return folder
    return None


def _holds(path: Path, kind: FileKind) -> bool:
    line = _first_line(path)
    if not line:
        return True
    if row := _first_row(path):
        return kind.has(row) and files.encode_line(row).rstrip() == line.rstrip()
    # A process that was killed may have left only a part of a log's first row.
    opening = b'{"version": 1, "'
    return not line.endswith(b"\n") and opening.startswith(line[: len(opening)])


def _may_hold_traces(source: Path) -> bool:
    row = {} if source.is_dir() else _first_row(source)
    return _is_trace(row) or source.is_dir() or source.suffix in (".gz", ".parquet")


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(2**27)


def _first_row(path: Path) -> dict[str, Any]:
    try:
        row = json.loads(_first_line(path))
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}
