"""A sample of the sweep over architectures, and that it would notice a fault."""

import pytest
import torch

from benchmarks import architectures, tiny_models
from wholebatch.losses import causal_lm
from wholebatch.step import Step

FAMILIES = """
    llama llama4 qwen3 qwen3_moe qwen3_5 qwen3_5_moe lfm2 gemma3 gemma3_text gemma4 gemma4_text mistral mistral3
    ministral3 gpt_oss phi phi3
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("sft:gemma4_text", "full"),
        ("sft:gpt_oss", "lora"),
        ("sft:qwen3", "4-bit"),
        ("sft:mamba", "4-bit"),  # It reads a weight without calling its layer.
        ("embed:bert", "4-bit"),  # Its files have no pooler.
        ("embed:modernbert", "full"),
        ("embed:t5", "lora"),
    ],
)
def test_an_architecture_trains_and_is_saved_rightly(name, mode, tmp_path):
    command, kind = name.split(":")
    tiny_models.save(kind, tmp_path / "base", causal=command == "sft")
    case = architectures.run_case(architectures.TASKS[command], tmp_path / "base", mode, tmp_path)
    assert (case["outcome"], case["message"]) == ("right", "")
    assert f"| {kind} |" in architectures.table({name: {"cases": {mode: case}}})


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_families_that_people_train_most_are_packed_and_share_prefixes(kind):
    model, ids = tiny_models.build(kind), torch.arange(8, 24).view(2, 8)
    step = Step(model, causal_lm(fast=["pack", "share"]))
    step.evaluate({"input_ids": ids})
    assert (step.optimizations["pack"], step.optimizations["share"]) == ("on", "on")


def test_lora_is_refused_where_it_would_reach_no_layer(tmp_path):
    tiny_models.save("ibert", tmp_path / "base", causal=False)
    case = architectures.run_case(architectures.Embed, tmp_path / "base", "lora", tmp_path)
    assert case["outcome"] == "refused" and "Leave out --lora-rank" in case["message"]


def test_a_wrong_gradient_and_a_wrong_export_are_noticed(monkeypatch):
    def doubled(step, batch):
        own(step, batch)
        return own(step, batch)

    own = Step.backward
    monkeypatch.setattr(Step, "backward", doubled)
    monkeypatch.setattr(
        architectures, "_load_by_card", lambda card: architectures.Embed.load(str(card.parents[2] / "base"))
    )
    [case] = architectures.run_architecture("embed:bert", ["full"])["cases"].values()
    assert case["outcome"] == "wrong" and "the gradient of" in case["message"] and "of model/" in case["message"]
