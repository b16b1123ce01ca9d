"""Limits on one row. They lie far above real use and keep a damaged file from filling memory."""

from wholebatch.errors import InputError

ROW_SIZE = 32_000_000  # characters in a text file, bytes in Parquet
NESTING = 64
COLUMNS = 10_000


def too_large(where: str, hint: str = "Split or remove it.") -> InputError:
    return InputError(f"{where}: the row is over the limit of {ROW_SIZE // 1_000_000} MB. {hint}")
