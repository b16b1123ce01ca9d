"""`wholebatch sft` against the plain computation: every row alone, through the model's own forward."""

import math
import random

import chats
import language_models
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

ARCHITECTURES = ["llama", "gemma2", "cohere", "granite", "mistral", "gpt2", "opt", "phi", "bloom", "lfm2", "mamba"]
ROWS = chats.conversations(random.Random(0), 11)
SGD = ["--optimizer", "sgd", "--lr", 0.1, "--schedule", "constant", "--max-grad-norm", 0, "--no-shuffle"]
RUN = [*SGD, "--batch-size", 5, "--samples", 0, "--save-every", 0]  # The last batch leaves a second process no row.
LORA = ["--lora-rank", 4]


def plain_run(model, rows, sequences=None, **options):
    """The loss, gradient norm and tokens of each step of `RUN`."""
    optimizer, found = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), []
    for start in range(0, len(rows), 5):
        some = rows[start : start + 5]
        batch = [x for row in some for x in (sequences(row) if sequences else [chats.tokens(row, **options)])]
        loss = language_models.per_row_loss(model, batch)
        loss.backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
        found += [loss.item(), norm.item(), sum(len(row["input_ids"]) for row in batch)]
        optimizer.step()
        optimizer.zero_grad()
    return found


def curve(out):
    return [line[name] for line in tiny.lines(out / "metrics.jsonl") for name in ("loss", "grad_norm", "tokens")]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([chats.tokens(ROWS[0])["input_ids"]]), use_cache=False).logits


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def dequantised(folder, flags):
    """The model with plain layers that hold what bitsandbytes keeps of its weights."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    if "--bits" not in flags:
        return model
    config = BitsAndBytesConfig(
        load_in_4bit="4" in flags,
        load_in_8bit="8" in flags,
        bnb_4bit_quant_type="fp4" if "fp4" in flags else "nf4",
        bnb_4bit_use_double_quant="--no-double-quant" not in flags,
    )
    small = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for name, layer in small.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            weight, plain = peft.utils.integrations.dequantize_module_weight(layer), model.get_submodule(name)
            plain.weight.data = weight if isinstance(plain, torch.nn.Linear) else weight.T.contiguous()
    return model


@pytest.fixture
def data(tmp_path):
    return tiny.write(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_layout_equals_the_plain_run(kind, data, tmp_path):
    folder = chats.model(tmp_path / "base", kind)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    expected = plain_run(model, ROWS)
    for world, layout in [(1, []), (2, ["--micro-tokens", 40])]:
        out = tmp_path / f"out-{world}"
        assert tiny.command("sft", "--model", folder, "--data", data, "--out", out, *RUN, *layout, world=world) == 0
        assert curve(out) == pytest.approx(expected, rel=1e-4)
        assert distance(logits(AutoModelForCausalLM.from_pretrained(out / "model")), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--train-on-prompt"], {"prompt": True}),
        (["--max-length", 11], {"limit": 11}),
        (["--checkpointing", "on", "--micro-tokens", 1], {}),
    ],
)
def test_flags_equal_their_plain_meaning(flags, options, data, tmp_path):
    folder = chats.model(tmp_path / "base")
    assert tiny.command("sft", "--model", folder, "--data", data, "--out", tmp_path / "out", *RUN, *flags) == 0
    expected = plain_run(AutoModelForCausalLM.from_pretrained(folder), ROWS, **options)
    assert curve(tmp_path / "out") == pytest.approx(expected, rel=1e-4)


def test_each_answer_is_trained_behind_its_own_prompt_where_the_template_rewrites_history(data, tmp_path, capsys):
    template = chats.TEMPLATE.replace("<end>", "{{ '<end>' if loop.last or turn.role == 'user' else '</s>' }}")
    folder, out = chats.model(tmp_path / "base", template=template), tmp_path / "out"

    def sequences(row):
        for end in range(2, len(row["messages"]) + 1, 2):
            ids = chats.tokens({"messages": row["messages"][:end]})["input_ids"]
            start = len(chats.tokens({"messages": row["messages"][: end - 1]})["input_ids"]) + 1
            if end == 4:
                ids[len(chats.tokens({"messages": row["messages"][:2]})["input_ids"]) - 1] = chats.IDS["</s>"]
            yield {"input_ids": ids, "labels": [-100] * start + ids[start:]}

    flags = ["sft", "--model", folder, "--data", data, "--eval-data", data, *RUN]
    assert tiny.command(*flags, "--dry-run") == 0
    assert ", sequence 2 of 2: " in capsys.readouterr().out
    assert tiny.command(*flags, "--out", out, "--samples", 3, world=2) == 0
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert curve(out) == pytest.approx(plain_run(model, ROWS, sequences), rel=1e-4)
    loss = language_models.per_row_loss(model, [one for row in ROWS for one in sequences(row)])
    assert tiny.lines(out / "eval.jsonl")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_no_fast_runs_padded_rows_to_the_same_result(data, tmp_path):
    folder, rows, curves = chats.model(tmp_path / "base"), {}, {}

    def record(module, args):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            rows.setdefault(flag, len(args[0]))

    for flag in ("--fast", "--no-fast"):
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            assert tiny.command("sft", "--model", folder, "--data", data, f"--out={tmp_path / flag}", *RUN, flag) == 0
        curves[flag] = curve(tmp_path / flag)
    assert rows == {"--fast": 1, "--no-fast": 5}
    assert curves["--no-fast"] == pytest.approx(curves["--fast"], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", ""),
        ("llama", "--bits 4"),
        ("llama", "--bits 4 --quant-type fp4 --no-double-quant"),
        ("llama", "--bits 8"),
        ("gpt2", ""),  # Its layers hold their weights transposed, and its head is tied.
        ("gpt2", "--bits 4"),
        ("gpt2", "--bits 8"),
    ],
)
def test_adapters_train_as_on_the_dequantised_model_and_merge_into_it(kind, flags, data, tmp_path):
    folder, flags = chats.model(tmp_path / "base", kind), flags.split()
    command = ["sft", "--model", folder, "--data", data, "--eval-data", data, *RUN, *LORA, *flags]
    assert tiny.command(*command, "--out", tmp_path / "start", "--lr", 0, "--steps", 1) == 0
    base = dequantised(folder, flags)
    untrained = logits(base)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "start/model", is_trainable=True)
    expected = plain_run(model, ROWS)
    held_out = language_models.per_row_loss(model, map(chats.tokens, ROWS)).item()
    assert distance(logits(model), untrained) > 0.05

    for world, layout in [(1, []), (2, ["--micro-tokens", 40, "--checkpointing", "on"])]:
        out = tmp_path / f"out-{world}"
        assert tiny.command(*command, "--out", out, "--merge", *layout, world=world) == 0
        assert curve(out) == pytest.approx(expected, rel=1e-4)
        assert tiny.lines(out / "eval.jsonl")[-1]["loss"] == pytest.approx(held_out, rel=1e-4)
        merged, report = AutoModelForCausalLM.from_pretrained(out / "merged", output_loading_info=True)
        assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
        assert distance(logits(merged), logits(model)) < 1e-4
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == (kind == "gpt2")
    prompt = AutoTokenizer.from_pretrained(out / "model").apply_chat_template(ROWS[0]["messages"], return_tensors="pt")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "model")
    assert adapted.generate(**prompt, max_new_tokens=2).shape[1] > prompt["input_ids"].shape[1]


@pytest.mark.parametrize(
    ("kind", "flags"), [("mamba", []), ("lfm2", []), ("mixtral", []), ("mixtral", ["--bits", "4"])]
)
def test_adapters_of_unusual_layers_load_and_merge(kind, flags, data, tmp_path):
    folder, out = chats.model(tmp_path / "base", kind), tmp_path / "out"
    command = ["sft", "--model", folder, "--data", data, "--eval-data", data, "--out", out, *RUN, *LORA]
    assert tiny.command(*command, "--merge", "--samples", 2, "--sample-tokens", 2, *flags) == 0
    adapted = peft.PeftModel.from_pretrained(dequantised(folder, flags), out / "model")
    assert distance(logits(adapted), logits(dequantised(folder, flags))) > 0.01
    assert distance(logits(AutoModelForCausalLM.from_pretrained(out / "merged")), logits(adapted)) < 1e-4
    expected = language_models.per_row_loss(adapted, map(chats.tokens, ROWS)).item()
    assert tiny.lines(out / "eval.jsonl")[-1]["loss"] == pytest.approx(expected, rel=1e-5)
    assert "After training" in (out / "report.html").read_text()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision, data, tmp_path):
    folder = chats.model(tmp_path / "base")
    # Weights that every precision can hold are quantised alike in all.
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    command = ["sft", "--model", folder, "--data", data, *RUN, *LORA, "--lr", 0.01, "--merge"]
    for bits in (4, 8):
        full, half = tmp_path / f"full-{bits}", tmp_path / f"half-{bits}"
        assert tiny.command(*command, "--bits", bits, "--out", full) == 0
        assert tiny.command(*command, "--bits", bits, "--out", half, "--precision", precision) == 0
        assert curve(half)[::3] == pytest.approx(curve(full)[::3], rel=0.02)
        assert {x.dtype for x in load_file(half / "model/adapter_model.safetensors").values()} == {torch.float32}
        assert {x.dtype.itemsize for x in load_file(half / "merged/model.safetensors").values()} == {4}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adafactor", "adamw-8bit", "paged-adamw", "paged-adamw-8bit"])
def test_a_resumed_run_equals_an_unbroken_one(optimizer, data, tmp_path):
    # bitsandbytes keeps the state of tensors under 4,096 numbers in 32 bits.
    folder = chats.model(tmp_path / "base", intermediate_size=128)
    command = ["sft", "--model", folder, "--data", data, "--batch-size", 5, "--samples", 0, "--dropout", 0.1]
    command += [
        "--optimizer",
        optimizer,
        "--lr",
        0.2 if optimizer == "sgd" else 0.01,
        "--schedule",
        "constant",
        "--no-shuffle",
    ]
    assert tiny.command(*command, "--out", tmp_path / "whole", "--steps", 7) == 0
    for steps in (4, 7):
        assert tiny.command(*command, "--out", tmp_path / "parts", "--steps", steps) == 0
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
    assert curve(tmp_path / "whole")[-3] < curve(tmp_path / "whole")[0]
    [stored] = (tmp_path / "parts/checkpoints/step-7").glob("*.safetensors")
    assert any(x.dtype == torch.uint8 for x in load_file(stored).values()) == optimizer.endswith("8bit")


def test_qlora_resumes_on_two_processes_and_merges_afterwards(data, tmp_path):
    folder = chats.model(tmp_path / "base", intermediate_size=128)
    command = ["sft", "--model", folder, "--data", data, "--batch-size", 5, "--samples", 0, "--schedule", "constant"]
    command += ["--bits", 4, "--lora-rank", 32, "--optimizer", "paged-adamw-8bit", "--lr", 0.003]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert tiny.command(*command, "--out", whole, "--steps", 6, "--merge") == 0
    assert tiny.command(*command, "--out", parts, "--steps", 4) == 0
    assert tiny.command(*command, "--out", parts, "--steps", 6, world=2) == 0
    assert curve(parts) == pytest.approx(curve(whole), rel=1e-4)

    log = (parts / "metrics.jsonl").read_text()
    assert tiny.command(*command, "--out", parts, "--steps", 6, "--merge") == 0
    assert (parts / "metrics.jsonl").read_text() == log
    merged = [logits(AutoModelForCausalLM.from_pretrained(out / "merged")) for out in (whole, parts)]
    assert distance(*merged) < 1e-3
    assert tiny.command(*command, "--out", parts, "--steps", 7) == 0
    assert distance(logits(AutoModelForCausalLM.from_pretrained(parts / "merged")), merged[1]) > 1e-2


def test_evaluation_weighs_every_target_alike(data, tmp_path, monkeypatch):
    monkeypatch.setattr("wholebatch.recipes.language._EVAL_CHUNK", 5)
    rows = [*ROWS[:5], *[{"messages": ROWS[0]["messages"][:1]}] * 5, ROWS[5]]  # One chunk has no target.
    folder, out = chats.model(tmp_path / "base", attention_dropout=0.5), tmp_path / "out"
    held_out = tiny.write(tmp_path / "held.jsonl", rows)
    assert (
        tiny.command("sft", "--model", folder, "--data", data, "--eval-data", held_out, "--out", out, *RUN, world=2)
        == 0
    )
    for line, source in zip(tiny.lines(out / "eval.jsonl"), (folder, out / "model"), strict=True):
        loss = language_models.per_row_loss(
            AutoModelForCausalLM.from_pretrained(source), map(chats.tokens, rows)
        ).item()
        assert (line["loss"], line["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
