"""What `sft` trains, and that the code in a saved folder's card loads the model that was evaluated."""

import json
import random
import re
from pathlib import Path

import chats
import language_models as lm
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from wholebatch.training import origin, run

ROWS = chats.conversations(random.Random(0), 6)
END = chats.IDS["<end>"]
LORA = ["--lora-rank", 2, "--merge"]
TEXT = lm.CONFIGS["llama"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = VISION | {"image_size": 8, "patch_size": 4}
MULTIMODAL = {
    "mistral3": (TEXT | {"model_type": "mistral"}, IMAGES | {"model_type": "pixtral"}),
    "gemma3": (TEXT, IMAGES),
    "qwen3_5": (
        TEXT | {"layer_types": ["full_attention"] * 2},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
}


@pytest.fixture
def sft(tmp_path):
    data = tiny.write(tmp_path / "rows.jsonl", ROWS)
    usual = ["--model", tmp_path / "base", "--data", data, "--eval-data", data, "--out", tmp_path / "out"]
    usual += ["--steps", 2, "--lr", 0.02, "--schedule", "constant"]
    return lambda *flags, world=1: tiny.command("sft", *usual, *flags, world=world)


def from_card(folder):
    names = {"folder": str(folder)}
    exec(
        re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1].replace("folder =", "_ ="), names
    )
    return names["model"].train()  # In evaluation mode bitsandbytes repacks weights for a CPU, and needs wider ones.


def assert_round_trip(out, rel=1e-4):
    for folder in out.glob("m[oe][dr]*"):
        loss = lm.per_row_loss(from_card(folder), map(chats.tokens, ROWS)).item()
        assert loss == pytest.approx(tiny.lines(out / "eval.jsonl")[-1]["loss"], rel=rel)


def multimodal(folder, kind, text, vision):
    chats.model(folder)
    parts = {"text_config": dict(text), "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(kind, **parts, mm_tokens_per_image=4)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def with_twins(folder, kind):
    """A base in which <end> and 20 tokens that the data lacks share one row."""
    chats.model(folder, kind)
    model = lm.build(kind, vocab_size=84)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[64:] = table.weight.data[END]
    model.save_pretrained(folder)


def store_in_fp8(folder):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scales = torch.full([size // 16 for size in tensors[name].shape], 0.01)
        tensors |= {name: (tensors[name] * 100).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(tensors, folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("bits", "fp8"), [(4, False), (8, False), (4, True)])
def test_the_card_quantises_the_base_as_training_did(bits, fp8, sft, tmp_path):
    chats.model(tmp_path / "base")
    if fp8:
        store_in_fp8(tmp_path / "base")
    assert sft(*LORA, "--bits", bits) == 0
    assert_round_trip(tmp_path / "out")


def test_the_card_rounds_only_the_weights_of_a_base_stored_in_8_bits(sft, tmp_path):
    base, config = chats.model(tmp_path / "base"), transformers.BitsAndBytesConfig(load_in_8bit=True)
    transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config).save_pretrained(base)
    assert sft("--lora-rank", 2) == 0
    loss = lm.per_row_loss(from_card(tmp_path / "out/model").eval(), map(chats.tokens, ROWS)).item()
    assert loss == pytest.approx(tiny.lines(tmp_path / "out/eval.jsonl")[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "flags"), [("mistral3", LORA), ("gemma3", [*LORA, "--bits", 4]), ("qwen3_5", LORA), ("qwen3_5", [])]
)
def test_a_multimodal_base_keeps_its_tower_and_its_fast_paths(kind, flags, sft, tmp_path, monkeypatch):
    base, paths = multimodal(tmp_path / "base", kind, *MULTIMODAL[kind]), set()
    # For Qwen, transformers would rebuild the tokenizer as one of bytes.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", transformers.TokenizersBackend.from_pretrained)
    monkeypatch.setattr(run.Run, "finish", lambda self: paths.update(lm.paths(self._learner.step)))
    assert sft(*flags, "--weight-decay", 0.1) == 0
    assert {"pack", "head"} <= paths
    assert_round_trip(tmp_path / "out")
    saved = load_file(tmp_path / "out" / ("merged" if flags else "model") / "model.safetensors")
    assert saved.keys() == base.keys()
    changed = [name for name in base if not torch.equal(saved[name], base[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    if flags:
        assert all("language_model" in name for name in load_file(tmp_path / "out/model/adapter_model.safetensors"))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # The second ties its output layer.
def test_an_end_of_turn_that_the_base_never_learnt_trains_and_stops(kind, sft, tmp_path, capsys):
    with_twins(tmp_path / "base", kind)
    data = tiny.write(tmp_path / "short.jsonl", [{"prompt": word, "completion": "w9"} for word in tiny.WORDS[:4]])
    assert sft(*LORA, "--data", data, "--steps", 30, "--lr", 0.05, "--save-every", 0) == 0
    assert f"token rows {32 if kind == 'gemma2' else 64}" in capsys.readouterr().out
    assert_round_trip(tmp_path / "out")
    model = from_card(tmp_path / "out/model")
    ids = torch.tensor([[chats.IDS[word] for word in ["<user>", "w1", "<end>", "<assistant>", "w9", "<end>"]]])
    assert model(ids).logits[0, -2].softmax(0)[END] > (0.5 if kind == "llama" else 0.1)  # Gemma 2 caps its logits.
    assert torch.equal(model.generate(input_ids=ids[:, :4], max_new_tokens=9), ids)


@pytest.mark.parametrize("engine", [["--engine", "fsdp"], ["--engine", "deepspeed", "--zero-stage", 3]])
def test_token_rows_and_experts_train_alike_when_sharded(engine, sft, tmp_path):
    with_twins(tmp_path / "base", "mixtral")
    flags = [*LORA, "--optimizer", "sgd", "--lr", 0.5]
    assert sft(*flags) == 0 and sft(*flags, *engine, "--out", tmp_path / "sharded", world=2) == 0
    for file in ("model/adapter_model.safetensors", "merged/model.safetensors"):
        torch.testing.assert_close(*(load_file(tmp_path / out / file) for out in ("sharded", "out")))


def test_a_run_keeps_the_tensors_that_it_began_with(sft, tmp_path, monkeypatch):
    with_twins(tmp_path / "base", "mixtral")
    pin, record = origin.pin, tmp_path / "out/run.json"
    with monkeypatch.context() as patch:  # As a release did that left the choice to PEFT.
        patch.setattr(origin, "pin", lambda *both: pin(*both) | {"all_linear": True, "token_rows": []})
        assert sft(*LORA) == 0
    stored = json.loads(record.read_text())
    del stored["pinned"]["all_linear"], stored["pinned"]["token_rows"]
    record.write_text(json.dumps(stored))
    for steps in (3, 4):
        assert sft(*LORA, "--steps", steps) == 0
    names = " ".join(load_file(tmp_path / "out/model/adapter_model.safetensors"))
    assert "gate.lora_A" in names and "tokens" not in names

    texts = tiny.write(tmp_path / "texts.jsonl", [{"text": "w1 w2"}])
    assert sft(*LORA, "--out", tmp_path / "new") == 0
    assert sft(*LORA, "--out", tmp_path / "new", "--data", texts, "--new-rows", "--steps", 3) == 0
    assert "tokens" in " ".join(load_file(tmp_path / "new/model/adapter_model.safetensors"))


def test_only_the_contradicting_generation_setting_is_lost(sft, tmp_path):
    settings = Path(chats.model(tmp_path / "base"), "generation_config.json")
    settings.write_text(json.dumps({"temperature": 0.5, "eos_token_id": 2, "repetition_penalty": 1.5}))
    assert sft(*LORA, "--max-length", 8) == 0
    for name in ("model", "merged"):
        saved = from_card(tmp_path / "out" / name).generation_config
        assert (saved.eos_token_id, saved.repetition_penalty, saved.temperature) == ([2, END], 1.5, None)
