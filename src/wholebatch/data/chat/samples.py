"""The first prompts of the data, each with its answer."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from datasets import Dataset

from wholebatch.data.chat.batches import sequences
from wholebatch.data.chat.dataset import Reader
from wholebatch.data.chat.preferences import Pair
from wholebatch.data.chat.targets import IGNORED, ChatTokenizer
from wholebatch.data.tables import Table

_ROWS_SEARCHED = 1000
_TEXT_PROMPT = 32  # A text has no prompt, so its first half serves as one, up to this many tokens.


class Sample(NamedTuple):
    place: str
    prompt: list[int]
    answer: list[int]


def samples(
    table: Table, read: Reader, dataset: Dataset, tokenizer: Any, max_length: int, today: str
) -> Iterator[Sample]:
    """The rows that have a target, each up to its first answer."""
    # The data set's labels do not say where a prompt ends under --train-on-prompt.
    chats = ChatTokenizer(tokenizer, max_length=max_length, today=today)
    for row in map(int, dataset[:_ROWS_SEARCHED]["row"]):
        example = read(table[row]) or ""
        [tokens] = chats.encode([chats.render(example.chosen if isinstance(example, Pair) else example)])
        ids, labels = (list(map(int, x)) for x in next(sequences(tokens._asdict())).values())
        start = len(list(takewhile(IGNORED.__eq__, labels)))
        if isinstance(example, str):
            start = max(start, min(len(ids) // 2, _TEXT_PROMPT))
        if answer := list(takewhile(IGNORED.__ne__, labels[start:])):
            yield Sample(table.where(row), ids[:start], answer)
