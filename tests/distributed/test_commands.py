"""The training commands under each engine, against the same command in one plain process."""

import copy
import json
import random
from pathlib import Path

import datasets
import pytest
import tiny
import tiny_towers
import torch
import toys
import transformers
from distributed import engines
from runs import strategy_of
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import wholebatch as wb
from wholebatch.distributed.communicator import Communicator
from wholebatch.training import checkpoints, files

LAYOUTS = {
    "fsdp": ["--engine", "fsdp"],
    "zero1": ["--engine", "deepspeed", "--zero-stage", 1],
    "zero2-offload": ["--engine", "deepspeed", "--zero-stage", 2, "--offload"],
    "zero3": ["--engine", "deepspeed"],
    "zero3-offload": ["--engine", "deepspeed", "--offload"],
    "fsdp-offload": ["--engine", "fsdp", "--offload"],
    "ddp": [],
}
COMMON = ["--batch-size", 5, "--dropout", 0, "--schedule", "constant", "--max-grad-norm", 0.5, "--micro-tokens", 32]
SGD = ["--optimizer", "sgd", "--lr", 0.1]
QLORA = ["--lora-rank", 2, "--bits", 4]
RUNS = {
    "sft": ("sft", "tied-twice", [*SGD, "--weight-decay", 0.1, "--samples", 1, "--sample-tokens", 2]),
    "sft-qlora": ("sft", "llama", [*SGD, *QLORA, "--merge", "--checkpointing", "on", "--samples", 0]),
    "embed": ("embed", "bert", [*SGD, "--learn-scale", "--weight-decay", 0.1]),  # No row uses the pooler.
    "embed-dense": ("embed", "dense", [*SGD, "--weight-decay", 0.1]),
    "embed-8-bits": ("embed", "bert", [*SGD, "--lora-rank", 2, "--bits", 8]),
    "prefer": ("prefer", "clip", [*SGD, "--in-batch-negatives"]),
    "prefer-qlora": ("prefer", "siglip", [*SGD, *QLORA]),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("commands"), random.Random(0)
    tiny.model(folder / "llama", "llama", transformers.AutoModelForCausalLM, tie_word_embeddings=True)
    tiny.model(folder / "tied-twice", "llama", transformers.AutoModelForCausalLM, tie_word_embeddings=True)
    stored = load_file(file := folder / "tied-twice/model.safetensors")
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, file)  # As Qwen3-0.6B does.
    tiny.model(folder / "bert")
    parts = [*SentenceTransformer(str(folder / "bert"), device="cpu"), modules.Dense(16, 8)]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder / "dense"), create_model_card=False)
    for kind in ("clip", "siglip"):
        tiny_towers.saved(folder / kind, kind)
    tiny.write(folder / "sft.jsonl", [{"text": tiny.text(generator)} for _ in range(11)])
    tiny.write(folder / "embed.jsonl", [{k: tiny.text(generator) for k in ("query", "positive")} for _ in range(11)])
    tiny_towers.parquet(folder / "prefer.parquet", tiny_towers.choices())
    for name in ("sft", "embed"):
        tiny.write(folder / f"{name}-eval.jsonl", tiny.lines(folder / f"{name}.jsonl")[:3])
    tiny_towers.parquet(folder / "prefer-eval.parquet", tiny_towers.choices(3))
    engines.import_deepspeed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
        yield folder


def arguments(home, out, command, model, flags, steps=3):
    """Three steps are an epoch, and the last has one row, so that a process has none."""
    data = next(home.glob(f"{command}.*"))
    paths = [
        "--model",
        home / model,
        "--data",
        data,
        "--eval-data",
        data.with_stem(f"{command}-eval"),
        "--out",
        home / out,
    ]
    return [command, *paths, *COMMON, "--steps", steps, *flags]


def alone(home, name, *run, **options):
    if not (home / name).exists():
        assert tiny.command(*arguments(home, name, *run, **options)) == 0
    return home / name


def spread(world, *commands):
    assert engines.forked(world, lambda: {tiny.command(*words) for words in commands}) == [{0}] * world


def assert_same_run(found: Path, expected: Path, tolerance=1e-4):
    for log in ("metrics.jsonl", "eval.jsonl"):
        ours, theirs = ({line["step"]: line for line in tiny.lines(out / log)} for out in (found, expected))
        for step, line in theirs.items():
            numbers = {key: line[key] for key in ("loss", "grad_norm", "rows") if key in line}
            assert {key: ours[step][key] for key in numbers} == pytest.approx(numbers, rel=tolerance), (log, step)
    exported = [file.relative_to(expected) for file in expected.glob("m*/**/*") if file.is_file()]
    assert sorted(exported) == sorted(file.relative_to(found) for file in found.glob("m*/**/*") if file.is_file())
    for file in exported:
        if file.suffix == ".safetensors":
            ours, theirs = load_file(found / file), load_file(expected / file)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 10)
        elif file.name in ("config.json", "modules.json"):
            ours, theirs = (json.loads((out / file).read_text()) for out in (found, expected))
            if "tie_threshold" in theirs:
                assert ours.pop("tie_threshold") == pytest.approx(theirs.pop("tie_threshold"), abs=tolerance)
            assert ours == theirs


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *(("fsdp", name) for name in ("sft", "sft-qlora", "embed", "embed-8-bits")),
        *(("zero3", name) for name in ("sft-qlora", "embed", "prefer")),
        ("fsdp-offload", "prefer"),
        ("zero1", "prefer-qlora"),
        ("zero1", "embed-dense"),
    ],
)
def test_a_run_equals_one_process(home, layout, name):
    command, model, flags = RUNS[name]
    words = arguments(home, f"{name}-{layout}", command, model, flags + LAYOUTS[layout])
    expected = alone(home, name, *RUNS[name])
    spread(2, words)
    assert_same_run(home / f"{name}-{layout}", expected)


