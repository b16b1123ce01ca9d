"""Tokenising a text in which some delimiters are the template's, and others are only spelled by a turn."""

import json
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

from wholebatch.data.chat.dialect import any_of
from wholebatch.data.chat.rendering import Span


class LiteralTokenizer:
    """A copy of a tokenizer in which each delimiter has another first character, so that its spelling is plain text."""

    def __init__(self, tokenizer: Any, delimiters: Collection[str]) -> None:
        self._delimiter = any_of(delimiters)
        self._names = names = {word: chr(0x10F000 + at) + word[1:] for at, word in enumerate(delimiters)}
        stored = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in stored["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = stored["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(word, word): number for word, number in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(word, word), score] for word, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        self._tokenizer = Tokenizer.from_str(json.dumps(stored))

    def __call__(self, text: str, literal: Collection[int]) -> tuple[list[int], list[Span]]:
        """The ids and their offsets. Delimiters that start at `literal` stay text."""
        text = self._delimiter.sub(lambda x: x[0] if x.start() in literal else self._names[x[0]], text)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets
