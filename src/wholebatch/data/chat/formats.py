"""From a row, in any of the usual formats, to a conversation or a plain text. Needs no tokenizer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from wholebatch.data.chat.turns import MEDIA, Message, as_object, in_order_of_calls, is_empty, read_turns
from wholebatch.data.tables import BadRow, Cells, Header, Table, as_flag, as_list, as_number, as_text
from wholebatch.data.tables.roles import CHATS, listing, plain
from wholebatch.data.tables.values import show
from wholebatch.errors import InputError

_FORMATS = {"messages": ("messages",), "exchange": ("prompt", "completion"), "text": ("text",)}
# Further parts of a prompt, in the order in which they follow it.
_PARTS = ("instruction", "context", "passage", "document", "question", "input")
# Columns without which a row would mean something else.
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response")
_FOR_PAIRS = "Train on pairs with `wholebatch dpo`, or name the answers to train on, as in --columns messages=chosen"
_UNSUPPORTED = (
    *MEDIA,
    *("choices", "options", "documents", "chat_template_kwargs"),
    *("labels", "loss_mask", "completion_mask", "assistant_masks"),
)
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "0", "1", "none", "low", "medium", "high")
_REFUSED, _PART = "refused ", "prompt "


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]
    """The positions of the assistant turns that are targets."""
    tools: list[dict[str, Any]] | None = None
    is_exchange: bool = False
    """Whether it came from one prompt and one completion, which need no template."""
    masked: Collection[int] = ()
    """The positions of the assistant turns that are marked not to be targets."""


def detect(table: Table) -> Callable[[Cells], Chat | str | None]:
    """Find each file's format. The result gives a row's `Chat`, its text, or None if it is marked not to train."""
    table.assign(_roles)
    return partial(read_row, ignored=table.ignored)


def _roles(header: Header) -> dict[str, str]:
    """A format that `--columns` names is the only one."""
    named = header.named(CHATS)
    formats = [name for name, roles in _FORMATS.items() if any(role in named for role in roles)]
    if len(formats) > 1:
        raise InputError("--columns mixes formats. Name either messages, or prompt and completion, or text.")
    columns = header.roles(CHATS, required=_FORMATS[formats[0]] if formats else ())
    found = formats or [name for name, roles in _FORMATS.items() if all(role in columns for role in roles)]
    if not found:
        has_pairs = any(plain(column) in map(plain, _PREFERENCES) for column in header.columns)
        raise InputError(
            f"{header.file} is in no known format: it needs messages, prompt and completion (or instruction and "
            f"output, input and output, question and answer), or text. Its columns are {listing(header.columns)}. "
            "Choose with --columns messages=NAME, --columns prompt=NAME,completion=NAME or --columns text=NAME."
            + " To train on its pairs of answers, use `wholebatch dpo`."
            * has_pairs
        )
    idle = {role for name, roles in _FORMATS.items() if name not in found for role in roles}
    idle |= set() if "exchange" in found else {"input", "history"}
    idle -= {"completion"} if "messages" in found else set()  # It may hold the last answer.
    columns = {role: column for role, column in columns.items() if role not in idle}
    if found == ["text"]:
        return {role: column for role, column in columns.items() if role in ("text", "weight")}
    # To name the answer's column is to choose among the answers.
    preferences = () if named.keys() & {"messages", "completion"} else _PREFERENCES
    return columns | further_columns(header, columns, "exchange" in found and "prompt" not in named, preferences)


def further_columns(
    header: Header, columns: dict[str, str], parts: bool, refused: Collection[str] = ()
) -> dict[str, str]:
    """Roles for the other columns that matter: those for which a row is refused, and perhaps `parts` of the prompt."""
    free = [column for column in header.columns if column not in columns.values()]
    kinds = {_REFUSED: [*refused, *_UNSUPPORTED], _PART: _PARTS if parts else ()}
    return {kind + x: x for kind, names in kinds.items() for name in names for x in free if plain(x) == plain(name)}


def read_row(row: Cells, ignored: Collection[str] = ()) -> Chat | str | None:
    """A row takes the first format that it has values for. `ignored` are keys of turns. Raises `BadRow`."""
    formats = [name for name, roles in _FORMATS.items() if all(role in row for role in roles)]
    kind = next((name for name in formats if not all(is_empty(row[role]) for role in _FORMATS[name])), formats[0])
    reader = _Reader(row, ignored)
    if not reader.is_wanted(labelled=kind != "text"):
        return None
    example = as_text(*reader.take("text")) if kind == "text" else reader.chat(kind)
    row.unread.update(row.columns[role] for role in reader.left if role.startswith(_REFUSED) or reader.has(role))
    return example


class _Reader:
    """Takes the cells of a row one by one, so that those that are `left` can be listed."""

    def __init__(self, row: Cells, ignored: Collection[str]) -> None:
        self._row, self._ignored, self.left = row, ignored, list(row)

    def has(self, role: str) -> bool:
        return not is_empty(self._row[role])

    def take(self, role: str) -> tuple[Any, str]:
        self.left = [other for other in self.left if other != role]
        return self._row.named(role)

    def is_wanted(self, labelled: bool) -> bool:
        wanted = True
        if self.has("weight"):
            value, column = self.take("weight")
            if (weight := as_number(value, column)) not in (0, 1):
                raise BadRow(f"{column!r} is {weight:g}, but can only be 0 or 1. {_without(column)}")
            wanted = weight == 1
        if labelled and self.has("label"):
            value, column = self.take("label")
            # A 0 may be a bad answer, or the first of several classes.
            if as_text(value, column).strip().lower() not in ("true", "false", "1", "1.0"):
                raise BadRow(f"{column!r} is {show(value)}, not true or false for the answer. {_without(column)}")
            wanted &= as_flag(value, column)
        return wanted

    def chat(self, kind: str) -> Chat:
        for role in filter(self.has, self.left):
            if role.startswith(_REFUSED):
                column = self._row.columns[role]
                is_side = plain(column) in map(plain, _PREFERENCES)
                fix = _FOR_PAIRS if is_side else _without(column)
                raise BadRow(f"{column!r} changes what the row means, and this command cannot use it. {fix}")
        turns = self._turns("messages") if kind == "messages" else self._prompt()
        if kind == "exchange" or (turns[-1]["role"] != "assistant" and self.has("completion")):
            if turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]:
                raise BadRow("the prompt ends with the start of an answer. Move that into the completion")
            turns += self._completion()
        self._add_reasoning(turns[-1])
        if self.has("system") and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": as_text(*self.take("system"))})
        tools = [as_object(tool, "a tool") for tool in as_list(*self.take("tools"))]
        turns = in_order_of_calls(turns)
        marks = [turn.pop("trained", None) for turn in turns]
        trained, masked = ([index for index, mark in enumerate(marks) if mark is x] for x in (True, False))
        single = [turn["role"] for turn in turns if turn["role"] != "system"] == ["user", "assistant"]
        is_exchange = kind == "exchange" and single and not tools and turns[-1].keys() == {"role", "content"}
        return Chat(turns, trained, tools or None, is_exchange, masked)

    def _add_reasoning(self, turn: Message) -> None:
        """Unless the answer has its own. Some data sets have a switch in that column."""
        reasoning = self._row["reasoning"].strip() if isinstance(self._row["reasoning"], str) else ""
        has_own = "reasoning" in turn or "</think>" in turn["content"] or reasoning in turn["content"]
        if turn["role"] == "assistant" and not (has_own or reasoning.lower() in _SWITCHES):
            turn["reasoning"] = as_text(*self.take("reasoning"))

    def _prompt(self) -> list[Message]:
        turns = []
        history, column = self.take("history")
        for pair in as_list(history, column):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise BadRow(f"{column!r} should hold [prompt, completion] pairs, but holds {show(pair)}")
            turns += [make(as_text(x, column, blank_ok=True)) for make, x in zip([_user, _answer], pair, strict=True)]
        if is_turns(self._row["prompt"]):
            return turns + [x | {"trained": None} if x.get("trained") else x for x in self._turns("prompt")]
        parts = [as_text(*self.take("prompt"), blank_ok=True)]
        # A finished prompt often stands beside the parts that it was made from.
        finished = parts[0] if plain(self._row.columns["prompt"]) == "prompt" else ""
        for role in filter(self.has, ["input", *self._further_parts()]):
            part = as_text(*self._row.named(role))
            if part.strip() not in (finished if role == "input" else "\n\n".join(parts)):
                parts.append(as_text(*self.take(role)))
        return [*turns, _user(as_text("\n\n".join(filter(str.strip, parts)), self._row.columns["prompt"]))]

    def _further_parts(self) -> list[str]:
        """A `text` is one too, unless it is the whole row written out, as in Alpaca."""
        text, *sides = (str(self._row[role] or "").strip() for role in ("text", "prompt", "completion"))
        is_part = "input" not in self._row and not all(side in text for side in sides)
        return ["text"] * is_part + [role for role in self._row if role.startswith(_PART)]

    def _completion(self) -> list[Message]:
        if is_turns(self._row["completion"]):
            return self._turns("completion")
        return [_answer(as_text(*self.take("completion")))]

    def _turns(self, role: str) -> list[Message]:
        return read_turns(*self.take(role), self._ignored, self._row.unread)


def _without(column: str) -> str:
    return f"To train without it, pass --columns ignore={column}"


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text, "trained": True}


def is_turns(cell: Any) -> bool:
    """A list of turns may be written out as JSON, as it must be in a CSV file."""
    try:
        items = as_list(cell, "") if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    except BadRow:
        return False
    keys = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    objects = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    return any(items is cell or any(wanted <= item.keys() for wanted in keys) for item in objects)
