"""From a conversation to the texts that are trained on, with what the model must generate as targets.

Each answer is trained behind the prompt that it has at inference. Where the template writes a turn otherwise once more
turns follow, that takes several sequences. An answer stays in a later sequence if that begins with its prompt and text.
"""

import bisect
import re
from itertools import count
from typing import Any, NamedTuple

from wholebatch.data.chat.dialect import AFTER_PROMPT, INLINE, Dialect, Mode, any_of, opens_reasoning
from wholebatch.data.chat.formats import Chat
from wholebatch.data.chat.rendering import ESCAPE, RESERVED, TOOLS, Rendering, Span
from wholebatch.data.chat.turns import REASONING, Message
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
    sequences: list[Piece]
    """In the order of their answers."""
    unread: set[str]
    ends: set[str]
    """The tokens that close the last turn, if that is an answer, and each trained tool call."""


class Template:
    """The tokenizer's chat template, or `source` in its place. `today` is the ISO date for one that writes it."""

    def __init__(self, tokenizer: Any, source: str | None = None, today: str = "") -> None:
        self.dialect = dialect = Dialect(tokenizer, source, today)
        self._delimiter, self._control = any_of(dialect.delimiters), any_of(dialect.controls)
        if not (dialect.closing or dialect.stop({})):
            notice("The chat template ends an answer with no token, so the model cannot learn to stop there.")

    def __call__(self, chat: Chat, with_prompts: bool = False) -> Written:
        """`with_prompts` makes all but the answers targets too, in the last sequence, which has every turn."""
        dialect, tools = self.dialect, _escaped(chat.tools, self._control)
        messages = chat.messages if dialect.has_system else _without_system(chat.messages)
        messages = [_escaped(x, self._delimiter if x["role"] == "assistant" else self._control) for x in messages]
        if dialect.takes_any_ids:
            _number_calls(messages)
        shift = len(chat.messages) - len(messages)
        trained, masked = ([index - shift for index in x] for x in (chat.trained, chat.masked if with_prompts else ()))
        if dialect.reasoned.reasoning and dialect.reasoned.reasoning != INLINE and "</think>" in dialect.code:
            messages = list(map(_with_reasoning_apart, messages))
        thinks = any("reasoning" in messages[i] or "think>" in messages[i]["content"] for i in trained + masked)
        mode = dialect.reasoned if thinks else dialect.plain
        if dialect.reasoned.reasoning in REASONING:  # An answer that is only context may have some.
            mode = mode._replace(reasoning=dialect.reasoned.reasoning)
        for name, value in mode.options.items():
            rows = "with" if thinks else "without"
            notice(f"Rows {rows} reasoning are written with the chat template's {name}={value}. Use that to generate.")

        whole = _Sequence(dialect, messages, mode, tools, answered=len(messages) - 1 in trained + masked)
        whole.require_kept(trained + masked, shift)
        pieces = [Piece(whole.text, whole.generated(trained))]
        left = trained[: len(trained) - len(pieces[0].spans)]
        while left:
            branch = _Sequence(dialect, messages[: left[-1] + 1], mode, tools, answered=True)
            spans = branch.generated(left)
            del left[-len(spans) :]
            if not pieces[-1].text.startswith(text := branch.text[: spans[0][1]]):
                pieces.append(Piece(text, []))
            pieces[-1].spans.extend(spans)

        answers = zip(reversed(trained), (x.text[a:b] for x in pieces for a, b in x.spans), strict=True)
        ends = {whole.end, *(dialect.final_token(text) for index, text in answers if "tool_calls" in messages[index])}
        if with_prompts:
            elsewhere = trained[: len(trained) - len(pieces[0].spans)]
            bounds = [0, *(at for index in sorted(masked + elsewhere) for at in whole.span(index)), len(whole.text)]
            pieces[0].spans[:] = [(a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b]
        sequences = [_unescaped(text, sorted(spans)) for text, spans, _ in reversed(pieces) if spans or not trained]
        return Written(sequences, {"name of a turn" for _, place in whole.dropped if place.key == "name"}, ends)


class _Sequence:
    """The text of some turns. If `answered`, the last one follows the generation prompt exactly."""

    def __init__(self, dialect: Dialect, messages: list[Message], mode: Mode, tools: Any, answered: bool) -> None:
        self._messages, self._mode, last = messages, mode, len(messages) - 1
        whole = history = Rendering(dialect, messages, mode, tools)
        self.text, self._last, self.end = whole.text, dict[int, Span](), ""
        if answered and last:
            prompt, (start, end) = dialect.render(messages[:-1], mode, tools, prompt=True), whole.span(last)
            thought = messages[last].get("reasoning", "") if mode.reasoning == AFTER_PROMPT else ""
            if thought or not whole.text.startswith(prompt):
                history = Rendering(dialect, messages[:-1], mode, tools, prompt=True)
                answer = _after_prompt(prompt, whole.text[start:end], thought)
                self.text, start, end = prompt + answer + whole.text[end:], len(prompt), len(prompt + answer)
            if stop := dialect.stop(messages[last]):
                self.text, end = self.text[:end] + stop, end + len(stop)
            self._last[last], self.end = (start, end), dialect.final_token(self.text[start:end])
        self._history = history
        self.dropped = [(history, place) for place in history.dropped if place.turn < last]
        self.dropped += [(whole, place) for place in whole.dropped if place.turn == last]

    def span(self, index: int) -> Span:
        return self._last.get(index) or self._history.span(index)

    def generated(self, answers: list[int]) -> list[Span]:
        """The spans of those answers that can be trained here, from the last one back."""
        last = [self._last[index] for index in answers[-1:] if index in self._last]
        return [*last, *self._history.generated(answers[: len(answers) - len(last)])]

    def require_kept(self, answers: list[int], shift: int) -> None:
        """Refuse a text that the template leaves out, unless it is an answer's, and only because later turns follow."""
        for rendering, place in self.dropped:
            turn, key = place
            if key == "name" or (key == "reasoning" and (turn not in answers or self._mode.reasoning == AFTER_PROMPT)):
                continue
            role, is_earlier = self._messages[turn]["role"], TOOLS < turn < len(self._messages) - 1
            if not (is_earlier and role == "assistant" and rendering.is_kept_when_last(place)):
                what = {"content": "text", "tool_calls": "tool calls"}.get(key, key)
                where = "" if turn == TOOLS else f" of turn {turn + shift + 1} ({role})"
                fix = _FIXES.get(key, "Use a model whose template can write such a turn")
                raise BadRow(f"the model's chat template leaves out {what}{where}. {fix}")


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
