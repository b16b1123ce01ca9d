"""Texts as the tokens that a sentence-transformers model makes of them, padded only within a pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wholebatch.batching.shares import Rows

_CHUNK = 256  # Texts that are tokenised, and so padded, together.


class TextTokenizer:
    def __init__(self, model: Any) -> None:
        self.model = model

    def rows(self, texts: Sequence[str], task: str) -> Rows:
        """Texts as the stream of queries or of documents."""
        examples, constants = self._tokenise(texts, task)
        return Rows(examples, partial(self._collate, constants | {"task": task}))

    def count_cut(self, texts: Sequence[str], task: str) -> int:
        limit = self.model.max_seq_length
        self.model.max_seq_length = limit + 1
        try:
            return sum(len(example["input_ids"]) > limit for example in self._tokenise(texts, task)[0])
        finally:
            self.model.max_seq_length = limit

    def _tokenise(self, texts: Sequence[str], task: str) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
        examples: list[dict[str, Tensor]] = []
        constants: dict[str, Any] = {}
        for start in range(0, len(texts), _CHUNK):
            chunk = list(texts[start : start + _CHUNK])
            features = self.model.preprocess(chunk, prompt=self.model.prompts[task] or None, task=task)
            mask = features["attention_mask"].bool()
            lengths = mask.sum(1).tolist()
            tokens = {key: value for key, value in features.items() if getattr(value, "shape", None) == mask.shape}
            constants = {key: value for key, value in features.items() if key not in tokens}
            columns = [value[mask].split(lengths) for value in tokens.values()]
            examples += [dict(zip(tokens, row, strict=True)) for row in zip(*columns, strict=True)]
        return examples, constants

    def _collate(self, constants: dict[str, Any], examples: list[dict[str, Tensor]]) -> dict[str, Any]:
        tokenizer = self.model.tokenizer
        pad = partial(pad_sequence, batch_first=True, padding_side=tokenizer.padding_side)
        return constants | {
            key: pad(
                [example[key] for example in examples], padding_value=tokenizer.pad_token_id * (key == "input_ids")
            )
            for key in examples[0]
        }
