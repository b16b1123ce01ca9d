"""Renders a conversation with a chat template, and finds the assistant's turns in the text.

A turn is found by rendering the conversation again with a marker for that turn's words: what stays the same around
the marker is the template's and the other turns'. Searching for the words fails when the template trims them or the
user said them too. Rendering one turn more at a time fails when the template rewrites earlier turns. Generation tags
are not used, because most templates lack them and the rest disagree about what they cover.
"""

import contextlib
import json
import re
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers.utils import chat_template_utils

from wholebatch.data.chat.formats import Chat, Message
from wholebatch.data.tables import BadRow
from wholebatch.errors import InputError, notice
from wholebatch.swaps import swapped

Span = tuple[int, int]

_MARKER = "Wb7Marker3Qz"  # letters and digits survive trimming and JSON escapes
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _MARKER}


class Template:
    """The tokenizer's chat template, or `source` in its place. `today` is the ISO date for one that writes it."""

    def __init__(self, tokenizer: Any, source: str | None = None, today: str = "") -> None:
        self._tokenizer, self._source = tokenizer, source
        clock = SimpleNamespace(now=partial(datetime.fromisoformat, today))
        self._clock = [(chat_template_utils, "datetime", clock)] if today else []
        added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        tokens = "|".join(map(re.escape, sorted(filter(str.strip, added), key=len, reverse=True))) or "(?!)"
        self._token = re.compile(tokens)
        self._next_token = re.compile(rf"\s*(?:{tokens})")
        self._valid_shapes: set[int] = set()
        try:
            asked, answered = self._render([_USER]), self._render([_USER, _ANSWER])
            prompted = self._render([_USER], add_generation_prompt=True)
            continued = self._render([_USER, _ANSWER, _USER, _ANSWER])
            reasoned = self._render([_USER, _ANSWER | {"reasoning_content": _MARKER}])
            after = self._around(answered, "assistant turns")[1]
        except BadRow as why:
            raise InputError(f"The chat template of {tokenizer.name_or_path} cannot be used: {why}.") from None
        # What opens every assistant turn. The generation prompt may go on, as with a <think> that earlier turns lack.
        end = min(_shared_start(text, prompted) for text in (answered, continued, reasoned))
        end = next(
            (token.start() for token in self._token.finditer(prompted) if token.start() < end < token.end()), end
        )
        self._header = prompted[_shared_start(asked, prompted) : end]
        self._closing = self._find_closing(after)
        if not self._closing:
            notice("The chat template ends the last answer with no token, so the model cannot learn to stop there.")
        try:
            self._has_system = _MARKER in self._render([{"role": "system", "content": _MARKER}, _USER])
        except BadRow:
            self._has_system = False

    def __call__(self, chat: Chat) -> tuple[str, list[Span]]:
        """`apply_chat_template`'s text, and each trained turn's span from its content to its end-of-turn token."""
        messages = chat.messages if self._has_system else _without_system(chat.messages)
        text = self._render(messages, chat.tools)
        if _MARKER in text:
            raise BadRow(f"it holds the text {_MARKER}, which is reserved")
        self._check_nothing_is_lost(messages, chat.tools, text)
        spans: list[Span] = []
        for index in chat.trained:
            index -= len(chat.messages) - len(messages)
            start, end = self._span(messages, chat.tools, index, text)
            if not (spans[-1][1] if spans else 0) <= start <= end:
                raise BadRow(f"turn {index + 1} cannot be found in the text that the chat template makes of it")
            spans.append((start, end))
        return text, spans

    def _find_closing(self, after: str) -> str:
        """What follows an answer, through the first token, or through an end-of-text token right behind that."""
        first = token = self._token.search(after)
        while token and token[0] != self._tokenizer.eos_token:
            token = self._token.match(after, token.end())
        return after[: (token or first).end()] if first else after.rstrip()

    def _span(self, messages: list[Message], tools: Any, index: int, text: str) -> Span:
        def with_turn(turn: Message) -> str:
            return self._render([*messages[:index], turn, *messages[index + 1 :]], tools)

        turn = messages[index]
        calls = turn.get("tool_calls")
        marked = with_turn(_marked(turn))
        before, after = self._around(marked, "tool calls" if calls else f"turn {index + 1}")

        start = _shared_start(text, before)
        if calls or start < len(before) or marked.count(_MARKER) > 1:
            # The template builds this turn from parts, and the model must learn to write all of them.
            if not self._header:
                start = _shared_start(text, with_turn(_ANSWER).partition(_MARKER)[0])
            else:
                header = text.rfind(self._header, 0, start)
                start = header + len(self._header) if header >= 0 else -1

        end = len(text) - (len(after) if text.endswith(after) else _shared_start(text[::-1], after[::-1]))
        if calls:
            # Some templates close a tool call with a token of its own.
            last_token = self._token.findall(self._render(messages[: index + 1], tools))[-1:]
            closings = filter(None, [self._closing.strip(), *last_token])
            return start, min((at + len(word) for word in closings if (at := text.find(word, end)) >= 0), default=-1)
        if text.startswith(self._closing, end) and self._closing:
            return start, end + len(self._closing)
        return start, token.end() if (token := self._next_token.match(text, end)) else end

    def _check_nothing_is_lost(self, messages: list[Message], tools: Any, text: str) -> None:
        """Templates skip what they do not know, without a word."""
        # By the order of the turns, so that a row's verdict does not depend on which rows this process has seen.
        shape = hash((bool(tools), *((turn["role"], "tool_calls" in turn) for turn in messages)))
        if shape not in self._valid_shapes:
            for role in sorted({turn["role"] for turn in messages} - {"assistant"}):
                marked = [_marked(turn) if turn["role"] == role else turn for turn in messages]
                self._around(self._render(marked, tools), f"{role} turns")
            self._valid_shapes.add(shape)
        if tools and text == self._render(messages):
            notice("The chat template has no place for the list of tools, so the model does not see it.")

    @staticmethod
    def _around(marked: str, what: str) -> tuple[str, str]:
        if _MARKER not in marked:
            raise BadRow(f"the model's chat template leaves out {what}")
        return marked.partition(_MARKER)[0], marked.rpartition(_MARKER)[2]

    def _render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        options |= {"tools": tools, "chat_template": self._source, "tokenize": False}
        try:
            with swapped(self._clock):
                with contextlib.suppress(TypeError):  # some templates take a call's arguments only as text
                    return self._tokenizer.apply_chat_template(messages, **options)
                return self._tokenizer.apply_chat_template(list(map(_arguments_as_text, messages)), **options)
        except Exception as error:  # a template is a program that came with the model, and may raise anything
            raise BadRow(f"the model's chat template refuses it: {error}") from None


def _marked(turn: Message) -> Message:
    """The turn with a marker for its last words. Its structure stays, so that the turns around it render as before."""
    if "tool_calls" not in turn:
        return turn | {key: _MARKER for key in ("content", "reasoning_content", "thinking") if key in turn}
    *earlier, last = turn["tool_calls"]
    last = last | {"function": last["function"] | {"arguments": {_MARKER: _MARKER}}}
    return turn | {"tool_calls": [*earlier, last]}


def _arguments_as_text(turn: Message) -> Message:
    calls = []
    for call in turn.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls} if calls else turn


def _without_system(messages: list[Message]) -> list[Message]:
    if [turn["role"] for turn in messages[:2]] != ["system", "user"]:
        return messages
    notice("The chat template has no system turn, so a system prompt goes at the start of the first user turn.")
    system, user, *rest = messages
    return [user | {"content": "\n\n".join(filter(None, [system["content"], user["content"]]))}, *rest]


def _shared_start(first: str, second: str) -> int:
    """The length of the two texts' common beginning."""
    if first.startswith(second):
        return len(second)
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
