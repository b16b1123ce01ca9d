"""A sample of the sweep over architectures, and that it would notice a fault."""

import pytest

from benchmarks import architectures, tiny_models
from wholebatch.step import Step


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("sft:gemma4_text", "full"),
        ("sft:gpt_oss", "lora"),
        ("sft:qwen3", "4-bit"),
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
