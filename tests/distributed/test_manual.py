"""The code in the pages on engines and on scaling out runs."""

import copy
import random
import re
import shlex
import subprocess
from pathlib import Path

import language_models
import tiny
import torch
import toys
import transformers
from distributed import engines
from torch.distributed.run import get_args_parser

import wholebatch as wb

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


FSDP, DEEPSPEED = blocks("engines.md", "python")
SCRIPTS = [*blocks("engines.md", "bash"), *blocks("scaling-out.md", "bash")]
LINES = [line.rstrip("'") for script in SCRIPTS for line in script.replace("\\\n", "").splitlines()]


def one_step(code):
    model, rows = language_models.build("llama"), language_models.examples()
    twin, batch = copy.deepcopy(model), wb.Rows(rows[toys.place()[0] :: 2], language_models.collate)
    names = {"wb": wb, "torch": torch, "model": model}
    if code is FSDP:
        exec(code, names)
        names["step"].backward(batch)
        found = {name: engines.whole(p.grad) for name, p in model.named_parameters()}
    else:
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        names |= {"deepspeed": engines.import_deepspeed(), "config": config, "batches": [batch]}
        exec(code, names | {"optimizer": torch.optim.SGD(model.parameters(), lr=1.0)})
        found = {name: twin.get_parameter(name) - p for name, p in model.named_parameters()}
    engines.assert_close(found, toys.reference(twin, lambda model: language_models.per_row_loss(model, rows))[1], 1e-4)


def test_the_python_blocks_give_the_gradient_of_one_plain_pass():
    engines.import_deepspeed()
    engines.forked(2, lambda: [one_step(code) for code in (FSDP, DEEPSPEED)])


def test_the_commands_train(tmp_path, monkeypatch):
    """For one step, on two forked processes in place of those that a launcher would start."""
    monkeypatch.chdir(tmp_path)
    tiny.model("MODEL", "llama", transformers.AutoModelForCausalLM)
    generator, commands = random.Random(0), []
    tiny.write(Path("train.jsonl"), [{"text": tiny.text(generator)} for _ in range(4)])
    for index, line in enumerate(line for line in LINES if "wholebatch sft" in line):
        flags = re.sub(r"--nproc \d+", "--nproc 2", line.partition("wholebatch ")[2]).replace("DATA", "train.jsonl")
        commands.append([*re.sub(r"--out \S+", f"--out {index}", flags).split(), "--steps", 1, "--samples", 0])
    engines.import_deepspeed()
    assert engines.forked(2, lambda: [tiny.command(*words) for words in commands]) == [[0] * 5] * 2
    assert [len(tiny.lines(Path(f"{index}/metrics.jsonl"))) for index in range(5)] == [1] * 5


def test_torchrun_takes_the_flags():
    [line] = [line for line in LINES if "torchrun" in line]
    parsed = get_args_parser().parse_args(shlex.split(line.partition("torchrun")[2]))
    assert parsed.module and parsed.training_script == "wholebatch"


def test_the_scripts_parse():
    for script in SCRIPTS:
        assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
