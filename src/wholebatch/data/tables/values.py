"""What one cell means. Files hold whatever people typed, so the reader retypes nothing and a recipe asks for a type."""

import ast
import datetime
import decimal
import json
import math
import re
import reprlib
from collections import Counter
from typing import Any, Self

from wholebatch.data.tables import limits


class BadRow(ValueError):
    """Why one row cannot be used. `Table.convert` adds the file and the line."""


class BadColumn(BadRow):
    """A row that shows a column to be misread. It cannot be skipped, since the other rows would still be wrong."""


class Untyped(str):
    """A cell of a CSV file or a workbook, which have no lists, so that it may spell one."""


class _Written(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {show(key)} occurs twice")
    return result


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=_Written.parse,
    parse_constant=lambda name: None if name == "NaN" else float(name),  # pandas writes NaN for an empty cell
)
_FLAGS = {"true": True, "yes": True, "y": True, "t": True, "false": False, "no": False, "n": False, "f": False}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[,. '\xa0\u202f])\d{3}((?P=mark)\d{3})*([.,]\d+)?")


def show(value: Any) -> str:
    """`repr(value)`, shortened for a message. Control characters come out escaped."""
    short = reprlib.Repr()
    short.maxstring = 60
    return short.repr(value)


def parse_json(text: str) -> Any:
    """`json.loads(text)` within the limit on nesting. Raises `BadRow`."""
    too_deep = f"it is nested deeper than the limit of {limits.NESTING} levels"
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(too_deep) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from None
    except ValueError as error:
        raise BadRow(str(error)) from None
    if text.count("{") + text.count("[") > limits.NESTING:
        level = [value]
        for _ in range(limits.NESTING):
            inner = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, list | dict)
            )
            level = [item for items in inner for item in items if isinstance(item, list | dict)]
        if level:
            raise BadRow(too_deep)
    return value


def is_blank(value: Any) -> bool:
    """Whether a cell is absent, null or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, column: str, *, blank_ok: bool = False) -> str:
    """The cell as it is written in the file. A blank one is a bad row, unless `blank_ok`."""
    if is_blank(value):
        if not blank_ok:
            raise BadRow(f"{column!r} is empty")
        return value if isinstance(value, str) else ""
    if isinstance(value, str | bytes):
        try:
            return (value.encode() if isinstance(value, str) else value).decode()
        except UnicodeError:
            raise BadRow(f"{column!r} is not valid Unicode text, as when an emoji is cut in half") from None
    if isinstance(value, _Written):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{column!r} should be one text, but is {show(value)}")


def as_number(value: Any, column: str) -> float:
    """The cell as a finite number. `0,5` is a half; `1,234` could be two things, and is a bad row."""
    text = str(int(value)) if isinstance(value, bool) else as_text(value, column).strip().replace("\u2212", "-")
    if not _PLAIN_NUMBER.fullmatch(text):
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            choices = f"{text.replace(',', '')} or {text.replace(',', '.')}"
            raise BadRow(f"{column!r} is {text!r}, which is ambiguous: write {choices}")
        if grouped := _GROUPED_NUMBER.fullmatch(text):
            text = text.replace(grouped["mark"], "")
        text = text.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise BadRow(f"{column!r} should be a number, but is {show(value)}")
    return float(text)


def as_flag(value: Any, column: str) -> bool:
    """The cell as true or false. Also takes yes and no, and 1 and 0, in any case."""
    text = as_text(value, column).strip().casefold()
    if text in _FLAGS:
        return _FLAGS[text]
    if re.fullmatch(r"[01]([.,]0+)?", text):
        return text[0] == "1"
    raise BadRow(f"{column!r} should be true or false, but is {show(value)}")


def as_list(value: Any, column: str) -> list[Any]:
    """The cell as a list: empty for a blank cell, and `[value]` for a lone value. Text that spells a list is read."""
    if isinstance(value, list):
        return value
    if is_blank(value):
        return []
    lengths = {len(x) if isinstance(x, list) else None for x in value.values()} if isinstance(value, dict) else {None}
    if len(lengths) == 1 and None not in lengths:  # `datasets` stores a sequence of objects as an object of lists.
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return [value]
    try:
        return parse_json(text)
    except BadRow as why:
        if not text[1:].lstrip().startswith(("{", '"', "'")):
            return [value]  # prose such as "[1] Smith [2]"
        if (items := _python_list(text)) is None:
            raise BadRow(f"{column!r} looks like a list, but {why}") from None
        return items


def as_items(value: Any, column: str) -> list[Any]:
    """`as_list` for a list of texts. Where the file could have held a list, a text such as "[2, 1]" is one item."""
    is_text = isinstance(value, str) and not isinstance(value, Untyped) and not is_blank(value)
    return [value] if is_text else as_list(value, column)


def _python_list(text: str) -> list[Any] | None:
    """The list whose `repr` is `text`, which is how pandas writes one into a CSV cell."""
    # A syntax tree takes hundreds of bytes for each item.
    if text.count(",") > 100_000:
        return None
    try:
        items = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    # NumPy prints ['a' 'b'], which Python reads as ['ab'].
    return items if isinstance(items, list) and repr(items) == text else None
