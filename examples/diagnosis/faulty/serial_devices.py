"""A model cut into two stages, of which only one works at a time: what `device_map="auto"` does to several GPUs.

torchrun --nproc-per-node 2 serial_devices.py              # cured by --micro-batches 8
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batches", type=int, default=1)
args = parser.parse_args()

dist.init_process_group("gloo")
stage = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 64))
optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)

for step in range(100):
    received = [torch.empty(4096 // args.micro_batches, 64) for _ in range(args.micro_batches)]
    arrivals = [dist.irecv(tensor, 1 - dist.get_rank()) for tensor in received]
    sends = []
    if dist.get_rank() == 0:
        outputs = []
        for rows in torch.randn(4096, 64).chunk(args.micro_batches):
            outputs.append(stage(rows))
            sends.append(dist.isend(outputs[-1].detach(), 1))
        for output, gradient, arrival in zip(outputs, received, arrivals, strict=True):
            arrival.wait()
            output.backward(gradient)
        print(f"step {step}")
    else:
        losses = []
        for activations, arrival in zip(received, arrivals, strict=True):
            arrival.wait()
            losses.append(stage(activations.requires_grad_()).square().mean() / args.micro_batches)
        for activations, loss in zip(received, losses, strict=True):
            loss.backward()
            sends.append(dist.isend(activations.grad, 0))
    for send in sends:
        send.wait()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
