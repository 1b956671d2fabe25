"""Files to rows. The suffix decides the format, and every format streams."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from anabranch.core.progress import log
from anabranch.data.decimal_commas import watch_golds
from anabranch.data.json_rows import read_json
from anabranch.data.row import MAX_ROW_CHARACTERS, ReadOptions, Row, check_size
from anabranch.data.tables import read_table
from anabranch.errors import AnabranchError

_BINARY = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".arrow": "Arrow",
    ".ipc": "Arrow",
    ".feather": "Feather",
    ".ftr": "Feather",
}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *_BINARY)

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SAMPLE_BYTES = 4_000_000
_BATCH_ROWS = 256
_BATCH_BYTES = 1 << 28


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, options: ReadOptions) -> Iterator[Row]:
    suffix = suffix_of(path)
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz"):
        raise AnabranchError(f"{path}: {suffix} files are not read. Save or unpack it as CSV, JSON Lines or Parquet.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as opened:
            file = cast(IO[bytes], opened)
            if suffix in _BINARY:
                yield from watch_golds(_read_arrow(file, path, _BINARY[suffix]), options)
            elif suffix in (".csv", ".tsv"):
                yield from read_table(_as_text(file, path), str(path), options)
            else:
                yield from watch_golds(read_json(_as_text(file, path), str(path), options.columns), options)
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


def _read_arrow(file: IO[bytes], path: Path, kind: str) -> Iterator[Row]:
    import pyarrow

    number = 0
    try:
        for batch in _parquet_batches(file, path) if kind == "Parquet" else _arrow_batches(file):
            is_large = batch.nbytes > MAX_ROW_CHARACTERS
            for index, values in enumerate(batch.to_pylist()):
                number += 1
                if is_large:
                    check_size(batch.slice(index, 1).nbytes, f"{path}, row {number}", "bytes")
                yield Row(values, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise AnabranchError(f"{path} is not a readable {kind} file: {error}") from None


def _parquet_batches(file: IO[bytes], path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    # Without a buffer, a whole row group is read at once, and a file may be a single one.
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        check_size(group.total_byte_size // max(group.num_rows, 1), f"{path}, row group {index + 1}", "bytes")
        yield from parquet.iter_batches(_batch_rows(group.total_byte_size), [index], use_threads=False)


def _arrow_batches(file: IO[bytes]) -> Iterator[Any]:
    """Read Arrow's file format, which is Feather, or the stream format that `datasets` saves."""
    import pyarrow

    is_feather = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_feather:
        feather = pyarrow.ipc.open_file(file)
        batches = map(feather.get_batch, range(feather.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        rows = _batch_rows(batch.nbytes)
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _batch_rows(stored_bytes: int) -> int:
    """A value that is stored once may be in every row, so any row can be as large as all that is stored."""
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(stored_bytes, 1)))
