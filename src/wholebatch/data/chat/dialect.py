"""What a chat template can express and how it wants to be called, found by rendering small conversations."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers.utils import chat_template_utils

from wholebatch.data.chat.turns import REASONING, Message
from wholebatch.data.tables import BadRow
from wholebatch.errors import InputError
from wholebatch.swaps import swapped

_ASKED, _SAID, _THOUGHT, _VALUE = "Wb7Asked", "Wb7Said", "Wb7Thought", "Wb7Value"
USER: Message = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _SAID}
_SYSTEM = {"role": "system", "content": _VALUE}
_ID = "a1b2c3d4e"
_TOOL = {"name": _VALUE, "description": "Finds", "parameters": {"type": "object", "properties": {}}}
_FUNCTION = {"name": "find", "arguments": {"key": _VALUE}}
_CALL = _ANSWER | {"content": "", "tool_calls": [{"type": "function", "function": _FUNCTION, "id": _ID}]}
_RESULT = {"role": "tool", "content": _ASKED, "name": "find", "tool_call_id": _ID}
_SWITCHES = ("enable_thinking", "thinking")

INLINE, AFTER_PROMPT = "in the content", "after the generation prompt"


class Mode(NamedTuple):
    """The template's options for a conversation, and where reasoning goes: a key of the turn, or one of the above."""

    options: dict[str, bool]
    reasoning: str | None = None


