"""Texts as the tokens that a sentence-transformers model makes of them, padded only within a pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from sentence_transformers.base.modules import Transformer
from transformers import PreTrainedTokenizerFast

from wholebatch.batching.shares import Rows
from wholebatch.models.shortening import shortened

_CHUNK = 256  # Texts that are tokenised together. Until it is cut, a text takes some hundred bytes for each character.
_SAMPLED_CHARACTERS = 4096
_PROBE = "  Déjà VU,\tagain\n"  # Stripping it, or changing its case or its spaces, would show.
_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids"}

_Columns = dict[str, np.ndarray]
"""Each feature that has a value for each token, with the texts end to end."""
_Chunk = tuple[_Columns, list[int]]


class TokenisedTexts:
    """Some texts' tokens. `constants` are the features that are the same for all."""

    def __init__(self, chunks: Sequence[_Chunk], constants: dict[str, Any], tokenizer: Any) -> None:
        self.lengths = [length for _, lengths in chunks for length in lengths]
        self._bounds = np.cumsum([0, *self.lengths])
        names = chunks[0][0] if chunks else ()
        self._columns = {name: np.concatenate([columns[name] for columns, _ in chunks]) for name in names}
        self._constants, self._side, self._pad = constants, tokenizer.padding_side, tokenizer.pad_token_id

    def rows(self) -> Rows:
        return Rows(range(len(self.lengths)), self._collate, length=self.lengths.__getitem__)

    def _collate(self, rows: list[int]) -> dict[str, Any]:
        index = np.array(rows)[:, None]
        starts, ends = self._bounds[index], self._bounds[index + 1]
        width = (ends - starts).max()
        places = (starts if self._side == "right" else ends - width) + np.arange(width)
        padding = (places < starts) | (places >= ends)
        features = dict(self._constants)
        for name, column in self._columns.items():
            values = column.take(places, mode="clip")
            values[padding] = self._pad if name == "input_ids" else 0
            features[name] = torch.from_numpy(values)
        return features


class TextTokenizer:
    """Equals the model's own `preprocess`.

    That spends much of its time in Python, where it holds up the thread that runs the model. So where it only hands
    the texts to a Rust tokenizer, they go there directly.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._lock = threading.RLock()  # A tokenizer keeps each call's options in itself.

    def tokenise(self, texts: Sequence[str], task: str) -> TokenisedTexts:
        if not texts:
            return TokenisedTexts([], {}, self._model.tokenizer)
        with self._lock:
            sample = [texts[0][:_SAMPLED_CHARACTERS], _PROBE]
            # This also gives the Rust tokenizer the limit and the options of the task.
            expected, constants = self._preprocess(sample, task)
            names = list(expected[0])
            direct = self._is_plain(names) and _equal(self._encode(sample, task, names), expected)

            def encode(some: list[str]) -> _Chunk:
                return self._encode(some, task, names) if direct else self._preprocess(some, task)[0]

            limit = self._model.max_seq_length
            chunks = [encode(shortened(chunk, partial(_ids, encode), limit)) for chunk in _chunks(texts)]
        return TokenisedTexts(chunks, constants | {"task": task}, self._model.tokenizer)

    def count_cut(self, texts: Sequence[str], task: str) -> int:
        limit = self._model.max_seq_length
        return sum(length > limit for length in self.lengths(texts, task, limit + 1))

    def lengths(self, texts: Sequence[str], task: str, limit: int) -> list[int]:
        """How many tokens each text would have under another limit."""
        with self._lock:
            own, self._model.max_seq_length = self._model.max_seq_length, limit
            try:
                return self.tokenise(texts, task).lengths
            finally:
                self._model.max_seq_length = own

    def _preprocess(self, texts: list[str], task: str) -> tuple[_Chunk, dict[str, Any]]:
        features = self._model.preprocess(texts, prompt=self._model.prompts[task] or None, task=task)
        mask = features["attention_mask"].bool()
        columns = {name: x[mask].numpy() for name, x in features.items() if getattr(x, "shape", None) == mask.shape}
        return (columns, mask.sum(1).tolist()), {name: x for name, x in features.items() if name not in columns}

    def _is_plain(self, names: list[str]) -> bool:
        """Whether no code of the model's own, and no chat template, comes between a text and the Rust tokenizer."""
        module = self._model[0]
        tokenizer: Any = type(getattr(module, "processor", None))
        return (
            type(module).preprocess is Transformer.preprocess
            and list(module.modality_config) == ["text"]
            and issubclass(tokenizer, PreTrainedTokenizerFast)
            and tokenizer.__call__ is PreTrainedTokenizerFast.__call__
            and tokenizer._encode_plus is PreTrainedTokenizerFast._encode_plus
            and set(names) <= {*_FIELDS, "attention_mask"}
        )

    def _encode(self, texts: list[str], task: str, names: list[str]) -> _Chunk:
        core, prompt = self._model.tokenizer.backend_tokenizer, self._model.prompts[task] or ""
        padding = core.padding
        core.no_padding()
        try:
            encodings = core.encode_batch_fast([prompt + text for text in texts])  # It leaves out the offsets.
        finally:
            if padding:  # It is saved with the model.
                core.enable_padding(**padding)
        lengths = list(map(len, encodings))

        def column(name: str) -> np.ndarray:
            if name == "attention_mask":
                return np.ones(sum(lengths), np.int64)
            return np.fromiter(chain.from_iterable(getattr(x, _FIELDS[name]) for x in encodings), np.int64)

        return {name: column(name) for name in names}, lengths


def _chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    return (list(texts[start : start + _CHUNK]) for start in range(0, len(texts), _CHUNK))


def _ids(encode: Callable[[list[str]], _Chunk], texts: list[str]) -> list[list[int]]:
    columns, lengths = encode(texts)
    return [ids.tolist() for ids in np.split(columns["input_ids"], np.cumsum(lengths)[:-1])]


def _equal(first: _Chunk, second: _Chunk) -> bool:
    return first[1] == second[1] and all(np.array_equal(values, second[0][name]) for name, values in first[0].items())
