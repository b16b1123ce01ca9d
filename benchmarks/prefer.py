"""`wholebatch prefer` beside a plain DDP loop: seconds per step, waiting for data, peak memory and losses.

    python benchmarks/prefer.py nlvr/train.parquet

The file has Pick-a-Pic's columns, with the images' bytes. The model is SigLIP with its real processor and image size,
but narrowed and shortened so that a CPU can run it. Both contenders get the same batches, micro-batches, processes and
number of decoding workers. Memory is the peak of the first process, without the plain loop's worker processes.
The last step is not timed either, since no images are decoded during it.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import harness

RATE = 1e-4


def prepare(options, folder):
    """The model, and the rows in a random order, as many as fill whole batches."""
    import pyarrow.parquet as pq
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(options.model)
    for tower in (config.text_config, config.vision_config):
        tower.hidden_size, tower.intermediate_size = options.width, 4 * options.width
        tower.num_hidden_layers, tower.num_attention_heads = options.layers, options.width // 64
    config.text_config.projection_size = options.width
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(2.3)
    model.save_pretrained(folder / "model")
    transformers.AutoProcessor.from_pretrained(options.model).save_pretrained(folder / "model")
    table = pq.read_table(options.data)
    for size in options.batch_sizes:
        needed = size * steps(options, size)
        order = torch.cat([torch.randperm(len(table)) for _ in range(needed // len(table) + 1)])
        pq.write_table(table.take(order[:needed].numpy()), folder / f"{size}.parquet")
    print(f"{model.num_parameters() / 1e6:.1f} M parameters\n")


def steps(options, size):
    """Smaller batches get more steps, since theirs are short."""
    return options.steps * (1 if size == max(options.batch_sizes) else 3)


def plain_ddp(options, folder, size):
    import datasets
    import torch
    import torch.distributed as dist
    import torch.nn.functional as F
    import transformers
    from PIL import Image

    dist.init_process_group("gloo")
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    module = transformers.AutoModel.from_pretrained(folder / "model").train()
    module.logit_bias.requires_grad_(False)
    model = torch.nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0, fused=True)
    data = datasets.Dataset.from_parquet(str(folder / f"{size}.parquet"))
    weights = 1 / torch.tensor(data["num_example_per_prompt"][:]).view(-1, size)

    def collate(rows):
        images = [Image.open(io.BytesIO(row[side])).convert("RGB") for side in ("jpg_0", "jpg_1") for row in rows]
        captions = [row["caption"] for row in rows]
        inputs = processor(text=captions, images=images, padding="max_length", truncation=True, return_tensors="pt")
        columns = torch.tensor([[row["label_0"], row["label_1"], 1 / row["num_example_per_prompt"]] for row in rows])
        return inputs, columns[:, :2], columns[:, 2]

    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    loader = iter(
        torch.utils.data.DataLoader(data, options.micro_rows, sampler=sampler, collate_fn=collate, num_workers=1)
    )
    passes, log = size // (options.micro_rows * options.processes), []
    for step in range(steps(options, size)):
        began, waited, total = time.perf_counter(), 0, torch.zeros(())
        for index in range(passes):
            asked = time.perf_counter()
            inputs, label, weight = next(loader)
            waited += time.perf_counter() - asked
            with model.no_sync() if index < passes - 1 else nullcontext():
                scores = model(**inputs).logits_per_text.view(len(label), 2, -1).diagonal(0, 0, 2).T
                losses = F.kl_div(scores.log_softmax(1), label, reduction="none").sum(1)
                loss = (losses * weight).sum() / weights[step].sum()
                (loss * options.processes).backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        log.append({"loss": total.item(), "seconds": time.perf_counter() - began, "waited": waited})
    return log


def wholebatch(options, folder, size):
    import transformers

    from wholebatch import cli
    from wholebatch.training import prefetcher

    waits, take = [], prefetcher.Prefetcher.take

    def timed(self):
        asked = time.perf_counter()
        item = take(self)
        waits.append(time.perf_counter() - asked)
        return item

    prefetcher.Prefetcher.take = timed
    config = transformers.AutoConfig.from_pretrained(folder / "model")
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    tokens = options.micro_rows * (config.text_config.max_position_embeddings + 2 * patches)
    out = folder / f"out-{options.child}"
    flags = {"model": folder / "model", "data": folder / f"{size}.parquet", "out": out, "batch-size": size}
    flags |= {"lr": RATE, "schedule": "constant", "micro-tokens": tokens, "workers": 1, "save-every": 0}
    try:
        cli.main(["prefer", *(f"--{name}={value}" for name, value in flags.items()), "--no-shuffle"])
    except SystemExit as stop:
        if stop.code:
            raise
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line | {"waited": waited} for line, waited in zip(lines, waits, strict=True)]


CONTENDERS = {"plain DDP": plain_ddp, "wholebatch": wholebatch}


def measure(options, folder, name, size, turn):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
    task = ["--child", f"{name}@{size}@{turn}", "--folder", folder]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    words = [*launcher, f"--nproc-per-node={options.processes}", *sys.argv, *task]
    child = subprocess.run(words, capture_output=True, text=True, env=environment)
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr}")
    return json.loads((folder / "result.json").read_text())


def child(options):
    name, size, _ = options.child.split("@")
    log = CONTENDERS[name](options, options.folder, int(size))
    if os.environ["RANK"] == "0":
        seconds, waited = ([line[key] for line in log[1:-1]] for key in ("seconds", "waited"))
        result = {"seconds": seconds, "waiting": sum(waited) / sum(seconds), "peak_bytes": harness.peak_bytes()}
        (options.folder / "result.json").write_text(json.dumps(result | {"losses": [line["loss"] for line in log]}))


def main():
    parser = harness.parser(__doc__, CONTENDERS, steps=4)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 320])
    parser.add_argument("--micro-rows", type=int, default=4)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 3 or any(size % (options.micro_rows * options.processes) for size in options.batch_sizes):
        parser.error("--steps must be at least 3, and --micro-rows × --processes must divide every batch size")
    if options.child:
        return child(options)
    everything = {}
    with tempfile.TemporaryDirectory() as name:
        prepare(options, folder := Path(name))
        run = partial(measure, options, folder)
        for size in options.batch_sizes:
            results = everything[size] = {name: [] for name in options.contenders}
            for turn in range(options.rounds):
                for name, runs in results.items():
                    runs.append(run(name, size, turn))
            waits = (f"{name} {statistics.mean(r['waiting'] for r in runs):.2%}" for name, runs in results.items())
            print(f"Batch {size}\n\n{harness.table(results)}\n\nWaiting for data: {', '.join(waits)}\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(everything, indent=2))


if __name__ == "__main__":
    main()
