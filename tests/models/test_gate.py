"""What loads is the stored model, or is refused. What it leaves unread is in the export."""

import json
from functools import partial
from pathlib import Path

import chats
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from wholebatch.errors import InputError, Notice
from wholebatch.models import adapters, loading, lora, merging, pretrained
from wholebatch.models.config import ModelConfig
from wholebatch.models.inheritance import Inheritance

CPU, IDS = torch.device("cpu"), torch.arange(4, 12)[None]


def load(folder, kind=AutoModelForCausalLM, options=None, **flags):
    build = partial(kind.from_pretrained, folder, **options or {})
    return loading.load(build, ModelConfig(str(folder), **flags), CPU, train_new=True)


def rewrite(folder, change=dict, **config):
    """Replace the tensors by what `change` makes of them, and return those that were there."""
    file = Path(folder, "model.safetensors")
    before = {name: x.clone() for name, x in load_file(file).items()}
    save_file(change(before), file, {"format": "pt"})
    (path := Path(folder, "config.json")).write_text(json.dumps(json.loads(path.read_text()) | config))
    return before


def exported(model, base, folder):
    with Inheritance(ModelConfig(base), {}).into(folder), merging.merged(model):
        model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("old", "new"), [("", "_orig_mod."), ("", "module."), ("", "module._orig_mod."), (".mlp", "._orig_mod.mlp")]
)
def test_a_wrapped_checkpoint_gives_its_weights(old, new, tmp_path):
    stored = rewrite(chats.model(tmp_path), lambda x: {name.replace(old, new, 1): x[name] for name in x})
    torch.testing.assert_close(load(tmp_path).state_dict(), stored, atol=0, rtol=0)


def without(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("kind", "change", "config", "message"),
    [
        ("llama", without("1.mlp.up"), {}, "lacks model.layers.1.mlp.up_proj.weight, which would be random"),
        ("llama", without("lm_head"), {"architectures": ["LlamaModel"]}, "lacks lm_head.weight.*saved as LlamaModel"),
        ("gpt2", without("wte"), {}, "lacks .*wte.weight"),
        ("mixtral", without("experts.1.w1"), {}, "experts.gate_up_proj"),
        ("llama", lambda x: {f"net.{name}": x[name] for name in x}, {}, "It has net.lm_head.weight.* instead"),
        ("llama", dict, {"vocab_size": 70}, r"lm_head.weight in the shape \[64, 32\], and .* needs \[70, 32\]"),
        ("qwen3", dict, {"model_type": "llama"}, "k_norm.weight.* would run without"),
        ("qwen2", dict, {"model_type": "llama"}, "k_proj.bias.* would run without"),
    ],
)
def test_other_tensors_than_the_classes_are_refused_by_name(kind, change, config, message, tmp_path):
    rewrite(chats.model(tmp_path, kind), change, **config)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_an_encoder_loads_from_a_masked_language_model(tmp_path):
    base = tiny.model(tmp_path / "base", head=AutoModelForMaskedLM)
    stored = rewrite(base, lambda x: x | {"bert.embeddings.position_ids": torch.arange(64)[None]})
    saved = exported(model := load(base, AutoModel), base, tmp_path / "out")
    assert saved.keys() == model.state_dict().keys()
    assert all(torch.equal(x, stored[f"bert.{name}"]) for name, x in saved.items() if "pooler" not in name)


def test_only_a_head_for_another_task_may_be_new(tmp_path):
    base = tiny.model(tmp_path, head=AutoModelForSequenceClassification)
    with pytest.raises(InputError, match="ignore_mismatched_sizes=True"):
        load(base, AutoModelForSequenceClassification, {"num_labels": 3})
    model = load(base, AutoModelForSequenceClassification, {"num_labels": 3, "ignore_mismatched_sizes": True})
    assert [x.shape for x in pretrained.new_parameters(model)] == [(3, 16), (3,)]
    rewrite(base, without("classifier"))
    with pytest.raises(InputError, match=r"lacks classifier\.bias"):
        load(base, AutoModelForSequenceClassification)


