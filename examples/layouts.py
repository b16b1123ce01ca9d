"""One `wholebatch sft` run on three layouts, beside a loop that averages each micro-batch's mean loss.

    python examples/layouts.py [PLOT.png]

The model is a tiny random Llama, and its task is to count on from a number: to the next one, or for a long way.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from wholebatch import cli

STEPS, BATCH, RATE = 40, 4, 0.003
LAYOUTS = {
    "1 process × 4 rows": [],
    "2 processes × 2 rows": ["--nproc", "2"],
    "1 process × 1 row, accumulated": ["--micro-tokens", "1"],  # A row over the limit runs alone.
}
NAIVE = "mean of means, 1 row accumulated"


def prepare(folder):
    words = ["<unk>", "</s>", "next", "count", *map(str, range(60))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")

    generator, rows = random.Random(0), []
    for _ in range(STEPS * BATCH):
        start, (task, length) = generator.randrange(30), generator.choice([("next", 1), ("count", 30)])
        answer = " ".join(str(start + offset + 1) for offset in range(length))
        rows.append({"prompt": f"{task} {start}", "completion": answer})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def with_wholebatch(folder, out, layout):
    flags = ["sft", "--model", folder / "base", "--data", folder / "rows.jsonl", "--out", out, "--batch-size", BATCH]
    flags += ["--lr", RATE, "--schedule", "constant", "--max-grad-norm", 0, "--no-shuffle", "--samples", 0, *layout]
    try:
        cli.main([str(flag) for flag in flags])
    except SystemExit as stop:
        if stop.code:
            raise
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def with_mean_of_means(folder, rows):
    """The usual accumulation loop. A row with two targets weighs as much in it as a row with thirty-one."""
    model, tokenizer = (kind.from_pretrained(folder / "base") for kind in (AutoModelForCausalLM, AutoTokenizer))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0), []
    for start in range(0, len(rows), BATCH):
        losses.append(0.0)
        for row in rows[start : start + BATCH]:
            prompt, answer = tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"] + " </s>")
            labels = torch.tensor([[-100] * len(prompt) + answer])
            loss = model(torch.tensor([prompt + answer]), labels=labels).loss / BATCH
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


def plot(curves, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps, first = range(1, STEPS + 1), next(iter(curves.values()))
    styles = [{"lw": 6, "c": "#b5cdf2"}, {"lw": 1.5, "c": "#2563c9"}, {"ls": "", "marker": ".", "c": "#1c2024"}]
    for (name, losses), style in zip(curves.items(), [*styles, {"lw": 1.5, "c": "#c22f2f"}], strict=True):
        left.plot(steps, losses, label=name, **style)
        if losses is not first:
            right.plot(steps, [abs(a - b) for a, b in zip(losses, first, strict=True)], **style)
    left.set(title="Training loss, global batch of 4 rows", xlabel="step", ylim=(0, None))
    left.legend(frameon=False, loc="lower left", fontsize=8.5)
    right.set_yscale("symlog", linthresh=1e-7)
    right.set(title=f"Distance from {next(iter(curves))}", xlabel="step", ylim=(-2e-8, 10))
    figure.savefig(path, dpi=110)


def main(path):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows = prepare(folder)
        curves = {
            name: with_wholebatch(folder, folder / f"out-{number}", layout)
            for number, (name, layout) in enumerate(LAYOUTS.items())
        }
        curves[NAIVE] = with_mean_of_means(folder, rows)
    plot(curves, path)
    first, *others = curves
    for name in others:
        distance = max(abs(a - b) for a, b in zip(curves[name], curves[first], strict=True))
        print(f"{name}: at most {distance:.1e} from {first}")
    return curves


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "layouts.png")
