"""The guard on outputs: nothing deletes or replaces a file that is not its own.

Each row that a command writes names its kind of file, so the rule also holds for a file that was moved or sorted.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anabranch.core.progress import log
from anabranch.errors import AnabranchError
from anabranch.storage import files

DEFAULTS_FILE = "anabranch.json"
CHECKPOINT_FILE = "checkpoint.json"
GENERATE_FOLDER = "custom_generate"
KIND = "anabranch_kind"
"""The column that names a row's kind of file. Users' rows often have a `kind` of their own."""
CONFIG_FILES = ("config.json", "adapter_config.json")
MODEL_FILES = re.compile(
    r"anabranch\.json|custom_generate|(generation_|adapter_|tokenizer_)?config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|tokenizer\.model|merges\.txt|chat_template\.jinja"
)
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".feather", ".gz")
_KINDS_IN_VERSION_1 = {
    "verified": {"rules_verdict"},
    "samples": {"version", "origin"},
    "teacher": {"version", "teacher"},
    "judge": {"version", "key"},
    "demonstrations": {"version", "id", "problem", "answer", "response"},
}
_OF_A_RUN = ("metrics.jsonl", "evals", "rollouts", "offline")
_PAGE_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action"""


class FileKind(NamedTuple):
    """What a JSON Lines file holds."""

    name: str
    noun: str
    keeps_rows: bool = False
    """Whether the command writes its source's rows back, with columns added."""

    def mark(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {**row, KIND: self.name}

    def write(self, path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        files.write_lines(path, map(self.mark, rows))


PROBLEMS = FileKind("problems", "converted or selected problems")
DEMONSTRATIONS = FileKind("demonstrations", "demonstrations")
TRACES = FileKind("traces", "traces from `generate`")
SAMPLES = FileKind("samples", "samples from `offline sample`")
GRADED = FileKind("graded", "graded responses", keeps_rows=True)
VERIFIED = FileKind("verified", "verified responses", keeps_rows=True)
FILTERED = FileKind("filtered", "filtered responses", keeps_rows=True)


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
    if kind.keeps_rows and "prompt_ids" in _first_row(out) and not any(map(_may_hold_traces, paths)):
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
    for name in (*CONFIG_FILES, GENERATE_FOLDER, *stale):
        files.delete(folder / name)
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
    row = _first_row(path)
    return not path.stat().st_size or row.get(KIND, _kind_in_version_1(row)) == kind.name


def _kind_in_version_1(row: dict[str, Any]) -> str | None:
    """Those files name no kind. The ones that a command goes on from are known by their columns."""
    return next((name for name, columns in _KINDS_IN_VERSION_1.items() if columns <= row.keys()), None)


def _may_hold_traces(source: Path) -> bool:
    return source.is_dir() or source.suffix in (".gz", ".parquet") or "prompt_ids" in _first_row(source)


def _first_row(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            row = json.loads(file.readline(2**27))
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}
