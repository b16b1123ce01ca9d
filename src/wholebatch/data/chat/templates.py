"""From a conversation to the text that is trained on: all of the row, with what the model must generate as targets."""

import bisect
import re
from itertools import count
from typing import Any, NamedTuple

from wholebatch.data.chat.dialect import AFTER_PROMPT, INLINE, Dialect, Mode, any_of, opens_reasoning
from wholebatch.data.chat.formats import Chat
from wholebatch.data.chat.rendering import ESCAPE, RESERVED, TOOLS, Place, Rendering, Span
from wholebatch.data.chat.turns import Message
from wholebatch.data.tables import BadRow
from wholebatch.errors import notice

_INLINE = re.compile(r"(?:\s*<think>)?((?:(?!<think>).)*?)</think>\n*(.*)", re.DOTALL)
_FIXES = {
    "reasoning": "Put it into the answer's text, or pass --columns ignore=NAME with the name of its key or column",
    "tools": "Use a model whose template takes tools, or pass --columns ignore=tools",
}


class Piece(NamedTuple):
    """Text that is tokenised in one go, and the characters in it that are targets."""

    text: str
    spans: list[Span]
    literal: tuple[int, ...] = ()
    """Where a turn's own text spells a delimiter, which must not become its token."""


class Written(NamedTuple):
    piece: Piece
    shortened: bool
    """Whether the template has left something out of an earlier answer, as it does at inference."""
    unread: set[str]
    end: str
    """The token that closes the conversation's last turn, if that is an answer."""


class Template:
    """The tokenizer's chat template, or `source` in its place. `today` is the ISO date for one that writes it."""

    def __init__(self, tokenizer: Any, source: str | None = None, today: str = "") -> None:
        self.dialect = dialect = Dialect(tokenizer, source, today)
        self._delimiter, self._control = any_of(dialect.delimiters), any_of(dialect.controls)
        if not (dialect.closing or dialect.stop({})):
            notice("The chat template ends an answer with no token, so the model cannot learn to stop there.")

    def __call__(self, chat: Chat) -> Written:
        dialect, tools = self.dialect, _escaped(chat.tools, self._control)
        messages = chat.messages if dialect.has_system else _without_system(chat.messages)
        messages = [_escaped(x, self._delimiter if x["role"] == "assistant" else self._control) for x in messages]
        if dialect.takes_any_ids:
            _number_calls(messages)
        trained = [index - len(chat.messages) + len(messages) for index in chat.trained]
        if dialect.reasoned.reasoning and dialect.reasoned.reasoning != INLINE and "</think>" in dialect.code:
            messages = list(map(_with_reasoning_apart, messages))
        thinks = any("reasoning" in messages[i] or "think>" in messages[i]["content"] for i in trained)
        mode, last = dialect.reasoned if thinks else dialect.plain, len(messages) - 1
        for name, value in mode.options.items():
            rows = "with" if thinks else "without"
            notice(f"Rows {rows} reasoning are written with the chat template's {name}={value}. Use that to generate.")

        whole = history = Rendering(dialect, messages, mode, tools)
        ends_in_answer = bool(last) and last in trained
        prompt = dialect.render(messages[:-1], mode, tools, prompt=True) if ends_in_answer else ""
        thought = messages[last].get("reasoning", "") if mode.reasoning == AFTER_PROMPT else ""
        if not whole.text.startswith(prompt) or (thought and ends_in_answer):
            history = Rendering(dialect, messages[:-1], mode, tools, prompt=True)
        shortened, unread = False, set[str]()
        for rendering, turns in [(history, range(TOOLS, last)), (whole, [last])]:
            for place in (place for place in rendering.dropped if place.turn in turns):
                if place.key == "name":
                    unread.add("name of a turn")
                elif place.key != "reasoning" or place.turn in trained:
                    shortened |= _is_history(rendering, place, messages, mode, len(chat.messages) - len(messages))

        text, spans = whole.text, [(whole if index == last else history).span(index) for index in trained]
        if history is not whole:  # The last answer follows the generation prompt, whatever the template makes of both.
            start, end = spans.pop()
            answer = _after_prompt(prompt, text[start:end], thought)
            text, spans = prompt + answer + text[end:], [*spans, (len(prompt), len(prompt) + len(answer))]
        if ends_in_answer and (stop := dialect.stop(messages[last])):
            text = text[: spans[-1][1]] + stop
            spans[-1] = spans[-1][0], len(text)
        end_token = dialect.final_token(text[slice(*spans[-1])]) if ends_in_answer else ""
        return Written(_unescaped(text, spans), shortened, unread, end_token)


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """A copy, with `ESCAPE` before each of those tokens."""
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, tokens) for item in value]
    if isinstance(value, str) and RESERVED in value:
        raise BadRow(f"it holds the text {RESERVED}, which is reserved")
    return tokens.sub(ESCAPE + r"\g<0>", value) if isinstance(value, str) else value


def _number_calls(messages: list[Message]) -> None:
    """Give each call without an id one, and each result without an id that of the call in its place."""
    numbers, unanswered = count(), list[str]()
    for turn in messages:
        if turn["role"] != "tool":
            unanswered = [call.setdefault("id", f"call{next(numbers):05}") for call in turn.get("tool_calls", ())]
        elif unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))


def _is_history(rendering: Rendering, place: Place, messages: list[Message], mode: Mode, shift: int) -> bool:
    """Whether a dropped text is left out only because later turns follow. One that is lost for good is refused."""
    role, is_last = messages[place.turn]["role"], place.turn == len(messages) - 1
    if place.key == "reasoning" and mode.reasoning == AFTER_PROMPT:
        return not is_last
    if place.turn != TOOLS and role == "assistant" and not is_last and rendering.is_kept_when_last(place):
        return True
    what = {"content": "text", "tool_calls": "tool calls"}.get(place.key, place.key)
    where = "" if place.turn == TOOLS else f" of turn {place.turn + shift + 1} ({role})"
    fix = _FIXES.get(place.key, "Use a model whose template can write such a turn")
    raise BadRow(f"the model's chat template leaves out {what}{where}. {fix}")


def _after_prompt(prompt: str, answer: str, thought: str) -> str:
    """The answer with its `thought`, and with the end of any reasoning that the prompt has begun."""
    if not opens_reasoning(prompt):
        return f"<think>\n{thought}\n</think>\n\n{answer}" if thought else answer
    answer = re.sub(r"\A\s*<think>\n?", "", answer)
    return thought + (answer if "</think>" in answer else f"\n</think>\n\n{answer}")


def _with_reasoning_apart(turn: Message) -> Message:
    found = turn["role"] == "assistant" and "</think>" in turn["content"] and _INLINE.match(turn["content"])
    if not found or "reasoning" in turn:
        return turn
    return turn | {"content": found[2]} | ({"reasoning": found[1].strip("\n")} if found[1].strip() else {})


def _without_system(messages: list[Message]) -> list[Message]:
    if [turn["role"] for turn in messages[:2]] != ["system", "user"]:
        return messages
    notice("The chat template has no system turn, so a system prompt goes at the start of the first user turn.")
    system, user, *rest = messages
    return [user | {"content": "\n\n".join(filter(None, [system["content"], user["content"]]))}, *rest]


def _unescaped(text: str, spans: list[Span]) -> Piece:
    escapes = [found.start() for found in re.finditer(ESCAPE, text)]

    def moved(at: int) -> int:
        return at - len(ESCAPE) * bisect.bisect_left(escapes, at)

    return Piece(text.replace(ESCAPE, ""), [(moved(a), moved(b)) for a, b in spans], tuple(map(moved, escapes)))
