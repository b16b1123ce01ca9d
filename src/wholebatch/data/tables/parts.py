"""One file, or one split of a stored data set, opened for random access."""

import glob
import hashlib
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

from wholebatch._errors import InputError
from wholebatch.data.tables import csv_files, digests, json_files, limits, scratch
from wholebatch.data.tables.decoding import Record, find_encoding, is_damaged, open_bytes, open_text
from wholebatch.data.tables.values import BadRow, is_blank, parse_json, show

Row = dict[str, Any]

_PARQUET_ROWS = 256  # the default is a whole row group, which can be a whole file of images
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Part:
    """Rows that are stored as Arrow columns."""

    def __init__(self, name: str, folder: Path, dataset: Dataset, file: Path | None = None) -> None:
        self.name, self.folder = name, folder
        self.columns: list[str] = dataset.column_names
        self._data = dataset.with_format("arrow")  # this format decodes no images
        self._file = file
        self.files = [Path(stored["filename"]) for stored in dataset.cache_files]
        self._json_columns = [field.name for field in dataset.data.schema if "arrow.json" in str(field.type)]

    def __len__(self) -> int:
        return len(self._data)

    def place(self, index: int) -> str:
        return f"row {index + 1}"

    def digest(self) -> bytes:
        if self._file is None:  # A cache's files differ each time that it is built.
            return digests.digest(self.arrow)
        with self._file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def row(self, index: int) -> Row | BadRow:
        return self._rows(self._data[index : index + 1])[0]

    @property
    def arrow(self) -> pa.Table:
        return self._data.data.table

    def chunk(self, start: int, rows: int, columns: Collection[str] | None = None) -> tuple[int, int]:
        """Where a chunk of at most `rows` rows and a few megabytes ends, and its bytes. It reads no values."""
        chunk = self._only(self._data[start : start + rows], columns)
        while len(chunk) > 1 and chunk.nbytes > scratch.CHUNK_BYTES:
            chunk = chunk[: len(chunk) // 2]
        return start + len(chunk), chunk.nbytes

    def rows(self, indices: range, columns: Collection[str] | None = None) -> list[Row | BadRow]:
        """Consecutive rows. With `columns`, others may be left out."""
        return self._rows(self._only(self._data[indices.start : indices.stop], columns)) if indices else []

    def _only(self, chunk: pa.Table, columns: Collection[str] | None) -> pa.Table:
        return chunk.select(list(columns)) if columns else chunk

    def _rows(self, chunk: pa.Table) -> list[Row | BadRow]:
        rows = chunk.to_pylist()
        for name in set(self._json_columns).intersection(chunk.column_names):
            for row in rows:
                row[name] = self._data.features.decode_column([row[name]], name)[0]
        return rows


class TextPart(Part):
    """Rows of a text file, each stored as JSON, because Arrow columns would force one shape on all of them."""

    def __init__(self, path: Path, records: Iterable[Record]) -> None:
        columns: dict[str, None] = {}
        digest, schema = hashlib.sha256(), pa.schema(dict.fromkeys(Record._fields, pa.string()))

        def chunks() -> Iterator[pa.Table]:
            chunk: list[Row] = []
            size = 0
            for record in _checked(records, columns, path):
                digest.update(f"{record.json}\n".encode())
                chunk.append(record._asdict())
                size += len(record.json)
                if len(chunk) == scratch.CHUNK_ROWS or size > scratch.CHUNK_BYTES:
                    yield pa.Table.from_pylist(chunk, schema)
                    chunk, size = [], 0
            yield pa.Table.from_pylist(chunk, schema)

        super().__init__(str(path), path.absolute().parent, scratch.write(chunks(), schema))
        self.columns, self._digest, self.files = list(columns), digest.digest(), [path]
        if len(self) and not columns:
            raise InputError(f"{path} has no readable row. At {self.place(0)}, {self.row(0)}.")

    def place(self, index: int) -> str:
        return self._data[index : index + 1]["place"][0].as_py()

    def digest(self) -> bytes:
        return self._digest

    def _only(self, chunk: pa.Table, columns: Collection[str] | None) -> pa.Table:
        return chunk

    def _rows(self, chunk: pa.Table) -> list[Row | BadRow]:
        stored = zip(chunk["json"].to_pylist(), chunk["fault"].to_pylist(), strict=True)
        return [BadRow(fault) if fault else parse_json(text) for text, fault in stored]


def _checked(records: Iterable[Record], columns: dict[str, None], path: Path) -> Iterator[Record]:
    """The records that are not empty, each a JSON object or a fault. Adds their keys to `columns`."""
    for record in records:
        try:
            if record.fault:
                raise BadRow(record.fault)
            if is_damaged(record.json):
                raise BadRow("it holds bytes of another encoding: save the whole file as UTF-8")
            row = parse_json(record.json)
            if not isinstance(row, dict):
                raise BadRow(f'it should be an object such as {{"text": "..."}}, but is {show(row)}')
        except BadRow as why:
            yield Record(record.place, fault=str(why))
            continue
        if all(map(is_blank, row.values())):
            continue
        columns.update(dict.fromkeys(row))
        if len(columns) > limits.COLUMNS:
            raise InputError(f"{path}, {record.place}: there are more than the limit of {limits.COLUMNS:,} columns.")
        yield record


def open_file(path: Path) -> Part:
    """Reads a file by its content where that is clear, and otherwise by its name."""
    try:
        with open_bytes(path) as file:
            head = file.read(32)
        if head.startswith(b"PAR1") or (head and path.suffix.lower() == ".parquet" and b"git-lfs" not in head):
            return _parquet(path)
        for magic, what in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InputError(f"{path} is {what}.")
        encoding = find_encoding(path)
        with open_text(path, encoding) as text:
            opening = "".join(text.read(4096).split())
        named_json = path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
        reader = json_files if named_json or opening.startswith(('{"', '[{"')) else csv_files
        return TextPart(path, reader.records(path, encoding))
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _parquet(path: Path) -> Part:
    """Parquet has no cheap random access, so `datasets` unpacks it into its cache, once for all processes and runs."""
    plain = path
    with path.open("rb") as file:
        if file.read(2) == b"\x1f\x8b":
            plain = scratch.new_path(".parquet")
            with open_bytes(path) as packed, plain.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    metadata = pq.read_metadata(plain)
    if metadata.num_rows == 0:
        return TextPart(path, [])
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.num_rows and group.total_byte_size > group.num_rows * limits.ROW_SIZE:
            raise limits.too_large(f"{path}, row {first} or one soon after")
        first += group.num_rows
    cache = None if plain == path else str(scratch.new_path(""))
    try:
        dataset = Dataset.from_parquet(glob.escape(str(plain.absolute())), cache_dir=cache, batch_size=_PARQUET_ROWS)
    except DatasetGenerationError as error:
        raise InputError(f"Cannot read {path}: {error.__cause__}") from None
    part = Part(str(path), path.absolute().parent, dataset, plain)
    part.files = [path]
    return part
