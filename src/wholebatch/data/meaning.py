"""Columns that could change what a pair means: a rival for a role, and marks that `embed` and `prefer` cannot obey."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from wholebatch.data.tables import BadRow, Cells, Header, as_flag, is_blank
from wholebatch.data.tables.roles import listing, plain
from wholebatch.data.tables.values import BadColumn, show
from wholebatch.errors import InputError

WEIGHTS = r"(sample|example|row|loss)?weights?"
NEGATIVES = r"(hard)?neg(ative)?s?(passage|ctx|context|doc|document|text|answer|caption|image)?s?\d*|rejected"
_MARK = "mark "
# Names of one role of which none is the better guess.
_RIVALS = [
    {"query", "anchor", "question"},
    {"positive", "pos", "positives", "positivepassages", "positivectxs", "chosen"},
    {"document", "context", "passage"},
    {"document", "context", "answer"},
    {"text", "prompt", "txt", "query"},
    {"jpg", "png", "img"},
]


def choose(header: Header, usual: Mapping[str, Sequence[str]], required: Collection[str], marks: str) -> dict[str, str]:
    """`header.roles`, unless one has a rival. The other columns that match `marks` are for `refuse_marks`."""
    roles, named = header.roles(usual, required), header.named(usual)
    for role in (role for role in roles if role not in named):
        column, names = roles[role], {*map(plain, usual[role])}
        alike = {name for group in _RIVALS if plain(column) in group for name in group & names}
        if rivals := [name for name in header.columns if plain(name) in alike and name not in roles.values()]:
            raise InputError(
                f"{header.file} has the columns {listing([column, *rivals])}, and each could be the {role}. "
                f"Choose with --columns {role}=NAME."
            )
    return roles | {_MARK + name: name for name in matching(header, roles, marks)}


def matching(header: Header, roles: Mapping[str, str], pattern: str) -> list[str]:
    """The columns without a role whose plain names match."""
    return [name for name in header.columns if name not in roles.values() and re.fullmatch(pattern, plain(name))]


def refuse_marks(row: Cells) -> None:
    for value, column in (row.named(role) for role in row if role.startswith(_MARK)):
        if not is_neutral(value):
            raise BadColumn(
                f"{column!r} holds {show(value)}, which changes what a row means, but this command cannot "
                f"obey it. To train as if it were not there, pass --columns ignore={column}."
            )
        row.unread.add(column)


def is_neutral(value: Any) -> bool:
    """Whether a mark says nothing: it is empty, or a weight or a label of 1."""
    with suppress(BadRow):
        return all(map(is_neutral, value)) if isinstance(value, list) else is_blank(value) or as_flag(value, "")
    return False
