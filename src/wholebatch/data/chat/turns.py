"""One turn of a conversation, in any of the usual spellings, as one `Message`."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any

from wholebatch.data.tables import BadRow, as_flag, as_list, as_text, is_blank
from wholebatch.data.tables.roles import plain
from wholebatch.data.tables.values import parse_json, show

Message = dict[str, Any]
"""`role` and `content` as text, and perhaps `reasoning`, `tool_calls`, `name`, `tool_call_id` and `trained`."""

MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios", "files", "attachments")
REASONING = ("reasoning_content", "reasoning", "thinking")

_SPEAKERS = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
# Each loss mark, and the value by which it makes a turn a target.
_MARKS = dict.fromkeys(
    ["weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "label", "learn"], True
) | {"train": True, "training": True, "trainable": True, "train_on": True, "masked": False}
_UNSUPPORTED = (*MEDIA, "mask", "train_detail", "function_calls", "functions", "tools", "tool_responses", "refusal")


def is_empty(value: Any) -> bool:
    return is_blank(value) or value in ([], {}, "[]")


def as_object(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = parse_json(value)
        except BadRow as why:
            raise BadRow(f"{what} looks like an object, but {why}") from None
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be a JSON object, but is {show(value)}")
    return value


def read_turns(cell: Any, column: str, ignored: Collection[str], unread: set[str]) -> list[Message]:
    """The turns in a cell, without their `ignored` keys. Keys that are not read are added to `unread`."""
    turns = []
    for number, turn in enumerate(as_list(cell, column), 1):
        try:
            fields = _fields(as_object(turn, "the turn"))
            left = {key for key in fields if plain(key) in ignored}
            turns.append(_turn({key: value for key, value in fields.items() if key not in left}, left))
        except BadRow as why:
            raise BadRow(f"in turn {number} of {column!r}, {why}") from None
        unread.update(f"{column}.{key}" for key in left)
    if not turns:
        raise BadRow(f"{column!r} is empty")
    return turns


def in_order_of_calls(turns: list[Message]) -> list[Message]:
    """Most templates write no ids, so only its place says which call a result answers."""
    ordered: list[Message] = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if role == "tool" and ordered else []
        places, some = {name: at for at, name in enumerate(ids) if name}, list(run)
        is_known = all(turn.get("tool_call_id") in places for turn in some)
        ordered += sorted(some, key=lambda turn: places[turn["tool_call_id"]]) if is_known else some
    return ordered


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the value of the first key that has one."""
    key = next((key for key in keys if not is_empty(fields.get(key))), None)
    return fields.pop(key or next((key for key in keys if key in fields), ""), None)


def _turn(fields: dict[str, Any], unread: set[str]) -> Message:
    speaker = as_text(_take(fields, "role", "from"), "role").strip().lower()
    if speaker not in _SPEAKERS:
        raise BadRow(f"the role {show(speaker)} is unknown: use system, user, assistant or tool")
    role, content = _SPEAKERS[speaker], _take(fields, "content", "value", "text")
    calls = as_list(_take(fields, "tool_calls", "function_call"), "tool_calls")
    if speaker == "function_call":
        calls, content = [*calls, *as_list(content, "value")], None
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": role, "content": _content(content, unread)}
    optional = {"name": ["name"], "tool_call_id": ["tool_call_id"], "reasoning": REASONING * (role == "assistant")}
    for key, spellings in optional.items():
        if not is_blank(value := _take(fields, *spellings)):
            message[key] = as_text(value, key)
    if f"{message.get('reasoning', '').strip()}</think>" in message["content"].replace("\n</think>", "</think>"):
        message.pop("reasoning", None)  # The content has it too.
    marks = {key: as_flag(fields.pop(key), key) == _MARKS[key] for key in _MARKS if not is_blank(fields.get(key))}
    if role == "assistant":
        message["trained"] = all(marks.values())
        if calls:
            message["tool_calls"] = [_tool_call(call, unread) for call in calls]
    elif calls:
        raise BadRow(f"a {role} turn has tool calls, which only the assistant can make")
    elif marks.pop("weight", False):  # Some tools write this default on every turn.
        unread.add(f"weight of a {role} turn")
    elif mark := next((key for key in marks if marks[key]), None):
        raise BadRow(f"{mark!r} makes a {role} turn a target. Pass --columns ignore={mark} and --train-on-prompt")
    _pass_over(fields, _UNSUPPORTED, unread)
    if content is None and not calls:
        raise BadRow("the content is missing")
    return message


def _pass_over(fields: dict[str, Any], unsupported: Collection[str], unread: set[str], within: str = "") -> None:
    for key in (key for key, value in fields.items() if not is_empty(value)):
        if key in unsupported:
            fix = "" if within else f". To train without it, pass --columns ignore={key}"
            raise BadRow(f"{within + key!r} changes what the turn means, and this command cannot use it{fix}")
        unread.add(within + key)


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "audio", "video", "file")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return any(kind in str(part.get("type")) for part in parts for kind in kinds)


def _content(content: Any, unread: set[str]) -> str:
    if not isinstance(content, list):
        return as_text(content, "content", blank_ok=True)
    texts = []
    for part in content:
        fields = _fields(part) if isinstance(part, dict) else {}
        is_text = fields.pop("type", None) in ("text", "input_text", "output_text")
        if not is_text or (text := _take(fields, "text", "value", "content")) is None:
            raise BadRow(f"the content holds {show(part)}, and only parts of type 'text' with a text can be trained on")
        texts.append(as_text(text, "text", blank_ok=True))
        _pass_over(fields, [*_UNSUPPORTED, *_MARKS], unread, "content.")
    return "".join(texts)


def _tool_call(call: Any, unread: set[str]) -> dict[str, Any]:
    """The call as chat templates expect it: OpenAI's format, but with the arguments as an object."""
    outer = _fields(as_object(call, "a tool call"))
    inner = _fields(as_object(outer.pop("function"), "a tool call")) if "function" in outer else outer
    name, arguments = as_text(_take(inner, "name"), "name"), _take(inner, "arguments", "parameters", "args", "input")
    function = {"name": name, "arguments": {} if is_blank(arguments) else as_object(arguments, "'arguments'")}
    _take(outer, "type")
    identity = {} if is_blank(call_id := _take(outer, "id")) else {"id": as_text(call_id, "id")}
    if not function["arguments"] and (others := [key for key, value in inner.items() if isinstance(value, dict)]):
        raise BadRow(f"the call of {show(name)} has {others[0]!r}, but no 'arguments'. Rename that key")
    _pass_over(outer | inner, _MARKS, unread, "tool_calls.")
    return {"type": "function", "function": function} | identity
