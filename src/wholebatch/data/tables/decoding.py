"""From a file's bytes to its text: gzip, encodings and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from wholebatch._errors import InputError, notice
from wholebatch.data.tables import limits

_MARKS = {  # UTF-32 comes first because its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BLOCK = 1 << 20
_BLOCKS_SEARCHED = 256
_UNDECODED = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f]")


class Record(NamedTuple):
    """One row of a text file: its place, such as "line 7", and either a JSON object or why it is not one."""

    place: str
    json: str = ""
    fault: str = ""


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, unpacked if it is gzip, whatever its name says."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """The file's text with every line end as `\\n`. Bytes that do not decode are left for `is_damaged` to find."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def is_damaged(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def lines(file: IO[str], path: Path) -> Iterator[str]:
    """`iter(file)`, but never holding more than the limit on a row."""
    for number, line in enumerate(iter(lambda: file.readline(limits.ROW_SIZE + 1), ""), 1):
        if len(line) > limits.ROW_SIZE:
            raise limits.too_large(f"{path}, line {number}")
        yield line.removeprefix("\ufeff")  # files that were joined keep each one's byte-order mark


def find_encoding(path: Path) -> str:
    """The encoding that the byte-order mark names; without one, UTF-16, UTF-8 or Windows-1252 by the bytes."""
    with open_bytes(path) as file:
        block = file.read(_BLOCK)
        for mark, encoding in _MARKS.items():
            if block.startswith(mark):
                return encoding
        head = block[:64]
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 16:
            return "utf-16-be" if even > odd else "utf-16-le"
        if re.search(rb"[\x01-\x08\x0e-\x1a]", head) and b"\0" in head:
            raise InputError(f"{path} is not a text file. Save it as JSON Lines, JSON, CSV, TSV or Parquet.")
        for _ in range(_BLOCKS_SEARCHED):
            if not block.isascii():
                return _utf8_or_windows(block + file.read(_BLOCK), path)
            block = file.read(_BLOCK)
    return "utf-8"


def _utf8_or_windows(sample: bytes, path: Path) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    undecoded = _UNDECODED.subn("", text)[1]
    if undecoded <= _BEYOND_ASCII.subn("", text)[1] / 2:
        return "utf-8"
    # Western languages scatter their accents. Whole words of high bytes are Cyrillic, Greek or East Asian.
    high = sum(map(len, re.findall(rb"[\x80-\xff]+", sample)))
    if sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample))) > high / 3:
        raise InputError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    notice(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")
    return "cp1252"
