"""Sparing a tokenizer the ends of long texts, which it would cut off."""

from collections.abc import Callable, Sequence
from typing import Any

_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS = 8, 256


def shortened(texts: Sequence[str], tokens: Callable[[list[str]], Sequence[Any]], limit: int) -> list[str]:
    """Beginnings of the texts with the same `tokens`, which is a function that keeps about `limit` of each.

    A tokenizer reads all of a text before it cuts, and takes some hundred bytes for each character. A beginning is
    enough when as much text again, and a further word, changes none of its tokens.
    """
    texts, size = list(texts), max(_FEWEST_CHARACTERS, _CHARACTERS_PER_TOKEN * limit)
    while long := [at for at, text in enumerate(texts) if len(text) > 4 * size]:
        heads = [texts[at][:size] for at in long]
        longer = [texts[at][: 2 * size + 1] + " x" for at in long]
        for at, head, ours, theirs in zip(long, heads, tokens(heads), tokens(longer), strict=True):
            if ours == theirs:
                texts[at] = head
        size *= 2
    return texts