def test_a_subclass_may_add_a_head_but_not_lack_a_layer(tmp_path):
    class WithValue(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(config.hidden_size, 1)

    assert [x.shape for x in pretrained.new_parameters(load(chats.model(tmp_path), WithValue))] == [(1, 32), (1,)]
    rewrite(tmp_path, without("model.norm"))
    with pytest.raises(InputError, match=r"lacks model\.norm\.weight,"):
        load(tmp_path, WithValue)


def test_tensors_and_files_that_no_class_loads_are_exported(tmp_path):
    extra = {"mtp.fc.weight": torch.randn(2, 2).bfloat16(), "model.layers.2.eh_proj.weight": torch.randn(3)}
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    stored = rewrite(base := chats.model(tmp_path / "base", "mixtral"), lambda x: x | extra | stale)
    for name in ("preprocessor_config.json", "notes.json", "train.py"):
        Path(base, name).write_text("{}")
    with pytest.warns(Notice, match="does not run model.layers.2.eh_proj.weight, mtp.fc.weight"):
        model = load(base)
    torch.testing.assert_close(exported(model, base, out := tmp_path / "out"), stored | extra, atol=0, rtol=0)
    assert {"preprocessor_config.json", "notes.json", "train.py"} & {x.name for x in out.iterdir()} == {
        "preprocessor_config.json"
    }


def in_fp8(name, weight):
    """In blocks of 24, of which the last is partial."""
    scales = torch.rand(*(-(-size // 24) for size in weight.shape)) / 100 + 0.01
    spread = torch.kron(scales, torch.ones(24, 24))[: len(weight), : weight.shape[1]]
    small = (weight / spread).to(torch.float8_e4m3fn)
    return {name: small, f"{name}_scale_inv": scales}, small.float() * spread


def in_mxfp4(name, weight):
    experts, rows, columns = weight.shape
    codes, powers = torch.randint(16, (experts, columns, rows // 32, 32)), torch.randint(-6, -3, (experts, columns, 1))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2) * 2.0 ** powers[..., None]
    packed = {"blocks": codes[..., ::2] + 16 * codes[..., 1::2], "scales": powers + 127}
    return {f"{name}_{key}": x.to(torch.uint8) for key, x in packed.items()}, values.flatten(2).mT.contiguous()


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}, {"lora_rank": 2, "bits": 8}])
@pytest.mark.parametrize(("kind", "method"), [("llama", "fp8"), ("mixtral", "fp8"), ("gpt_oss", "mxfp4")])
def test_fp8_and_mxfp4_are_dequantised_for_good(kind, method, flags, tmp_path, monkeypatch):
    base = chats.model(tmp_path / "base", kind, intermediate_size=32, num_local_experts=4)
    dense = rewrite(base) | ({"mtp.up_proj.weight": torch.randn(32, 32)} if method == "fp8" else {})
    stored, ends = {}, ("proj.weight", "w1.weight", "w2.weight", "w3.weight") if method == "fp8" else "_proj"
    for name, weight in dense.items():
        encode = {"fp8": in_fp8, "mxfp4": in_mxfp4}[method] if name.endswith(ends) else lambda n, x: ({n: x}, x)
        tensors, dense[name] = encode(name, weight)
        stored |= tensors
    block = {"weight_block_size": [24, 24]} if method == "fp8" else {}
    rewrite(base, lambda _: stored, quantization_config={"quant_method": method, **block})
    for name in ("FineGrainedFP8", "Mxfp4"):  # Without their kernels, they would choose to dequantise by themselves.
        quantiser = getattr(transformers.quantizers.auto, f"{name}HfQuantizer")
        monkeypatch.setattr(quantiser, "validate_environment", lambda *_, **__: None)
    model = load(base, **flags)
    if method == "fp8":
        with pytest.raises(InputError, match="partial FP8 blocks"):
            pretrained.require_plain_base(model)
    if flags:
        lora.add_lora(model, ModelConfig(base, lora_alpha=2, **flags))
    saved = exported(model, base, tmp_path / "out")
    torch.testing.assert_close(saved, dense, atol=0.01 if "bits" in flags else 0, rtol=0)
    assert "quant_method" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "unknown"])
def test_other_stored_quantisation_is_refused(method, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    with pytest.raises(InputError, match=f"quantised by {method}.*Name the unquantised model"):
        load(tmp_path, lora_rank=2)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_bitsandbytes_stored_trains_only_under_lora(bits, tmp_path, capsys):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    base = tiny.model(tmp_path / "base", head=AutoModelForMaskedLM)
    AutoModelForMaskedLM.from_pretrained(base, quantization_config=config).save_pretrained(base)
    data = tiny.write(tmp_path / "rows.jsonl", [{"query": f"w{n}", "positive": f"w{n + 9} w1"} for n in range(4)])
    flags = ["embed", "--model", base, "--data", data, "--out", tmp_path / "out", "--steps", 1, "--save-every", 0]
    assert tiny.command(*flags) == 2 and "Train it with --lora-rank" in capsys.readouterr().err
    assert tiny.command(*flags, "--lora-rank", 2, "--precision", "bf16") == 0
    assert "quant_method" not in (tmp_path / "out/model/config.json").read_text()
    assert AutoModel.from_pretrained(tmp_path / "out/model")(IDS).last_hidden_state.isfinite().all()
    with pytest.raises(InputError, match="merged into a quantised base"):
        adapters.refuse_requantising(str(tmp_path / "out/model"), None, "embed")
    classifier = load(base, AutoModelForSequenceClassification, lora_rank=2, precision="bf16")
    with torch.autocast("cpu"):
        classifier(IDS).logits.sum().backward()
    assert [x.grad.dtype for x in pretrained.new_parameters(classifier)] == [torch.float32] * 4


def test_a_state_space_model_trains_in_4_bits(tmp_path):
    rows = tiny.write(tmp_path / "rows.jsonl", [{"text": "w1 w2 w3"}])
    for kind, sizes in {
        "mamba": {},
        "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4},
    }.items():
        base, out = chats.model(tmp_path / kind, kind, **sizes), tmp_path / f"{kind}-out"
        assert tiny.command("sft", "--model", base, "--data", rows, "--out", out, "--lora-rank", 2, "--bits", 4) == 0
        assert tiny.lines(out / "metrics.jsonl")[0]["grad_norm"] > 0
