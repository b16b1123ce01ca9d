"""`--model ADAPTER`, and names on the hub."""

import json
import random
import re
import shutil
from pathlib import Path

import chats
import huggingface_hub
import language_models
import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from wholebatch.errors import InputError
from wholebatch.models import adapters
from wholebatch.models.config import ModelConfig
from wholebatch.recipes.flags import SftSettings
from wholebatch.training.command import parse

ROWS = chats.conversations(random.Random(0), 4)
OWN = {"lora_rank": 2, "lora_alpha": 6, "bits": 4, "quant_type": "fp4", "double_quant": False}
OLD, NEW = "a" * 40, "b" * 40


def sft(model, out, *flags, world=1):
    data = tiny.write(out.with_name("rows.jsonl"), ROWS)
    places = ["--model", model, "--data", data, "--eval-data", data, "--out", out]
    return tiny.command("sft", *places, "--steps", 1, *flags, world=world)


def losses(out):
    return [line["loss"] for line in tiny.lines(out / "eval.jsonl")]


def settings(model, *flags):
    return parse(SftSettings, ["--model", str(model), "--data=d", "--out=o", *flags])


def header(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    flags = ["--lora-rank", 2, "--lora-alpha", 6, "--bits", 4, "--quant-type", "fp4", "--no-double-quant", "--lr", 0.01]
    assert sft(chats.model(home / "base"), home / "first", *flags) == 0
    return home / "first"


@pytest.fixture
def first(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "first")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes a folder the newest commit of a model in an offline cache of the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, name, commit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    return publish


@pytest.mark.parametrize(("world", "engine"), [(1, "ddp"), (2, "fsdp")])
def test_a_second_stage_starts_where_the_first_ended(world, engine, first, tmp_path, capfd):
    (template := first / "model/chat_template.jinja").write_text(template.read_text() + "{# The adapter's. #}")
    out = tmp_path / "second"
    assert sft(first / "model", out, "--merge", "--engine", engine, world=world) == 0
    assert losses(out)[0] == pytest.approx(losses(first)[1], rel=1e-5) != losses(first)[0]
    assert tiny.lines(out / "metrics.jsonl")[0]["lr"] == SftSettings.lora_lr
    assert vars(settings(out / "model")).items() >= OWN.items()
    assert (out / "merged/chat_template.jinja").read_text() == template.read_text()
    assert "an adapter of `base`" in (out / "model/README.md").read_text()
    merged = AutoModelForCausalLM.from_pretrained(out / "merged")
    loss = language_models.per_row_loss(merged, [chats.tokens(row) for row in ROWS])
    assert loss.item() == pytest.approx(losses(out)[1], rel=1e-5)
    if world == 1:
        assert sft(out / "merged", tmp_path / "third", "--lora-rank", 2, "--bits", 4) == 2
        assert f"Go on from --model {out / 'model'}, or leave out --bits" in capfd.readouterr().err
        tensors = load_file(file := first / "model/adapter_model.safetensors")
        save_file({name: x * 2 for name, x in tensors.items()}, file)
        assert sft(first / "model", out) == 2 and "a change in the adapter in --model" in capfd.readouterr().err


@pytest.mark.parametrize("flag", ["--lora-rank=4", "--lora-alpha=4", "--bits=8", "--quant-type=nf4", "--double-quant"])
def test_a_flag_that_contradicts_the_adapter_is_refused(flag, trained):
    with pytest.raises(InputError, match=f"is an adapter that was trained with --(no-)?{flag[2:].partition('=')[0]}"):
        settings(trained / "model", flag)
    assert settings(trained / "model", "--lora-rank=2", "--bits=4").lora_alpha == 6


def test_the_quantisation_is_found_wherever_it_was_written(first):
    places = [first / "model/base_quantization_config.json", first / "model/README.md", first / "run.json"]
    contents = {place: place.read_bytes() for place in places}
    for place in places:
        place.unlink()
    for place, content in contents.items():
        place.write_bytes(content)
        assert vars(settings(first / "model")).items() >= OWN.items()
        place.unlink()
    assert (settings(first / "model").bits, settings(first / "model", "--bits=8").bits) == (None, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"peft_type": "IA3"}, "not LoRA"), ({"base_model_name_or_path": "/gone"}, "'/gone' is not")],
)
def test_an_unusable_adapter_is_refused(change, message, first):
    (file := first / "model/adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        settings(first / "model")


def test_an_adapter_of_plain_peft_on_the_hub_trains_on_the_recorded_commit_of_its_base(publish, tmp_path):
    publish(chats.model(tmp_path / "base"), "owner/base", OLD)
    model = language_models.adapt(AutoModelForCausalLM.from_pretrained("owner/base"), ["q_proj"], revision=OLD)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    publish(tmp_path / "adapter", "owner/adapter", OLD)
    publish(chats.model(tmp_path / "other", "gpt2", template="changed"), "owner/base", NEW)
    out = tmp_path / "out"
    assert sft("owner/adapter", out) == 0
    expected = language_models.per_row_loss(model, [chats.tokens(row) for row in ROWS])
    assert losses(out)[0] == pytest.approx(expected.item(), rel=1e-5)
    saved = json.loads((out / "model/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"], saved["r"]) == ("owner/base", OLD, 4)
    assert header(out / "model")["base_model"] == "owner/base"


def test_another_base_is_refused_until_the_record_is_deleted(first, tmp_path, capsys):
    file, base = first / "model/adapter_config.json", chats.model(tmp_path / "other", initializer_range=0.3)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))
    assert sft(first / "model", tmp_path / "out") == 2 and "trained on other weights" in capsys.readouterr().err
    (first / "model/base_hashes.json").unlink()
    assert sft(first / "model", tmp_path / "out") == 0


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [("a", None, "with --trust-remote-code"), (None, "a", "with --ignore-remote-code"), ("a", "b", "on other code")],
)
def test_other_code_of_the_base_is_refused(before, now, message, tmp_path):
    (tmp_path / adapters.CONFIG).touch()
    config = ModelConfig("base", adapter=str(tmp_path))
    before, now = ({adapters.WEIGHTS: "w"} | ({adapters.CODE: code} if code else {}) for code in (before, now))
    adapters.record_base(tmp_path, config, before, stored_quantised=False)
    with pytest.raises(InputError, match=message):
        adapters.require_same_base(config, now)


