"""Which kind of retrieval model a folder holds, and building a sentence-transformers model from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from transformers import AutoProcessor

from wholebatch.errors import InputError
from wholebatch.models import hub
from wholebatch.models.config import ModelConfig

_OTHER_KINDS = {
    "a multi-vector (ColBERT) model": ("MultiVectorEncoder", r"colbert|pylate|maxsim|multi_?vector|ForRetrieval"),
    "a sparse (SPLADE) encoder": ("SparseEncoder", r"splade|sparse_?encoder"),
    "a reranker": ("CrossEncoder", r"cross_?encoder|ForSequenceClassification|SEQ_CLS"),
}
"""Each with the class of sentence-transformers that trains it, and the names by which its files give it away."""


def require_bi_encoder(config: ModelConfig) -> None:
    """sentence-transformers would drop the head of any other kind, and pool what is left."""
    for name, revision in reversed(config.places):
        modules, settings, stored, adapter = (
            hub.read_json(name, revision, f"{file}.json")
            for file in ("modules", "config_sentence_transformers", "config", "adapter_config")
        )
        classes = [module["type"].rpartition(".")[2] for module in modules]
        # Once a pooling has been chosen for it, the head that a transformer came with does not count.
        heads = [] if "Pooling" in classes else [*(stored.get("architectures") or []), adapter.get("task_type")]
        marks = [*heads, *(x["type"] for x in modules), settings.get("model_type"), settings.get("similarity_fn_name")]
        for kind, (trainer, pattern) in _OTHER_KINDS.items():
            if mark := next((x for x in marks if re.search(pattern, x or "", re.IGNORECASE)), None):
                raise InputError(
                    f"--model {config.adapter or name} is {kind}: its files name {mark}. `embed` trains one dense "
                    f"vector for each text. Name an embedding model, or train this one as a {trainer} of "
                    "sentence-transformers."
                )
        if modules:
            break


def source(config: ModelConfig) -> str:
    """Where the modules and prompts come from. A plain PEFT adapter has those of its base."""
    return config.adapter if config.adapter and hub.find(config.adapter, None, "modules.json") else config.model


def build(config: ModelConfig, device: torch.device, **options: Any) -> SentenceTransformer:
    """The model without any adapter. `options` are for its transformer, and all other modules are in fp32."""
    load_modules, exact = SentenceTransformer._load_modules, {}

    def remember(*args: Any, **kwargs: Any) -> Any:  # They are about to be rounded to the transformer's type.
        modules, arguments = load_modules(*args, **kwargs)
        later = torch.nn.ModuleList([*(modules.values() if isinstance(modules, dict) else modules)][1:])
        exact.update({parameter: parameter.data for parameter in later.parameters()})
        return modules, arguments

    revision, trust = options.pop("revision"), options.pop("trust_remote_code")
    with patch.object(SentenceTransformer, "_load_modules", remember), _weights_from(config.model):
        model = SentenceTransformer(
            source(config), device=str(device), revision=revision, trust_remote_code=trust, model_kwargs=options
        )
    for parameter, values in exact.items():
        parameter.data = values.to(device, torch.float32)
    if config.adapter and source(config) != config.adapter and hub.find(config.adapter, None, "tokenizer_config.json"):
        model[0].processor = AutoProcessor.from_pretrained(
            config.adapter, model_max_length=model.max_seq_length, trust_remote_code=trust
        )
    return model


@contextmanager
def _weights_from(base: str) -> Iterator[None]:
    """From an adapter's folder, sentence-transformers would load the adapter too, rounded and before `--bits`."""

    def redirected(method: Any) -> Any:
        def call(module: Transformer, name: str, *args: Any, **kwargs: Any) -> Any:
            return method(module, base if Path(name, "adapter_config.json").is_file() else name, *args, **kwargs)

        return call

    methods = {name: redirected(getattr(Transformer, name)) for name in ("_load_config", "_load_model")}
    with patch.multiple(Transformer, **methods):
        yield
