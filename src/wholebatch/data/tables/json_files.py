"""Finds the rows of a JSON file by its content: one to a line, an array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from wholebatch._errors import InputError
from wholebatch.data.tables import limits
from wholebatch.data.tables.decoding import Record, lines, open_text

_BLOCK = 1 << 20
_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|examples|items|instances)"\s*:\s*(?=\[\s*\{)')


def records(path: Path, encoding: str) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        head = file.read(_BLOCK).lstrip()
    with open_text(path, encoding) as file:
        if head.startswith("["):
            yield from _array(_Cursor(file, path))
        elif wrapper := _wrapper(head):
            cursor = _Cursor(file, path)
            cursor.skip(wrapper)
            yield from _array(cursor, closing="}")
        elif _is_indented(head):
            cursor = _Cursor(file, path)
            while cursor.peek():
                yield Record(f"line {cursor.line}", cursor.value())
                cursor.skip(",")
        else:
            for number, line in enumerate(lines(file, path), 1):
                if text := line.strip().removesuffix(","):
                    yield Record(f"line {number}", text)


def _wrapper(head: str) -> str:
    """The text before the array in `{"data": [...]}`, unless that is just the first of many lines."""
    match = _WRAPPER.match(head)
    return match[0] if match and not re.search(r"\}[ \t]*\n\s*\{\s*\"" + match[1], head) else ""


def _is_indented(head: str) -> bool:
    """Whether the first object spans lines, as opposed to a first line that is broken."""
    first = list(itertools.islice(filter(str.strip, head.split("\n")), 2))
    return len(first) == 2 and head[0] == "{" and not first[0].rstrip(" \t,").endswith("}") and first[1][0] != "{"


def _array(cursor: "_Cursor", closing: str = "") -> Iterator[Record]:
    cursor.skip("[")
    for item in itertools.count(1):
        if cursor.skip("]"):
            break
        if not cursor.peek():
            raise cursor.error("the file ends before the array does")
        yield Record(f"line {cursor.line}, item {item}", cursor.value())
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise cursor.error("a comma is missing between two rows")
    if not cursor.skip(closing) or cursor.peek():
        raise cursor.error("more follows the array of rows. Save one array of objects, or one object on each line")


class _Cursor:
    """Hands `json` one value at a time, so that a file need not fit in memory."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.line = 1
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._decode = json.JSONDecoder(parse_int=str).raw_decode

    def error(self, why: str, lines_on: int = 0) -> InputError:
        return InputError(f"{self._path}, line {self.line + lines_on}: {why}.")

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def skip(self, expected: str) -> bool:
        self.peek()
        if len(self._text) - self._at < len(expected):
            self._read()
        if found := self._text.startswith(expected, self._at):
            self._advance(self._at + len(expected))
        return found

    def value(self) -> str:
        """The text of the next value."""
        while True:
            try:
                end = self._decode(self._text, self._at)[1]
                break
            except RecursionError:
                raise self.error(f"the row is nested deeper than the limit of {limits.NESTING} levels") from None
            except json.JSONDecodeError as error:
                # Only an open string, or a fault in the last few characters, can be due to where the block ends.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > limits.ROW_SIZE:
                    raise limits.too_large(f"{self._path}, line {self.line}") from None
                if not (cut_short and self._read()):
                    why = f"it is not valid JSON ({error.msg.removesuffix(' at')})"
                    raise self.error(why, self._text.count("\n", self._at, error.pos)) from None
        if end - self._at > limits.ROW_SIZE:
            raise limits.too_large(f"{self._path}, line {self.line}")
        text = self._text[self._at : end]
        self._advance(end)
        return text

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """Double what is left of the text, so that a long row is parsed only a few times."""
        if more := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