class Dialect:
    """The tokenizer's chat template, or `source` in its place. `today` is the ISO date for one that writes it."""

    def __init__(self, tokenizer: Any, source: str | None = None, today: str = "") -> None:
        self._tokenizer, self._source = tokenizer, source
        clock = SimpleNamespace(now=partial(datetime.fromisoformat, today))
        self._clock = [(chat_template_utils, "datetime", clock)] if today else []
        self.code = source or str(tokenizer.chat_template)
        self.token = any_of({*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens})

        self._content_in_parts = self._arguments_as_text = self._wraps_tools = False
        self._content_in_parts = _SAID not in self._probe(USER, _ANSWER)
        called = self._probe(USER, _CALL)
        self._arguments_as_text = _VALUE not in called or str(_FUNCTION["arguments"]) in called
        self._wraps_tools = _VALUE not in self._probe(USER, _ANSWER, tools=[_TOOL])
        without_id = _CALL | {"tool_calls": [{"type": "function", "function": _FUNCTION}]}
        self.takes_any_ids = _ID not in self._probe(USER, _CALL, _RESULT) or not self._probe(USER, without_id)
        """Whether calls without ids should get some: the template needs them, or only looks results up by them."""
        try:
            answered = self.render([USER, _ANSWER], Mode({}))
        except BadRow as why:
            raise InputError(f"The chat template of {tokenizer.name_or_path} cannot be used: {why}.") from None
        if _SAID not in answered or _ASKED not in answered:
            raise InputError(f"The chat template of {tokenizer.name_or_path} leaves out the text of turns.")
        self.has_system = _VALUE in self._probe(_SYSTEM, USER, prompt=True)
        self.plain = self._plain_mode()
        self.reasoned = self._reasoned_mode()
        """For conversations that have reasoning."""

        after, in_history = (text.rpartition(_SAID)[2] for text in (answered, self._probe(USER, _ANSWER, USER)))
        self.closing = self._find_closing(after, in_history)
        """What ends an answer."""
        self.earlier_closing = self.token.findall(in_history.partition(_ASKED)[0])[:1]
        """The token that follows one in history, if any."""
        self.beyond = after.removeprefix(self.closing)
        """What the template writes after that at the end of a conversation, and the model need not."""
        self.header = self._find_header()
        """What opens every assistant turn. The generation prompt may go on, as with a <think> that history lacks."""
        self._stops = self._find_stop(_ANSWER, USER), self._find_stop(_CALL, _RESULT)
        self.delimiters, self.controls = self._find_delimiters()
        """The tokens that open and close turns; and with those, the others that only an answer may hold."""

    def render(self, messages: list[Message], mode: Mode, tools: Any = None, prompt: bool = False) -> str:
        """`apply_chat_template`, with or without the generation prompt."""
        turns = [self._spelled(turn, mode.reasoning) for turn in messages]
        if tools and self._wraps_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        options = {"tools": tools, "chat_template": self._source, "add_generation_prompt": prompt, **mode.options}
        try:
            with swapped(self._clock):
                return self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        except Exception as error:  # a template is a program that came with the model, and may raise anything
            raise BadRow(f"the model's chat template refuses it: {error}") from None

    def stop(self, answer: Message) -> str:
        """Without a closing, the model ends an answer by opening the next turn: the user's, or a tool's."""
        return self._stops["tool_calls" in answer]

    def final_token(self, text: str) -> str:
        """The added token in which the text ends, if any."""
        return next((token for token in self.token.findall(text)[-1:] if text.endswith(token)), "")

    def _spelled(self, turn: Message, place: str | None) -> Message:
        turn = dict(turn)
        if reasoning := turn.pop("reasoning", None):
            if place == INLINE:
                turn["content"] = f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
            elif place in REASONING:
                turn[place] = reasoning
        if self._content_in_parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        if self._arguments_as_text and "tool_calls" in turn:
            turn["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in turn["tool_calls"]]
        return turn

    def _probe(self, *turns: Message, mode: Mode | None = None, tools: Any = None, prompt: bool = False) -> str:
        with suppress(BadRow):
            return self.render(list(turns), mode or Mode({}), tools, prompt)
        return ""

    def _answered(self, answer: Message, mode: Mode) -> str:
        """What follows the generation prompt, if the answered conversation starts with it."""
        prompt, answered = self._probe(USER, mode=mode, prompt=True), self._probe(USER, answer, mode=mode)
        return answered.removeprefix(prompt) if answered.startswith(prompt) else ""

    def _options(self, thinking: bool) -> list[dict[str, bool]]:
        return [{}, *({name: thinking} for name in _SWITCHES if name in self.code)]

    def _plain_mode(self) -> Mode:
        """One in which the answer follows the generation prompt, if possible with no token that straddles the two."""

        def straddles(mode: Mode) -> bool:
            texts = [self._probe(USER, mode=mode, prompt=True), self._probe(USER, _ANSWER, mode=mode)]
            prompt, answered = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
            return answered[: len(prompt)] != prompt

        modes = (mode for mode in map(Mode, self._options(thinking=False)) if self._answered(_ANSWER, mode))
        return min(modes, key=straddles, default=Mode({}))

    def _reasoned_mode(self) -> Mode:
        tagged, choices = "think>" in self.code, self._options(thinking=True)
        for place, options in product([*REASONING, *[INLINE] * tagged], choices):
            after = self._answered(_ANSWER | {"reasoning": _THOUGHT}, mode := Mode(options, place))
            if _THOUGHT in after and not (self._opens_reasoning(options) and "<think>" in after):
                return mode
        # Such a template removes reasoning from every answer, although its model writes some.
        return Mode(next(filter(self._opens_reasoning, choices), {}), AFTER_PROMPT) if tagged else self.plain

    def _opens_reasoning(self, options: dict[str, bool]) -> bool:
        return opens_reasoning(self._probe(USER, mode=Mode(options), prompt=True))

    def _find_closing(self, after: str, in_history: str) -> str:
        """What follows an answer, through the first token, or through the tokens right behind it if they end it."""
        first = last = token = self.token.search(after)
        while token and token[0] != self._tokenizer.eos_token:
            last, token = token, self.token.match(after, token.end())
        if not (first and last):
            return after.rstrip()
        ends_text = not after[last.end() :].strip() and in_history.startswith(after[: last.end()])
        return after[: (token or (last if ends_text else first)).end()]

    def _find_header(self) -> str:
        prompted = self._probe(USER, prompt=True)
        answers = [self._probe(USER, _ANSWER), self._probe(USER, _ANSWER, USER, _ANSWER)]
        answers.append(self._probe(USER, _ANSWER | {"reasoning": _THOUGHT}, mode=Mode({}, self.reasoned.reasoning)))
        prompted, *answers = (text.partition(_ASKED)[2] for text in [prompted, *answers])
        shared = min((shared_start(prompted, text) for text in answers if text), key=len)
        return shared[len(shared_start(prompted, self._probe(USER).partition(_ASKED)[2])) :]

    def _find_stop(self, answer: Message, following: Message) -> str:
        if self.closing:
            return ""
        alone, both = (self._probe(USER, answer, *more).rpartition(_VALUE)[2] for more in ([], [following]))
        alone, both = (text.rpartition(_SAID)[2] for text in (alone.rstrip(), both))
        token = self.token.search(both, len(alone)) if both.startswith(alone) else None
        return both[len(alone) : token.end()] if token and not both[len(alone) : token.start()].strip() else ""

    def _find_delimiters(self) -> tuple[list[str], list[str]]:
        tokenizer, tokens = self._tokenizer, self.token.findall
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} - {None}
        between = tokens(self._probe(USER, _ANSWER, USER, _ANSWER).partition(_ASKED)[2] + self.header)
        reasoned = self._probe(USER, _ANSWER | {"reasoning": _THOUGHT}, mode=self.reasoned).partition(_THOUGHT)[2]
        if self.header and self.header in reasoned:  # Reasoning is a message of its own.
            between += tokens(reasoned.partition(self.header)[0])
        called, answered = (self._probe(USER, _CALL, *more) for more in ([], [_RESULT, _ANSWER]))
        result = tokens(answered[len(shared_start(answered, called)) :])
        others = [*tokens(self._probe(_SYSTEM, USER)), *result, *tokens(called)[-1:]]
        delimiters = {token for token in (*named, *between, *special.intersection(others)) if "think>" not in token}
        controls = {token for token in (*result, *special.intersection(tokens(self.code))) if "think>" not in token}
        return sorted(delimiters), sorted(delimiters | controls)


def any_of(words: Any, before: str = "") -> re.Pattern[str]:
    """Matches the longest of the words that is not blank."""
    longest_first = sorted(filter(str.strip, words), key=lambda word: (-len(word), word))
    return re.compile(f"{before}(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def shared_start(text: str, other: str) -> str:
    """As much of `text` as `other` starts with, but not half of a tag such as <think> or [INST]."""
    if other.startswith(text):
        return text
    length = next((at for at, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(other))
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", text[:length])


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
