"""A sentence-transformers model, with its texts tokenised ahead of the step and padded only within a pass."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from wholebatch.errors import InputError
from wholebatch.models import loading, lora
from wholebatch.models.config import ModelConfig
from wholebatch.models.shortening import shortened
from wholebatch.models.text_tokenizer import TextTokenizer

_PROMPTS = {"query": ["query"], "document": ["document", "passage", "corpus"]}
_DEFAULT_MOST_TOKENS = 512  # For a language model, whose own limit may be a hundred thousand.


class EmbeddingModel:
    """Tokenising and pooling are the model's own, so that the saved model embeds as it did in training."""

    def __init__(self, config: ModelConfig, device: torch.device, prompts: Sequence[str | None] = (None, None)) -> None:
        """`prompts` replace the model's own texts before queries and before documents."""
        logging.getLogger("sentence_transformers").setLevel(logging.ERROR)

        def build(revision: str | None, trust_remote_code: bool, **options: Any) -> SentenceTransformer:
            return SentenceTransformer(
                config.model,
                device=str(device),
                revision=revision,
                trust_remote_code=trust_remote_code,
                model_kwargs=options,
            )

        self.model = model = loading.load(build, config, device)
        self._config = config
        self._transformer: Any = getattr(model[0], "auto_model", None)
        if self._transformer is None or getattr(model, "tokenizer", None) is None:
            raise InputError(f"--model {config.model} does not begin with a transformer that reads text.")
        self._add_end_token()
        self._set_tokenizer()
        self._set_prompts(prompts)
        self.tokenizer = TextTokenizer(model)
        self._require_room()
        if config.lora_rank:
            lora.add_lora(self._transformer, config)
            for module in list(model)[1:]:
                module.float()

    def set_pooling(self, mode: str) -> None:
        pooling = next((module for module in self.model if isinstance(module, Pooling)), None)
        if pooling is None or pooling.pooling_output_dimension != pooling.embedding_dimension:
            raise InputError(f"--pooling cannot replace the pooling of {self._config.model}. Leave it out.")
        pooling.pooling_mode = "lasttoken" if mode == "last" else mode

    @staticmethod
    def encode(model: Any, features: dict[str, Any]) -> Tensor:
        return model(features, task=features.pop("task"))["sentence_embedding"]

    def describe(self, texts: Sequence[str]) -> dict[str, Any]:
        """What decides the vectors besides the weights, with the tokens of these texts as a sample."""
        model = self.model

        def ids(some: list[str]) -> list[list[int]]:
            return model.tokenizer(some, truncation=True, max_length=model.max_seq_length)["input_ids"]

        tokens = ids(shortened(texts, ids, model.max_seq_length))
        found = {"the modules of --model": [type(module).__name__ for module in model]}
        found |= {f"module {name} of --model": module.get_config_dict() for name, module in model.named_children()}
        found |= {f"the {task} prompt": model.prompts[task] for task in _PROMPTS}
        return (
            found | {"the length of a text": model.max_seq_length} | loading.describe_tokenizer(model.tokenizer, tokens)
        )

    def save(self, folder: Path) -> None:
        with lora.merged(self._transformer):
            self.model.save(str(folder), create_model_card=False)

    def _add_end_token(self) -> None:
        """transformers 5 ignores `add_eos_token` beside a tokenizer.json. Set here, it is saved into that file."""
        stored = get_tokenizer_config(os.path.expanduser(self._config.model), revision=self._config.revision)
        tokenizer = self.model.tokenizer
        if stored.get("add_eos_token") and tokenizer.eos_token_id not in (special := tokenizer("")["input_ids"])[-1:]:
            tokenizer.add_bos_token = stored.get("add_bos_token", tokenizer.bos_token_id in special)
            tokenizer.add_eos_token = True

    def _require_room(self) -> None:
        limit = self.model.max_seq_length
        for task in _PROMPTS:
            [least] = self.tokenizer.lengths(["a"], task, limit + _DEFAULT_MOST_TOKENS)
            if least > limit:
                raise InputError(
                    f"A limit of {limit} tokens leaves no room for a {task}, since the model's chat template, prompt "
                    f"and special tokens take {least - 1}. Add that many to --max-length, or shorten --{task}-prompt."
                )

    def _set_tokenizer(self) -> None:
        tokenizer, wanted = self.model.tokenizer, self._config.max_length
        # Padding on the left moves a text's positions, which would then depend on the texts beside it.
        sides = ["truncation_side"] + ["padding_side"] * (self.model[0].transformer_task == "feature-extraction")
        loading.prepare_tokenizer(tokenizer, wanted, *sides)
        config = self._transformer.config.get_text_config()
        embeddings = getattr(self._transformer, "embeddings", None)
        # RoBERTa's positions start after its padding index.
        unused = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        most = getattr(config, "max_position_embeddings", -1) - (0 if unused is None else unused + 1)
        if wanted and 0 < most < wanted:
            raise InputError(f"--max-length {wanted} is more than the {most} positions that the model has.")
        own = self.model.max_seq_length
        self.model.max_seq_length = wanted or (min(own, most) if most > 0 and own <= 8192 else _DEFAULT_MOST_TOKENS)
        if wanted:
            self.model[0].query_length = self.model[0].document_length = None

    def _set_prompts(self, given: Sequence[str | None]) -> None:
        prompts = self.model.prompts
        default = prompts.get(self.model.default_prompt_name, "")
        for (task, names), prompt in zip(_PROMPTS.items(), given, strict=True):
            prompts[task] = next(filter(None, map(prompts.get, names)), default) if prompt is None else prompt
