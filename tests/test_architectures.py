"""A sample of the sweep over architectures, and that it would notice a fault."""

import pytest
import torch

from benchmarks import architectures, tiny_models
from wholebatch.losses import causal_lm
from wholebatch.step import Step

FAMILIES = """
    llama llama4 qwen3 qwen3_moe qwen3_5 qwen3_5_moe lfm2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified
    mistral mistral3 ministral3 gpt_oss phi phi3
""".split()  # noqa: SIM905


def run(name, mode, folder):
    command, kind = name.split(":")
    tiny_models.save(kind, folder / "base", causal=command == "sft")
    return architectures.run_case(architectures.TASKS[command], folder / "base", mode, folder)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("sft:gemma4_text", "full"),
        ("sft:gpt_oss", "lora"),
        ("sft:qwen3", "4-bit"),
        ("sft:mamba", "4-bit"),  # It reads a weight without calling its layer.
        ("embed:bert", "4-bit"),  # Its files have no pooler.
        ("sft:hy_v4", "4-bit"),  # It casts an input to the type of a weight.
        ("sft:rwkv", "lora"),  # It rescales weights in evaluation mode.
        ("embed:mobilebert", "4-bit"),  # It has a tensor without elements.
        ("embed:reformer", "lora"),  # It has a backward pass of its own.
        ("embed:modernbert", "full"),
        ("embed:t5", "lora"),
    ],
)
def test_an_architecture_trains_and_is_saved_rightly(name, mode, tmp_path):
    case = run(name, mode, tmp_path)
    assert (case["outcome"], case["message"]) == ("right", "")
    assert f"| {name.partition(':')[2]} |" in architectures.table({name: {"cases": {mode: case}}})


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_families_that_people_train_most_are_packed_and_share_prefixes(kind):
    model, ids = tiny_models.build(kind), torch.arange(8, 24).view(2, 8)
    step = Step(model, causal_lm(fast=["pack", "share"]))
    step.evaluate({"input_ids": ids})
    assert (step.optimizations["pack"], step.optimizations["share"]) == ("on", "on")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("embed:ibert", "no linear layers"), ("sft:prophetnet", "own loss differs"), ("sft:cpmant", "not a causal")],
)
def test_what_cannot_be_right_is_refused(name, cause, tmp_path):
    case = run(name, "lora", tmp_path)
    assert case["outcome"] == "refused" and cause in case["message"]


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
