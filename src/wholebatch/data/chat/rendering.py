"""A conversation as a chat template writes it, and where each turn stands in that text.

The conversation is rendered a second time with a numbered marker at both ends of each of its texts. A marker that is
missing shows what the template has dropped. An answer starts where the generation prompt for the turns before it ends,
and ends where the conversation would if it were the last. Both are rendered from the few turns since the answer before,
and are laid on the whole text by their markers, so the time is linear in the turns.
"""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from wholebatch.data.chat.dialect import USER, Dialect, Mode, any_of, shared_start
from wholebatch.data.chat.turns import Message
from wholebatch.data.tables import BadRow

Span = tuple[int, int]

RESERVED = "Wb7Qz"  # Letters and digits survive trimming and JSON's escapes.
ESCAPE = RESERVED + "x"
"""Stands before a delimiter that is part of a turn's text."""
TOOLS = -1
_PROMPTS_RENDERED = 32  # Rendering every prompt of a longer conversation would take quadratic time.
_BLANK = "blank"  # A turn without words has nothing to lose, but a marker still shows where it is.
_MARKER = re.compile(RESERVED + r"(\d+)z")
_TAG = re.compile(r"<[^<>\s]+>|/\w*think\b")


class Place(NamedTuple):
    """Where a marked text is in the row: its turn or `TOOLS`, and its key."""

    turn: int
    key: str


@cache
def _tags(template: str) -> re.Pattern[str]:
    """A template may split a text at a tag that it knows, or look for one at its start, so those stay unmarked."""
    return re.compile(f"({any_of(set(_TAG.findall(template))).pattern})")