def test_an_adapter_for_another_class_is_refused(trained, tmp_path, capsys):
    data = tiny.write(tmp_path / "rows.jsonl", [{"query": f"w{n}", "positive": f"w{n + 2}"} for n in range(2)])
    assert tiny.command("embed", "--model", trained / "model", "--data", data, "--out", tmp_path / "out") == 2
    assert re.search("another class than LlamaModel.*sft --merge", capsys.readouterr().err)


def test_no_adapter_is_trained_on_a_base_that_transformers_misreads(tmp_path, capsys, monkeypatch):
    file = Path(base := chats.model(tmp_path / "base"), "model.safetensors")
    save_file({f"_orig_mod.{name}": x.clone() for name, x in load_file(file).items()}, file, {"format": "pt"})
    assert sft(base, tmp_path / "out", "--lora-rank", 2) == 2 and "Rename its tensors" in capsys.readouterr().err
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    monkeypatch.chdir(base)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert sft(base, tmp_path / "out", "--lora-rank", 2) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "rows", "options", "world"),
    [
        ("llama", 72, {"modules_to_save": ["embed_tokens", "lm_head"]}, 1),
        ("gemma2", 72, {"modules_to_save": ["lm_head"]}, 1),
        ("llama", 65, {"trainable_token_indices": [64]}, 1),
        ("llama", 65, {"targets": ["q_proj", "embed_tokens", "lm_head"]}, 1),
        ("gemma2", 65, {}, 1),
        ("llama", 65, {}, 2),
    ],
)
def test_an_adapter_with_an_added_token_trains_on(kind, rows, options, world, tmp_path):
    template = chats.TEMPLATE.replace("<end>", "<new>")
    base, adapter, out = chats.model(tmp_path / "base", kind, template), tmp_path / "adapter", tmp_path / "out"
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens([f"<x{n}>" for n in range(len(tokenizer), 64)] + ["<new>"], special_tokens=True)
    model.resize_token_embeddings(rows)
    model = language_models.adapt(model, **options)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 20
    model.save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)
    assert sft(adapter, out, "--merge", "--lr", 0.01, "--engine", ["ddp", "fsdp"][world - 1], world=world) == 0

    def loss(model):
        renamed = [
            {k: [64 if x == chats.IDS["<end>"] else x for x in v] for k, v in chats.tokens(row).items()} for row in ROWS
        ]
        return pytest.approx(language_models.per_row_loss(model.eval(), renamed).item(), rel=1e-5)

    assert losses(out)[0] == loss(model)
    for folder in (out / "model", out / "merged"):
        code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        exec(code.replace("path/to/this/folder", str(folder)), names := {})
        assert losses(out)[1] == loss(names["model"])


def test_a_short_name_gets_its_owner_and_its_revision(publish, tmp_path):
    publish(tiny.model(tmp_path / "old"), "sentence-transformers/short", OLD)
    publish(tiny.model(tmp_path / "new", hidden_size=8), "sentence-transformers/short", NEW)
    data = tiny.write(tmp_path / "rows.jsonl", [{"query": f"w{n}", "positive": f"w{n + 2}"} for n in range(2)])
    assert tiny.command("embed", "--model", "short", "--revision", OLD, "--data", data, "--out", tmp_path / "out") == 0
    assert header(tmp_path / "out/model")["base_model"] == "sentence-transformers/short"
    assert json.loads((tmp_path / "out/model/config.json").read_text())["hidden_size"] == 16
