"""Quantities as people read them."""

from rich import filesize


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 or seconds == 0 else f"{seconds * 1e3:.1f} ms"


def size(count: float) -> str:
    return filesize.decimal(round(count))


def number(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


def percent(share: float) -> str:
    return f"{share:.0%}"


def counted(value: float, one: str, many: str | None = None) -> str:
    """`counted(2, "row")` is "2 rows"."""
    return f"{number(value)} {one if number(value) == '1' else many or one + 's'}"