class Rendering:
    """`text` is that of `dialect.render`."""

    def __init__(self, dialect: Dialect, messages: list[Message], mode: Mode, tools: Any, prompt: bool = False) -> None:
        self._dialect, self._messages, self._mode, self._tools = dialect, messages, mode, tools
        self.text, self._places = dialect.render(messages, mode, tools, prompt), list[Place]()
        self._turns = [self._marked(turn, index) for index, turn in enumerate(messages)]
        marked_tools = [self._marked_tool(tool) for tool in tools or ()] or None
        text, found = _unmarked(dialect.render(self._turns, mode, marked_tools, prompt))
        shown = {marker for marker, _ in found}
        missing = (place for marker, place in enumerate(self._places) if marker not in shown and place.key != _BLANK)
        self.dropped = list(dict.fromkeys(missing))
        """The texts of which the template leaves out all or a part."""
        if text != self.text:  # Some marker has changed what the template does. Those in the answers are enough.
            self._turns = [x if x["role"] == "assistant" else y for x, y in zip(self._turns, messages, strict=True)]
            text, found = _unmarked(dialect.render(self._turns, mode, tools, prompt))
        if text != self.text:
            raise BadRow("the model's chat template rewrites an answer, so its targets cannot be found")
        self._positions, self._own = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        self._firsts: list[tuple[int, int]] = []
        for marker, at in found:
            if not self._positions[marker]:  # A tool's result may repeat the name of its call.
                turn, key = self._places[marker]
                self._own[turn] += [at] * (key != "name")
                self._firsts += [(at, turn)] * (key != "name")
            self._positions[marker].append(at)

    def is_kept_when_last(self, place: Place) -> bool:
        shown = Counter(self._places[marker] for marker in dict(self._window(place.turn, answered=True)[1]))
        marked = _MARKER.findall(str(self._turns[place.turn].get(place.key)))
        return shown[place] == len(marked)

    def generated(self, answers: list[int]) -> Iterator[Span]:
        """From the last of these answers back, as long as each has the prompt and the text that it has at inference."""
        shortened = {place.turn for place in self.dropped if place.key != "name"}
        regular = (
            len(answers) > _PROMPTS_RENDERED
            and not any(self.is_kept_when_last(place) for place in self.dropped if place.turn != TOOLS)
            and all(self._as_generated(index, False) for index in answers[:: len(answers) // _PROMPTS_RENDERED + 1])
        )
        for index in takewhile(lambda index: not index or index not in shortened, reversed(answers)):
            if not (span := self._as_generated(index, regular)):
                return
            yield span

    def _as_generated(self, index: int, regular: bool) -> Span | None:
        """With `regular`, a prompt that ends rightly is taken to begin so too."""
        prompt, found = self._window(index, answered=False)
        _, start, agrees = self._reach(prompt, found)
        if not (regular and agrees):
            try:
                whole = self._dialect.render(self._messages[:index], self._mode, self._tools, prompt=True)
            except BadRow:  # No prompt leads to this answer, as with a greeting, so it stays where it is.
                return self.span(index)
            if not self.text.startswith(whole):
                return None
            start = len(whole)
        alone = self._ended(self._window(index, answered=True)[0])
        answer = alone[len(prompt) :] + self._dialect.stop(self._turns[index])
        is_same = prompt and alone.startswith(prompt) and self.text.startswith(answer, start)
        return (start, start + len(answer)) if is_same else None

    def span(self, index: int) -> Span:
        """Where that answer stands: from the end of the generation prompt through its last token."""
        dialect, text, own = self._dialect, self.text, self._own[index]
        anchor, start, whole = self._reach(*self._window(index, answered=False))
        if not whole:  # Earlier answers may lack the end of the generation prompt.
            header = text.find(dialect.header, anchor, own[0] if own else len(text))
            is_open = header >= 0 if dialect.header else not (own and text[start : own[0]].strip())
            start = min([max(start, header + len(dialect.header)), *own[:1]]) if is_open else -1

        alone, found = self._window(index, answered=True)
        alone = self._ended(alone)
        _, end, whole = self._reach(alone, found)
        last = max([start, *own[-1:]])
        if not whole and dialect.closing:  # They may also end with another token.
            tokens = [*dialect.token.findall(alone[found[-1][1] if found else 0 :])[-1:], *dialect.earlier_closing]
            closing = any_of(tokens, before=f"(?<!{ESCAPE})").search(text, last)
            end = closing.end() if closing else end
        end = max(end, last)
        if text.startswith(stop := dialect.stop(self._turns[index]), end):
            end += len(stop)

        inside = self._firsts[bisect.bisect(self._firsts, (start + 1,)) : bisect.bisect(self._firsts, (end,))]
        if not 0 <= start <= min(own[:1] or [end]) or any(turn != index for _, turn in inside):
            raise BadRow(
                f"the model's chat template does not write turn {index + 1} in one piece after the turns before it. "
                "Some move the text of a turn that also has tool calls; leave that text out"
            )
        return start, end

    def _ended(self, text: str) -> str:
        """A conversation's text as far as the model writes it."""
        return text.removesuffix(self._dialect.beyond if self._dialect.closing else "").rstrip()

    def _window(self, index: int, answered: bool) -> tuple[str, list[tuple[int, int]]]:
        """The text and markers of the last turns before an answer, with it or with the generation prompt."""
        first = max(0, index - 1)
        while first and (self._turns[first]["role"] == "tool" or not self._own[first]):
            first -= 1
        turns = self._turns[first : index + answered]
        turns = [USER, *turns] if first and turns[0]["role"] != "user" else turns
        with suppress(BadRow):  # As when the assistant speaks first.
            return _unmarked(self._dialect.render(turns, self._mode, None if first else self._tools, not answered))
        return "", []

    def _reach(self, window: str, found: list[tuple[int, int]]) -> tuple[int, int, bool]:
        """Where the window's last marker is in the text, how far the two agree from there, and if to its end."""
        shared = [(marker, at) for marker, at in found if self._positions[marker]]
        anchor, rest = 0, window
        if shared:
            marker, at = shared[-1]
            anchor, rest = self._positions[marker][: [x for x, _ in shared].count(marker)][-1], window[at:]
        agreed = shared_start(rest, self.text[anchor : anchor + len(rest)])
        return anchor, anchor + len(agreed), bool(window) and agreed == rest

    def _marked(self, turn: Message, index: int) -> Message:
        keys = ["reasoning", "content", *["name"] * (turn["role"] != "tool")]
        turn = turn | {key: self._mark(turn[key], Place(index, key)) for key in keys if key in turn}
        if turn["role"] in ("user", "tool") and not _MARKER.search(turn["content"]):
            turn["content"] += self._marker(Place(index, _BLANK))
        if calls := turn.get("tool_calls"):
            place = Place(index, "tool_calls")
            turn["tool_calls"] = [call | {"function": self._marked_call(call["function"], place)} for call in calls]
        return turn

    def _marked_call(self, function: dict[str, Any], place: Place) -> dict[str, Any]:
        name, arguments = self._mark(function["name"], place), function["arguments"]
        texts = {key: self._mark(value, place) for key, value in arguments.items() if isinstance(value, str)}
        return {"name": name, "arguments": arguments | texts}

    def _marked_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._marked_tool(tool["function"])}
        key = next((key for key in ("name", "description") if isinstance(tool.get(key), str)), None)
        return tool | {key: self._mark(tool[key], Place(TOOLS, "tools"))} if key else tool

    def _mark(self, text: str, place: Place) -> str:
        pieces = _tags(self._dialect.code).split(text)
        for index, piece in list(enumerate(pieces))[::2]:
            if words := piece.strip():
                pieces[index] = piece.replace(words, self._marker(place) + words + self._marker(place), 1)
        return "".join(pieces)

    def _marker(self, place: Place) -> str:
        self._places.append(place)
        return f"{RESERVED}{len(self._places) - 1}z"


def _unmarked(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The text without its markers, and the number and position of each."""
    pieces, found, at = _MARKER.split(text), [], 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(piece)
        found.append((int(number), at))
    return "".join(pieces[::2]), found
