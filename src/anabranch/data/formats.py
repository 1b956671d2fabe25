"""Files to rows. The suffix decides the format."""

import gzip
import io
import zlib
from collections.abc import Iterator, Set
from pathlib import Path
from typing import IO, cast

from anabranch.core.progress import log
from anabranch.data.json_rows import read_json
from anabranch.data.row import Row
from anabranch.data.tables import read_table
from anabranch.errors import AnabranchError

_PARQUET = (".parquet", ".pq")
_BINARY = (*_PARQUET, ".arrow", ".ipc", ".feather", ".ftr")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_BINARY)

# Among all code pages, a short file is often taken for the wrong one.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 4_000_000
_BATCH_ROWS = 256


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, known: Set[str]) -> Iterator[Row]:
    """`known` holds the folded names of columns, one of which a table's header must have."""
    suffix = suffix_of(path)
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz"):
        raise AnabranchError(f"{path}: {suffix} files are not read. Save or unpack it as CSV, JSON Lines or Parquet.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as opened:
            file = cast(IO[bytes], opened)
            if suffix in _BINARY:
                yield from _read_arrow(file, path, "Parquet" if suffix in _PARQUET else "Arrow")
            else:
                read = read_table if suffix in (".csv", ".tsv") else read_json
                yield from read(_as_text(file, path), str(path), known)
    except UnicodeDecodeError as error:
        before = error.object[max(0, error.start - 40) : error.start].decode(error.encoding, "replace")
        raise AnabranchError(
            f"{path}: the bytes after {before!r} are not {error.encoding} text ({error.reason}). Save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise AnabranchError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _as_text(file: IO[bytes], path: Path) -> IO[str]:
    import chardet

    found = chardet.detect(file.read(_SAMPLE_BYTES), max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    file.seek(0)
    if found == "Windows-1252":
        log.warning(f"{path} is not UTF-8; reading it as {found}. If that is wrong, save it as UTF-8.")
    return io.TextIOWrapper(file, "utf-8" if found in (None, "ascii") else found)


def _read_arrow(file: IO[bytes], path: Path, kind: str) -> Iterator[Row]:
    """Arrow has a file format, which is Feather, and a stream format, which `datasets` saves."""
    import pyarrow.parquet

    is_feather = file.read(6) == b"ARROW1"
    file.seek(0)
    try:
        if kind == "Parquet":
            # Without a buffer, a whole row group is read at once, and a file may be a single one.
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        elif is_feather:
            feather = pyarrow.ipc.open_file(file)
            batches = map(feather.get_batch, range(feather.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        parts = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
        for number, values in enumerate((values for part in parts for values in part.to_pylist()), 1):
            yield Row(values, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise AnabranchError(f"{path} is not a readable {kind} file: {error}") from None
