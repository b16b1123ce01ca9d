"""Two hosts on a slow link, made of network namespaces on this machine. It needs root, `ip` and `tc`.

    python benchmarks/two_hosts.py medquad/train.jsonl

First it trains `wholebatch embed` on both hosts, which share no output folder, and compares the curve with that of
one process. Then it measures a DDP loop that synchronises every micro-batch, the same loop with `no_sync`, and
`wb.Step`, on the same rows.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for examples, and reachable only inside the namespaces.
MICRO_ROWS, PASSES, STEPS = 8, 8, 4


@contextlib.contextmanager
def hosts(rate):
    names = [f"wholebatch-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"ip netns add {name}" for name in names]
    commands.append(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [f"ip -n {name} addr add {address}/24 dev wire", f"ip -n {name} link set wire up"]
        commands += [f"ip -n {name} link set lo up"]
        commands += [f"tc -n {name} qdisc add dev wire root tbf rate {rate} burst 64kb latency 100ms"]
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def torchrun(names, arguments):
    """Run `arguments(host)` on both hosts, and return the first one's output."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    processes = []
    for host, name in enumerate(names):
        launch = f"-m torch.distributed.run --nnodes 2 --node-rank {host} --master-addr {ADDRESSES[0]}"
        words = ["ip", "netns", "exec", name, sys.executable, *launch.split(), *map(str, arguments(host))]
        processes.append(subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True))
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"A host failed:\n{outputs[0]}")
    return outputs[0]


def same_curve(names, options, folder):
    (data := folder / "rows.jsonl").write_bytes(b"\n".join(options.data.read_bytes().splitlines()[:64]))
    flags = ["-m", "wholebatch", "embed", "--model", options.model, "--data", data, "--lora-rank", 8]
    flags += ["--batch-size", 16, "--max-length", 32, "--dropout", 0, "--schedule", "constant", "--out"]
    subprocess.run(
        [sys.executable, *map(str, flags), folder / "alone", "--steps", "6"], check=True, capture_output=True
    )
    for steps in (3, 6):  # The second run resumes from a checkpoint that only the first host has.
        torchrun(names, lambda host, steps=steps: [*flags, folder / f"host-{host}", "--steps", steps])
    curves = [(folder / out / "metrics.jsonl").read_text().splitlines() for out in ("alone", "host-0")]
    gap = max(abs(json.loads(one)["loss"] - json.loads(two)["loss"]) for one, two in zip(*curves, strict=True))
    print(f"Six steps on two hosts, resumed once, against one process: the losses differ by at most {gap:.1e}.\n")


def worker(options):
    import torch
    import torch.nn.functional as F
    from torch.nn.parallel import DistributedDataParallel
    from transformers import GPT2Config, GPT2LMHeadModel

    import wholebatch as wb

    wb.init()
    rank, rows = torch.distributed.get_rank(), MICRO_ROWS * PASSES
    text = torch.tensor(list(options.data.read_bytes()[: STEPS * 2 * rows * 64])).view(STEPS, 2, rows, 64)[:, rank]
    sent = Path("/sys/class/net/wire/statistics/tx_bytes")

    def total(model, ids):
        return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")

    def with_ddp(model, every):
        wrapped = DistributedDataParallel(model)

        def backward(ids):
            loss = torch.zeros(())
            for index, micro in enumerate(ids.split(MICRO_ROWS)):
                with contextlib.nullcontext() if every or index == PASSES - 1 else wrapped.no_sync():
                    (part := total(wrapped, micro) / ids[:, 1:].numel()).backward()
                loss += part.detach() / 2
            torch.distributed.all_reduce(loss)
            return loss.item()

        return backward

    def with_step(model):
        step = wb.Step(model, wb.Mean(total, lambda ids: ids[:, 1:].numel()), micro_rows=MICRO_ROWS)
        return lambda ids: step.backward(ids).loss

    contenders = {
        "DDP, every micro-batch": lambda model: with_ddp(model, True),
        "DDP with no_sync": lambda model: with_ddp(model, False),
        "wholebatch": with_step,
    }
    print("| Contender | Seconds per step | Sent per step and host | Last loss |\n| --- | --- | --- | --- |")
    for name, build in contenders.items():
        torch.manual_seed(0)
        config = GPT2Config(
            vocab_size=256, n_positions=64, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
        )
        model = GPT2LMHeadModel(config).eval()
        backward, optimizer, costs = build(model), torch.optim.SGD(model.parameters(), lr=0.1), []
        for ids in text:
            began, before = time.perf_counter(), int(sent.read_text())
            loss = backward(ids)
            optimizer.step()
            optimizer.zero_grad()
            costs.append((time.perf_counter() - began, int(sent.read_text()) - before))
        seconds, size = map(statistics.median, zip(*costs[1:], strict=True))
        print(f"| {name} | {seconds:.2f} | {size / 1e6:.1f} MB | {loss:.5f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--parts", nargs="+", choices=["curve", "speed"], default=["curve", "speed"])
    options = parser.parse_args()
    if "RANK" in os.environ:
        worker(options)
        sys.exit()
    with hosts(options.rate) as names, tempfile.TemporaryDirectory() as folder:
        if "curve" in options.parts:
            same_curve(names, options, Path(folder))
        if "speed" in options.parts:
            print(torchrun(names, lambda host: [__file__, options.data]))
