"""A few prompts from the data, and the model's greedy answers to them, for the report."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._errors import notice
from wholebatch._patch import swapped
from wholebatch.data.chat.batches import padded
from wholebatch.data.chat.dataset import Tokenised
from wholebatch.data.chat.formats import detect
from wholebatch.data.chat.targets import IGNORED, Encoder
from wholebatch.data.tables import Table
from wholebatch.fast.attention import configs
from wholebatch.fast.cpu import products
from wholebatch.models.language_model import LanguageModel
from wholebatch.recipes.sft.settings import SftSettings
from wholebatch.training.recipe import Evaluator

_ROWS_SEARCHED = 1000
_LEAST_SEARCHED = 3  # Answers whose last tokens are looked at.
_TEXT_PROMPT = 32  # A text has no prompt, so its first half serves as one, up to this many tokens.


class _Sample(NamedTuple):
    place: str
    prompt: list[int]
    answer: list[int]
    whole: bool
    """Whether the answer's last token is the one that ends it."""


class Samples:
    """The first rows that have a target, each up to its first answer."""

    def __init__(self, settings: SftSettings, model: LanguageModel, table: Table, data: Tokenised) -> None:
        self._settings, self._tokenizer, self._positions = settings, model.tokenizer, model.positions
        found = list(islice(self._find(table, data, model.max_length), max(_LEAST_SEARCHED, settings.samples)))
        self._samples = found[: settings.samples]
        self.stops = {x.answer[-1] for x in found[:_LEAST_SEARCHED] if x.whole} & {
            *self._tokenizer.added_tokens_decoder
        }
        """The tokens that end an answer."""

    def generate(self, evaluator: Evaluator, device: torch.device) -> list[str]:
        """An answer to each prompt, or none if the model cannot generate."""
        if not self._samples:
            return []
        inputs = {name: x.to(device) for name, x in padded([s.prompt for s in self._samples], "left").items()}
        try:
            return evaluator.call(self._greedy, inputs)
        except Exception as error:  # Generation is the model's own code, and a run is worth more than its samples.
            reason = str(error).partition("\n")[0]
            notice(f"The report lacks sample answers, because generating raised {type(error).__name__}: {reason}")
            return []

    def section(self, before: list[str], after: list[str]) -> dict[str, Any]:
        decode = self._tokenizer.decode
        shown = [
            {"place": sample.place, "prompt": decode(sample.prompt), "expected": decode(sample.answer)}
            | {"before": before[index] if before else "", "after": answer}
            for index, (sample, answer) in enumerate(zip(self._samples, after, strict=True))
        ]
        return {"samples": shown}

    def _greedy(self, model: Any, inputs: dict[str, Tensor]) -> list[str]:
        width, most = inputs["input_ids"].shape[1], self._settings.sample_tokens
        stops = (
            torch.tensor(model.generation_config.eos_token_id or self._tokenizer.eos_token_id or 0).view(-1).tolist()
        )
        # A mixture of experts that is set up for its balance loss fails on a cache.
        routed = [config for config in configs(model) if getattr(config, "output_router_logits", False)]
        faster = products.decoding_swaps(inputs["input_ids"].device) if self._settings.fast else []
        with swapped([*faster, *((config, "output_router_logits", False) for config in routed)]):
            output = model.generate(
                **inputs,
                max_length=width + max(1, min(most, (self._positions or width + most) - width)),
                max_new_tokens=None,
                do_sample=False,
                num_beams=1,
                use_cache=True,
                eos_token_id=stops,
                pad_token_id=stops[0],
            )
        answers = []
        for row in output[:, width:].tolist():
            end = next((index + 1 for index, token in enumerate(row) if token in stops), None)
            answers.append(self._tokenizer.decode(row[:end]) + ("" if end else " …"))
        return answers

    def _find(self, table: Table, data: Tokenised, max_length: int) -> Iterator[_Sample]:
        # The data set's labels do not say where a prompt ends under --train-on-prompt.
        read, encoder = detect(table, self._settings.columns), Encoder(self._tokenizer, max_length=max_length)
        for row in data.dataset[:_ROWS_SEARCHED]["row"]:
            example = read(table[row])
            [(ids, labels, cut)] = encoder.encode([encoder.render(example)])
            start = len(list(takewhile(IGNORED.__eq__, labels)))
            if isinstance(example, str):
                start = max(start, min(len(ids) // 2, _TEXT_PROMPT))
            if answer := list(takewhile(IGNORED.__ne__, labels[start:])):
                yield _Sample(table.where(row), ids[:start], answer, whole=not cut or start + len(answer) < len(ids))
