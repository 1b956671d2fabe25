"""Files to rows. The suffix decides the format, and every format streams."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from anabranch.core.progress import log
from anabranch.data.json_rows import read_json
from anabranch.data.row import MAX_ROW_CHARACTERS, Row, check_size
from anabranch.data.tables import read_table
from anabranch.errors import AnabranchError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 4_000_000
_BATCH_ROWS = 256


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, columns: Sequence[str] = ()) -> Iterator[Row]:
    suffix = suffix_of(path)
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz"):
        raise AnabranchError(f"{path}: {suffix} files are not read. Save or unpack it as CSV, JSON Lines or Parquet.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as opened:
            file = cast(IO[bytes], opened)
            if suffix in (".parquet", ".arrow"):
                yield from _read_arrow(file, path, suffix)
            elif suffix in (".csv", ".tsv"):
                yield from read_table(_as_text(file, path), str(path), columns)
            else:
                yield from read_json(_as_text(file, path), str(path))
    except UnicodeDecodeError as error:
        before = error.object[max(0, error.start - 40) : error.start].decode(error.encoding, "replace")
        raise AnabranchError(
            f"{path}: the bytes after {before!r} are not {error.encoding} text ({error.reason}). Save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise AnabranchError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _as_text(file: IO[bytes], path: Path) -> IO[str]:
    import chardet

    sample = file.read(_SAMPLE_BYTES)
    file.seek(0)
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = (found["encoding"] or "utf-8").lower().replace("ascii", "utf-8")
    if not encoding.startswith("utf"):
        log.warning(f"{path} is not UTF-8; reading it as {encoding}. If that is wrong, save it as UTF-8.")
    return io.TextIOWrapper(file, encoding)


def _read_arrow(file: IO[bytes], path: Path, suffix: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        if suffix == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
        else:
            # Without a buffer, a whole row group is read at once, and a file may be a single one.
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        for batch in batches:
            for index, values in enumerate(batch.to_pylist()):
                number += 1
                if batch.nbytes > MAX_ROW_CHARACTERS:
                    check_size(batch.slice(index, 1).nbytes, f"{path}, row {number}", "bytes")
                yield Row(values, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise AnabranchError(f"{path} is not a readable {suffix[1:].title()} file: {error}") from None
