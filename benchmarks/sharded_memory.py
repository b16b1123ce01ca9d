"""Peak memory of each process of `wholebatch sft`, by engine and process count.

A run loads a randomly initialised Llama from bf16 files, trains all its weights with AdamW for two steps, saves a
checkpoint and exports the model. The peak is that of the process's whole life, libraries and mapped files included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import peak_bytes

WORDS = 8000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", choices=["ddp", "fsdp", "deepspeed"], default=["fsdp"])
    parser.add_argument("--processes", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=24, help="each has 12.8 million parameters")
    parser.add_argument("--resume", action="store_true", help="also resume from the checkpoint, for one more step")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"{prepare(folder, options.layers) / 1e6:.0f} million parameters\n")
        print("| Engine | Processes | Run | First process | Largest other | Losses |\n" + "| --- " * 6 + "|")
        for engine in options.engines:
            for count in options.processes:
                with tempfile.TemporaryDirectory(dir=folder) as out:
                    for run, steps in [("new", 2), ("resumed", 3)][: 1 + options.resume]:
                        first, *others = measure(folder, Path(out), count, steps, ["--engine", engine, *flags])
                        other = f"{max(others) / 1e9:.2f} GB" if others else ""
                        lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
                        losses = ", ".join(f"{json.loads(line)['loss']:.4f}" for line in lines)
                        print(f"| {engine} | {count} | {run} | {first / 1e9:.2f} GB | {other} | {losses} |", flush=True)


def prepare(folder, layers):
    """Write the model and the data, and return the number of parameters."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["</s>", *(f"w{number}" for number in range(1, WORDS))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "model")
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": layers}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, eos_token_id=0, **sizes))
    model.bfloat16().save_pretrained(folder / "model")
    generator = random.Random(0)
    rows = [{"text": " ".join(generator.choices(words[1:], k=15))} for _ in range(12)]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model.num_parameters()


def measure(folder, out, count, steps, flags):
    """Each process's peak, in bytes."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    paths = [f"--model={folder / 'model'}", f"--data={folder / 'data.jsonl'}", f"--out={out}"]
    fixed = [f"--steps={steps}", "--batch-size=4", "--schedule=constant", "--samples=0", "--checkpointing=off"]
    done = subprocess.run([*launcher, __file__, folder, "sft", *paths, *fixed, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [int((folder / f"peak-{rank}").read_text()) for rank in range(count)]


def worker(folder, *arguments):
    from wholebatch import cli

    try:
        cli.main(arguments)
    finally:
        Path(folder, f"peak-{os.environ['RANK']}").write_text(str(peak_bytes()))


if __name__ == "__main__":
    worker(*sys.argv[1:]) if "RANK" in os.environ else main()
