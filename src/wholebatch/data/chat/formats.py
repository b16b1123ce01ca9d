"""From a row, in any of the usual formats, to a conversation or a plain text. Needs no tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wholebatch.data.tables import BadRow, Cells, Header, Table, as_flag, as_list, as_text, is_blank
from wholebatch.data.tables.roles import CHATS, listing, plain
from wholebatch.data.tables.values import parse_json, show
from wholebatch.errors import InputError

Message = dict[str, Any]

_FORMATS = {"messages": ("messages",), "exchange": ("prompt", "completion"), "text": ("text",)}
_SPEAKERS = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """As chat templates take them: `role`, `content` as text, and perhaps `tool_calls`."""
    trained: list[int]
    """The positions of the assistant turns that are targets."""
    tools: list[dict[str, Any]] | None = None
    is_exchange: bool = False
    """Whether it came from one prompt and one completion, which need no template."""


@dataclass(frozen=True)
class Format:
    """`format(row)` is the row's `Chat`, or its text. Raises `BadRow`."""

    def __call__(self, cells: Cells) -> Chat | str:
        object.__setattr__(self, "columns", cells.columns)
        object.__setattr__(self, "formats", [n for n, roles in _FORMATS.items() if all(r in cells for r in roles)])
        held = (name for name in self.formats if any(cells[role] is not None for role in _FORMATS[name]))
        kind = next(held, self.formats[0])
        if kind == "text":
            return as_text(cells["text"], self.columns["text"])
        turns = _turns(cells["messages"], self.columns["messages"]) if kind == "messages" else self._exchange(cells)
        if not is_blank(cells.get("system")) and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": as_text(cells["system"], self.columns["system"])})
        tools = [_object(tool, "a tool") for tool in as_list(cells.get("tools"), self.columns.get("tools", ""))]
        trained = [index for index, turn in enumerate(turns) if turn.pop("trained", False)]
        single = [turn["role"] for turn in turns if turn["role"] != "system"] == ["user", "assistant"]
        is_exchange = kind == "exchange" and single and not tools and "tool_calls" not in turns[-1]
        return Chat(turns, trained, tools or None, is_exchange)

    def _exchange(self, cells: Mapping[str, Any]) -> list[Message]:
        turns = []
        column = self.columns.get("history", "")
        for pair in as_list(cells.get("history"), column):
            if not (isinstance(pair, list) and len(pair) == 2):
                raise BadRow(f"{column!r} should hold [prompt, completion] pairs, but holds {show(pair)}")
            turns += [_user(as_text(pair[0], column)), _answer(as_text(pair[1], column))]
        if _is_turns(cells["prompt"]):
            turns += [turn | {"trained": False} for turn in _turns(cells["prompt"], self.columns["prompt"])]
        else:
            filled = [role for role in ("prompt", "input") if not is_blank(cells.get(role))] or ["prompt"]
            turns.append(_user("\n\n".join(as_text(cells[role], self.columns[role]) for role in filled)))
        if _is_turns(cells["completion"]):
            return turns + _turns(cells["completion"], self.columns["completion"])
        return [*turns, _answer(as_text(cells["completion"], self.columns["completion"]))]


def detect(table: Table) -> Format:
    table.assign(_roles)
    return Format()


def _roles(table: Header) -> dict[str, str]:
    """The table's format, from its columns and `--columns`. A format that this flag names is the only one."""
    named = table.named(CHATS)
    formats = [name for name, roles in _FORMATS.items() if any(role in named for role in roles)]
    if len(formats) > 1:
        raise InputError("--columns mixes formats. Name either messages, or prompt and completion, or text.")
    columns = table.roles(CHATS, required=_FORMATS[formats[0]] if formats else ())
    formats = formats or [name for name, roles in _FORMATS.items() if all(role in columns for role in roles)]
    if not formats:
        raise InputError(
            f"{table.file} is in no known format: it needs messages, prompt and completion (or instruction and "
            f"output, input and output, question and answer), or text. Its columns are {listing(table.columns)}. "
            "Choose with --columns messages=NAME, --columns prompt=NAME,completion=NAME or --columns text=NAME."
        )
    # Data sets that have a finished prompt often keep the input that it was made from.
    if plain(columns.get("prompt", "")) == "prompt" and "input" not in named:
        columns.pop("input", None)
    others = [role for name, roles in _FORMATS.items() if name not in formats for role in roles]
    return {role: column for role, column in columns.items() if role not in others}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _answer(text: str) -> Message:
    return {"role": "assistant", "content": text, "trained": True}


def _is_turns(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(item, dict) for item in cell)


def _turns(cell: Any, column: str) -> list[Message]:
    turns = []
    for number, turn in enumerate(as_list(cell, column), 1):
        try:
            turns.append(_turn(turn))
        except BadRow as why:
            raise BadRow(f"in turn {number} of {column!r}, {why}") from None
    if not turns:
        raise BadRow(f"{column!r} is empty")
    return turns


def _turn(turn: Any) -> Message:
    # Parquet gives every turn the keys of all turns, with nulls.
    fields = {key.strip().lower(): value for key, value in _object(turn, "the turn").items() if value is not None}
    speaker = as_text(fields.get("role", fields.get("from")), "role").strip().lower()
    if speaker not in _SPEAKERS:
        raise BadRow(f"the role {show(speaker)} is unknown: use system, user, assistant or tool")
    role, content = _SPEAKERS[speaker], fields.get("content", fields.get("value"))
    calls = as_list(fields.get("tool_calls", fields.get("function_call")), "tool_calls")
    if speaker == "function_call":
        calls, content = as_list(content, "value"), None
    if content is None and not calls:
        raise BadRow("the content is missing")
    message: Message = {"role": role, "content": _content(content)}
    message |= {key: as_text(fields[key], key) for key in _PASSED_ON if not is_blank(fields.get(key))}
    if role == "assistant":
        message["trained"] = as_flag(fields.get("weight", True), "weight")
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
    elif calls:
        raise BadRow(f"a {role} turn has tool calls, which only the assistant can make")
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content", blank_ok=True)
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text"):
            raise BadRow(f"the content holds {show(part)}, and only parts of type 'text' can be trained on")
    return "".join(as_text(part.get("text"), "text", blank_ok=True) for part in content)


def _tool_call(call: Any) -> dict[str, Any]:
    """The call as chat templates expect it: OpenAI's format, but with the arguments as an object."""
    call = _object(call, "a tool call")
    function = _object(call.get("function") or call, "a tool call")
    arguments = function.get("arguments") or function.get("parameters") or {}
    function = {"name": as_text(function.get("name"), "name"), "arguments": _object(arguments, "'arguments'")}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def _object(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = parse_json(value)
        except BadRow as why:
            raise BadRow(f"{what} looks like an object, but {why}") from None
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be a JSON object, but is {show(value)}")
    return value
