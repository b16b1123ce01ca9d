"""Finds the rows of a JSON file by its content: one to a line, an array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from wholebatch.data.tables import limits
from wholebatch.data.tables.text_files import Record, TextFile
from wholebatch.errors import InputError

_ARRAY = re.compile(r'\s*(?:\[|\{\s*"(data|rows|records|examples|items|instances)"\s*:\s*\[(?=\s*\{))\s*')
_SEPARATOR = re.compile(r"\s*(,?)\s*")


def records(file: TextFile) -> Iterator[Record]:
    array = _ARRAY.match(file.head)
    if array and array[1] and re.search(r"\}[ \t]*\n\s*\{\s*\"" + array[1], file.head):
        array = None  # `{"data": [...]}` is just the first of many lines.
    first = list(itertools.islice(filter(str.strip, file.head.lstrip().split("\n")), 2))
    indented = len(first) == 2 and first[0][0] == "{" != first[1][0] and not first[0].rstrip(" \t,").endswith("}")
    if array or indented:
        return _document(file, array)
    lines = (line.strip().removesuffix(",") for line in file.lines())
    return (Record(f"line {number}", line) for number, line in enumerate(lines, 1) if line)


def _document(file: TextFile, array: re.Match[str] | None) -> Iterator[Record]:
    """Each row as it is spelled, which is what a run's fingerprint covers."""
    text, decode = file.read(), json.JSONDecoder(parse_int=str).raw_decode
    start, counted, line = array.end() if array else text.index("{"), 0, 1
    for item in itertools.count(1):
        counted, line = start, line + text.count("\n", counted, start)
        where = f"{file.path}, line {line}"
        if start == len(text) or (array and text[start] == "]"):
            break
        try:
            end = decode(text, start)[1]
        except RecursionError:
            raise InputError(f"{where}: the row is nested deeper than the limit of {limits.NESTING} levels.") from None
        except json.JSONDecodeError as error:
            why = error.msg.removesuffix(" at")
            raise InputError(f"{file.path}, line {error.lineno}: it is not valid JSON ({why}).") from None
        if end - start > limits.ROW_SIZE:
            raise limits.too_large(where)
        yield Record(f"line {line}, item {item}" if array else f"line {line}", text[start:end])
        separator: Any = _SEPARATOR.match(text, end)
        start = separator.end()
        if array and not separator[1] and text[start : start + 1] not in ("]", ""):
            raise InputError(f"{where}: a comma is missing after the row that starts here.")
    if array and start == len(text):
        raise InputError(f"{where}: the file ends before the array does.")
    if array and not re.fullmatch(r"\]\s*\}\s*" if array[1] else r"\]\s*", text[start:]):
        raise InputError(f"{where}: more follows the array. Save one array of objects, or one object on each line.")
