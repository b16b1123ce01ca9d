"""From a row with a chosen and a rejected answer, in any of the usual layouts, to two conversations."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from wholebatch.data.chat.formats import Chat, further_columns, is_turns, read_row
from wholebatch.data.chat.turns import is_empty, read_turns
from wholebatch.data.tables import BadRow, Cells, Header, Table, as_list
from wholebatch.data.tables.roles import ANSWERS

_TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)  # As in Anthropic's HH data.
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


class Pair(NamedTuple):
    """Each has only its answer as targets."""

    chosen: Chat
    rejected: Chat


def detect_pairs(table: Table) -> Callable[[Cells], Pair | None]:
    """Find each file's columns. The result gives a row's `Pair`, or None if it is marked not to train."""
    table.assign(_roles)
    return partial(_read_pair, ignored=table.ignored)


def _roles(header: Header) -> dict[str, str]:
    columns = header.roles(ANSWERS, required=Pair._fields)
    return columns | further_columns(header, columns, parts="prompt" not in header.named(ANSWERS))


def _read_pair(row: Cells, ignored: Collection[str]) -> Pair | None:
    (chosen, is_whole), (rejected, other) = (_side(row, side, ignored) for side in Pair._fields)
    if not (isinstance(chosen, Chat) and isinstance(rejected, Chat)):
        return None
    for side, chat in zip(Pair._fields, (chosen, rejected), strict=True):
        if not chat.trained:
            raise BadRow(f"{row.columns[side]!r} has no answer of the assistant to train on")
    if is_whole or other:  # The prompt is the turns that both have.
        start = min(chosen.trained[-1], rejected.trained[-1])
        start = next((at for at in range(start) if chosen.messages[at] != rejected.messages[at]), start)
        if {chosen.messages[start]["role"], rejected.messages[start]["role"]} != {"assistant"}:
            raise BadRow(f"the two conversations have different prompts: turn {start + 1} differs, and is no answer")
    else:
        start = 2 * len(as_list(*row.named("history"))) + (chosen.messages[0]["role"] == "system")
    return Pair(*(replace(x, trained=[at for at in x.trained if at >= start]) for x in (chosen, rejected)))


def _side(row: Cells, side: str, ignored: Collection[str]) -> tuple[Chat | str | None, bool]:
    """The row as `sft` would read it with just that answer, and whether its cell is a whole conversation."""
    (cell, column), prompt = row.named(side), row["prompt"]
    if is_empty(cell):
        raise BadRow(f"{column!r} is empty, and a pair needs both answers")
    columns = {role: name for role, name in row.columns.items() if role not in Pair._fields}
    if _is_transcript(prompt) and isinstance(cell, str) and not _is_transcript(cell):
        cell = prompt + cell
        del columns["prompt"]
    if isinstance(cell, dict):
        cell = as_list(cell, column)
    elif _is_transcript(cell):
        _, *parts = _SPEAKER.split("\n\n" + cell.lstrip())
        cell = [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    is_whole = is_turns(cell) and _begins_conversation(cell, row, column, ignored)
    if not is_whole and is_empty(prompt):
        fix = "" if "prompt" in row else ". Name its column with --columns prompt=NAME"
        raise BadRow(f"the row has no prompt, and {column!r} is not a whole conversation{fix}")
    values = {name: row[role] for role, name in columns.items()} | {column: cell}
    cells = Cells(values, columns | {"messages" if is_whole else "completion": column})
    cells.unread = row.unread
    return read_row(cells, ignored), is_whole


def _begins_conversation(cell: Any, row: Cells, column: str, ignored: Collection[str]) -> bool:
    """Whether the turns have the prompt among them. Otherwise they follow it."""
    first, (prompt, name) = read_turns(cell, column, ignored, set())[0], row.named("prompt")
    is_whole = first["role"] in ("system", "user") or is_empty(prompt)
    if is_whole and name == "prompt" and is_turns(prompt) and first != read_turns(prompt, name, ignored, set())[0]:
        raise BadRow(f"{column!r} is a conversation that begins otherwise than 'prompt'. Pass --columns ignore=prompt")
    return is_whole


def _is_transcript(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_TRANSCRIPT.match(cell))
