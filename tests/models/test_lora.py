"""Adapters reach the right layers, stored ones train on, and a merge is the model that trained."""

import json
from types import SimpleNamespace

import language_models as lm
import peft
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from wholebatch.errors import InputError
from wholebatch.fast import head
from wholebatch.models import generation, lora, merging, parts
from wholebatch.models.config import ModelConfig
from wholebatch.models.token_rows import unlearnt_tokens
from wholebatch.training.trained import what_trains

IDS = torch.arange(3, 23).view(2, 10)
STORED = {
    "rslora": ("llama", {"use_rslora": True, "bias": "all"}),
    "rows": ("llama", {"trainable_token_indices": {"embed_tokens": [4, 5], "lm_head": [5]}}),
    "tied rows": ("gemma2", {"trainable_token_indices": [4, 5]}),
    "whole modules": ("gemma2", {"modules_to_save": ["lm_head", "norm"]}),
    "embeddings": ("gemma2", {"targets": ["embed_tokens", "q_proj"]}),
    "experts": ("mixtral", {}),
}
FOUR = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "mixtral": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},  # Its router subclasses nn.Linear, as Llama 4's does.
    "llama4_text": {"num_local_experts": 4, "moe_layers": [0, 1]},
    "afmoe": FOUR | {"num_experts": 4, "num_dense_layers": 0},  # Its router holds one.
    "qwen3_moe": FOUR | {"num_experts": 4},
    "qwen3_5_moe_text": FOUR | {"num_experts": 4, "layer_types": ["full_attention"] * 2},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    # Enough layers for PEFT to shorten their names, which the shared experts have in common with the stacks.
    "deepseek_v3": FOUR
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_hidden_layers": 3}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "num_key_value_heads": 4},
}
NEW = {"model": "base", "lora_rank": 2, "lora_alpha": 4}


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
    monkeypatch.setattr(merging, "room", lambda *_: 0 if "rows" in case else 2**30)
    with merging.merged(base, tmp_path):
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


@pytest.mark.filterwarnings("ignore::wholebatch.Notice")
@pytest.mark.parametrize("kind", MIXTURES)
def test_adapters_reach_every_stack_of_experts_and_no_router(kind, tmp_path):
    base, plain = lm.build(kind, **MIXTURES[kind]), lm.build(kind, **MIXTURES[kind])
    adapted = moved(lora.add_lora(base, ModelConfig(**NEW, lora_dropout=0.1)))
    dropouts = [x for x in base.modules() if isinstance(x, torch.nn.Dropout) and x.p == 0.1]
    assert len(dropouts) == len(adapted.targeted_module_names)
    with merging.merged(base):
        changed = {name for name, x in plain.named_parameters() if not torch.equal(x, base.get_parameter(name))}
    assert len(changed & parts.stacks(plain).keys()) == 4
    assert not [name for name in changed if ".router." in name or ".gate." in name]
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(plain, tmp_path)), logits(adapted))


@pytest.mark.filterwarnings("ignore::wholebatch.Notice")
def test_a_layer_whose_adapter_would_not_load_again_gets_none(tmp_path):
    if "laguna" not in CONFIG_MAPPING:
        pytest.skip("This version of transformers lacks the architecture whose names PEFT misspells.")
    sizes = FOUR | {"num_experts": 4, "num_attention_heads_per_layer": [4, 4]}
    adapted = lora.add_lora(lm.build("laguna", **sizes), ModelConfig(**NEW))
    lora.spare_unloadable(adapted)
    moved(adapted).save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(lm.build("laguna", **sizes), tmp_path)
    torch.testing.assert_close(logits(again), logits(adapted))


@pytest.mark.parametrize("row", ["healthy", "zero", "mean", "twin", "near", "ordinary twin", "ordinary near"])
@pytest.mark.parametrize("side", ["model.embed_tokens", "lm_head"])
def test_a_token_is_unlearnt_if_either_of_its_rows_is_blank(row, side):
    model = lm.build("llama")
    table = model.get_submodule(side).weight.data.add_(0.1)
    rows = {"healthy": table[4], "zero": 0, "mean": table.mean(0), "twin": table[60], "near": table[60] * 1.01}
    table[4] = rows[row.split()[-1]]
    found = unlearnt_tokens(model, range(1, 20), [] if "ordinary" in row else [3, 4])
    assert found == ([] if row in ("healthy", "ordinary near") else [4])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_head_runs_in_chunks_with_rows_that_train(kind, monkeypatch):
    model, rows = moved(lora.add_lora(lm.build(kind), ModelConfig(**NEW), tokens=range(4, 30))), lm.examples()
    expected = lm.outcome(model, lm.per_row_loss(model, rows))
    monkeypatch.setitem(head.CHUNK, "cpu", 7 * lm.VOCABULARY)
    monkeypatch.setattr(head, "checkpoint", None)  # The path for any layer copies the whole weight for each chunk.
    got = lm.stepped(model, lm.collate(rows))
    assert "head" in got[2] and lm.error(got, expected) < 1e-4


def test_a_stored_adapter_takes_on_more_token_rows(tmp_path):
    first = moved(lm.adapt(lm.build("llama"), trainable_token_indices=[9]))
    first.save_pretrained(tmp_path)
    second = lora.add_lora(lm.build("llama"), ModelConfig("base", adapter=str(tmp_path)), tokens=[4, 9])
    assert second.active_peft_config.trainable_token_indices == {"model.embed_tokens": [9, 4], "lm_head": [4, 9]}
    torch.testing.assert_close(logits(second), logits(first))


def test_what_trains_is_counted_by_kind():
    assert what_trains(lm.build("mixtral")) == (
        "47,520 of 47,520 parameters: whole attention 6,144, experts 36,864, routers 256, embeddings 2,048, "
        "head 2,048, norms 160"
    )
    model = lora.add_lora(lm.build("llama"), ModelConfig(**NEW), tokens=[4])
    assert what_trains(model) == "1,920 of 21,536 parameters: adapters on attention 896, MLP 960; token rows 64"


def test_samples_ignore_the_models_own_generation_settings():
    model, ids = lm.build("llama").eval(), [5, 6, 7]
    model.generation_config.update(repetition_penalty=9.0, suppress_tokens=list(range(3, 60)), eos_token_id=63)
    words = SimpleNamespace(decode=str)
    [answer] = generation.greedy(model, [ids], tokenizer=words, most=6, device=model.device, fast=False)
    for _ in range(6):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    assert answer == f"{ids[3:]} …" and model.generation_config.repetition_penalty == 9