def test_a_run_resumes_on_other_engines_and_process_counts(home):
    legs = [("fsdp", 2), ("ddp", 1), ("fsdp", 3), ("zero3", 2), ("zero3-offload", 3), ("zero1", 2), ("fsdp", 1)]
    flags = ["--lr", 1e-2, "--weight-decay", 0.1, "--samples", 0]
    expected = alone(home, "unbroken", "sft", "llama", flags, steps=len(legs))
    for leg, (layout, world) in enumerate(legs, 1):
        spread(world, arguments(home, "broken", "sft", "llama", flags + LAYOUTS[layout], steps=leg))
    assert_same_run(home / "broken", expected, 1e-3)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero2-offload"])
def test_fp16_redoes_the_steps_that_overflow_and_resumes_with_its_scale(home, layout):
    flags, out = ["--lr", 0, "--learn-scale"], home / f"fp16-{layout}"
    expected = tiny.lines(alone(home, "fp32", "embed", "bert", flags, steps=9) / "metrics.jsonl")
    flags += ["--precision", "fp16", *LAYOUTS[layout]]
    spread(2, *(arguments(home, out, "embed", "bert", flags, steps=steps) for steps in (8, 9)))
    found = tiny.lines(out / "metrics.jsonl")
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.02)
    manifest = json.loads((out / "checkpoints/step-9/checkpoint.json").read_text())
    assert manifest["values"]["scaler"]["scale"] in [2**power for power in range(12, 16)]


def discarding(stage):
    """The gradient of a discarded step, the very first, must reach neither the weights nor the optimizer."""
    model, rows = toys.Tagger().float(), toys.examples(random.Random(0), 4)
    twin, strategy = copy.deepcopy(model), strategy_of(model, engine="deepspeed", zero_stage=stage)
    step = wb.Step(strategy.model, toys.tagging())
    step.backward(toys.collate(rows[:2]))
    strategy.gradient_norm()
    strategy.discard(measured=True)
    step.backward(toys.collate(rows[2:]))
    strategy.update(1e-3, strategy.gradient_norm(), 0)
    _, expected = toys.reference(twin, toys.plain_tagging(rows[2:]))
    state = strategy.state()[0]
    found = {name: 10 * state[f"optimizer/exp_avg/{name}"].full_tensor() for name in expected}
    engines.assert_close(found, expected, 1e-5)


def test_deepspeed_forgets_a_discarded_step():
    engines.import_deepspeed()
    engines.forked(2, lambda: [discarding(stage) for stage in (1, 2, 3)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--engine", "fsdp", "--optimizer", "adamw-8bit"], "--optimizer adamw-8bit cannot run"),
        (["--engine", "deepspeed", "--optimizer", "adafactor"], "--optimizer adafactor cannot run"),
        (["--engine", "fsdp", "--zero-stage", 2], "--zero-stage is for --engine deepspeed"),
        (["--offload"], "--offload needs"),
    ],
)
def test_impossible_layouts_are_refused_by_name(home, capsys, flags, message):
    assert tiny.command(*arguments(home, "refused", "sft", "llama", flags)) == 2
    assert message in capsys.readouterr().err


def test_a_model_that_is_stored_quantised_is_not_sharded(home, capfd):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(home / "llama", quantization_config=bits)
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(home / "stored")
    words = arguments(home, "refused", "sft", "stored", ["--lora-rank", 2, "--engine", "deepspeed"])
    assert tiny.command(*words, world=2) == 2
    assert "is stored quantised" in capfd.readouterr().err


def test_processes_that_read_different_weights_are_refused(home, capfd):
    def run():
        model = ["llama", "tied-twice"][Communicator().rank]
        return tiny.command(*arguments(home, "refused", "sft", model, LAYOUTS["fsdp"]))

    assert engines.forked(2, run) == [1, 1] and "Ranks 0 and 1 read different weights" in capfd.readouterr().err


def test_processes_on_one_disk_share_the_checksums_of_a_checkpoint(tmp_path, monkeypatch):
    def files_read():
        comm, read, checksum = Communicator(), [], files.checksum
        files.checksum = lambda file: read.append(file.name) or checksum(file)
        stored = checkpoints.Checkpoints(tmp_path / "checkpoints", comm, files.OwnFiles(tmp_path))
        stored.save(1, strategy_of(toys.Tagger()), {})
        assert stored.newest().step == 1
        return [name for name in read if name.endswith(".safetensors")]

    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 1)
    (tmp_path / files.PRIVATE).mkdir()
    first, second = engines.forked(2, files_read)
    names = [file.name for file in (tmp_path / "checkpoints/step-1").glob("*.safetensors")]
    assert sorted(first + second) == sorted(names * 2) and abs(len(first) - len(second)) <= 2 < len(names)
