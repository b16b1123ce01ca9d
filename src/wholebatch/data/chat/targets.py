"""From conversations and texts to token ids, and which of them the loss is taken on."""

import bisect
import functools
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from importlib.metadata import version
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from wholebatch.data.chat.dialect import Dialect
from wholebatch.data.chat.formats import Chat
from wholebatch.data.chat.literal import LiteralTokenizer
from wholebatch.data.chat.rendering import Span
from wholebatch.data.chat.templates import Piece, Template
from wholebatch.data.tables import BadRow, as_text
from wholebatch.errors import InputError, notice

IGNORED = -100

_PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':' + (' ' + message.content if message.content else '') }}
    {%- for call in message.tool_calls or [] %}{{ ' ' + call.function | tojson }}{% endfor %}
    {{- (eos_token if message.role == 'assistant' else '') + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""
_CHARACTERS_PER_TOKEN, _SPARE_TOKENS, _LEAST_CHARACTERS = 16, 64, 100_000
_BRANCHES_AT_ONCE = 16


class Rendered(NamedTuple):
    pieces: list[Piece]
    templated: bool
    """A template writes its own special tokens; other text still needs them."""
    earlier: Sequence[Piece] = ()
    """Further sequences, for the answers that cannot be trained in that one."""
    unread: Collection[str] = ()
    ends: Collection[str] = ()


class TokenisedRow(NamedTuple):
    input_ids: list[int]
    labels: list[int]
    """`input_ids` with -100 for what is not a target. Not shifted; nothing predicts the first token."""
    cut: bool
    lost: int
    """The targets that are cut off. Far beyond the cut, they are estimated from their characters."""
    branches: Sequence[int] = ()
    """If the row has several sequences, three numbers for each: its length, how many of its first tokens are those of
    the one before, and how many of its first labels are -100. `input_ids` and `labels` then have just the rest of each.
    """


class ChatTokenizer:
    """`chats.encode([chats.render(example), ...])` tokenises examples and marks their targets.

    `render` works on one row, so that a `BadRow` can name it, and `encode` on many, which is faster.
    """

    def __init__(self, tokenizer: Any, *, max_length: int, train_on_prompt: bool = False, today: str = "") -> None:
        # Only where it matters, so that other rows are found in the cache on another day.
        self._today = today or str(date.today()) if "strftime_now" in str(tokenizer.chat_template) else ""
        if max_length < 2:
            raise InputError(f"--max-length is {max_length}, but a row needs 2 tokens to have a target.")
        self._tokenizer, self._max_length, self._train_on_prompt = tokenizer, max_length, train_on_prompt
        sample = tokenizer("a", return_special_tokens_mask=True)
        mask = sample["special_tokens_mask"]
        self._opening: list[int] = sample["input_ids"][: mask.index(0)] if 0 in mask else []

    @property
    def plain_template(self) -> str | None:
        """The template that stands in for the tokenizer's, if it has none."""
        if self._tokenizer.chat_template:
            return None
        opening = "".join(self._tokenizer.convert_ids_to_tokens(self._opening))
        return "{{ " + json.dumps(opening, ensure_ascii=False) + " }}" + _PLAIN_TEMPLATE

    def answer_end(self) -> str:
        """The token with which the tokenizer's own template closes a plain last answer, if it has both."""
        with suppress(InputError):  # Plain texts train without it.
            dialect = Dialect(self._tokenizer, today=self._today)
            return dialect.final_token(dialect.closing or dialect.stop({}))
        return ""

    def render(self, example: Chat | str) -> Rendered:
        if isinstance(example, str):
            return Rendered([Piece(example, [(0, len(example))])], templated=False)
        if example.is_exchange and not self._tokenizer.chat_template:
            *asked, completion = (turn["content"] for turn in example.messages)
            # Apart, because at inference the prompt is tokenised without its answer.
            sides = [("\n\n".join(asked), self._train_on_prompt), (completion, bool(example.trained))]
            return Rendered([Piece(text, [(0, len(text))] * trained) for text, trained in sides], templated=False)
        last = example.messages[example.trained[-1]] if example.trained and not self._train_on_prompt else {}
        if "reasoning" in last or "</think>" in last.get("content", ""):  # Later turns add nothing to the loss.
            example = replace(example, messages=example.messages[: example.trained[-1] + 1])
        pieces, unread, ends = self._template(example, self._train_on_prompt)
        if any(piece.literal for piece in pieces) and not self._tokenizer.is_fast:
            raise BadRow("a turn spells one of the chat template's tokens, which this tokenizer cannot keep as text")
        for piece in pieces:
            as_text(piece.text, "messages", blank_ok=True)
        return Rendered(pieces[-1:], True, pieces[:-1], unread, ends)

    def encode(self, batch: Sequence[Rendered]) -> list[TokenisedRow]:
        rows = zip(batch, self._sequences(batch), strict=True)
        return [_joined(chain(self._branches(x.earlier), [last])) if x.earlier else last for x, last in rows]

    def _branches(self, pieces: Sequence[Piece]) -> Iterator[TokenisedRow]:
        for start in range(0, len(pieces), _BRANCHES_AT_ONCE):
            yield from self._sequences([Rendered([x], True) for x in pieces[start : start + _BRANCHES_AT_ONCE]])

    def _sequences(self, batch: Sequence[Rendered]) -> list[TokenisedRow]:
        pieces = [self._continued(x) if at else x for rendered in batch for at, x in enumerate(rendered.pieces)]
        tokenised, results = iter(self._tokenise(pieces)), []
        for rendered in batch:
            ids: list[int] = []
            mask: list[bool] = []
            unseen = 0
            for at in range(len(rendered.pieces)):
                piece_ids, piece_mask, piece_unseen = next(tokenised)
                lead = len(self._lead) if at and piece_ids[: len(self._lead)] == self._lead else 0
                ids, mask, unseen = ids + piece_ids[lead:], mask + piece_mask[lead:], unseen + piece_unseen
            if not rendered.templated:
                if ids[: len(self._opening)] != self._opening:
                    ids, mask = self._opening + ids, [self._train_on_prompt] * len(self._opening) + mask
                if ids[-1:] != [self._end_of_text]:
                    ids, mask = [*ids, self._end_of_text], [*mask, bool(rendered.pieces[-1].spans)]
            kept = ids[: self._max_length]
            labels = [i if target else IGNORED for i, target in zip(kept, mask, strict=False)]
            lost = sum(mask[len(kept) :]) + unseen
            results.append(TokenisedRow(kept, [IGNORED, *labels[1:]][: len(kept)], len(ids) > len(kept), lost))
        return results

    @functools.cached_property
    def _lead(self) -> list[int]:
        """The tokens of a line break, if the tokenizer puts a space before every text, as SentencePiece does."""
        (first, _), (second, _), (line, _) = self._run(["a", "b", "\n"])
        return line if self._tokenizer.decode(first + second).strip() != "ab" else []

    def _continued(self, piece: Piece) -> Piece:
        """A piece that goes on from another, behind a line break that takes that space and is removed again."""
        return Piece("\n" + piece.text, [(a + 1, b + 1) for a, b in piece.spans]) if self._lead else piece

    @functools.cached_property
    def _literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self._tokenizer, self._template.dialect.controls)

    @functools.cached_property
    def _end_of_text(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise InputError(f"The tokenizer of {self._tokenizer.name_or_path} has no end-of-text token (eos_token).")
        return self._tokenizer.eos_token_id

    @functools.cached_property
    def _template(self) -> Template:
        if not self._tokenizer.chat_template:
            end = self._tokenizer.convert_ids_to_tokens(self._end_of_text)
            notice(f"The model has no chat template, so turns are written as 'User: ...' and 'Assistant: ...{end}'.")
        return Template(self._tokenizer, self.plain_template, self._today)

    def _tokenise(self, pieces: Sequence[Piece]) -> list[tuple[list[int], list[bool], int]]:
        """Each piece's ids and mask, at least as far as `max_length`, and about how many targets lie beyond those."""
        # Tokenising takes some hundred bytes for each character, so a book is cut first, well past the limit.
        enough = self._max_length + _SPARE_TOKENS
        limit = max(enough * _CHARACTERS_PER_TOKEN, _LEAST_CHARACTERS)
        results = []
        for piece, first_try in zip(pieces, self._run([piece.text[:limit] for piece in pieces]), strict=True):
            length, (ids, offsets) = limit, self._start(piece, limit) if piece.literal else first_try
            while len(piece.text) > length and len(ids) < enough:
                length *= 4
                ids, offsets = self._start(piece, length)
            mask = [False] * len(ids)
            for start, end in (span for span in piece.spans if span[0] < length):
                if offsets is None:
                    first, last = self._count_tokens(piece.text[:length], ids, start, end)
                else:
                    first, last = _overlapping(offsets, start, end)
                mask[first:last] = [True] * (last - first)
            unseen = sum(end - max(start, length) for start, end in piece.spans if end > length)
            results.append((ids, mask, round(unseen * len(ids) / length)))
        return results

    def _start(self, piece: Piece, length: int) -> tuple[list[int], list[Span] | None]:
        text = piece.text[:length]
        return self._literal(text, set(piece.literal)) if piece.literal else self._run([text])[0]

    def _run(self, texts: list[str]) -> list[tuple[list[int], list[Span] | None]]:
        fast = self._tokenizer.is_fast
        output = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=fast, verbose=False
        )
        return list(zip(output["input_ids"], output["offset_mapping"] if fast else [None] * len(texts), strict=True))

    def _count_tokens(self, text: str, ids: list[int], start: int, end: int) -> Span:
        """`_overlapping` for a tokenizer that gives no offsets."""
        (before, _), (through, _) = self._run([text[:start], text[:end]])
        first = next((i for i, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b), len(before))
        return min(first, len(ids)), min(len(through), len(ids))


def rendering_versions() -> list[Any]:
    """What its tokens depend on besides the tokenizer itself."""
    return [*map(version, ["transformers", "tokenizers", "jinja2"])]


def _joined(sequences: Iterable[TokenisedRow]) -> TokenisedRow:
    """One row of the sequences that still have a target, or else the last one."""
    row, last = branched(sequences, with_targets_only=True)
    if len(row.branches) > 3:
        return row
    ids = row.input_ids or last.input_ids
    return TokenisedRow(ids, [IGNORED] * (len(ids) - len(row.labels)) + row.labels, row.cut, row.lost)


def branched(sequences: Iterable[TokenisedRow], with_targets_only: bool = False) -> tuple[TokenisedRow, TokenisedRow]:
    """One row with the sequences as its `branches`, and the last of them."""
    ids, labels, branches, cut, lost, before = list[int](), list[int](), list[int](), False, 0, list[int]()
    for one in sequences:
        cut, lost = cut or one.cut, lost + one.lost
        prompt = int(np.argmin(np.append(np.equal(one.labels, IGNORED), False)))
        if prompt < len(one.labels) or not with_targets_only:
            most = min(len(before), len(one.input_ids))
            shared = int(np.argmin(np.append(np.equal(before[:most], one.input_ids[:most]), False)))
            ids += one.input_ids[shared:]
            labels += one.labels[prompt:]
            branches += len(one.input_ids), shared, prompt
            before = one.input_ids
    return TokenisedRow(ids, labels, cut, lost, branches), one


def _overlapping(offsets: list[Span], start: int, end: int) -> Span:
    """The range of the tokens that hold any character from `start` to `end`."""
    first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
    # Some tokenizers trim a token of spaces down to an empty range at its end.
    last = bisect.bisect_left(offsets, True, key=lambda offset: offset[0] >= end and offset[1] > end)
    return first, max(first, last)
