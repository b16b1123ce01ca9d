"""Rows of any named columns as examples, in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from wholebatch._errors import InputError
from wholebatch.data.tables import Table

Example = dict[str, Any]
"""A row of a recipe's data set. Its `row` is its index in the table."""


def read_examples(
    table: Table, names: Sequence[str], convert: Callable[[Example], Example], columns: str | None, skip_bad_rows: bool
) -> Dataset:
    """`convert` gets each row's cells under `names`, and raises `ValueError` for a bad one. It need not pickle."""
    roles = table.roles({name: [name] for name in names or table.columns}, columns, required=names)
    examples, bad = [], []
    for index in range(len(table)):
        try:
            row = table[index]
            if missing := [column for column in roles.values() if names and row[column] is None]:
                raise ValueError(f"{missing[0]!r} is missing")
            examples.append({**convert({name: row[column] for name, column in roles.items()}), "row": index})
        except (ValueError, InputError) as why:
            bad.append(str(why) if isinstance(why, InputError) else f"{table.where(index)}: {why}.")
            if not skip_bad_rows:
                raise InputError(f"{bad[0]} Mend the row, or pass --skip-bad-rows.") from None
    table.report_skipped(len(bad), len(table), bad, "as bad")
    return Dataset.from_list(examples)
