"""The language model: what can be known of it without its weights, and loading and saving it."""

import copy
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from wholebatch.data.chat.dataset import Tokenised
from wholebatch.errors import InputError, notice
from wholebatch.models import loading, lora
from wholebatch.models.config import ModelConfig

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNLIMITED = 2**30


class LanguageModel:
    """`--model`. Only `load` reads weights."""

    module: Any
    """What is trained, once `load` has run: a transformers model, or the `PeftModel` around it."""

    def __init__(self, config: ModelConfig, default_length: int | None = None) -> None:
        """Without `--max-length`, rows are cut at the model's own limit, or at `default_length` if that is lower."""
        self._config = config
        self._template: str | None = None
        folder = Path(config.model).expanduser()
        # An adapter records this name, and must find its base from any working folder.
        self._source = os.path.abspath(folder) if folder.is_dir() else config.model
        options = loading.admit(config)
        with loading.loading(config.model):
            self._stored = AutoConfig.from_pretrained(self._source, **options)
            self._check_kind()
        self.tokenizer = loading.load_tokenizer(config)
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder):
            raise InputError(f"--model {config.model} has no tokenizer. Save the model's own into that folder.")
        text = self._stored.get_text_config()
        self.positions: int | None = next((n for x in _LIMITS if (n := getattr(text, x, None) or 0) > 0), None)
        self.max_length = config.max_length or min(default_length or _UNLIMITED, self.positions or _UNLIMITED)

    def check_rows(self, data: Tokenised, source: str) -> None:
        """Refuse rows that the model has no embedding for, and take over the template that they were written in."""
        text, longest = self._stored.get_text_config(), data.statistics.longest
        if self.positions and longest > self.positions:
            excess = f"{source} has a row of {longest:,} tokens, and the model has {self.positions:,} positions."
            if not getattr(text, "rope_parameters", None):
                raise InputError(f"{excess} Set --max-length {self.positions} or less.")
            notice(f"{excess} Its rotary embedding goes further, but it was not trained there.")
        if len(self.tokenizer) > text.vocab_size:
            highest = pc.max(pc.list_flatten(data.dataset.data.column("input_ids"))).as_py()
            if highest >= text.vocab_size:
                raise InputError(
                    f"{source} needs the token {self.tokenizer.convert_ids_to_tokens(highest)!r}, number {highest}, "
                    f"but the model has {text.vocab_size} embeddings. Resize them, or use the model's own tokenizer."
                )
        self._template = data.plain_template or self._template

    def without_weights(self) -> Any:
        """What `load` would give without `--bits`, on the meta device."""
        with torch.device("meta"), loading.loading(self._config.model):
            return self._adapted(
                AutoModelForCausalLM.from_config(
                    copy.deepcopy(self._stored), trust_remote_code=self._config.trust_remote_code
                )
            )

    def load(self, device: torch.device, stops: Collection[int]) -> Any:
        """`stops` are tokens that end an answer in the data, at which generation must then stop too."""
        build = partial(AutoModelForCausalLM.from_pretrained, self._source)
        self._core = loading.load(build, self._config, device)
        stacked = (p.ndim == 3 and "experts" in name for name, p in self._core.named_parameters())
        if self._config.bits and any(stacked):
            notice("bitsandbytes does not quantise this model's experts, so --bits saves little memory.")
        self._prepare_generation(stops)
        self.module = self._adapted(self._core)
        return self.module

    def save(self, folder: Path, merge: bool) -> None:
        """Write the adapter, if there is one and it is not to be merged, and otherwise the whole model."""
        if self._config.lora_rank and not merge:
            # Left to decide, PEFT asks the hub whether the embeddings were resized.
            self.module.save_pretrained(folder, save_embedding_layers=False)
        else:
            with lora.merged(self._core):
                self._core.save_pretrained(folder)
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or self._template
        tokenizer.save_pretrained(folder)

    def _adapted(self, core: Any) -> Any:
        options = {"task_type": "CAUSAL_LM", "revision": self._config.revision}
        return lora.add_lora(core, self._config, **options) if self._config.lora_rank else core

    def _prepare_generation(self, stops: Collection[int]) -> None:
        try:
            self._core.generation_config.validate(strict=True)
        except ValueError:  # transformers loads such settings, but would refuse to save them after training.
            notice("The model's generation settings contradict each other, so it is saved with the default ones.")
            self._core.generation_config = GenerationConfig.from_model_config(self._core.config)
        known = self._core.generation_config.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else known
        if new := sorted(set(stops) - set(known)):
            self._core.generation_config.eos_token_id = [*known, *new]

    def _check_kind(self) -> None:
        config, name = self._stored, self._config.model
        # transformers has causal heads for encoders too, which would read the token that they are to predict.
        encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        own = self._config.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        if (
            encoder
            or config.is_encoder_decoder
            or not (own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        ):
            raise InputError(
                f"--model {name} is of the type {config.model_type}, which is not a causal language model."
            )
