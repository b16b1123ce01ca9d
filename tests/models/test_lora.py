"""Stored adapters train on, and a merge is the model that trained."""

import json

import language_models as lm
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from wholebatch.errors import InputError
from wholebatch.models import lora
from wholebatch.models.config import ModelConfig

IDS = torch.arange(3, 23).view(2, 10)
STORED = {
    "rslora": ("llama", {"use_rslora": True, "bias": "all"}),
    "rows": ("llama", {"trainable_token_indices": {"embed_tokens": [4, 5], "lm_head": [5]}}),
    "tied rows": ("gemma2", {"trainable_token_indices": [4, 5]}),
    "whole modules": ("gemma2", {"modules_to_save": ["lm_head", "norm"]}),
    "embeddings": ("gemma2", {"targets": ["embed_tokens", "q_proj"]}),
    "experts": ("mixtral", {}),
}


def logits(model):
    return model.eval()(input_ids=IDS).logits.detach()


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def rounded(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def moved(model):
    for parameter in trained(model).values():
        parameter.data += torch.randn_like(parameter) / 20
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", STORED)
def test_a_stored_adapter_trains_on_and_merges_unrounded_from_half_precision(case, tmp_path, monkeypatch):
    kind, options = STORED[case]
    first = moved(lm.adapt(rounded(lm.build(kind)), **options))
    first.save_pretrained(tmp_path / "adapter")
    base = lm.build(kind).bfloat16()
    second = lora.add_lora(base, ModelConfig("base", adapter=str(tmp_path / "adapter")))
    torch.testing.assert_close(trained(second), trained(first), rtol=0, atol=0)
    before = dict(second.named_parameters())
    monkeypatch.setattr(lora, "room", lambda *_: 0 if "rows" in case else 2**30)
    with lora.merged(base, tmp_path):
        base.save_pretrained(tmp_path / "merged")
    assert all(x is before[name] for name, x in second.named_parameters())
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(again), logits(first), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"r": 2}, "does not fit its base"),
        ({"target_modules": ["q_proj", "k_proj"]}, "it lacks .*k_proj"),
        ({"layers_to_transform": [0]}, "no place for .*layers.1"),
        (None, "peft_type=PROMPT_TUNING"),
    ],
)
def test_an_adapter_that_cannot_be_trained_on_is_refused(change, message, tmp_path):
    lm.adapt(lm.build("llama"), ["q_proj"]).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (change or {})))
    if not change:
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        lora.add_lora(lm.build("llama"), ModelConfig("base", adapter=str(tmp_path)))
